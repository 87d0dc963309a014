"""What a reader of a patch should know, because the judge has not seen it."""

import ast
from collections.abc import Iterable, Iterator, Mapping, Set

from flopsmith.export.comments import comments_in
from flopsmith.export.keeping import Kept
from flopsmith.export.statements import File, Statement, bound_by, reached


def review(
    before: str, after: str, kept: Kept, entries: Set[str], ran: Set[str] | None
) -> Iterator[str]:
    """`after` has the winner in the user's text, and `kept` is the patched file made from that.

    `ran` has the functions and methods that the judged calls were seen to enter, if known.
    """
    old, new = File.of(before).body, File.of(after).body
    known = {each.meaning for each in old}
    changed = [e for e in new if e.meaning not in known and not (e.is_import or e.is_docstring)]
    judged = reached(new, entries)
    unjudged = [_label(each) for each in changed if each not in judged]
    earlier, later = _functions(old), _functions(new)
    if ran is not None:
        ran = {name.partition(".<locals>")[0] for name in ran}
        # Kernels are not entered as Python, so they count as run if what launches them did.
        live = [node for name, node in later.items() if name in ran]
        names = {e.id for node in live for e in ast.walk(node) if isinstance(e, ast.Name)}
        kernels = [each for each in new if each.name and each.name in later]
        names |= bound_by(reached([e for e in kernels if _is_kernel(later[str(e.name)])], names))
        unjudged += [
            name
            for name, node in _functions([each for each in changed if each in judged]).items()
            if name not in ran
            and not (_is_kernel(node) and name in names)
            and (name not in earlier or ast.dump(earlier[name]) != ast.dump(node))
        ]
    if kept.left_out:
        yield (
            f"The patch leaves out the winner's changes to {_listed(kept.left_out)}, which the "
            "judged calls never reach."
        )
    if unjudged := [name for name in unjudged if name.rpartition(".")[2] not in kept.left_out]:
        yield f"The patch changes {_listed(unjudged)}, which the judged calls never reach."
    orphans = {e.name for e in reached(old, entries) if e.name} & bound_by(new) - bound_by(judged)
    if orphans and not kept.has_guard:
        yield f"The judged code no longer uses {_listed(orphans)}, which the patch leaves in place."
    for name in sorted(entries & earlier.keys() & later.keys()):
        if (signature := ast.unparse(later[name].args)) != ast.unparse(earlier[name].args):
            yield f"The winner needs another signature: `{name}({signature})`."
    if lost := set(comments_in(before)) - set(comments_in(kept.text)):
        yield f"Comments that go with the code they described: {len(lost)}."


def _functions(body: Iterable[Statement]) -> Mapping[str, ast.FunctionDef]:
    found = {}
    for node in (each.tree.body[0] for each in body):
        if isinstance(node, ast.FunctionDef):
            found[node.name] = node
        elif isinstance(node, ast.ClassDef):
            methods = (each for each in node.body if isinstance(each, ast.FunctionDef))
            found |= {f"{node.name}.{each.name}": each for each in methods}
    return found


def _is_kernel(function: ast.FunctionDef) -> bool:
    return any("jit" in ast.unparse(each) for each in function.decorator_list)


def _label(statement: Statement) -> str:
    if statement.is_main_block:
        return "__main__"
    return min(statement.binds, default=ast.unparse(statement.tree).partition("\n")[0][:40])


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(set(names)))
