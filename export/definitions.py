"""Gives a rewritten function or class the signature, docstring and methods that the user wrote."""

import libcst as cst
from libcst import matchers

from flopsmith.export.renaming import rename_parameters
from flopsmith.export.statements import Statement

_Definition = cst.FunctionDef | cst.ClassDef
DOCSTRING = matchers.SimpleStatementLine(
    [matchers.Expr(matchers.SimpleString() | matchers.ConcatenatedString())]
)


def like_the_original(old: Statement, new: Statement, is_public: bool) -> Statement:
    """`is_public` says that the user's other code calls it."""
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
    def statement(node: cst.BaseStatement) -> Statement:
        return Statement(cst.Module([]).code_for_node(node))

    earlier = {statement(each).binds: each for each in old if statement(each).binds}
    members = []
    for member in new:
        twin = earlier.get(statement(member).binds)
        if twin and statement(twin).meaning == statement(member).meaning:
            member = twin
        elif isinstance(twin, _Definition) and isinstance(member, _Definition):
            member = _restored(twin, member, is_public)
        members.append(member)
    present = {name for each in new for name in statement(each).binds}
    return members + [e for e in old if statement(e).binds and not statement(e).binds & present]


def _with_signature(old: cst.FunctionDef, new: cst.FunctionDef) -> cst.FunctionDef:
    """A default that the winner set stays, because the judged calls may have relied on it."""
    before, after = _parameters(old), _parameters(new)
    if len(before) != len(after) or [e.star for e in before] != [e.star for e in after]:
        return new
    pairs = list(zip(before, after, strict=True))
    renames = {b.name.value: a.name.value for a, b in pairs if a.name.value != b.name.value}
    mentioned = {
        cst.ensure_type(each, cst.Name).value for each in matchers.findall(new, matchers.Name())
    }
    if mentioned & set(renames.values()):
        return new
    parameters = old.params
    for mine, theirs in pairs:
        if theirs.default and mine.default and not theirs.default.deep_equals(mine.default):
            twin = next(
                each
                for each in _parameters(old.with_changes(params=parameters))
                if each.name.value == mine.name.value
            )
            parameters = parameters.with_deep_changes(twin, default=theirs.default)
    return rename_parameters(new, renames).with_changes(
        params=parameters,
        returns=old.returns,
        whitespace_before_params=old.whitespace_before_params,
    )


def _parameters(function: cst.FunctionDef) -> list[cst.Param]:
    return [each for each in function.params.children if isinstance(each, cst.Param)]
