"""Reads a task folder into a `Task`, and says what is wrong with its task.py."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, get_args

import torch

from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.model import region_in
from flopsmith.protocol.objective import Mode
from flopsmith.protocol.recording import DATA_FILE, MODE_NAME
from flopsmith.worker.capture.example_data import ExampleData, data_from_text
from flopsmith.worker.modules import import_as, import_file, line_in, placed_summary, summary
from flopsmith.worker.no_gpu import Redirect, has_gpu
from flopsmith.worker.runtime.calls import Caller, flatten
from flopsmith.worker.runtime.compare import Tolerance
from flopsmith.worker.runtime.rounding import RoundingMode
from flopsmith.worker.task import (
    MAX_SHAPES,
    Domain,
    Original,
    Shape,
    Task,
    free_sizes,
    index_of_largest,
)
from flopsmith.worker.tensors import tensors_in
from flopsmith.worker.training import (
    as_described,
    in_training,
    parameter_names,
    training_inputs,
    without_gradients,
)
from flopsmith.worker.transforms import PATTERNS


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
