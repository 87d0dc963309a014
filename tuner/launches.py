"""The launches written in a file, each joined with what the survey saw of it."""

from dataclasses import dataclass

import libcst as cst

from flopsmith.protocol.launches import DryRun, Launch
from flopsmith.pysource import syntax
from flopsmith.tuner.code import Code
from flopsmith.tuner.usage import Usage, read_usage

Arguments = dict[str, list[cst.CSTNode]]
"""Every expression that may give a name its value."""

_DESCRIPTOR_MAKERS = ("TensorDescriptor", "from_tensor")


@dataclass(eq=False)
class LaunchSite:
    call: cst.Call
    kernel: cst.FunctionDef
    usage: Usage
    axes: list[tuple[int, cst.CSTNode]]
    """The expressions of the grid."""
    passed: Arguments
    """By the call or by a decorator."""
    constants: Arguments
    """What the kernel gets by itself: defaults, globals and constants of its body."""
    options_call: cst.Call
    """Where a launch option belongs."""
    seen: list[Launch]
    """Empty if the BENCH shapes never reach it."""

    @property
    def has_dot(self) -> bool:
        return any(launch.has_dot for launch in self.seen)

    def seen_values(self, name: str) -> set[int]:
        values = [launch.constants.get(name, launch.options.get(name)) for launch in self.seen]
        return {value for value in values if type(value) is int}


def find_launches(code: Code, dry_run: DryRun) -> list[LaunchSite]:
    return [
        _site(code, call, kernel, subscript, dry_run)
        for call in code.nodes
        if isinstance(call, cst.Call)
        for subscript in code.values(call.func)
        if isinstance(subscript, cst.Subscript)
        for kernel in code.values(subscript.value)
        if isinstance(kernel, cst.FunctionDef)
    ]


def decorator_argument(kernel: cst.FunctionDef, decorator: str, name: str) -> cst.CSTNode | None:
    """The first argument of `@triton.<decorator>(...)`, which may also be passed as `name`."""
    for applied in kernel.decorators:
        if isinstance(applied.decorator, cst.Call) and syntax.is_call(applied.decorator, decorator):
            return syntax.bind(applied.decorator, [name]).get(name)
    return None


def autotune_configs(code: Code, kernel: cst.FunctionDef) -> list[cst.Call]:
    configs = decorator_argument(kernel, "autotune", "configs")
    if configs is None:
        return []
    nodes = code.inputs(configs)
    # A function may build its list with `append`, which no return value leads back to.
    callees = code.values(*(node.func for node in nodes if isinstance(node, cst.Call)))
    nodes += [n for f in callees if isinstance(f, cst.FunctionDef) for n in syntax.walk(f)]
    calls = [n for n in nodes if isinstance(n, cst.Call) and syntax.is_call(n, "Config")]
    return list(dict.fromkeys(calls))


def config_arguments(code: Code, config: cst.Call) -> Arguments:
    bound = syntax.bind(config, ["kwargs", "num_warps", "num_stages"])
    table = _unpack(code, [bound.pop("kwargs")] if "kwargs" in bound else [])
    return table | {name: [value] for name, value in bound.items()}


def _site(
    code: Code, call: cst.Call, kernel: cst.FunctionDef, subscript: cst.Subscript, dry_run: DryRun
) -> LaunchSite:
    passed = _unpack(code, [arg.value for arg in call.args if arg.star == "**"])
    if heuristics := decorator_argument(kernel, "heuristics", "values"):
        for name, rules in _unpack(code, [heuristics]).items():
            passed[name] = [value for rule in code.values(*rules) for value in code.results(rule)]
    configs = autotune_configs(code, kernel)
    listed = {name for config in configs for name in config_arguments(code, config)}
    names = [parameter.name.value for parameter in syntax.parameters(kernel)]
    bound = syntax.bind(call, [name for name in names if name not in listed | passed.keys()])
    passed |= {name: [value] for name, value in bound.items()}
    options_call = call
    if len(configs) == 1:
        options_call = configs[0]
        passed |= config_arguments(code, options_call)
    usage = read_usage(code.source, kernel.name.value)
    usage.extents |= _descriptor_sizes(code, passed)
    statement = next(n for n in code.ancestors(call) if isinstance(n, cst.BaseStatement))
    lines = code.lines(statement)
    return LaunchSite(
        call=call,
        kernel=kernel,
        usage=usage,
        axes=_axes(code, subscript),
        passed=passed,
        constants={k: v for k, v in _constants(code, kernel, usage).items() if k not in passed},
        options_call=options_call,
        seen=[
            launch
            for launch in dry_run.launches
            if launch.name == kernel.name.value and (launch.line is None or launch.line in lines)
        ],
    )


def _descriptor_sizes(code: Code, passed: Arguments) -> set[str]:
    """The arguments that size a block on the host, where the kernel's body does not show it."""
    shapes: list[cst.CSTNode | None] = []
    for node in code.nodes:
        match node:
            case cst.Call(args=[_, *_, last]) if syntax.is_call(node, *_DESCRIPTOR_MAKERS):
                shapes.append(syntax.keywords(node).get("block_shape", last.value))
            case cst.Assign(targets=[cst.AssignTarget(target=cst.Attribute(attr=attribute))]):
                shapes.append(node.value if attribute.value == "block_shape" else None)
    nodes = code.inputs(*filter(None, shapes))
    by_key = {syntax.text(syntax.index_of(node)) for node in nodes}
    sizes = {node for node in nodes if syntax.integer(node)}
    return {k for k, v in passed.items() if k in by_key or sizes.intersection(code.values(*v))}


def _unpack(code: Code, tables: list[cst.CSTNode]) -> Arguments:
    arguments: Arguments = {}
    for table in code.values(*tables):
        for name, value in syntax.entries(table).items():
            arguments.setdefault(name, []).append(value)
    return arguments


def _axes(code: Code, subscript: cst.Subscript) -> list[tuple[int, cst.CSTNode]]:
    written = [part.slice.value for part in subscript.slice if isinstance(part.slice, cst.Index)]
    if len(written) > 1 or isinstance(subscript.slice[0].comma, cst.Comma):
        return list(enumerate(written))
    grids = [grid for value in code.values(*written) for grid in code.results(value)]
    return [pair for grid in grids for pair in enumerate(syntax.items(grid) or [grid])]


def _constants(code: Code, kernel: cst.FunctionDef, usage: Usage) -> Arguments:
    parameters = {parameter.name.value: parameter for parameter in syntax.parameters(kernel)}
    constants: Arguments = {name: [p.default] for name, p in parameters.items() if p.default}
    statements = [line for line in code.module.body if isinstance(line, cst.SimpleStatementLine)]
    for node in (node for part in (*statements, kernel.body) for node in syntax.walk(part)):
        match node:
            case (
                cst.AnnAssign(target=cst.Name(value=name), value=cst.BaseExpression() as value)
                | cst.Assign(targets=[cst.AssignTarget(target=cst.Name(value=name))], value=value)
            ) if name in usage.names and name not in parameters:
                constants[name] = [value]
    return constants
