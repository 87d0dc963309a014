"""A task: what to compute, on which inputs, and how exactly."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any, get_args

import torch

from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.model import region_in
from flopsmith.protocol.objective import Mode
from flopsmith.protocol.recording import DATA_FILE, MODE_NAME
from flopsmith.protocol.referee import size_range
from flopsmith.worker.capture.example_data import ExampleData, data_from_text, put_into
from flopsmith.worker.modules import import_as, import_file, line_in, placed_summary, summary
from flopsmith.worker.no_gpu import Redirect, has_gpu
from flopsmith.worker.runtime.calls import Caller, draw_inputs, flatten, names_in, options_of
from flopsmith.worker.runtime.compare import Tolerance
from flopsmith.worker.runtime.expected import Outcome
from flopsmith.worker.runtime.rounding import RoundingMode
from flopsmith.worker.tensors import Arguments, tensors_in
from flopsmith.worker.training import (
    UPSTREAM,
    as_described,
    in_training,
    parameter_names,
    training_inputs,
    without_gradients,
)
from flopsmith.worker.transforms import PATTERNS

Shape = dict[str, Any]
Domain = tuple[float, float] | str
"""A range, "fixed", or one of `PATTERNS`."""
EXAMPLE_KEYS = ("example_call", "fresh_floats", "same_tensor")
"""Of a shape in EXAMPLE_CALLS: they are no arguments of `make_inputs`."""


def free_sizes(shape: Shape) -> dict[str, tuple[int, int]]:
    """The sizes that a shape gives as a range, with their ends."""
    return {name: ends for name, value in shape.items() if (ends := size_range(value))}


def index_of_largest(shape: Shape, bench: list[Shape]) -> int | None:
    """Where the upper end of a range stands among the timed shapes."""
    largest = shape | {name: high for name, (_, high) in free_sizes(shape).items()}
    plain = [without_gradients(timed) for timed in bench]
    return plain.index(wanted) if (wanted := without_gradients(largest)) in plain else None


def is_rare(shape: Shape) -> bool:
    """Whether its data has values from an example that no draw gives, such as NaNs or a mask's."""
    return bool(shape.get("rare"))


def has_example_floats(shape: Shape) -> bool:
    """Whether its float tensors hold an example's values, and so are the same in every draw."""
    return "example_call" in shape and not shape.get("fresh_floats")


@dataclass(frozen=True)
class Original:
    """The user's own module, for a task whose calls are described."""

    source: str
    module: str | None


