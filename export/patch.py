"""The winner as a patch against the user's own file, with notes on what the judge has not seen."""

import ast
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass

from flopsmith.export.diff import diff
from flopsmith.export.fast_paths import GuardedFile, add_fast_paths
from flopsmith.export.guards import PatchPlan
from flopsmith.export.merge import comments_in, merge
from flopsmith.export.outcome import patched_file
from flopsmith.export.saved import Saved
from flopsmith.formats.registry import format_of
from flopsmith.formats.task import TaskSources
from flopsmith.protocol.export import PatchGradients
from flopsmith.protocol.failures import Note
from flopsmith.pysource.parsing import is_kernel
from flopsmith.pysource.renaming import rename_globals, unused_name
from flopsmith.pysource.statements import (
    File,
    Statement,
    end_of_imports,
    indented_like,
    meanings,
    names_bound,
    names_imported,
    reached,
    text_of,
)

_ANSWER = "ModelNew"


@dataclass(frozen=True)
class Patch:
    data: bytes
    """Empty if the winner's code is the user's."""
    notes: list[Note]
    patched: str
    """The file's new text, without a TritonBench file's tests."""
    gradients: dict[str, PatchGradients]
    has_guard: bool
    runs_winner: bool
    """False if the winner is added beside the judged functions, which stay as they are."""


def make_patch(
    task: TaskSources,
    winner: str,
    functions: Set[str],
    entered: Iterable[str] | None = None,
    plan: PatchPlan | None = None,
) -> Patch:
    """`functions` are those that the judge called, such as `run` or `Norm.apply`.

    `entered` has the functions and methods that those calls ran, if that is known.
    """
    origin, plan = task.origin, plan or PatchPlan()
    data = origin.data if origin else task.start.encode()
    format, tests = format_of(task), origin.tests if origin else ""
    saved = Saved(data)
    tests = saved.text[saved.text.rindex(tests.strip()) :] if tests.strip() else ""
    file = saved.text.removesuffix(tests)
    # A KernelBench problem stays as it is, and the answer is made from a copy of it.
    before = task.start if format.answer_is_added else file
    defined, notes = names_bound(File.of(winner).body), []
    missing = {function for function in functions if function.partition(".")[0] not in defined}
    if missing:
        entry = _ANSWER if _ANSWER in defined and "run" not in defined else "run"
        functions = functions - missing | {entry}
        text = f"The winner is `{entry}`, which the patch adds beside `{min(missing)}`."
        notes.append(Note("added_beside", text))
    entries, is_library = {name.partition(".")[0] for name in functions}, format.has_callers

    def merge_and_guard(keeps_all: bool) -> tuple[str, GuardedFile]:
        merged = merge(before, winner, entries, is_library, keeps_all, tests)
        return merged, add_fast_paths(before, merged, functions, plan, is_library)

    merged, guarded = merge_and_guard(keeps_all=is_library)
    if guarded.has_guard and not is_library:  # The original code stays, and needs its kernels.
        merged, guarded = merge_and_guard(keeps_all=True)
    notes += _notes(before, merged, guarded, entries, entered)
    after = _with_answer(file, guarded.text) if format.answer_is_added else guarded.text
    edited = saved.edited(after + tests)
    # With no guard, as in a `custom_op`, whose backward is apart from it, the winner always runs.
    gradients: dict[str, PatchGradients] = {
        name: "winner" if whose == "original" and not (guarded.has_guard or missing) else whose
        for name, whose in plan.gradients.items()
    }
    data, patched = diff(patched_file(task), data, edited), Saved(edited).text.removesuffix(tests)
    return Patch(data, notes, patched, gradients, guarded.has_guard, runs_winner=not missing)


