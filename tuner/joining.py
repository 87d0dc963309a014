"""Joins kernels into one file that chooses among them by shape, and takes such a file apart.

The choice is an `if` chain inside the function that is called, around only the statements that
differ. What the kernels define alike stays once, and the rest gets a numbered name.
"""

import ast
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import libcst as cst

from flopsmith.profiler.roofline import Setup
from flopsmith.protocol.referee import BenchWorkload, Trait
from flopsmith.pysource import syntax
from flopsmith.pysource.protected import violation
from flopsmith.pysource.renaming import rename_globals, rename_parameters
from flopsmith.pysource.statements import (
    File,
    Statement,
    end_of_imports,
    meanings,
    names_bound,
    names_used,
    reached,
)
from flopsmith.tuner.dispatch import Branch, Plan, Test

MARK = "# By shape: each branch was the fastest at the sizes that were timed."

_EXPRESSIONS = {
    "rows": "{}.shape[0]",
    "columns": "{}.shape[-1]",
    "elements": "{}.numel()",
    "dtype": "{}.dtype",
    "value": "{}",
}
_Body = list[cst.BaseStatement]


class CannotJoin(Exception):
    """Says why these kernels do not go into one file."""


class _Entry:
    """The function or method in a file that gets a call's arguments."""

    def __init__(self, source: str, function: str) -> None:
        self.module = cst.parse_module(source)
        body = self.module.body
        named = {n.name.value: n for n in body if isinstance(n, cst.FunctionDef | cst.ClassDef)}
        head, _, method = function.partition(".")
        owner = named.get(head) or named.get("run") or named.get("ModelNew")
        members = owner.body.body if isinstance(owner, cst.ClassDef) else [owner]
        methods = {m.name.value: m for m in members if isinstance(m, cst.FunctionDef)}
        is_method = isinstance(owner, cst.ClassDef)
        found = methods.get(method, methods.get("forward")) if is_method else owner
        if not (owner and isinstance(found, cst.FunctionDef)) or _is_kernel(found):
            raise CannotJoin(f"`{function}` is no Python function of the file")
        self.name: str = owner.name.value
        self.function = found
        self.parameters = [parameter.name.value for parameter in syntax.parameters(found)]
        self._skipped = is_method and "setup_context" not in methods  # For `self` or `ctx`.

    @property
    def body(self) -> _Body:
        if not isinstance(self.function.body, cst.IndentedBlock):
            return [cst.SimpleStatementLine(self.function.body.body)]  # type: ignore[arg-type]
        return list(self.function.body.body)

    def with_body(self, body: _Body) -> str:
        block = self.function.body
        block = block if isinstance(block, cst.IndentedBlock) else cst.IndentedBlock([])
        changed = self.function.with_changes(body=block.with_changes(body=body))
        return self.with_function(changed)

    def with_function(self, function: cst.FunctionDef) -> str:
        return cst.ensure_type(self.module.deep_replace(self.function, function), cst.Module).code

    def expression(self, trait: Trait) -> str | None:
        names, argument = self.parameters[self._skipped :], trait.argument
        name = dict(enumerate(names)).get(argument) if isinstance(argument, int) else argument
        return _EXPRESSIONS[trait.kind].format(name) if name in names else None

    def condition(self, tests: Sequence[Test]) -> str:
        def text(trait: Trait) -> str:
            if (left := self.expression(trait)) is None:
                raise CannotJoin(f"`{self.name}` has no parameter for argument {trait.argument}")
            if trait.kind == "dtype":
                return f"{left} == torch.{trait.value}"
            operator = {int: "<=", bool: "is"}.get(type(trait.value), "==")
            return f"{left} {operator} {trait.value!r}"

        return " and ".join(text(test.trait) for test in tests)


def join(setup: Setup, plan: Plan) -> str:
    """One file that runs each branch's kernel. Their sources have no such choice of their own."""
    joined = base = next(iter(plan.values()))[-1].source
    for function, branches in plan.items():
        if [branch.source for branch in branches] != [base]:
            joined = _with_branches(joined, function, branches)
    joined = _without_orphans(setup, base, joined)
    if reason := violation(setup.start_source, joined, setup.functions):
        raise CannotJoin(reason)
    return joined


def describe_branch(function: str, branch: Branch) -> str:
    """When it is taken, in the file's own words."""
    return _Entry(branch.source, function).condition(branch.tests) or "else"


def kernel_at(setup: Setup, source: str, workload: BenchWorkload) -> str:
    """A joined file as the plain kernel that it runs at one workload. Any other stays as it is."""
    plain = source
    for function in dict.fromkeys(other.function for other in setup.workloads):
        if MARK in plain:
            plain = _with_one_branch(plain, function, workload)
    return source if plain == source else _without_orphans(setup, source, plain)


