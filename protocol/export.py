"""The jobs of an export. The referee hands each one to a fresh runner.

The replies come from a process that has run a model's code, and the export writes parts of them
into source files. So every field that becomes code is validated here.
"""

import keyword
import re
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from flopsmith.protocol.channel import Request
from flopsmith.protocol.domain import Domain
from flopsmith.protocol.machine import Card

_Value = TypeVar("_Value")

Scalar = bool | int | float | str | None
Shapes = Literal["CHECK", "BENCH"]
ShapeIndex = tuple[Shapes, int]
"""One shape of a task, such as `("CHECK", 0)`."""
ListedShape = tuple[Literal["CHECK", "EXAMPLE_CALLS"], int]
InputType = Literal["torch.Tensor", "int", "float"]
OpGradients = Literal["winner", "reference", "original", "none"]
"""Whose gradients an op has."""
PatchGradients = Literal["original", "winner", "none"]
"""Whose gradients a patched function has."""
CheckName = Literal[
    "values",
    "opcheck",
    "compiles",
    "gradients",
    "training",
    "fallback",
    "cuda_graph",
    "fast_path",
    "range",
    "trace",
    "winner",
    "double_backward",
    "outside",
]


@dataclass(frozen=True)
class ExportSetup:
    """What all jobs of one export have in common."""

    files: dict[str, str]
    """task.py, and the files that it needs."""
    card: Card
    """Without a GPU, code that asks for one is told of this card."""
    on_gpu: bool
    seconds: float
    dropped: list[ListedShape] = field(default_factory=list)
    """The shapes that the judge left out, because the original cannot take them."""


@dataclass(frozen=True)
class ExportJob(Request[_Value]):
    """The base of the requests below. One that the exported code fails raises `Refused`."""

    setup: ExportSetup


@dataclass(frozen=True)
class FindStores(ExportJob[list[list[int]]]):
    """For each CHECK shape, the input tensors that the original's compiled kernels store to."""

    start: str


@dataclass(frozen=True)
class ValueSpec:
    """An argument or a result, without the data of its tensors."""

    kind: Literal["tensor", "dict", "list", "tuple", "dtype", "scalar", "output", "argument"]
    """A tensor in a result is an `output` of the op, or an `argument` that it changed."""
    value: Scalar = None
    """Of a scalar, or the index of an output or argument."""
    dtype: str = "unknown"
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    keys: tuple[str, ...] = ()
    items: "tuple[ValueSpec, ...]" = ()

    def __post_init__(self) -> None:
        _require_names(self.dtype)


@dataclass(frozen=True)
class OpCall:
    """The call that a task makes at one of its shapes."""

    at: ShapeIndex
    arguments: ValueSpec
    is_rare: bool = False
    """Its data has NaNs, mask values or the like."""
    has_gradients: bool = False
    """The judge checked gradients in this call."""


@dataclass(frozen=True)
class Formula:
    """`factor` times the product of some free sizes, plus `offset`."""

    factor: int
    sizes: tuple[str, ...]
    offset: int

    def __post_init__(self) -> None:
        _require_names(*self.sizes)


@dataclass(frozen=True)
class ValueFormula:
    """A tensor's layout in terms of the free sizes, or else a `number`."""

    dtype: str = "unknown"
    shape: tuple[Formula, ...] = ()
    strides: tuple[Formula, ...] = ()
    number: Formula | float | None = None

    def __post_init__(self) -> None:
        _require_names(self.dtype)


@dataclass(frozen=True)
class OpRange:
    """The calls of an op at one of the task's RANGES."""

    sizes: dict[str, tuple[int, int]]
    found_at: list[tuple[int, int | None]]
    """For each size, the input that is it, or that has it as an axis."""
    inputs: list[ValueFormula]
    outputs: list[ValueFormula] | None

    def __post_init__(self) -> None:
        _require_names(*self.sizes)