@dataclass(frozen=True)
class Task:
    """An imported task.py."""

    reference: Callable[..., Any] | None
    """None if the original is Triton code, which runs in a runner, through `run_original`."""
    make_inputs: Callable[..., Arguments]
    bench: list[Shape]
    check: list[Shape]
    names: list[str]
    """Of the reference's parameters."""
    tf32: bool = False
    tolerance: Tolerance | None = None
    domains: Mapping[str, Domain] = field(default_factory=dict)
    rounded: Mapping[str, RoundingMode] = field(default_factory=dict)
    """The integer dtypes that a Triton original makes by rounding floats."""
    library_calls: bool = False
    """PyTorch's operators may stay beside a candidate's kernels."""
    original: Original | None = None
    run_original: Callable[[Arguments], Outcome] | None = None
    example_calls: list[Shape] = field(default_factory=list)
    """Shapes whose `example_call` names the `example_data` that goes into their tensors."""
    example_data: ExampleData = field(default_factory=dict)
    may_be_constant: bool = False
    """The original has no callers but the task, so one result for all inputs is no flaw."""
    may_shuffle: bool = True
    """False if the original cannot take the shuffled inputs of timed calls."""
    accept: Callable[[Shape, list[Any], list[torch.Tensor], list[torch.Tensor]], Any] | None = None
    """A further check, of a call's arguments, outputs and expected ones. It returns its reason."""
    accept_at: list[Shape] | None = None
    """The shapes for which its tolerance was set, on a GPU. None if it holds anywhere."""
    bench_weights: list[float] = field(default_factory=list)
    """How much each BENCH shape counts in the speedup."""
    ranges: list[Shape] = field(default_factory=list)
    """Shapes with free sizes, all of which the export is to serve."""
    mode: Mode = "forward"
    """In training mode, each BENCH and CHECK shape says whether its call has `gradients`."""
    is_described: bool = False
    """Whether its calls name their function, as those of an original and of training do."""
    finish: Callable[[Arguments, Shape, int], Arguments] | None = None
    """Completes the inputs that were drawn at a shape with a seed, if they have values."""
    is_region: bool = False
    """It is a part of a model, up to a whole layer."""
    near_ties: bool = False
    """The reference returns the indices that its `topk` chooses, and rounding may decide them."""
    weights: list[str] = field(default_factory=list)
    """The parameters of the reference that stay the same from call to call of a model."""
    preparable: dict[str, int] = field(default_factory=dict)
    """Those that a kernel's `prepare` may take, each with its place among the arguments."""
    weight_bytes: int = 0
    """The most that a CHECK shape has in WEIGHTS, or in a described call's module."""

    @property
    def has_large_weights(self) -> bool:
        return self.weight_bytes >= _LARGE_WEIGHT_BYTES

    def draw(self, shape: Shape, seed: int, device: str) -> Arguments:
        data = self.example_data.get(shape.get("example_call", ""))
        sizes = {k: v for k, v in shape.items() if k not in EXAMPLE_KEYS} if data else shape
        arguments = draw_inputs(self.make_inputs, sizes, seed, device)
        if data and device != "meta":
            put_into(arguments, data, patterns_only=not has_example_floats(shape))
            arguments[-1]["same_tensor"] = shape.get("same_tensor", {})
        if self.finish and device != "meta":
            return self.finish(arguments, shape, seed)
        return arguments

    def is_original(self, source: str) -> bool:
        return self.original is not None and self.original.source == source

    def names_of(self, arguments: Arguments) -> list[str]:
        known = names_in(arguments) if self.original else self.names
        if "upstream" in options_of(arguments):
            return [*names_in(arguments), UPSTREAM]
        return [*known, *(f"argument {at}" for at in range(len(known), len(arguments)))]

    def tensor_names(self, arguments: Arguments) -> list[str]:
        named = zip(self.names_of(arguments), arguments, strict=False)
        return [name for name, value in named for _ in tensors_in(value)]

    def weight_places(self, arguments: Arguments) -> list[int]:
        """Among the call's tensors, those of WEIGHTS and those of a described call's module."""
        weights = {*self.weights, *options_of(arguments).get("weights", ())}
        return [at for at, name in enumerate(self.tensor_names(arguments)) if name in weights]

    def bytes_of_weights(self, arguments: Arguments) -> int:
        tensors = tensors_in(arguments)
        return sum(tensors[at].nbytes for at in self.weight_places(arguments))

    def with_weights_counted(self) -> "Task":
        sizes = [0]
        for shape in self.check if self.weights or self.original else ():
            with suppress(Exception):  # Opening the task says what is wrong with it.
                sizes.append(self.bytes_of_weights(self.draw(shape, 0, "meta")))
        return replace(self, weight_bytes=max(sizes))


MAX_SHAPES = 32
_LARGE_WEIGHT_BYTES = 2**24


def most_check_bytes(arguments: Arguments) -> int:
    """For the inputs of a CHECK shape. A module's weights often have one size at every shape."""
    return 2**30 if options_of(arguments).get("weights") else 2**28


