"""The winner as a patch against the user's own file."""

from collections.abc import Set
from dataclasses import dataclass

from flopsmith.judge.task_sources import TaskSources
from flopsmith.report.export.answer import with_answer
from flopsmith.report.export.diff import diff
from flopsmith.report.export.merge import merge
from flopsmith.report.export.review import review
from flopsmith.report.export.saved import Saved
from flopsmith.report.export.statements import File, bound_by

_BUILT_IN_FILE = "kernel.py"


@dataclass(frozen=True)
class Patch:
    target: str
    data: bytes
    """Empty if the winner's code is the user's."""
    notes: list[str]
    patched: str
    """The file's new text, without a TritonBench file's tests."""


def make_patch(
    task: TaskSources, winner: str, functions: Set[str], ran: Set[str] | None = None
) -> Patch:
    """`functions` are those that the judge called, such as `run` or `Norm.apply`."""
    origin = task.origin
    target, data = (origin.path, origin.data) if origin else (_BUILT_IN_FILE, task.start.encode())
    kind, tests = (origin.format, origin.tests) if origin else ("folder", "")
    saved = Saved(data)
    tests = saved.text[saved.text.rindex(tests.strip()) :] if tests.strip() else ""
    before = saved.text.removesuffix(tests)
    entries = {each.partition(".")[0] for each in functions}
    notes = []
    if missing := entries - bound_by(File.of(winner).body):
        entries = entries - missing | {"run"}
        notes.append(f"The winner is `run`, which the patch adds beside `{min(missing)}`.")
    if kind == "kernelbench":
        after = with_answer(before, winner)
    else:
        after = merge(before, winner, entries, is_library=kind == "function", tests=tests)
    notes += review(before, after, entries, ran)
    return Patch(target, diff(target, data, saved.edited(after + tests)), notes, after)
