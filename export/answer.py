"""Adds `ModelNew` to a KernelBench file, below the problem, which stays as it is."""

from flopsmith.export.merge import indented_like
from flopsmith.export.renaming import rename_globals
from flopsmith.export.statements import File, Statement, bound_by, reached, unused_name

ANSWER = "ModelNew"


def with_answer(problem: str, winner: str) -> str:
    defined = bound_by(File.of(problem).body)
    earlier = {ANSWER: unused_name("EarlierAnswer", defined)} if ANSWER in defined else {}
    old = File.of(rename_globals(problem, earlier))
    answer = reached(File.of(indented_like(problem, winner)).body, [ANSWER])
    kept = list(old.body)
    known = {each.meaning for each in kept}
    imported = {name: target for each in kept for name, target in each.imports.items()}
    added = [each for each in answer if each.meaning not in known]
    # What the problem has too is shared, unless it builds on something that the winner changed.
    while more := [e for e in answer if e not in added and e.uses & _clashes(added, imported)]:
        added += more
    taken = bound_by([*kept, *answer])
    clashes = _clashes(added, imported) & bound_by(kept)
    names = {name: unused_name(f"{name}_new", taken) for name in sorted(clashes)}
    added = [Statement(rename_globals(each.text, names)) for each in answer if each in added]
    imports = [Statement(each.text.lstrip("\n")) for each in added if each.is_import]
    rest = "".join(each.text for each in added if not each.is_import).lstrip("\n")
    top = next((i for i, e in enumerate(kept) if not (e.is_import or e.is_docstring)), len(kept))
    end = len(kept) - kept[-1].is_main_block
    future = [each for each in imports if "__future__" in each.text]
    kept[end:end] = [Statement(f"\n\n{rest}")]
    kept[top:top] = [each for each in imports if each not in future]
    kept[kept[0].is_docstring : kept[0].is_docstring] = future
    return File(old.header, kept, old.footer).text


def _clashes(added: list[Statement], imported: dict[str, str]) -> set[str]:
    """The names that these bind, but for imports that mean the same in the problem."""
    return {
        name
        for each in added
        for name in each.binds
        if name not in imported or each.imports.get(name) != imported[name]
    }
