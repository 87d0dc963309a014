"""The guard on a module's and its arguments' objects, from what the recorder saw them hold."""

import ast
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from flopsmith.protocol.domain import State
from flopsmith.worker.referee.oracle import OriginalFailed, expect
from flopsmith.worker.runtime.backward import with_options
from flopsmith.worker.runtime.call_objects import objects_of, stands_for_an_object
from flopsmith.worker.task import Task
from flopsmith.worker.variations.call import Size, VariedCall


def states_of(
    task: Task, function: str, recorded: list[VariedCall], passed: list[VariedCall]
) -> Iterator[State]:
    """Admits what any recorded call had, and any value of a number that `passed` calls varied."""
    calls = [call for call in recorded if "objects" in call.described]
    seen = [objects_of(call.described["objects"])["facts"] for call in calls]
    checked = calls + [call for call in passed if "objects" in call.described]
    # A layer's index counts as varied only where there was a cache to look it up in.
    groups = [
        _module_numbers(task, [call for call in checked if _objects_passed(call) == names])
        for names in set(map(_objects_passed, calls))
    ]
    by_root: dict[str, dict[str, list[Any]]] = defaultdict(dict)
    for path in dict.fromkeys(path for facts in seen for path in facts):
        root, parent = path.partition(".")[0], path.rpartition(".")[0]
        if " is " in path:
            if all(path in facts for facts in seen):
                by_root[root][path] = [True]
            continue
        found = [value for facts in seen for value in facts.get(path, ())]
        if any(path not in facts and any(facts.get(parent, ())) for facts in seen):
            found += [None] * (not path.endswith("*"))
        if not parent:
            found += [None] * any(_given(call, root) is None for call in (*recorded, *passed))
        if "number" in found and len(numbers := _numbers_at(path, checked)) == 1:
            found = [*numbers, *(kind for kind in found if kind != "number")]
        held = [group[path] for group in groups if path in group]
        found += sorted(number for values in held for numbers in values for number in numbers)
        if min(map(len, held), default=0) < 2:
            by_root[root][path] = list(dict.fromkeys(found))
    return (State(function, root, facts) for root, facts in by_root.items())


def _given(call: VariedCall, name: str) -> Any:
    return (call.described["args"] | call.described["kwargs"]).get(name)


def _numbers_at(path: str, calls: list[VariedCall]) -> set[float]:
    leaves = (
        call.size_of(leaf) if isinstance(leaf, Size) else leaf
        for call in calls
        for name, leaf in call.described["kwargs"].items()
        if fnmatchcase(name, path)
    )
    return {leaf for leaf in leaves if type(leaf) in (int, float)}


def _objects_passed(call: VariedCall) -> frozenset[str]:
    given = call.described["args"] | call.described["kwargs"]
    return frozenset(name for name, value in given.items() if stands_for_an_object(value))


def _module_numbers(task: Task, calls: list[VariedCall]) -> dict[str, set[tuple[float, ...]]]:
    """By path, the numbers that the modules of these calls hold."""
    by_settings = {}
    for call in calls:
        leaves = (leaf for path, leaf in call.leaves.items() if path[0] == "init")
        settings = [call.size_of(leaf) if isinstance(leaf, Size) else leaf for leaf in leaves]
        by_settings[repr(settings), call.described["objects"]] = call
    values = defaultdict(set)
    for call in (call for call in by_settings.values() if "init" in call.described):
        alone = {key: call.described[key] for key in ("function", "init", "objects")}
        built = replace(call, described=alone | {"args": {}, "kwargs": {}, "weights": {}}).made(0)
        with suppress(OriginalFailed):
            text = expect(task, with_options(built, numbers_only=True), own_error=False).structure
            for path, numbers in json.loads(ast.literal_eval(text)).items():
                values[path].add(tuple(numbers))
    return values
