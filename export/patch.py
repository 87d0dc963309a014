"""The winner as a patch against the user's own file."""

from collections.abc import Set
from dataclasses import dataclass

from flopsmith.export.answer import with_answer
from flopsmith.export.diff import diff
from flopsmith.export.guards import Plan, Whose
from flopsmith.export.keeping import Kept, keep_original
from flopsmith.export.merge import merge
from flopsmith.export.review import review
from flopsmith.export.saved import Saved
from flopsmith.export.statements import File, bound_by
from flopsmith.formats.task import TaskSources

_BUILT_IN_FILE = "kernel.py"


@dataclass(frozen=True)
class Patch:
    target: str
    data: bytes
    """Empty if the winner's code is the user's."""
    notes: list[str]
    patched: str
    """The file's new text, without a TritonBench file's tests."""
    gradients: dict[str, Whose]
    has_guard: bool
    serves: bool
    """False if the winner is added beside the judged functions, which stay as they are."""


def patched_file(task: TaskSources) -> str:
    return task.origin.path if task.origin else _BUILT_IN_FILE


def make_patch(
    task: TaskSources,
    winner: str,
    functions: Set[str],
    ran: Set[str] | None = None,
    plan: Plan | None = None,
) -> Patch:
    """`functions` are those that the judge called, such as `run` or `Norm.apply`."""
    origin, plan = task.origin, plan or Plan()
    data = origin.data if origin else task.start.encode()
    kind, tests = (origin.format, origin.tests) if origin else ("folder", "")
    saved = Saved(data)
    tests = saved.text[saved.text.rindex(tests.strip()) :] if tests.strip() else ""
    file = saved.text.removesuffix(tests)
    # A KernelBench problem stays as it is, and the answer is made from a copy of it.
    before = task.start if kind == "kernelbench" else file
    defined, notes = bound_by(File.of(winner).body), []
    missing = {function for function in functions if function.partition(".")[0] not in defined}
    if missing:
        stand_in = "ModelNew" if "ModelNew" in defined and "run" not in defined else "run"
        functions = functions - missing | {stand_in}
        notes.append(f"The winner is `{stand_in}`, which the patch adds beside `{min(missing)}`.")
    entries, is_library = {name.partition(".")[0] for name in functions}, kind == "function"

    def with_original(keeps_all: bool) -> tuple[str, Kept]:
        merged = merge(before, winner, entries, is_library, keeps_all, tests)
        return merged, keep_original(before, merged, functions, plan, is_library)

    merged, kept = with_original(keeps_all=is_library)
    if kept.has_guard and not is_library:
        merged, kept = with_original(keeps_all=True)
    notes += review(before, merged, kept, entries, ran)
    after = with_answer(file, kept.text) if kind == "kernelbench" else kept.text
    target, edited = patched_file(task), saved.edited(after + tests)
    patched = Saved(edited).text.removesuffix(tests)
    # With no guard, as in a `custom_op`, whose backward is apart from it, the winner always runs.
    gradients: dict[str, Whose] = {
        name: "winner" if whose == "original" and not (kept.has_guard or missing) else whose
        for name, whose in plan.gradients.items()
    }
    return Patch(
        target,
        diff(target, data, edited),
        notes,
        patched,
        gradients,
        kept.has_guard,
        serves=not missing,
    )
