"""Carries the winner's changes into the user's file, and leaves the rest as they wrote it."""

import ast
from collections.abc import Set

import libcst as cst

from flopsmith.export.comments import comments_in, with_comments_of
from flopsmith.export.definitions import like_the_original
from flopsmith.export.statements import (
    File,
    Statement,
    bound_by,
    reached,
    used_by,
)
from flopsmith.pysource.parsing import parse_python


def merge(
    start: str, winner: str, entries: Set[str], is_library: bool, keeps_all: bool, tests: str = ""
) -> str:
    """`entries` are the judged names. Other files may import any name from a library.

    Unless it `keeps_all`, a kernel or helper goes if nothing uses it any more.
    """
    old, new = File.of(start), File.of(indented_like(start, winner))
    twins = _twins(old.body, new.body)
    dropped = [each for each in old.body if each not in twins.values()]
    dropped = _worth_keeping(dropped, old, new, entries, keeps_all, tests)
    body, places = [], {}
    for statement in new.body:
        twin = twins.get(statement)
        body.append(_rewritten(twin, statement, entries, is_library) if twin else statement)
        places[twin or statement] = body[-1]
    for statement in dropped:
        body.insert(_place_for(statement, old.body, places, body), statement)
        places[statement] = statement
    text = "".join(each.text for each in body)
    header, footer = (
        mine + _new_comments(theirs, start)
        for mine, theirs in ((old.header, new.header), (old.footer, new.footer))
    )
    return header + text + footer


def indented_like(model: str, source: str) -> str:
    indent = cst.parse_module(model).default_indent
    return cst.parse_module(source).with_changes(default_indent=indent).code


def _twins(old: list[Statement], new: list[Statement]) -> dict[Statement, Statement]:
    """For each new statement, the old one whose place it takes."""
    twins: dict[Statement, Statement] = {}
    for key in (lambda each: each.meaning, _role):
        for statement in (each for each in new if each not in twins and key(each)):
            free = (each for each in old if each not in twins.values())
            if twin := next((each for each in free if key(each) == key(statement)), None):
                twins[statement] = twin
    return twins


def _role(statement: Statement) -> object:
    if statement.is_docstring or statement.is_main_block:
        return "docstring" if statement.is_docstring else "main"
    return statement.binds


def _rewritten(old: Statement, new: Statement, entries: Set[str], is_library: bool) -> Statement:
    if old.meaning == new.meaning or (is_library and old.is_docstring):
        return old
    is_test = old.is_main_block or (old.name or "").startswith(("test_", "Test"))
    if (is_test and old.name not in entries) or _is_stub(new):
        return old
    new = like_the_original(old, new, is_public=old.name in entries)
    return Statement(with_comments_of(old.text, new.text))


def _is_stub(statement: Statement) -> bool:
    """A function that shrank to `pass` or `...` was dropped, not changed."""
    node = statement.tree.body[0]
    return isinstance(node, ast.FunctionDef) and all(
        isinstance(each, ast.Pass)
        or (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))
        for each in node.body
    )


def _worth_keeping(
    dropped: list[Statement], old: File, new: File, entries: Set[str], keeps_all: bool, tests: str
) -> list[Statement]:
    judged = reached(new.body, entries)
    imported = {name: target for each in new.body for name, target in each.imports.items()}
    own = bound_by(judged) - imported.keys()
    kept = []
    for statement in dropped:
        if statement.is_import:
            if rest := _without_names(statement, bound_by(new.body)):
                kept.append(rest)
        # To bring it back would change what was judged.
        elif not (statement.binds | statement.alters) & own:
            kept.append(statement)
    if keeps_all:
        return kept
    machinery = {each.meaning for each in reached(old.body, entries)}
    others = [each for each in kept if each.meaning not in machinery]
    wanted = used_by([*others, *new.body, *File.of(tests).body])
    return [each for each in kept if each in others or each in reached(kept, wanted)]


def _without_names(statement: Statement, names: set[str]) -> Statement | None:
    """An import of only what is not bound already."""
    if not statement.binds & names:
        return statement
    tree = parse_python(statement.text)
    for node in tree.body:
        assert isinstance(node, ast.Import | ast.ImportFrom)
        node.names = [each for each in node.names if (each.asname or each.name) not in names]
    tree.body = [node for node in tree.body if getattr(node, "names", None)]
    if not tree.body:
        return None
    return Statement(with_comments_of(statement.text, ast.unparse(tree) + "\n"))


def _place_for(
    statement: Statement,
    old: list[Statement],
    places: dict[Statement, Statement],
    body: list[Statement],
) -> int:
    """Beside its old neighbours, and below everything that it needs when it runs."""
    if statement.is_docstring and statement is old[0]:
        return 0
    top = int(bool(body) and body[0].is_docstring)
    if "__future__" in "".join(statement.imports.values()):
        return top
    if statement not in old:
        return next((i for i, e in enumerate(body) if i >= top and not e.is_import), len(body))
    index = old.index(statement)
    above = [body.index(places[each]) + 1 for each in old[:index] if each in places]
    if statement.is_import:
        return max([top, *above[-1:]])
    below = [body.index(places[each]) for each in old[index + 1 :] if each in places]
    earlier = {places.get(each) for each in old[:index]}
    needs = [e for e in reached(body, statement.uses) if e in earlier or not statement.name]
    return max([*(below[:1] or [len(body)]), *(body.index(each) + 1 for each in needs)])


def _new_comments(lines: str, start: str) -> str:
    known = comments_in(start)
    return "".join(f"{each}\n" for each in comments_in(lines) if each not in known)