@dataclass
class OpSchema:
    """One op, for the calls of a function that differ only in their tensors and numbers."""

    inputs: list[tuple[str, InputType]]
    mutated: list[int]
    returns: ValueSpec
    outputs: int
    can_fall_back: bool
    """False if the result holds a number, which other shapes would change."""
    is_random: bool = False
    gradients: OpGradients = "none"
    calls: list[OpCall] = field(default_factory=list)
    ranges: dict[int, OpRange] = field(default_factory=dict)
    """By their index in RANGES."""
    trains: list[int] = field(default_factory=list)
    """The inputs whose gradients come from the winner's own backward pass, in training mode."""


@dataclass(frozen=True)
class ParameterSpec:
    name: str
    kind: int
    """As `inspect.Parameter` numbers them."""
    default: ValueSpec | None

    def __post_init__(self) -> None:
        _require_names(self.name)
        if self.kind not in range(5):
            raise ValueError(f"{self.kind} is no kind of parameter")


@dataclass
class FunctionSchema:
    """A function or module that the task calls, and its ops."""

    name: str
    parameters: list[ParameterSpec] = field(default_factory=list)
    positional: int = 0
    """The most arguments that a judged call passes by position."""
    keywords: list[str] = field(default_factory=list)
    inits: list[ValueSpec] = field(default_factory=list)
    """For a module: each `(args, kwargs, is_training)` that it was built with."""
    ops: list[OpSchema] = field(default_factory=list)

    def __post_init__(self) -> None:
        _require_names(self.name)


@dataclass(frozen=True)
class WinnerTrace:
    """What the task's calls did on the winner."""

    called: list[str]
    entered: list[str]
    """The qualified names of all functions of its file that ran as Python."""
    configs: dict[str, dict[str, dict[str, Scalar]]]
    """By kernel and key, the config that its autotuner chose."""

    def __post_init__(self) -> None:
        _require_names(*self.called)


@dataclass(frozen=True)
class OpReport:
    winner: WinnerTrace
    module: str | None
    """The name of the user's file in their package."""
    has_reference: bool
    """The task has a `reference` function. If not, the original is the reference."""
    tf32: bool
    functions: list[FunctionSchema] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """The BENCH shapes whose op cannot be known without running them on a GPU."""
    ranges_left_out: list[str] = field(default_factory=list)
    """Each with the reason."""
    unsupported: str | None = None
    """Why a call cannot become an op."""

    def __post_init__(self) -> None:
        _require_names(*filter(None, [self.module]))

    @property
    def ops(self) -> list[OpSchema]:
        return [op for function in self.functions for op in function.ops]

    @property
    def calls(self) -> list[OpCall]:
        return [call for op in self.ops for call in op.calls]

    @property
    def ranges(self) -> list[int]:
        """Those that are exported, as indices into RANGES."""
        return sorted(index for op in self.ops for index in op.ranges)

    @property
    def shapes(self) -> list[ShapeIndex]:
        """Of all calls, CHECK first."""
        return sorted((call.at for call in self.calls), key=lambda at: (at[0] == "BENCH", at[1]))

    @property
    def samples(self) -> list[ShapeIndex]:
        """For each op a small, ordinary call, but not the first, which often has sizes of one."""
        ordinary = (
            [call for call in op.calls if call.at[0] == "CHECK" and not call.is_rare] or op.calls
            for op in self.ops
        )
        return [calls[:2][-1].at for calls in ordinary]

    @property
    def trained(self) -> list[ShapeIndex]:
        """For each op with the winner's own backward pass, a small call that has one."""
        found = (
            [c.at for c in op.calls if c.at[0] == "CHECK" and c.has_gradients and not c.is_rare]
            for op in self.ops
            if op.trains
        )
        return [places[:2][-1] for places in found if places]


@dataclass(frozen=True)
class DescribeOps(ExportJob[OpReport]):
    """Makes the task's calls, to learn the schema of each op."""

    start: str
    winner: str
    stores: list[list[int]]
    """The answer to `FindStores`, or empty."""


