"""Reads the `task.py` of a task folder."""

import inspect
import math
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from flopsmith.worker.errors import UsageError
from flopsmith.worker.modules import import_file, line_in, summary
from flopsmith.worker.task import Domain, Shape, Task, Tolerance

MAX_SHAPES = 32


def read_folder(folder: Path) -> Task:
    path = folder / "task.py"
    sys.path.append(str(folder))
    try:
        module = import_file(path)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"task.py needs the package {error.name!r}. Install it beside torch."
        ) from error
    except (Exception, SystemExit) as error:
        raise broken(path, "cannot be imported", error) from error
    for name in ("reference", "make_inputs"):
        if not callable(getattr(module, name, None)):
            raise UsageError(f"task.py defines no function `{name}`. Add it.")
    names = _parameter_names(module.reference)
    return Task(
        reference=module.reference,
        make_inputs=module.make_inputs,
        bench=_shapes(module, "BENCH"),
        check=_shapes(module, "CHECK"),
        names=names,
        tf32=bool(getattr(module, "TF32", False)),
        tolerance=_tolerance(getattr(module, "TOLERANCE", None)),
        domains=_domains(getattr(module, "DOMAIN", {}), names),
    )


def broken(path: Path, what: str, error: BaseException) -> UsageError:
    line = line_in(path, error)
    where = f"{path.name}, line {line}," if line else path.name
    return UsageError(f"{where} {what}: {summary(error)[:600]}. Mend the task and run again.")


def _parameter_names(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # A built-in, such as `reference = torch.relu`.
        return []
    return [each.name for each in parameters if each.kind < inspect.Parameter.VAR_POSITIONAL]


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


def _tolerance(declared: Any) -> Tolerance | None:
    match declared:
        case None:
            return None
        case {"atol": float(atol) | int(atol), "rtol": float(rtol) | int(rtol)}:
            return Tolerance(atol, rtol)
    raise UsageError('TOLERANCE in task.py must look like {"atol": 1e-3, "rtol": 1e-3}.')


def _domains(declared: Any, names: list[str]) -> dict[str, Domain]:
    form = 'DOMAIN in task.py must map parameters of `reference` to (low, high) or "fixed"'
    if not isinstance(declared, dict):
        raise UsageError(f"{form}.")
    domains: dict[str, Domain] = {}
    for name, domain in declared.items():
        match domain:
            case "fixed" if name in names:
                domains[name] = "fixed"
            case (float() | int() | None as low, float() | int() | None as high) if name in names:
                domains[name] = (
                    -math.inf if low is None else low,
                    math.inf if high is None else high,
                )
            case _:
                raise UsageError(f"{form}, but it maps {name!r} to {domain!r}.")
    return domains
