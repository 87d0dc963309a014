"""What the export's worker reports. It ran a model's code, so nothing here is taken as code."""

import keyword
import math
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field

Scalar = bool | int | float | str | None


def _require_dotted_name(text: str) -> str:
    if not all(each.isidentifier() and not keyword.iskeyword(each) for each in text.split(".")):
        raise ValueError("not a name")
    return text


Name = Annotated[str, AfterValidator(_require_dotted_name)]
WeightName = Annotated[str, Field(pattern=r"^\w+(\.\w+)*$")]
Shapes = Literal["CHECK", "BENCH"]


class NoModule(Exception):
    """Says why no module is written."""


class Outline(BaseModel):
    """An argument or a result."""

    kind: Literal["tensor", "dict", "list", "tuple", "dtype", "value", "output", "argument"]
    text: Name = "unknown"
    """A dtype."""
    value: Scalar = None
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    keys: list[str] = []
    items: list["Outline"] = []

    @property
    def code(self) -> str:
        items = [each.code for each in self.items]
        pairs = (f"{key!r}: {each}" for key, each in zip(self.keys, items, strict=False))
        return {
            "tensor": f"TensorSpec(torch.{self.text}, {self.shape}, {self.strides})",
            "dict": f"{{{', '.join(pairs)}}}",
            "list": f"[{', '.join(items)}]",
            "tuple": f"({', '.join(items)}{',' * (len(items) == 1)})",
            "dtype": f"torch.{self.text}",
            "value": literal(self.value),
            "output": f"Returned({literal(self.value)})",
            "argument": f"Returned({literal(self.value)}, is_argument=True)",
        }[self.kind]


class Call(BaseModel):
    shapes: Shapes
    index: int
    is_rare: bool = False
    """Its data has NaNs, mask values or the like."""
    has_gradients: bool = False
    """The judge checked some in this call."""
    arguments: Outline


class Operator(BaseModel):
    inputs: list[tuple[str, Literal["torch.Tensor", "int", "float"]]]
    mutated: list[int]
    returns: Outline
    outputs: int
    gradients: Literal["reference", "original", "none"]
    can_fall_back: bool
    is_random: bool = False
    calls: list[Call]


class Parameter(BaseModel):
    name: Name
    kind: Literal[
        "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL", "KEYWORD_ONLY", "VAR_KEYWORD"
    ]
    default: Outline | None


class Function(BaseModel):
    name: Name
    parameters: list[Parameter]
    positional: int
    """How many arguments the judged calls pass by position, at most."""
    keywords: list[str]
    inits: list[Outline]
    """For a module: the args and kwargs that it was built with, and whether it trains."""
    operators: list[Operator]


class Facts(BaseModel):
    module: Name | None
    is_described: bool
    tf32: bool
    called: set[Name]
    ran: set[str]
    configs: dict[str, dict[str, dict[str, Scalar]]]
    """By kernel and key, what its autotuner chose."""
    functions: list[Function] = []
    left_out: list[str] = []
    no_operator: str | None = None

    @property
    def operators(self) -> list[Operator]:
        return [each for function in self.functions for each in function.operators]


class Entry(BaseModel):
    """The gradients of a judged function. An argument is known by its position or its keyword."""

    is_differentiable: bool
    judged: list[int | str] = []
    """The arguments for which the winner's gradients were judged."""
    unjudged: list[int | str] = []
    """The others that hold floats or None."""
    judged_weights: list[str] = []
    has_unjudged_weights: bool = False
    renamed_weights: dict[WeightName, WeightName] = {}
    """For each that the winner's module has under another name, the original's."""
    only_mode: bool | None = None
    """A module's `training` in all judged calls, if it computes something else in the other."""

    @property
    def was_judged_with_gradients(self) -> bool:
        return self.is_differentiable and bool(self.judged or self.judged_weights)


class Autograd(BaseModel):
    entries: dict[Name, Entry]
    tensor_holders: list[str] = []
    """The original's globals that may hold a tensor."""
    is_pytorch: bool = False
    """The original launches no Triton kernel."""


class Finding(BaseModel):
    check: Literal[
        "values",
        "opcheck",
        "compiles",
        "gradients",
        "fallback",
        "cuda_graph",
        "trace",
        "winner",
        "double_backward",
    ]
    problem: str | None
    is_wrong: bool = False
    """It gave wrong numbers, and did not merely raise."""
    is_the_winners: bool = False
    """Of the patched file: the winner, which the judge passed, has this problem here too."""


def literal(value: object) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {literal(each)}' for key, each in value.items())}}}"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    return repr(value)
