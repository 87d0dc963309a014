"""Carries the winner's changes into the user's file, and puts back what a rewrite dropped.

A model that writes a whole file again loses functions, comments and annotations. This undoes such
losses. Which of the winner's real changes a call may see is for `fast_paths.py` to decide.
"""

import ast
import difflib
import io
import tokenize
from collections.abc import Set
from dataclasses import dataclass, field

import libcst as cst
from libcst import matchers

from flopsmith.pysource.parsing import parse_python
from flopsmith.pysource.renaming import rename_parameters
from flopsmith.pysource.statements import (
    File,
    Statement,
    end_of_imports,
    indented_like,
    meanings,
    names_bound,
    names_imported,
    names_used,
    reached,
)

DOCSTRING = matchers.SimpleStatementLine(
    [matchers.Expr(matchers.SimpleString() | matchers.ConcatenatedString())]
)
_Definition = cst.FunctionDef | cst.ClassDef
_ALIKE = 0.6
"""How similar two lines of code must be for a comment to pass from one to the other."""
_LAYOUT = (tokenize.NL, tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)


def merge(
    start: str, winner: str, entries: Set[str], is_library: bool, keeps_all: bool, tests: str = ""
) -> str:
    """The winner in the user's text. `entries` are the judged names.

    Unless it `keeps_all`, a kernel or helper that the winner dropped goes if nothing uses it.
    """
    old, new = File.of(start), File.of(indented_like(start, winner))
    replaced = _replaced_by(new.body, old.body)
    dropped = [statement for statement in old.body if statement not in replaced.values()]
    dropped = _restorable(dropped, new.body, entries)
    if not keeps_all:
        machinery = meanings(reached(old.body, entries))
        others = [statement for statement in dropped if statement.meaning not in machinery]
        used = reached(dropped, names_used([*others, *new.body, *File.of(tests).body]))
        dropped = [statement for statement in dropped if statement in (*others, *used)]
    body, places = [], {}
    for statement in new.body:
        own = replaced.get(statement)
        body.append(_rewritten(own, statement, entries, is_library) if own else statement)
        places[own or statement] = body[-1]
    for statement in dropped:
        body.insert(_place_for(statement, old.body, places, body), statement)
        places[statement] = statement
    header = old.header + _new_comments(new.header, start)
    return File(header, body, old.footer + _new_comments(new.footer, start)).text


def _replaced_by(new: list[Statement], old: list[Statement]) -> dict[Statement, Statement]:
    """For each new statement, the old one whose place it takes: its equal, or one of its role."""
    replaced: dict[Statement, Statement] = {}
    for key in (lambda statement: statement.meaning, _role):
        for statement in (s for s in new if s not in replaced and key(s)):
            alike = (own for own in old if key(own) == key(statement))
            if free := next((own for own in alike if own not in replaced.values()), None):
                replaced[statement] = free
    return replaced


def _role(statement: Statement) -> object:
    if statement.is_docstring or statement.is_main_block:
        return "docstring" if statement.is_docstring else "main"
    return statement.binds


def _rewritten(old: Statement, new: Statement, entries: Set[str], is_library: bool) -> Statement:
    """What the patched file has where the winner has `new` for the user's `old`."""
    if old.meaning == new.meaning or (is_library and old.is_docstring):
        return old
    is_test = old.is_main_block or (old.name or "").startswith(("test_", "Test"))
    if (is_test and old.name not in entries) or _is_stub(new.node):
        return old
    new = like_the_original(old, new, is_public=old.name in entries)
    return Statement(_with_comments_of(old.text, new.text))


def _is_stub(node: ast.stmt) -> bool:
    """Whether a function has shrunk to `pass` or `...`, and so was dropped and not changed."""
    return isinstance(node, ast.FunctionDef) and all(
        isinstance(line, ast.Pass)
        or (isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant))
        for line in node.body
    )


def _restorable(
    dropped: list[Statement], new: list[Statement], entries: Set[str]
) -> list[Statement]:
    """What can come back without changing the code that was judged."""
    judged = names_bound(reached(new, entries)) - names_imported(new).keys()
    restored = (
        _without_names(statement, names_bound(new)) if statement.is_import else statement
        for statement in dropped
        if statement.is_import or not statement.defines & judged
    )
    return list(filter(None, restored))


