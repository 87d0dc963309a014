"""The shapes on both sides of each size at which a candidate's host code changes its mind."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from flopsmith.protocol.failures import Note
from flopsmith.protocol.referee import shape_text
from flopsmith.worker.referee.inputs import Case, volume
from flopsmith.worker.referee.open_task import OpenTask
from flopsmith.worker.task import Shape, is_rare

_MOST_SHAPES = 24
_INTERPRETED_SECONDS = 5.0
"""For one call at each."""


class _Limit(NamedTuple):
    most: int
    """The last value on the lower side."""
    counts_elements: bool


def boundary_cases(task: OpenTask, source: str) -> tuple[list[Case], list[Note]]:
    """Those between two timed shapes and some inside each range, and a note on any left out."""
    cases: list[Case] = []
    missed, spent = [], 0.0
    for shape, seconds, where in _wanted(task, source):
        spent += seconds
        is_affordable = task.device == "cuda" or spent < _INTERPRETED_SECONDS
        if not is_affordable or len(cases) >= _MOST_SHAPES:
            missed.append(where)
        elif case := task.case_at(shape):
            cases.append(case)
    text = f"Calls beside the sizes that it tests for, at {', '.join(missed)}: they take too long."
    return cases, [Note("slow_shapes", text)] * bool(missed)


def boundary_shapes(task: OpenTask, source: str) -> list[Shape]:
    """Those that `boundary_cases` will try first, found with no call."""
    return [shape for shape, _, _ in _wanted(task, source)[:_MOST_SHAPES]]


def _wanted(task: OpenTask, source: str) -> list[tuple[Shape, float, str]]:
    """Each with the seconds that a call should take, the quickest first, and with its label."""
    wanted: dict[str, tuple[Shape, float, str]] = {}
    for limit in _limits(source) if len(task.benches) > 1 else ():
        for base, axis in _bases(task, limit):
            for size in _sides(task, limit, base, axis):
                shape = base.shape | {axis: size}
                seconds = base.seconds * max(size / base.shape[axis], 1)
                wanted.setdefault(repr(shape), (shape, seconds, f"{axis}={size}"))
    for shape in task.inside_ranges:
        seconds = min(case.seconds * volume(shape) / volume(case.shape) for case in task.checks)
        if task.device == "cuda" or seconds < _INTERPRETED_SECONDS / len(task.inside_ranges):
            wanted.setdefault(repr(shape), (shape, seconds, shape_text(shape)))
    return sorted(wanted.values(), key=lambda found: found[1])


def _limits(source: str) -> list[_Limit]:
    """Each comparison with a literal size, outside kernels."""
    found = []
    with suppress(SyntaxError, ValueError, RecursionError):
        for function in ast.walk(ast.parse(source)):
            if isinstance(function, ast.FunctionDef) and not _is_kernel(function):
                found += [limit for node in ast.walk(function) if (limit := _limit(node))]
    return list(dict.fromkeys(found))


def _is_kernel(function: ast.FunctionDef) -> bool:
    return any("jit" in ast.unparse(decorator) for decorator in function.decorator_list)


def _limit(node: ast.AST) -> _Limit | None:
    match node:
        case ast.Compare(left, [ast.LtE() | ast.Gt()], [ast.Constant(value=int(most))]):
            return _Limit(most, "numel" in ast.unparse(left))
        case ast.Compare(left, [ast.Lt() | ast.GtE()], [ast.Constant(value=int(above))]):
            return _Limit(above - 1, "numel" in ast.unparse(left))
    return None


def _bases(task: OpenTask, limit: _Limit) -> Iterator[tuple[Case, str]]:
    """Shapes to resize, with the axis: a small ragged one, and on a GPU the next timed one up."""
    kinds: dict[str, list[Case]] = {}
    for case in task.benches:
        kinds.setdefault(_kind(case.shape), []).append(case)
    for kind, timed in kinds.items():
        for axis in (name for name, value in timed[0].shape.items() if type(value) is int):
            above = [case for case in timed if _measure(task, limit, case, axis) > limit.most]
            if not 0 < len(above) < len(timed) or len({case.shape[axis] for case in timed}) < 2:
                continue
            small = [c for c in task.checks if _kind(c.shape) == kind and not is_rare(c.shape)]
            small = [case for case in small if case.shape.get(axis)]
            if small and task.device == "cuda":
                yield max(small, key=lambda case: case.elements / case.shape[axis]), axis
            elif small:
                yield min(small, key=lambda case: case.seconds / case.shape[axis]), axis
            if task.device == "cuda":
                yield min(above, key=lambda case: case.shape[axis]), axis


def _kind(shape: Shape) -> str:
    words = [value for _, value in sorted(shape.items()) if isinstance(value, str)]
    return repr([*words, bool(shape.get("gradients"))])


def _measure(task: OpenTask, limit: _Limit, case: Case, axis: str) -> int:
    """What the comparison is taken to read."""
    if not limit.counts_elements:
        return int(case.shape.get(axis, 0))
    counts = (trait.value for trait in task.traits_at(case) if trait.kind == "elements")
    return int(next(counts, 0))


def _sides(task: OpenTask, limit: _Limit, base: Case, axis: str) -> list[int]:
    below = limit.most * base.shape[axis] // max(_measure(task, limit, base, axis), 1)
    return [size for size in (below, below + 1) if size > 0]