def _with_answer(problem: str, winner: str) -> str:
    """A KernelBench file with `ModelNew` added below the problem, which stays as it is."""
    defined = names_bound(File.of(problem).body)
    earlier = {_ANSWER: unused_name("EarlierAnswer", defined)} if _ANSWER in defined else {}
    old = File.of(rename_globals(problem, earlier))
    answer = reached(File.of(indented_like(problem, winner)).body, [_ANSWER])
    body, known, imported = list(old.body), meanings(old.body), names_imported(old.body)
    added = [statement for statement in answer if statement.meaning not in known]
    # What the problem has too is shared, unless it builds on something that the winner changed.
    while more := [s for s in answer if s not in added and s.uses & _rebound(added, imported)]:
        added += more
    taken, clashes = names_bound([*body, *answer]), _rebound(added, imported) & names_bound(body)
    names = {name: unused_name(f"{name}_new", taken) for name in sorted(clashes)}
    added = [Statement(rename_globals(s.text, names)) for s in answer if s in added]
    imports = [Statement(s.text.lstrip("\n")) for s in added if s.is_import]
    code = text_of(statement for statement in added if not statement.is_import).lstrip("\n")
    first, top, end = body[0].is_docstring, end_of_imports(body), len(body) - body[-1].is_main_block
    body[end:end] = [Statement(f"\n\n{code}")]
    body[top:top] = [statement for statement in imports if not statement.is_future_import]
    body[first:first] = [statement for statement in imports if statement.is_future_import]
    return File(old.header, body, old.footer).text


def _rebound(added: list[Statement], imported: dict[str, str]) -> set[str]:
    """The names that these bind, but for imports that mean the same in the problem."""
    return {
        name
        for statement in added
        for name in statement.binds
        if name not in imported or statement.imports.get(name) != imported[name]
    }


def _notes(
    before: str, merged: str, guarded: GuardedFile, entries: Set[str], entered: Iterable[str] | None
) -> Iterator[Note]:
    """What to know before applying the patch. `guarded` is the patched file, made from `merged`."""
    old, new = File.of(before).body, File.of(merged).body
    known, judged = meanings(old), reached(new, entries)
    changed = [s for s in new if s.meaning not in known and not (s.is_import or s.is_docstring)]
    unjudged = [_label(statement) for statement in changed if statement not in judged]
    earlier, later = _functions(old), _functions(new)
    if entered is not None:
        ran = _functions_run(new, entered, entries)
        unjudged += [
            name
            for name, node in _functions(s for s in changed if s in judged).items()
            if name not in ran
            if name not in earlier or ast.dump(earlier[name]) != ast.dump(node)
        ]
    unreached = "which the judged calls never reach."
    if left_out := _listed(guarded.left_out):
        text = f"The patch leaves out the winner's changes to {left_out}, {unreached}"
        yield Note("left_out_changes", text)
    if unjudged := [name for name in unjudged if name.rpartition(".")[2] not in guarded.left_out]:
        yield Note("unjudged_changes", f"The patch changes {_listed(unjudged)}, {unreached}")
    used = {statement.name for statement in reached(old, entries) if statement.name}
    if (unused := _listed(used & names_bound(new) - names_bound(judged))) and not guarded.has_guard:
        text = f"The judged code no longer uses {unused}, which the patch leaves in place."
        yield Note("unused_code", text)
    for name in sorted(entries & earlier.keys() & later.keys()):
        if (signature := ast.unparse(later[name].args)) != ast.unparse(earlier[name].args):
            text = f"The winner needs another signature: `{name}({signature})`."
            yield Note("new_signature", text)
    if lost := len(set(comments_in(before)) - set(comments_in(guarded.text))):
        text = f"The patch removes {lost} of your comments, with the code that they described."
        yield Note("lost_comments", text)


def _functions_run(body: list[Statement], entered: Iterable[str], entries: Set[str]) -> set[str]:
    """The functions that ran as Python, and the kernels that those or the judge launched."""
    ran = {name.partition(".<locals>")[0] for name in entered}
    nodes = (
        node for name, tree in _functions(body).items() if name in ran for node in ast.walk(tree)
    )
    named = {node.id for node in nodes if isinstance(node, ast.Name)}
    return ran | names_bound(reached([s for s in body if is_kernel(s.node)], named | entries))


def _functions(body: Iterable[Statement]) -> dict[str, ast.FunctionDef]:
    """Functions and methods, by their qualified names."""
    found = {}
    for node in (statement.node for statement in body):
        if isinstance(node, ast.FunctionDef):
            found[node.name] = node
        elif isinstance(node, ast.ClassDef):
            methods = (member for member in node.body if isinstance(member, ast.FunctionDef))
            found |= {f"{node.name}.{method.name}": method for method in methods}
    return found


def _label(statement: Statement) -> str:
    if statement.is_main_block:
        return "__main__"
    return min(statement.binds, default=ast.unparse(statement.tree).partition("\n")[0][:40])


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(set(names)))
