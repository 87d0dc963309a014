"""Writes a task.py from a KernelBench file, whose constants become the sizes of a shape."""

import ast
import symtable
import textwrap

from flopsmith.worker.capture.shape_lists import spelled
from flopsmith.worker.task import Shape

_SUPPLIERS = ("get_inputs", "get_init_inputs")
_MOST_UNNAMED = 16
_SMALLEST_SIZE = 10
"""A smaller constant is a stride, a window, an axis or the like, unless it is the batch."""

_TASK = '''"""A KernelBench problem. The model is in eval mode, and its weights are inputs."""

{imports}

from original import ModelNew

reference = "original.py"
LIBRARY_CALLS = True
{settings}
{bench}
{check}


def make_inputs({parameters}):
{body}

    _init = list(get_init_inputs())
    _weights = weights_of(ModelNew(*_init))
    return {{
        "function": "ModelNew",
        "init": {{"args": _init, "kwargs": {{}}}},
        "args": dict(zip({names}, get_inputs())),
        "weights": _weights,
    }}


def weights_of(model):
    """Those that start as ones or zeros are drawn too, or a kernel could ignore them."""
    tensors = dict(model.state_dict())
    for prefix, part in model.named_modules():
        loose = {{k: v for k, v in vars(part).items() if isinstance(v, torch.Tensor)}}
        tensors |= {{f"{{prefix}}.{{k}}".lstrip("."): v for k, v in loose.items()}}
    weights = {{k: v for k, v in tensors.items() if v.is_floating_point()}}
    for name, weight in weights.items():
        if not weight.is_meta and weight.numel() and weight.min() == weight.max():
            weights[name] = weight + torch.rand_like(weight) / 2 - 0.25
    return weights
'''


class Problem:
    """`source` has its `Model` under the name `ModelNew`. `shape` has the file's own sizes."""

    def __init__(self, source: str) -> None:
        self.shape: Shape = {}
        self._tree = ast.parse(source)
        self._frozen = _read_by_the_model(source, self._tree)
        kept = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.FunctionDef)
        self._body = [self._freed(each) for each in self._tree.body if isinstance(each, kept)]

    def task_source(self, bench: list[Shape], check: list[Shape], **settings: object) -> str:
        """Of the `settings`, such as `TF32`, only those that are set are written."""
        imports = [e for e in self._tree.body if isinstance(e, ast.Import | ast.ImportFrom)]
        lines = [ast.unparse(each) for each in imports if "__future__" not in ast.unparse(each)]
        return _TASK.format(
            imports="\n".join(dict.fromkeys([*lines, "import torch"])),
            settings="".join(f"{name} = {value!r}\n" for name, value in settings.items() if value),
            bench=spelled("BENCH", bench),
            check=spelled("CHECK", check),
            parameters=", ".join(self.shape),
            body=textwrap.indent("\n".join(filter(None, self._body)), "    "),
            names=self._argument_names(),
        )

    def _freed(self, statement: ast.stmt) -> str:
        """The statement, without the sizes that it sets. They have become parameters."""
        if isinstance(statement, ast.AnnAssign) and statement.value:
            statement = ast.Assign([statement.target], statement.value, lineno=0)
        if not isinstance(statement, ast.Assign):
            return ast.unparse(statement)
        lines = []
        for whole in statement.targets:
            pairs: list[tuple[ast.expr, ast.expr]] = [(whole, statement.value)]
            if isinstance(whole, ast.Tuple) and isinstance(statement.value, ast.Tuple):
                pairs = list(zip(whole.elts, statement.value.elts, strict=True))
            for target, value in pairs:
                name = ast.unparse(target)
                if (text := self._with_parameters(name, value)) != name:
                    lines.append(f"{name} = {text}")
        return "\n".join(lines)

    def _with_parameters(self, name: str, value: ast.expr) -> str:
        if name in self._frozen or not name.isidentifier():
            return ast.unparse(value)
        if isinstance(value, ast.Tuple | ast.List):
            items = [self._with_parameters(f"{name}_{at}", e) for at, e in enumerate(value.elts)]
            inside = ", ".join(items) + "," * (len(items) == 1)
            return f"({inside})" if isinstance(value, ast.Tuple) else f"[{inside}]"
        size = _integer(value)
        if size is None or size < (2 if "batch" in name else _SMALLEST_SIZE):
            return ast.unparse(value)
        self.shape[name] = size
        return name

    def _argument_names(self) -> list[str]:
        classes = [each for each in self._tree.body if isinstance(each, ast.ClassDef)]
        methods = [m for each in classes if each.name == "ModelNew" for m in each.body]
        forwards = [m for m in methods if isinstance(m, ast.FunctionDef) and m.name == "forward"]
        names = [each.arg for forward in forwards[-1:] for each in forward.args.args[1:]]
        is_open = not forwards or forwards[-1].args.vararg
        return names + [f"input_{at}" for at in range(_MOST_UNNAMED if is_open else 0)]


def _integer(value: ast.expr) -> int | None:
    """Of arithmetic on literals, such as `2048 * 2`."""
    allowed = (ast.Constant, ast.BinOp, ast.operator)
    if not all(isinstance(each, allowed) for each in ast.walk(value)):
        return None
    result = eval(ast.unparse(value))
    return result if type(result) is int else None


def _read_by_the_model(source: str, tree: ast.Module) -> set[str]:
    """These constants keep their values, since the model sees the file's and not a shape's."""
    scopes = symtable.symtable(source, "original.py", "exec").get_children()
    scopes = [each for each in scopes if each.get_name() not in _SUPPLIERS]
    names: set[str] = set()
    while scopes:
        scope = scopes.pop()
        scopes += scope.get_children()
        names |= {each.get_name() for each in scope.get_symbols() if each.is_global()}
    for statement in reversed([each for each in tree.body if isinstance(each, ast.Assign)]):
        used = {each.id for each in ast.walk(statement) if isinstance(each, ast.Name)}
        if names & {ast.unparse(each) for each in statement.targets}:
            names |= used
    return names
