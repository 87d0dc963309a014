"""Writes a guard into the user's code: the winner behind an `if`, and the original below it."""

import ast
import textwrap
from collections.abc import Sequence, Set

import libcst as cst
from libcst import matchers

from flopsmith.export.domain_guard import GuardedParameter
from flopsmith.export.merge import DOCSTRING
from flopsmith.export.parts import as_member, class_in
from flopsmith.pysource.parsing import is_kernel
from flopsmith.pysource.renaming import replace_nodes
from flopsmith.pysource.statements import Statement

_COMMENT = "# The fast path. Every other call runs the original code."
_SCOPE = matchers.SimpleStatementLine([matchers.Global() | matchers.Nonlocal()])
_GRAD_MODES = ("no_grad", "inference_mode")
_DISPATCHER = """

def {name}(*args, **kwargs):
    if {guard}:
        {comment}
        {marking}return {fast}(*args, **kwargs)
    return {original}(*args, **kwargs)
"""
_LAUNCHER = """

class {kind}:
    def __getitem__(self, grid):
        def launch(*args, **kwargs):
            if {guard}:
                {comment}
                return {fast}[grid](*args, **kwargs)
            return {original}[grid](*args, **kwargs)

        return launch

    def __getattr__(self, name):
        return getattr({original}, name)


{name} = {kind}()
"""
_APPLY = """
@classmethod
def apply(cls, *args, **kwargs):
    if cls is {name} and {guard}:
        {comment}
        return {fast}.apply(*args, **kwargs)
    return super().apply(*args, **kwargs)
"""
_CHOICE_HELPERS = """

def {stem}_was_checked(*args, **kwargs):
    return {guard}


{stem}_forward, {stem}_backward = {fast}.forward, {fast}.backward
"""
_DELEGATIONS = {
    "forward": """\
# torch.compile skips `apply`, so there the choice is made here.
if torch.compiler.is_compiling() and {stem}_was_checked({passed}):
    {ctx}.is_fast_ = True
    return {stem}_forward({ctx}, {passed})
""",
    "backward": """\
if getattr({ctx}, "is_fast_", False):
    return {stem}_backward({ctx}, {passed})
""",
}
_FIRST_ORDER_ONLY = """\
if torch.is_grad_enabled():
    raise RuntimeError("This backward cannot be differentiated, as create_graph=True asks.")
"""


def with_branch(
    original: Statement, fast: Statement, guard: str, marker: str | None = None
) -> Statement:
    """One function with both bodies. The original's lines stay as they are.

    The winner's body runs inside the context `marker`, if there is one.
    """
    module = cst.parse_module(original.text)
    old, new = function_in(module), function_in(cst.parse_module(fast.text))
    own, winners = lines_of(old), [n for n in lines_of(new) if not matchers.matches(n, DOCSTRING)]
    top = [line for line in own[:1] if matchers.matches(line, DOCSTRING)]
    # Python wants `global` before the first use of the name.
    top += [line for line in (*own, *winners) if matchers.matches(line, _SCOPE)]
    own, winners = ([line for line in lines if line not in top] for lines in (own, winners))
    if not _always_leaves(_definition(fast).body):
        winners.append(cst.parse_statement("return None"))
    if marker:
        winners = [
            cst.With([cst.WithItem(cst.parse_expression(marker))], cst.IndentedBlock(winners))
        ]
    first = winners[0]
    comments = [line for line in getattr(first, "leading_lines", ()) if line.comment]
    above = [cst.EmptyLine(comment=cst.Comment(_COMMENT)), *comments]
    winners[0] = first.with_changes(leading_lines=above)
    branch = cst.If(cst.parse_expression(guard), cst.IndentedBlock(winners))
    extends = _defaults(_definition(original)).items() < _defaults(_definition(fast)).items()
    both = with_lines(old, [*top, branch, *own]).with_changes(
        params=(new if extends else old).params
    )
    return Statement(module.with_changes(body=[both]).code)


def can_share_a_body(original: Statement, fast: Statement) -> bool:
    """Whether both bodies mean the same as before in one function."""
    old, new = original.node, fast.node
    if not (isinstance(old, ast.FunctionDef) and isinstance(new, ast.FunctionDef)):
        return False
    return (
        not is_kernel(old)
        and _decorators(old) == _decorators(new)
        and _defaults(old).items() <= _defaults(new).items()
        # A local of one body would hide a global from the other.
        and original.uses | (fast.uses - _decorator_names(new))
        <= with_branch(original, fast, "True").uses
    )


