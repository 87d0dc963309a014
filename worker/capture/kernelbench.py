"""Writes a task.py from a KernelBench file, whose constants become the sizes of a shape."""

import ast
import symtable
import textwrap

import torch

from flopsmith.protocol.failures import Note
from flopsmith.protocol.recording import MODE_NAME
from flopsmith.protocol.referee import ImportedTask, ImportTask
from flopsmith.worker.capture.bench import bench_at
from flopsmith.worker.capture.codegen import shape_list
from flopsmith.worker.capture.probing import Probe, drafted, scratch_folder
from flopsmith.worker.capture.shape_search import ShapeSearch
from flopsmith.worker.modules import import_as
from flopsmith.worker.referee.runners import RunnerSetup
from flopsmith.worker.referee.steadiness import random_state
from flopsmith.worker.referee.work import WorkCounter
from flopsmith.worker.runtime.calls import seed_all
from flopsmith.worker.task import Shape, Task
from flopsmith.worker.task_folder import importing
from flopsmith.worker.tensors import tensors_in
from flopsmith.worker.transforms import pattern_of

_SUPPLIERS = ("get_inputs", "get_init_inputs")
_MOST_UNNAMED = 16
_SMALLEST_SIZE = 10
"""A smaller constant is a stride, a window, an axis or the like, unless it is the batch."""

_MODEL_BY_PATH = """import pathlib
import runpy

ModelNew = runpy.run_path(str(pathlib.Path(__file__).with_name("original.py")))["ModelNew"]"""
"""For a file with neighbours, one of which may be named `original` too."""