@dataclass(frozen=True)
class FunctionGradients:
    """The gradients of a judged function. An argument is known by its position or its keyword."""

    is_differentiable: bool
    judged: list[int | str] = field(default_factory=list)
    """The arguments for which the winner's gradients were judged."""
    unjudged: list[int | str] = field(default_factory=list)
    """The others that hold floats or None."""
    judged_weights: list[str] = field(default_factory=list)
    has_unjudged_weights: bool = False
    renamed_weights: dict[str, str] = field(default_factory=dict)
    """For each weight that has another name in the winner's module, the original's name."""
    only_mode: bool | None = None
    """A module's `training` in all judged calls, if it computes something else in the other."""
    heeds_autocast: bool = False
    """Under autocast the original returns other dtypes, or the winner computes in others."""

    def __post_init__(self) -> None:
        for path in (*self.renamed_weights, *self.renamed_weights.values()):
            if not re.fullmatch(r"\w+(\.\w+)*", path):
                raise ValueError(f"{path!r} is not the name of a weight")

    @property
    def were_judged(self) -> bool:
        return self.is_differentiable and bool(self.judged or self.judged_weights)


@dataclass(frozen=True)
class GradientReport:
    functions: dict[str, FunctionGradients]
    tensor_holders: list[str] = field(default_factory=list)
    """The original's globals that may hold a tensor."""
    is_pytorch: bool = False
    """The original launches no Triton kernel."""
    trains_by_kernels: bool = False
    """The run was in training mode, and the winner's backward pass launches a kernel."""

    def __post_init__(self) -> None:
        _require_names(*self.functions)


@dataclass(frozen=True)
class DescribeGradients(ExportJob[GradientReport]):
    """Finds which gradients the original has, and with which of them the winner was judged."""

    start: str
    winner: str


@dataclass(frozen=True)
class CheckResult:
    check: CheckName
    problem: str | None = None
    is_wrong: bool = False
    """It gave wrong numbers, and did not merely raise."""
    is_the_winners: bool = False
    """Of the patched file: the winner, which the judge passed, has this problem here too."""

    @property
    def is_fault(self) -> bool:
        """Whether it failed, and the export is to blame."""
        return bool(self.problem) and not self.is_the_winners


@dataclass(frozen=True)
class CheckModule(ExportJob[list[CheckResult]]):
    """Runs the test file's checks: values at all `shapes`, and the others at the `samples`."""

    source: str
    shapes: list[ShapeIndex]
    samples: list[ShapeIndex]
    ranges: list[int] = field(default_factory=list)
    trained: list[ShapeIndex] = field(default_factory=list)


@dataclass(frozen=True)
class TraceModule(ExportJob[list[CheckResult]]):
    """Without a GPU: traces each op through `wrap_triton` on fake tensors, as the compiler does."""

    source: str


@dataclass(frozen=True)
class CheckPatch(ExportJob[list[CheckResult]]):
    """Compares the patched file with the original, up to the first check that it fails."""

    start: str
    winner: str
    patched: str
    gradients: dict[str, PatchGradients]
    """By function, whose gradients the patched file is meant to have."""
    runs_winner: bool
    """False if the patch adds the winner beside the judged functions, which stay as they are."""
    with_example_calls: bool
    domain: Domain = field(default_factory=Domain)
    fast_lines: dict[str, list[int]] = field(default_factory=dict)
    """By function, the lines of `patched` that a call outside the domain must not reach."""


ExportRequest = (
    FindStores | DescribeOps | DescribeGradients | CheckModule | TraceModule | CheckPatch
)


def place_in_project(module: str) -> str:
    """Where the user's module belongs among a task's files."""
    return f"project/{module.replace('.', '/')}.py"


def _require_names(*dotted_names: str) -> None:
    for name in dotted_names:
        if not all(part.isidentifier() and not keyword.iskeyword(part) for part in name.split(".")):
            raise ValueError(f"{name!r} is not a name")