def _with_one_branch(source: str, function: str, workload: BenchWorkload) -> str:
    try:
        entry = _Entry(source, function)
    except CannotJoin:
        return source
    values = {entry.expression(trait): trait.value for trait in workload.traits}
    body: _Body = []
    for statement in entry.body:
        taken = None
        if isinstance(statement, cst.If) and MARK in _comments(statement):
            taken = _taken(statement, values if function == workload.function else None)
        body += [statement] if taken is None else taken
    return entry.with_body(body)


def _taken(chain: cst.If, values: Mapping[str | None, object] | None) -> _Body | None:
    """The branch that a call takes, or with no `values` the last. None if that cannot be read."""
    arm: cst.If | cst.Else | None = chain
    while isinstance(arm, cst.If):
        holds = values is not None and _holds(_tree(arm.test), values)
        if holds is None:
            return None
        if holds:
            break
        arm = arm.orelse
    if arm is None or not isinstance(arm.body, cst.IndentedBlock):
        return None
    return [line for line in arm.body.body if _meaning(line) != "pass"]


def _holds(test: ast.AST, values: Mapping[str | None, object]) -> bool | None:
    match test:
        case ast.Module(body=[ast.Expr(value=inner)]):
            return _holds(inner, values)
        case ast.BoolOp(op=ast.And(), values=parts):
            found = [_holds(part, values) for part in parts]
            return None if None in found else all(found)
        case ast.Compare(left=left, ops=[operator], comparators=[right]):
            match values.get(ast.unparse(left)), operator, right:
                case int(own), ast.LtE(), ast.Constant(value=int(limit)):
                    return own <= limit
                case str(own), ast.Eq(), ast.Attribute(attr=dtype):
                    return own == dtype
                case str() | bool() as own, ast.Eq() | ast.Is(), ast.Constant(value=value):
                    return own == value
    return None


def _with_branches(source: str, function: str, branches: Sequence[Branch]) -> str:
    bodies = []
    for branch in branches:
        source, body = _with_definitions(source, function, branch.source)
        bodies.append(body)
    entry = _Entry(source, function)
    conditions = [entry.condition(branch.tests) for branch in branches[:-1]]
    if "torch." in "".join(conditions) and "torch" not in names_bound(File.of(source).body):
        raise CannotJoin("the choice depends on a dtype, and the file does not import torch")
    docstring = entry.body[:1] if entry.function.get_docstring() is not None else []
    return entry.with_body(docstring + _merged(bodies, conditions))


def _merged(bodies: Sequence[_Body], conditions: Sequence[str]) -> _Body:
    """What all bodies begin and end with, and between that a chain with the rest of each."""
    texts = [[_meaning(statement) for statement in body] for body in bodies]
    if all(own == texts[-1] for own in texts):
        return bodies[-1]
    tested = set(re.findall(r"\w+", " ".join(conditions)))
    first = _shared(texts)
    first = next((at for at in range(first) if _may_change(texts[-1][at], tested)), first)
    last = _shared([own[first:][::-1] for own in texts])

    def block(body: _Body) -> cst.IndentedBlock:
        head, *rest = body[first : len(body) - last] or [cst.parse_statement("pass")]
        comments = [line for line in getattr(head, "leading_lines", ()) if line.comment]
        return cst.IndentedBlock([head.with_changes(leading_lines=comments), *rest])

    chain: cst.If | cst.Else = cst.Else(block(bodies[-1]))
    for condition, body in reversed(list(zip(conditions, bodies, strict=False))):
        chain = cst.If(cst.parse_expression(condition), block(body), chain)
    chain = cst.ensure_type(chain, cst.If)
    above = [
        line for s in bodies[-1][first : first + 1] for line in getattr(s, "leading_lines", ())
    ]
    blank = [line for line in above[:1] if not line.comment]
    marked = chain.with_changes(leading_lines=[*blank, cst.EmptyLine(comment=cst.Comment(MARK))])
    return [*bodies[-1][:first], marked, *bodies[-1][len(bodies[-1]) - last :]]


def _shared(sequences: Sequence[Sequence[str]]) -> int:
    """How many items all of them begin with."""
    rows = zip(*sequences, strict=False)
    return len(list(itertools.takewhile(lambda row: len(set(row)) == 1, rows)))


def _may_change(statement: str, names: set[str]) -> bool:
    """Whether it gives one of the names another value, other than a contiguous copy."""
    tree = ast.parse(statement)
    match ast.parse(statement.replace(".contiguous()", "")).body:
        case [ast.Assign(targets=[target], value=value)] if ast.unparse(target) == ast.unparse(
            value
        ):
            return False
    stored = (n for n in ast.walk(tree) if isinstance(n, ast.Name) and type(n.ctx) is not ast.Load)
    return any(name.id in names for name in stored)