_TASK = '''"""A KernelBench problem. The model is in eval mode, and its weights are inputs."""

{imports}

{model}

reference = "original.py"
LIBRARY_CALLS = True
MAY_BE_CONSTANT = True
{settings}
{bench}
{check}


def make_inputs({parameters}):
{body}

    _init = list(get_init_inputs())
    _weights = weights_of(ModelNew(*_init))
    return {{
        "function": "ModelNew",{options}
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


def import_task(setup: RunnerSetup, request: ImportTask) -> ImportedTask:
    files, job = request.files, request.job
    with scratch_folder(files) as folder, importing(folder / "original.py", job.name):
        import_as(folder / "original.py", None)
    torch.set_default_device(None)
    problem = Problem(files["original.py"], has_neighbours=len(files) > 1)
    timed = bench_at([problem.shape], job.shapes)
    bench = timed.shapes
    own = bench[-1] if timed.ranges else bench[0]
    with drafted(files | {"task.py": problem.task_source(bench, bench, is_seeded=True)}) as task:
        search = ShapeSearch(probe := Probe(task, setup.device, request.seconds), floors={})
        # An absent card counts too, as the run may be resumed or replayed on it.
        on_gpu = setup.device == "cuda"
        memory = torch.cuda.mem_get_info()[1] if on_gpu else request.card.memory_bytes
        if memory and not job.shapes:
            bench = [search.fitting(own, memory)]
        if (small := search.small(own)) is None:
            raise probe.complaint(job.name)
        checks = [s for s in (small, search.ragged(small), search.wide(own)) if s] or [small]
        # On the CPU, since PyTorch counts no FLOPs for cuDNN's recurrent networks.
        (work := WorkCounter()).add(task, task.draw(small, 0, "cpu"))
        after_the_call = random_state()
        seed_all(0)
        is_seeded = after_the_call != random_state()
        settings: dict[str, object] = {"TF32": work.matrix_flops > 0}
        settings["DOMAIN"] = _patterns(task, small, setup.device)
    if job.mode == "training":
        settings[MODE_NAME] = job.mode
    source = problem.task_source(bench, checks, is_seeded, RANGES=timed.ranges, **settings)
    cuts = [f"{name}={size} and not {own[name]}" for name, size in bench[0].items() - own.items()]
    text = (
        f"It is timed with {', '.join(sorted(cuts))}, because the judge's copies at the file's own "
        "sizes would not fit the GPU. --shape chooses other sizes."
    )
    return ImportedTask(
        {"task.py": source}, [Note("smaller_bench", text)] * bool(cuts and not job.shapes)
    )


def _patterns(task: Task, shape: Shape, device: str) -> dict[str, str]:
    """The random inputs that are triangular or symmetric. A constant one is so by chance."""
    one, other = (task.draw(shape, seed, device) for seed in (0, 1))
    drawn = zip(task.tensor_names(one), tensors_in(one), tensors_in(other), strict=True)
    random = ((name, first) for name, first, second in drawn if not torch.equal(first, second))
    return {name: found for name, tensor in random if (found := pattern_of(tensor))}


class Problem:
    """A KernelBench file, whose `Model` is named `ModelNew`, as the body of a `make_inputs`."""

    def __init__(self, source: str, has_neighbours: bool = False) -> None:
        self._has_neighbours = has_neighbours
        self.shape: Shape = {}
        """The file's own sizes."""
        self._tree = ast.parse(source)
        for call in (node for node in ast.walk(self._tree) if isinstance(node, ast.Call)):
            # A generator that the file seeds would give the same inputs in every draw.
            call.keywords = [keyword for keyword in call.keywords if keyword.arg != "generator"]
        self._frozen = _read_by_the_model(source, self._tree)
        kept = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.FunctionDef)
        self._body = [self._freed(node) for node in self._tree.body if isinstance(node, kept)]

    def task_source(
        self, bench: list[Shape], check: list[Shape], is_seeded: bool, **settings: object
    ) -> str:
        """Of the `settings`, such as `TF32`, only those that are set are written."""
        imports = [n for n in self._tree.body if isinstance(n, ast.Import | ast.ImportFrom)]
        lines = [line for line in map(ast.unparse, imports) if "__future__" not in line]
        sets_device = "set_default_device" in ast.unparse(self._tree)
        options = ['"seed": 0,'] * is_seeded + ['"default_device": True,'] * sets_device
        return _TASK.format(
            model=_MODEL_BY_PATH if self._has_neighbours else "from original import ModelNew",
            imports="\n".join(dict.fromkeys([*lines, "import torch"])),
            settings="".join(f"{name} = {value!r}\n" for name, value in settings.items() if value),
            bench=shape_list("BENCH", bench),
            check=shape_list("CHECK", check),
            options="".join(f"\n        {option}" for option in options),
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
        classes = [node for node in self._tree.body if isinstance(node, ast.ClassDef)]
        methods = [m for node in classes if node.name == "ModelNew" for m in node.body]
        forwards = [m for m in methods if isinstance(m, ast.FunctionDef) and m.name == "forward"]
        names = [given.arg for forward in forwards[-1:] for given in forward.args.args[1:]]
        is_open = not forwards or forwards[-1].args.vararg
        return names + [f"input_{at}" for at in range(_MOST_UNNAMED if is_open else 0)]


def _integer(value: ast.expr) -> int | None:
    """The value of arithmetic on literals, such as `2048 * 2`."""
    allowed = (ast.Constant, ast.BinOp, ast.operator)
    if not all(isinstance(node, allowed) for node in ast.walk(value)):
        return None
    result = eval(ast.unparse(value))
    return result if type(result) is int else None


def _read_by_the_model(source: str, tree: ast.Module) -> set[str]:
    """The constants that must keep their values: the model sees the file's, not a shape's."""
    scopes = symtable.symtable(source, "original.py", "exec").get_children()
    scopes = [scope for scope in scopes if scope.get_name() not in _SUPPLIERS]
    names: set[str] = set()
    while scopes:
        scope = scopes.pop()
        scopes += scope.get_children()
        names |= {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global()}
    for statement in reversed([node for node in tree.body if isinstance(node, ast.Assign)]):
        used = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        if names & set(map(ast.unparse, statement.targets)):
            names |= used
    return names
