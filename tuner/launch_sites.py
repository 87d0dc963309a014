"""The launches written in a file, each joined with what a dry run saw of it.

Also the host code that counts blocks, such as `triton.cdiv(n, 1024)` in a grid. It has to follow
a block size, also where it repeats that size as a bare number.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import libcst as cst

from flopsmith.protocol.launches import DryRun, Launch
from flopsmith.pysource import syntax
from flopsmith.pysource.dataflow import Code
from flopsmith.tuner.usage import KernelUsage, read_usage

Arguments = dict[str, list[cst.CSTNode]]
"""Every expression that may give a name its value."""

CONFIG_DEFAULTS = {"num_warps": 4, "num_stages": 3, "num_ctas": 1, "maxnreg": 0}
"""What `triton.Config` takes as keywords. It has the same defaults on every card."""

_DESCRIPTOR_MAKERS = ("TensorDescriptor", "from_tensor")


@dataclass(eq=False)
class LaunchSite:
    """One `kernel[grid](...)` in the file."""

    call: cst.Call
    kernel: cst.FunctionDef
    usage: KernelUsage
    axes: list[tuple[int, cst.CSTNode]]
    """The expressions of the grid."""
    passed: Arguments
    """By the call or by a decorator."""
    constants: Arguments
    """What the kernel gets by itself: defaults, globals and constants of its body."""
    options_call: cst.Call
    """Where a launch option belongs."""
    seen: list[Launch]
    """Its launches in the dry run. Empty if the BENCH shapes never reach it."""

    @property
    def has_dot(self) -> bool:
        return any(launch.has_dot for launch in self.seen)

    def seen_values(self, name: str) -> set[int]:
        values = [launch.constants.get(name, launch.options.get(name)) for launch in self.seen]
        return {value for value in values if type(value) is int}


def find_launches(code: Code, dry_run: DryRun) -> list[LaunchSite]:
    written = [
        (call, kernel, subscript)
        for call in code.calls
        for subscript in code.values(call.func)
        if isinstance(subscript, cst.Subscript)
        for kernel in code.values(subscript.value)
        if isinstance(kernel, cst.FunctionDef)
    ]

    def seen_at(call: cst.Call, kernel: cst.FunctionDef) -> list[Launch]:
        """A launch whose line is none of its kernel's came through a wrapper, from any of them."""
        lines = {other: _lines(code, other) for other, of, _ in written if of is kernel}
        return [
            launch
            for launch in dry_run.launches
            if launch.name == kernel.name.value
            if launch.line in lines[call] or not any(launch.line in at for at in lines.values())
        ]

    return [
        _site(code, call, kernel, grid, seen_at(call, kernel)) for call, kernel, grid in written
    ]


def _lines(code: Code, call: cst.Call) -> range:
    return code.lines(next(n for n in code.ancestors(call) if isinstance(n, cst.BaseStatement)))


def is_autotuner(decorator: cst.Decorator) -> bool:
    """`@triton.autotune(...)`, or a library's own form of it."""
    call = decorator.decorator
    if not isinstance(call, cst.Call):
        return False
    takes_configs = syntax.keywords(call).keys() >= {"configs", "key"}
    return takes_configs or "autotune" in syntax.last_name(call)


def listed_configs(kernel: cst.FunctionDef) -> cst.CSTNode | None:
    """The `configs` argument of the kernel's autotuner."""
    return _first_argument(filter(is_autotuner, kernel.decorators), "configs")


def _first_argument(decorators: Iterable[cst.Decorator], name: str) -> cst.CSTNode | None:
    """Of the first decorator. It may also be passed as `name`."""
    for applied in decorators:
        return syntax.bind(cst.ensure_type(applied.decorator, cst.Call), [name]).get(name)
    return None