def dispatcher(name: str, original: str, fast: str, guard: str, marker: str | None) -> str:
    """A function `name` that passes each call on to one of two others."""
    marking = f"with {marker}:\n            " if marker else ""
    names = {"name": name, "original": original, "fast": fast}
    return _DISPATCHER.format(**names, guard=_nested(guard, 1), comment=_COMMENT, marking=marking)


def launcher(name: str, kind: str, original: str, fast: str, guard: str) -> str:
    """An object `name`, of a new class `kind`, that launches one of two kernels."""
    names = {"name": name, "kind": kind, "original": original, "fast": fast}
    return _LAUNCHER.format(**names, guard=_nested(guard, 3), comment=_COMMENT)


def fast_lines(patched: str, left_out: Set[str]) -> list[int]:
    """The lines behind a guard, but for those of the functions and classes `left_out`."""
    lines, body = patched.split("\n"), ast.parse(patched).body
    kept = (statement for statement in body if getattr(statement, "name", None) not in left_out)
    return [
        number
        for statement in kept
        for node in ast.walk(statement)
        if isinstance(node, ast.If)
        if any(_COMMENT in line for line in lines[node.lineno : node.body[0].lineno - 1])
        for number in range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1)
    ]


def _nested(guard: str, depth: int) -> str:
    return textwrap.indent(guard, "    " * depth).lstrip()


def with_guarded_apply(function: Statement, fast: str, guard: str) -> Statement:
    """Guards an `autograd.Function` in `apply`, since gradients are always off in `forward`."""
    module = cst.parse_module(function.text)
    old = class_in(module)
    text = _APPLY.format(name=function.name, fast=fast, guard=_nested(guard, 1), comment=_COMMENT)
    apply = as_member(text)
    return Statement(module.with_changes(body=[with_lines(old, [*lines_of(old), apply])]).code)


def with_compiled_choice(function: Statement, fast: Statement, stem: str) -> str | None:
    """The `autograd.Function`, whose passes are those of `fast` when compiled, if its guard holds.

    None unless both have plain passes that share their context.
    """
    module = cst.parse_module(function.text)
    for statement in (function, fast):
        assert isinstance(statement.node, ast.ClassDef)
        methods = {m.name: m for m in statement.node.body if isinstance(m, ast.FunctionDef)}
        passes = [methods.get("forward"), methods.get("backward")]
        if "setup_context" in methods or not all(
            one and one.args.args and not (one.args.kwonlyargs or one.args.kwarg) for one in passes
        ):
            return None

    def delegating(node: cst.FunctionDef) -> cst.BaseStatement:
        ctx, *names = (parameter.name.value for parameter in node.params.params)
        star = node.params.star_arg
        passed = ", ".join(
            [*names, *([f"*{star.name.value}"] if isinstance(star, cst.Param) else [])]
        )
        text = _DELEGATIONS[node.name.value].format(ctx=ctx, passed=passed, stem=stem)
        added = cst.parse_module(text)
        first = added.body[0].with_changes(leading_lines=added.header)
        lines = lines_of(node)
        at = int(matchers.matches(lines[0], DOCSTRING))
        return with_lines(node, [*lines[:at], first, *lines[at:]])

    old = class_in(module)
    is_a_pass = matchers.FunctionDef(name=matchers.Name("forward") | matchers.Name("backward"))
    members = [
        delegating(cst.ensure_type(line, cst.FunctionDef))
        if matchers.matches(line, is_a_pass)
        else line
        for line in lines_of(old)
    ]
    return module.with_changes(body=[with_lines(old, members)]).code


def choice_helpers(stem: str, fast: str, guard: str) -> str:
    """What `with_compiled_choice` calls. The compiler cannot call another class's `backward`."""
    return _CHOICE_HELPERS.format(stem=stem, fast=fast, guard=_nested(guard, 1))


def refusing_double_backward(function: Statement) -> Statement:
    """Makes an `autograd.Function`'s backward raise under `create_graph=True`.

    `once_differentiable` would stay silent where the upstream gradient is a constant.
    """

    def refusing(node: cst.FunctionDef) -> cst.CSTNode:
        lines = lines_of(node)
        at = int(matchers.matches(lines[0], DOCSTRING))
        lines.insert(at, cst.parse_statement(_FIRST_ORDER_ONLY))
        decorators = [
            decorator
            for decorator in node.decorators  # It would turn gradients off around the test.
            if not matchers.findall(decorator, matchers.Name("once_differentiable"))
        ]
        return with_lines(node, lines).with_changes(decorators=decorators)

    backward = matchers.FunctionDef(name=matchers.Name("backward"))
    return Statement(replace_nodes(function.text, backward, refusing))