def read_folder(folder: Path) -> Task:
    path = folder / "task.py"
    sys.path.append(str(folder))
    with importing(path):
        module = import_file(path)
    reference, original = getattr(module, "reference", None), _original(module, folder)
    for name in ("make_inputs",) if original else ("reference", "make_inputs"):
        if not callable(getattr(module, name, None)):
            raise UsageError(f"task.py defines no function `{name}`. Add it.")
    make_inputs, names = module.make_inputs, [] if original else parameter_names(reference)
    library_calls = bool(getattr(module, "LIBRARY_CALLS", False))
    if original:
        reference = None
        if library_calls:
            with importing(folder / module.reference):
                reference = Caller(import_as(folder / module.reference, original.module))
        torch.set_default_device(None)  # A call says if it needs what the import has set.
    example_calls = list(getattr(module, "EXAMPLE_CALLS", [])) if original else []
    task = Task(
        reference=reference and _where_its_inputs_are(reference),
        make_inputs=(lambda **shape: flatten(make_inputs(**shape))) if original else make_inputs,
        bench=(bench := _shapes(module, "BENCH")),
        bench_weights=_weights(getattr(module, "BENCH_WEIGHTS", [1] * len(bench)), len(bench)),
        ranges=_ranges(getattr(module, "RANGES", []), bench),
        check=_shapes(module, "CHECK"),
        names=names,
        tf32=bool(getattr(module, "TF32", False)),
        tolerance=_tolerance(getattr(module, "TOLERANCE", None)),
        domains=_domains(getattr(module, "DOMAIN", {}), None if original else names),
        rounded=_rounded(getattr(module, "ROUNDED", {})),
        library_calls=library_calls,
        original=original,
        may_be_constant=bool(original and getattr(module, "MAY_BE_CONSTANT", False)),
        accept=getattr(module, "accept", None) if original else None,
        accept_at=getattr(module, "ACCEPT_AT", None),
        example_calls=example_calls,
        example_data=_example_data(folder, example_calls),
        is_described=original is not None,
        is_region=region_in(path.read_text(encoding="utf-8")) is not None,
        near_ties=bool(getattr(module, "NEAR_TIES", False)),
    )
    if hasattr(module, MODE_NAME):
        task = _in_mode(task, module, reference)
    return _with_weights(task, module.WEIGHTS) if hasattr(module, "WEIGHTS") else task


def _with_weights(task: Task, declared: Any) -> Task:
    if not isinstance(declared, list | tuple):
        raise UsageError('WEIGHTS in task.py must be a list of names, such as ["gain", "bias"].')
    for name in declared:
        if name not in task.names:
            raise UsageError(
                f"WEIGHTS in task.py lists {name!r}, which is no parameter of `reference`. "
                f"Its parameters: {', '.join(task.names) or 'none, since it is no function'}."
            )
    task = replace(task, weights=list(declared))
    if any(shape.get("gradients") for shape in (*task.bench, *task.check)) or not _has_other_data(
        task
    ):
        return task
    return replace(task, preparable={name: task.names.index(name) for name in declared})


def _has_other_data(task: Task) -> bool:
    """Whether timed calls differ in more than their weights. If not, `prepare` could do it all."""
    for device in ("meta", "cpu"):
        with suppress(Exception):  # Opening the task says what is wrong with it.
            named = zip(task.names, task.draw(task.check[0], 0, device), strict=False)
            return any(
                tensors_in(value) and name not in task.weights and task.domains.get(name) != "fixed"
                for name, value in named
            )
    return False


def _in_mode(task: Task, module: ModuleType, reference: Any) -> Task:
    """The task as its TIMED_MODE has it."""
    if (mode := getattr(module, MODE_NAME)) not in get_args(Mode):
        raise UsageError(f'{MODE_NAME} in task.py is {mode!r}. Set it to "forward" or "training".')

    bench: dict[str, tuple[Shape, float]] = {}
    for shape, weight in zip(task.bench, task.bench_weights, strict=True):
        timed = in_training(shape) if mode == "training" else without_gradients(shape)
        bench[repr(timed)] = timed, weight + bench.get(repr(timed), (timed, 0))[1]
    if task.original is None:
        described = _where_its_inputs_are(as_described(reference))
        task, reference = replace(task, reference=described), None
    return replace(
        task,
        make_inputs=training_inputs(module, reference),
        bench=[shape for shape, _ in bench.values()],
        bench_weights=[weight for _, weight in bench.values()],
        check=list(map(in_training, task.check)) if mode == "training" else task.check,
        ranges=list(map(in_training if mode == "training" else without_gradients, task.ranges)),
        mode=mode,
        is_described=True,
    )


@contextmanager
def importing(path: Path, name: str | None = None) -> Iterator[None]:
    """Turns the errors of an import into a `UsageError`. `name` is the user's for the file."""
    try:
        with Redirect("cuda", pretending=False) if has_gpu() else Redirect("cpu"):
            yield
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{name or path.name} needs the package {error.name!r}. Install it beside torch."
        ) from error
    except (Exception, SystemExit) as error:
        raise broken(path, "cannot be imported", error, name) from error


def broken(path: Path, what: str, error: BaseException, name: str | None = None) -> UsageError:
    line, name = line_in(path, error), name or path.name
    where = f"{name}, line {line}," if line else name
    cause = placed_summary(error, path)[:600]
    return UsageError(f"{where} {what}: {cause}. Mend the task and run again.")