def _with_definitions(source: str, function: str, other: str) -> tuple[str, _Body]:
    """`source` with all that the function needs in `other`, and its body there in those names."""
    entry, file, theirs = _Entry(source, function), File.of(source), _Entry(other, function)
    if "prepared" in theirs.parameters and _preparation(source) != _preparation(other):
        raise CannotJoin("they prepare their weights in different ways")
    pairs = zip(theirs.parameters, entry.parameters, strict=False)
    renamed = rename_parameters(theirs.function, {old: new for old, new in pairs if old != new})
    other = theirs.with_function(renamed)
    clashing = _clashing(file.body, _needed(other, theirs.name)) - {theirs.name}
    known, bound, words = (
        meanings(file.body),
        names_bound(file.body),
        set(re.findall(r"\w+", other)),
    )
    for number in range(2, len(file.body) + len(words) + 3):
        names = {name: f"{name}_{number}" for name in clashing}
        if words.isdisjoint(names.values()):
            numbered = rename_globals(other, names)
            new = [line for line in _needed(numbered, theirs.name) if line.meaning not in known]
            if bound.isdisjoint(names_bound(line for line in new if not line.is_import)):
                break
    else:
        raise CannotJoin("their definitions have the same names")
    theirs = _Entry(numbered, function)
    if _frame(theirs) != _frame(entry):
        raise CannotJoin(f"`{entry.name}` differs in more than the body of its forward pass")
    code = [line for line in new if not line.is_import]
    body, needs = list(file.body), names_used(code) - {entry.name}
    place = next(at for at, line in enumerate(body) if line.name == entry.name)
    place = max([place, *(at + 1 for at, line in enumerate(body) if line.defines & needs)])
    body[place:place] = [_spaced(line) if line is code[0] else line for line in code]
    place = end_of_imports(body)
    body[place:place] = [Statement(line.text.lstrip()) for line in new if line.is_import]
    has_docstring = theirs.function.get_docstring() is not None
    return replace(file, body=body).text, theirs.body[has_docstring:]


def _preparation(source: str) -> set[str]:
    return {line.meaning for line in reached(File.of(source).body, {"prepare"})}


def _needed(source: str, name: str) -> list[Statement]:
    """What a definition needs, and statements that only act, as one that sets an allocator."""
    body = File.of(source).body
    acting = [s for s in body if not (s.defines or s.is_docstring or s.is_main_block)]
    wanted = {*acting, *reached(body, {name, *names_used(acting)})}
    return [statement for statement in body if statement in wanted and statement.name != name]


def _clashing(ours: Sequence[Statement], theirs: Sequence[Statement]) -> set[str]:
    """The names of theirs that mean something else in our file, if only through another name."""

    def meaning(body: Sequence[Statement], name: str) -> set[str]:
        return {line.imports.get(name, line.meaning) for line in body if name in line.defines}

    shared = names_bound(ours) & names_bound(theirs)
    clashing = {name for name in shared if meaning(ours, name) != meaning(theirs, name)}
    while more := shared & {n for s in theirs if s.uses & clashing for n in s.defines} - clashing:
        clashing |= more
    return clashing


def _frame(entry: _Entry) -> str:
    """The meaning of the function's or its class's definition, apart from that function's body."""
    file = File.of(entry.with_body([cst.parse_statement("pass")]))
    return next(line.meaning for line in file.body if line.name == entry.name)


def _without_orphans(setup: Setup, before: str, after: str) -> str:
    """Drops the definitions that only a branch used. Those of the user's own file all stay."""
    file, old = File.of(after), File.of(before).body
    keep = names_bound(File.of(setup.start_source).body) if setup.functions else set()
    keep |= names_bound(old) - names_used(old)
    body = file.body
    while orphans := [
        line
        for line in body
        if line.binds and not line.is_import
        if line.binds.isdisjoint(keep | {"run", "ModelNew"} | names_used(body))
    ]:
        body = [line for line in body if line not in orphans]
    return replace(file, body=body).text


def _spaced(statement: Statement) -> Statement:
    return Statement("\n\n" + statement.text.lstrip("\r\n"))


def _is_kernel(function: cst.FunctionDef) -> bool:
    return any(syntax.last_name(applied.decorator) == "jit" for applied in function.decorators)


def _comments(statement: cst.If) -> list[str]:
    return [line.comment.value for line in statement.leading_lines if line.comment]


def _tree(node: cst.CSTNode) -> ast.Module:
    return ast.parse(cst.Module([]).code_for_node(node))


def _meaning(statement: cst.CSTNode) -> str:
    return ast.unparse(_tree(statement))
