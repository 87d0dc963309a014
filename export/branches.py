"""Writes a guard into the user's code: the winner behind an `if`, and the original below it."""

import ast
from collections.abc import Sequence

import libcst as cst
from libcst import matchers

from flopsmith.export.definitions import DOCSTRING
from flopsmith.export.guards import Parameter
from flopsmith.export.parts import as_member, class_in
from flopsmith.export.statements import Statement

_COMMENT = "# The fast path. Every other call runs the original code."
_SCOPE = matchers.SimpleStatementLine([matchers.Global() | matchers.Nonlocal()])
_GRAD_MODES = ("no_grad", "inference_mode")
_DISPATCHER = """

def {name}(*args, **kwargs):
    if {guard}:
        {comment}
        return {fast}(*args, **kwargs)
    return {original}(*args, **kwargs)
"""
_APPLY = """
@classmethod
def apply(cls, *args, **kwargs):
    if cls is {name} and {guard}:
        {comment}
        return {fast}.apply(*args, **kwargs)
    return super().apply(*args, **kwargs)
"""
_FIRST_ORDER_ONLY = """\
if torch.is_grad_enabled():
    raise RuntimeError("This backward cannot be differentiated, as create_graph=True asks.")
"""


def with_branch(original: Statement, fast: Statement, guard: str) -> Statement:
    """One function with both bodies. The original's lines stay as they are."""
    module = cst.parse_module(original.text)
    old, new = _function_in(module), _function_in(cst.parse_module(fast.text))
    own, winners = lines_of(old), [n for n in lines_of(new) if not matchers.matches(n, DOCSTRING)]
    top = [line for line in own[:1] if matchers.matches(line, DOCSTRING)]
    # Python wants `global` before the first use of the name.
    top += [line for line in (*own, *winners) if matchers.matches(line, _SCOPE)]
    own, winners = ([line for line in lines if line not in top] for lines in (own, winners))
    if not _always_leaves(_definition(fast).body):
        winners.append(cst.parse_statement("return None"))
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
    old, new = original.tree.body[0], fast.tree.body[0]
    if not (isinstance(old, ast.FunctionDef) and isinstance(new, ast.FunctionDef)):
        return False
    return (
        _decorators(old) == _decorators(new)
        and _defaults(old).items() <= _defaults(new).items()
        # A local of one body would hide a global from the other.
        and original.uses | (fast.uses - _decorator_names(new))
        <= with_branch(original, fast, "True").uses
    )


def dispatcher(name: str, original: str, fast: str, guard: str) -> str:
    return _DISPATCHER.format(
        name=name, original=original, fast=fast, guard=guard, comment=_COMMENT
    )


def with_guarded_apply(function: Statement, fast: str, guard: str) -> Statement:
    """For an `autograd.Function`, in whose `forward` gradients are always off."""
    module = cst.parse_module(function.text)
    old = class_in(module)
    apply = as_member(_APPLY.format(name=function.name, fast=fast, guard=guard, comment=_COMMENT))
    return Statement(module.with_changes(body=[with_lines(old, [*lines_of(old), apply])]).code)


def refusing_double_backward(function: Statement) -> Statement:
    """`once_differentiable` would stay silent where the upstream gradient is a constant."""

    def refusing(node: cst.CSTNode, _: object) -> cst.CSTNode:
        assert isinstance(node, cst.FunctionDef)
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
    tree = matchers.replace(cst.parse_module(function.text), backward, refusing)
    return Statement(cst.ensure_type(tree, cst.Module).code)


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
    plain = with_lines(_function_in(module), [call]).with_changes(decorators=[])
    return Statement(module.with_changes(body=[plain]).code)


def parameters_of(function: Statement, is_method: bool) -> tuple[str | None, list[Parameter]]:
    """The name of its `self`, and its other parameters."""
    node = _definition(function)
    given, defaults = node.args, _defaults(node)
    positional = [argument.arg for argument in (*given.posonlyargs, *given.args)]
    has_self = is_method and positional and "staticmethod" not in _decorators(node)
    receiver = positional.pop(0) if has_self else None
    others = [
        argument.arg for argument in (given.vararg, *given.kwonlyargs, given.kwarg) if argument
    ]
    places: list[tuple[int | None, str]] = [*enumerate(positional), *((None, n) for n in others)]
    return receiver, [Parameter(name, at, defaults.get(name) == "None") for at, name in places]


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


def _function_in(module: cst.Module) -> cst.FunctionDef:
    return cst.ensure_type(module.body[0], cst.FunctionDef)


def _definition(function: Statement) -> ast.FunctionDef:
    node = function.tree.body[0]
    assert isinstance(node, ast.FunctionDef)
    return node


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
    """For each parameter, as code."""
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
    """Without those that turn gradients off, which the fast path does not need."""
    found = map(ast.unparse, function.decorator_list)
    return [text for text in found if not any(mode in text for mode in _GRAD_MODES)]


def _decorator_names(function: ast.FunctionDef) -> set[str]:
    nodes = (node for decorator in function.decorator_list for node in ast.walk(decorator))
    return {node.id for node in nodes if isinstance(node, ast.Name)}