def _without_names(statement: Statement, names: set[str]) -> Statement | None:
    """The import without these names. None if that leaves nothing."""
    if not statement.binds & names:
        return statement
    tree = parse_python(statement.text)
    for node in tree.body:
        assert isinstance(node, ast.Import | ast.ImportFrom)
        node.names = [alias for alias in node.names if (alias.asname or alias.name) not in names]
    tree.body = [node for node in tree.body if getattr(node, "names", None)]
    if not tree.body:
        return None
    return Statement(_with_comments_of(statement.text, ast.unparse(tree) + "\n"))


def _place_for(
    statement: Statement,
    old: list[Statement],
    places: dict[Statement, Statement],
    body: list[Statement],
) -> int:
    """Where a dropped statement goes: beside its old neighbours, and below all that it needs."""
    if statement.is_docstring and statement is old[0]:
        return 0
    top = int(bool(body) and body[0].is_docstring)
    if statement.is_future_import:
        return top
    if statement not in old:  # It is what is left of an import.
        return end_of_imports(body)
    index = old.index(statement)
    above = [places[neighbour] for neighbour in old[:index] if neighbour in places]
    if statement.is_import:
        return max(top, body.index(above[-1]) + 1 if above else 0)
    below = [body.index(places[neighbour]) for neighbour in old[index + 1 :] if neighbour in places]
    needs = [s for s in reached(body, statement.uses) if s in above or not statement.name]
    return max([*(below[:1] or [len(body)]), *(body.index(needed) + 1 for needed in needs)])


# ---- Signatures, docstrings and methods ----


def like_the_original(old: Statement, new: Statement, is_public: bool) -> Statement:
    """`new` with `old`'s docstring and dropped methods, and its signature if others call it."""
    before, module = cst.parse_module(old.text).body[0], cst.parse_module(new.text)
    after = module.body[0]
    if isinstance(before, _Definition) and isinstance(after, _Definition):
        return Statement(module.with_changes(body=[_restored(before, after, is_public)]).code)
    return new


def _restored(old: _Definition, new: _Definition, is_public: bool) -> _Definition:
    if isinstance(old, cst.FunctionDef) and isinstance(new, cst.FunctionDef) and is_public:
        new = _with_signature(old, new)
    if not isinstance(old.body, cst.IndentedBlock) or not isinstance(new.body, cst.IndentedBlock):
        return new
    body = list(new.body.body)
    if isinstance(old, cst.ClassDef):
        body = _with_members(list(old.body.body), body, is_public)
    if matchers.matches(old.body.body[0], DOCSTRING):
        has_own = matchers.matches(body[0], DOCSTRING)
        body = body if has_own and not is_public else [old.body.body[0], *body[has_own:]]
    return new.with_changes(body=new.body.with_changes(body=body))


def _with_members(
    old: list[cst.BaseStatement], new: list[cst.BaseStatement], is_public: bool
) -> list[cst.BaseStatement]:
    read = {node: Statement(cst.Module([]).code_for_node(node)) for node in (*old, *new)}
    named = [node for node in old if read[node].binds]
    earlier = {read[node].binds: node for node in named}
    members = []
    for member in new:
        own = earlier.get(read[member].binds)
        if own and read[own].meaning == read[member].meaning:
            member = own
        elif isinstance(own, _Definition) and isinstance(member, _Definition):
            member = _restored(own, member, is_public)
        members.append(member)
    present = names_bound(read[node] for node in new)
    return members + [node for node in named if not read[node].binds & present]


def _with_signature(old: cst.FunctionDef, new: cst.FunctionDef) -> cst.FunctionDef:
    """`new` with `old`'s parameters. Its own defaults stay, as judged calls may rely on them."""
    before, after = _parameters(old.params), _parameters(new.params)
    if [parameter.star for parameter in before] != [parameter.star for parameter in after]:
        return new
    pairs = list(zip(before, after, strict=True))
    renames = {b.name.value: a.name.value for a, b in pairs if a.name.value != b.name.value}
    if any(matchers.findall(new, matchers.Name(name)) for name in renames.values()):
        return new
    parameters = old.params
    for at, (own, theirs) in enumerate(pairs):
        if theirs.default and own.default and not theirs.default.deep_equals(own.default):
            changed = _parameters(parameters)[at]
            parameters = parameters.with_deep_changes(changed, default=theirs.default)
    return rename_parameters(new, renames).with_changes(
        params=parameters,
        returns=old.returns,
        whitespace_before_params=old.whitespace_before_params,
    )