def _original(module: ModuleType, folder: Path) -> Original | None:
    name = getattr(module, "reference", None)
    if not isinstance(name, str):
        return None
    if not (folder / name).is_file():
        raise UsageError(f"task.py names {name!r} as its reference, and no such file is beside it.")
    return Original((folder / name).read_text(encoding="utf-8"), getattr(module, "MODULE", None))


def _example_data(folder: Path, calls: list[Shape]) -> ExampleData:
    if not calls:
        return {}
    try:
        stored = data_from_text((folder / DATA_FILE).read_text(encoding="utf-8"))
        return {call["example_call"]: stored[call["example_call"]] for call in calls}
    except (OSError, ValueError, LookupError) as error:
        raise UsageError(
            f"The data of EXAMPLE_CALLS in task.py cannot be read from {DATA_FILE}: "
            f"{summary(error)[:200]}. Restore that file, or delete those calls."
        ) from error


def _where_its_inputs_are(reference: Callable[..., Any]) -> Callable[..., Any]:
    """Off the GPU, "cuda" is the reference's name for its inputs' device."""

    def call(*arguments: Any) -> Any:
        device = next((tensor.device.type for tensor in tensors_in(arguments)), "cuda")
        if device == "cuda":
            return reference(*arguments)
        with Redirect(device):
            return reference(*arguments)

    return call


def _shapes(module: ModuleType, name: str) -> list[Shape]:
    shapes = getattr(module, name, None)
    if not (isinstance(shapes, list | tuple) and shapes and all(type(s) is dict for s in shapes)):
        raise UsageError(
            f"task.py must define {name} as a list of one or more dicts of arguments for "
            f'make_inputs, such as {name} = [{{"rows": 7, "cols": 129}}].'
        )
    if len(shapes) > MAX_SHAPES:
        raise UsageError(f"{name} in task.py has {len(shapes)} shapes; the limit is {MAX_SHAPES}.")
    return list(shapes)


def _weights(declared: Any, count: int) -> list[float]:
    is_list = isinstance(declared, list | tuple) and len(declared) == count
    if not (is_list and all(type(w) in (int, float) and 0 < w < math.inf for w in declared)):
        raise UsageError(
            f"BENCH_WEIGHTS in task.py must list {count} positive numbers, one for each BENCH "
            "shape. Without it, all shapes count alike."
        )
    return list(declared)


def _ranges(declared: Any, bench: list[Shape]) -> list[Shape]:
    def is_timed(shape: Any) -> bool:
        is_range = isinstance(shape, dict) and free_sizes(shape)
        return bool(is_range and index_of_largest(shape, bench) is not None)

    if not (isinstance(declared, list) and all(map(is_timed, declared))):
        raise UsageError(
            'RANGES in task.py must list shapes such as {"m": "1..4096", "n": 64}, and BENCH must '
            "have each with its largest sizes. --shape m=1..4096 writes both."
        )
    return declared


def _tolerance(declared: Any) -> Tolerance | None:
    match declared:
        case None:
            return None
        case {"atol": float(atol) | int(atol), "rtol": float(rtol) | int(rtol)}:
            return Tolerance(atol, rtol)
    raise UsageError('TOLERANCE in task.py must look like {"atol": 1e-3, "rtol": 1e-3}.')


def _rounded(declared: Any) -> dict[str, RoundingMode]:
    if isinstance(declared, dict) and all(m in get_args(RoundingMode) for m in declared.values()):
        return declared
    raise UsageError('ROUNDED in task.py must look like {"int8": "nearest", "int32": "truncated"}.')


def _domains(declared: Any, names: list[str] | None) -> dict[str, Domain]:
    words = ["fixed", *PATTERNS]
    rule = f"DOMAIN in task.py must map parameters of `reference` to (low, high) or one of {words}"
    if not isinstance(declared, dict):
        raise UsageError(f"{rule}.")
    domains: dict[str, Domain] = {}
    for name, domain in declared.items():
        is_known = names is None or name in names
        match domain:
            case str() if is_known and domain in words:
                domains[name] = domain
            case (float() | int() | None as low, float() | int() | None as high) if is_known:
                domains[name] = (
                    -math.inf if low is None else low,
                    math.inf if high is None else high,
                )
            case _:
                raise UsageError(f"{rule}, but it maps {name!r} to {domain!r}.")
    return domains