def inherited(method: Statement) -> Statement:
    """The method that its class had in effect before the winner defined it."""
    module = cst.parse_module(method.text)
    given = _definition(method).args
    passed = [
        *(argument.arg for argument in [*given.posonlyargs, *given.args][1:]),
        *([f"*{given.vararg.arg}"] if given.vararg else []),
        *(f"{argument.arg}={argument.arg}" for argument in given.kwonlyargs),
        *([f"**{given.kwarg.arg}"] if given.kwarg else []),
    ]
    call = cst.parse_statement(f"return super().{method.name}({', '.join(passed)})")
    plain = with_lines(function_in(module), [call]).with_changes(decorators=[])
    return Statement(module.with_changes(body=[plain]).code)


def parameters_of(
    function: Statement, is_method: bool
) -> tuple[str | None, list[GuardedParameter]]:
    """The name of its `self`, and its other parameters."""
    node = _definition(function)
    given, defaults = node.args, _defaults(node)
    positional = [argument.arg for argument in (*given.posonlyargs, *given.args)]
    has_self = is_method and positional and "staticmethod" not in _decorators(node)
    receiver = positional.pop(0) if has_self else None
    return receiver, [
        *(GuardedParameter(name, at, defaults[name]) for at, name in enumerate(positional)),
        *([GuardedParameter(given.vararg.arg, None, stars="*")] if given.vararg else []),
        *(GuardedParameter(only.arg, None, defaults[only.arg]) for only in given.kwonlyargs),
        *([GuardedParameter(given.kwarg.arg, None, stars="**")] if given.kwarg else []),
    ]


def parameters_behind(gate: Statement, file: Sequence[Statement]) -> list[GuardedParameter]:
    """Those of a function, or of the `autograd.Function` that it is or applies. Else none."""
    match gate.node:
        case ast.FunctionDef():
            return parameters_of(gate, is_method=False)[1]
        case ast.Assign(value=ast.Attribute(value=ast.Name(name), attr="apply")):
            return next((parameters_behind(s, ()) for s in file if s.name == name), [])
        case ast.ClassDef(body=body):
            methods = {m.name: m for m in body if isinstance(m, ast.FunctionDef)}
            if forward := methods.get("forward"):
                bare = Statement(f"def forward({ast.unparse(forward.args)}): pass\n")
                # Its first parameter is the context, unless another method sets that up.
                return parameters_of(bare, is_method="setup_context" not in methods)[1]
    return []


def lines_of(definition: cst.FunctionDef | cst.ClassDef) -> list[cst.BaseStatement]:
    if isinstance(definition.body, cst.SimpleStatementSuite):
        return [cst.SimpleStatementLine(definition.body.body)]
    return list(cst.ensure_type(definition.body, cst.IndentedBlock).body)


def with_lines(
    definition: cst.FunctionDef | cst.ClassDef, lines: Sequence[cst.BaseStatement]
) -> cst.FunctionDef | cst.ClassDef:
    block = definition.body
    block = block if isinstance(block, cst.IndentedBlock) else cst.IndentedBlock([])
    return definition.with_changes(body=block.with_changes(body=lines))


def function_in(module: cst.Module) -> cst.FunctionDef:
    return cst.ensure_type(module.body[0], cst.FunctionDef)


def _definition(function: Statement) -> ast.FunctionDef:
    assert isinstance(function.node, ast.FunctionDef)
    return function.node


def _always_leaves(body: list[ast.stmt]) -> bool:
    match body[-1:]:
        case [ast.If() as branch]:
            return _always_leaves(branch.body) and _always_leaves(branch.orelse)
        case [ast.With() as block]:
            return _always_leaves(block.body)
        case [ast.Return() | ast.Raise()]:
            return True
    return False


def _defaults(function: ast.FunctionDef) -> dict[str, str | None]:
    """For each parameter, the code of its default, or None."""
    given = function.args
    positional = [*given.posonlyargs, *given.args]
    missing: list[ast.expr | None] = [None] * (len(positional) - len(given.defaults))
    values = [*missing, *given.defaults, *given.kw_defaults]
    pairs = zip([*positional, *given.kwonlyargs], values, strict=True)
    starred = dict.fromkeys(argument.arg for argument in (given.vararg, given.kwarg) if argument)
    return {
        argument.arg: ast.unparse(value) if value else None for argument, value in pairs
    } | starred


def _decorators(function: ast.FunctionDef) -> list[str]:
    """Its decorators, without those that turn gradients off, which the fast path does not need."""
    found = map(ast.unparse, function.decorator_list)
    return [text for text in found if not any(mode in text for mode in _GRAD_MODES)]


def _decorator_names(function: ast.FunctionDef) -> set[str]:
    nodes = (node for decorator in function.decorator_list for node in ast.walk(decorator))
    return {node.id for node in nodes if isinstance(node, ast.Name)}