def _parameters(signature: cst.Parameters) -> list[cst.Param]:
    return [child for child in signature.children if isinstance(child, cst.Param)]


# ---- Comments ----


@dataclass
class _CodeLine:
    """A line of code and its comments. Rows that a string or a backslash ties together are one."""

    first: int
    last: int
    code: str = ""
    above: list[str] = field(default_factory=list)
    beside: str = ""


def comments_in(source: str) -> list[str]:
    return [token.string.rstrip() for token in _tokens(source) if token.type == tokenize.COMMENT]


def _new_comments(lines: str, start: str) -> str:
    known = comments_in(start)
    return "".join(f"{comment}\n" for comment in comments_in(lines) if comment not in known)


def _with_comments_of(old: str, new: str) -> str:
    """Puts each comment of `old` at the line of `new` that is most like its own, if any is."""
    before, after = _code_lines(old), _code_lines(new)
    rows = [f"{row}\n" for row in new.removesuffix("\n").split("\n")]
    leads, present = [""] * len(rows), set(comments_in(new))
    for own, theirs in _pairs(before, after):
        # Code that changed and has a new comment was described anew on purpose.
        is_same = own.code == theirs.code
        above = [comment for comment in own.above if comment not in present]
        above = above if is_same or set(theirs.above) <= set(own.above) else []
        if own.beside and own.beside not in present:
            if not theirs.beside:
                theirs.beside = own.beside
                rows[theirs.last] = f"{rows[theirs.last].rstrip()}  {own.beside}\n"
            elif is_same or theirs.beside not in present:
                above.append(own.beside)
        row = rows[theirs.first]
        indent = row[: len(row) - len(row.lstrip())]
        leads[theirs.first] += "".join(f"{indent}{comment}\n" for comment in above)
    rows = [lead + row for lead, row in zip(leads, rows, strict=True)]
    closing = old.split("\n")[before[-1].last + 1 :]
    return "".join(rows + [f"{row}\n" for row in closing if row.strip() not in {"", *present}])


def _tokens(source: str) -> list[tokenize.TokenInfo]:
    return list(tokenize.generate_tokens(io.StringIO(source).readline))


def _code_lines(source: str) -> list[_CodeLine]:
    lines: list[_CodeLine] = []
    above: list[str] = []
    is_open = False
    for token in _tokens(source):
        if token.type in _LAYOUT:
            is_open = False
        elif token.type != tokenize.COMMENT:
            if not is_open:
                lines.append(_CodeLine(token.start[0] - 1, 0, above=above))
                above, is_open = [], True
            lines[-1].code += token.string
            lines[-1].last = token.end[0] - 1
        elif is_open:
            lines[-1].beside = token.string.rstrip()
        else:
            above.append(token.string.rstrip())
    return lines


def _pairs(before: list[_CodeLine], after: list[_CodeLine]) -> list[tuple[_CodeLine, _CodeLine]]:
    """Old lines, each with the new one that its comments go to."""
    old_code, new_code = ([line.code for line in lines] for lines in (before, after))
    matcher = difflib.SequenceMatcher(None, old_code, new_code, autojunk=False)
    pairs: list[tuple[_CodeLine, _CodeLine]] = []
    for kind, start, stop, new_start, new_stop in matcher.get_opcodes():
        old, new = before[start:stop], after[new_start:new_stop]
        if kind == "equal" or len(old) == len(new) == 1:
            pairs += zip(old, new, strict=True)
            continue
        for line in (line for line in old if line.above or line.beside):
            moved = (other for other in after if other.code == line.code)
            if found := _most_like(line, new) or next(moved, None):
                pairs.append((line, found))
            elif line is before[0]:
                pairs.append((_CodeLine(0, 0, after[0].code, line.above), after[0]))
    return pairs


def _most_like(line: _CodeLine, others: list[_CodeLine]) -> _CodeLine | None:
    """The most similar of `others`, or else one that `line` was joined with or split into."""
    by_code = {other.code: other for other in reversed(others)}
    if found := difflib.get_close_matches(line.code, by_code, 1, _ALIKE):
        return by_code[found[0]]
    part = line.code.strip("(),")
    return next((o for o in others if part in o.code or line.code.startswith(o.code)), None)