def autotune_configs(code: Code, kernel: cst.FunctionDef) -> list[cst.Call]:
    """The calls of `triton.Config` that may go into the kernel's `@triton.autotune`."""
    configs = listed_configs(kernel)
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
    code: Code,
    call: cst.Call,
    kernel: cst.FunctionDef,
    subscript: cst.Subscript,
    seen: list[Launch],
) -> LaunchSite:
    passed = _unpack(code, [arg.value for arg in call.args if arg.star == "**"])
    with_rules = (d for d in kernel.decorators if syntax.is_call(d.decorator, "heuristics"))
    if heuristics := _first_argument(with_rules, "values"):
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
    return LaunchSite(
        call=call,
        kernel=kernel,
        usage=usage,
        axes=_axes(code, subscript),
        passed=passed,
        constants={k: v for k, v in _constants(code, kernel, usage).items() if k not in passed},
        options_call=options_call,
        seen=seen,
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


def _constants(code: Code, kernel: cst.FunctionDef, usage: KernelUsage) -> Arguments:
    parameters = {parameter.name.value: parameter for parameter in syntax.parameters(kernel)}
    constants: Arguments = {name: [p.default] for name, p in parameters.items() if p.default}
    statements = [line for line in code.module.body if isinstance(line, cst.SimpleStatementLine)]
    for node in (node for part in (*statements, kernel.body) for node in syntax.walk(part)):
        match syntax.assignment(node):
            case cst.Name(value=name), value if name in usage.names and name not in parameters:
                constants[name] = [value]
    return constants


@dataclass(frozen=True)
class Division:
    """A division or a remainder that goes into a launch's grid or arguments."""

    length: cst.CSTNode
    divisor: cst.CSTNode
    axis: int | None
    """Of the grid; None in an argument."""
    counts: bool
    """False for a remainder."""


def find_divisions(code: Code, site: LaunchSite) -> list[Division]:
    arguments = [(None, value) for values in site.passed.values() for value in values]
    found: dict[cst.CSTNode, Division] = {}
    for axis, expression in [*site.axes, *arguments]:
        for node in code.inputs(expression):
            match node:
                case cst.Call(args=[length, divisor]) if "div" in syntax.last_name(node):
                    found.setdefault(node, Division(length.value, divisor.value, axis, True))
                case cst.BinaryOperation(operator=cst.FloorDivide() | cst.Divide() | cst.Modulo()):
                    counts = not isinstance(node.operator, cst.Modulo)
                    found.setdefault(node, Division(node.left, node.right, axis, counts))
    return list(found.values())


def divides_by(code: Code, division: Division, name: str, origin: cst.CSTNode) -> bool:
    """Whether the divisor is computed from the value itself, or reads it as `meta[name]`."""
    nodes = code.inputs(division.divisor)
    return origin in nodes or any(syntax.text(syntax.index_of(node)) == name for node in nodes)


def repeats(code: Code, division: Division, value: int) -> list[tuple[cst.CSTNode, int]]:
    """The numbers in a division that repeat `value`, if its divisor does, with their offsets."""
    divisors = [node for node in code.values(division.divisor) if syntax.integer(node) == value]
    terms = code.values(*_added_terms(division.length)) if divisors else []
    rounding = [(n, by) for n in terms for by in (0, -1) if syntax.integer(n) == value + by]
    return [*((node, 0) for node in divisors), *rounding]


def likeliest(code: Code, site: LaunchSite, division: Division, names: list[str]) -> list[str]:
    """Which of the names, all of the divisor's value, it stands for. Several, if it can't tell."""
    operands = code.inputs(division.length)
    terms = [term for term in _added_terms(division.length) if syntax.integer(term) is None]
    lengths = [
        length
        for length, values in site.passed.items()
        if any(value.deep_equals(node) for value in values for node in terms)
        or any(value in operands for value in code.values(*values))
    ]
    spanning = [n for n in names if any((n, length) in site.usage.spans for length in lengths)]
    if division.axis is None:
        return spanning
    on_axis = [name for name in names if division.axis in site.usage.axes(name)]
    return [name for name in on_axis if name in spanning] or on_axis


def _added_terms(node: cst.CSTNode) -> list[cst.CSTNode]:
    match node:
        case cst.BinaryOperation(operator=cst.Add()):
            return [*_added_terms(node.left), *_added_terms(node.right)]
        case cst.BinaryOperation(operator=cst.Subtract()):
            return _added_terms(node.left)
    return [node]
