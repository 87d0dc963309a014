"""The changes that code needs in order to live in the exported module."""

import importlib.util

import libcst as cst
from libcst import matchers
from libcst.helpers import get_full_name_for_node

from flopsmith.export.statements import File

_PRECISION_POSITION = 3
_TIGHT = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))


def with_launches_through(source: str, wrapper: str) -> str:
    """`kernel[grid](...)` becomes `wrapper(kernel)[grid](...)`. It lets other objects pass."""
    module = cst.parse_module(source)
    functions = (each for each in module.body if isinstance(each, cst.FunctionDef))
    return module.visit(_Launches(wrapper, {e.name.value for e in functions if _is_kernel(e)})).code


def with_ieee_dots(source: str) -> str:
    """The judge ran `tl.dot` in full precision, and Triton's own default on NVIDIA is TF32."""
    module = cst.parse_module(source)
    imports = {name: what for each in File.of(source).body for name, what in each.imports.items()}

    def pinned(call: cst.CSTNode, _: object) -> cst.CSTNode:
        assert isinstance(call, cst.Call)
        head, dot, rest = (get_full_name_for_node(call.func) or "").partition(".")
        keywords = [each.keyword.value for each in call.args if each.keyword]
        if (
            imports.get(head, "") + dot + rest != "triton.language.dot"
            or len(call.args) - len(keywords) > _PRECISION_POSITION
            or {"input_precision", "allow_tf32"} & set(keywords)
        ):
            return call
        precision = cst.Arg(cst.SimpleString('"ieee"'), cst.Name("input_precision"), _TIGHT)
        return call.with_changes(args=[*call.args, precision])

    return cst.ensure_type(matchers.replace(module, matchers.Call(), pinned), cst.Module).code


def with_absolute_imports(source: str, module: str | None) -> str:
    """`module` is the name that the source has in the user's package."""

    def absolute(node: cst.CSTNode, _: object) -> cst.CSTNode:
        assert isinstance(node, cst.ImportFrom)
        if not (node.relative and module):
            return node
        tail = get_full_name_for_node(node.module) if node.module else ""
        name = importlib.util.resolve_name(
            f"{'.' * len(node.relative)}{tail}", module.rpartition(".")[0]
        )
        return node.with_changes(relative=[], module=cst.parse_expression(name))

    tree = matchers.replace(cst.parse_module(source), matchers.ImportFrom(), absolute)
    return cst.ensure_type(tree, cst.Module).code


def _is_kernel(function: cst.FunctionDef) -> bool:
    names = (get_full_name_for_node(each.decorator) or "" for each in function.decorators)
    return any(name.rpartition(".")[2] == "jit" for name in names)


class _Launches(cst.CSTTransformer):
    def __init__(self, wrapper: str, kernels: set[str]) -> None:
        self._wrapper, self._kernels = wrapper, kernels
        self._called: set[cst.CSTNode] = set()

    def visit_FunctionDef(self, node: cst.FunctionDef) -> bool:
        return not _is_kernel(node)

    def visit_Call(self, node: cst.Call) -> None:
        self._called.add(node.func)

    def leave_Subscript(
        self, original_node: cst.Subscript, updated_node: cst.Subscript
    ) -> cst.Subscript:
        owner = updated_node.value
        is_known = isinstance(owner, cst.Name) and owner.value in self._kernels
        if not (is_known or original_node in self._called):
            return updated_node
        return updated_node.with_changes(value=cst.Call(cst.Name(self._wrapper), [cst.Arg(owner)]))
