"""Turns `@triton.autotune` into one fixed config, and its other configs into hints."""

from dataclasses import dataclass
from itertools import islice, product

import libcst as cst

from flopsmith.agents.tuner import syntax
from flopsmith.agents.tuner.code import Code
from flopsmith.agents.tuner.edits import add_keywords
from flopsmith.agents.tuner.knobs import Hints, option_defaults
from flopsmith.agents.tuner.launches import (
    LaunchSite,
    autotune_configs,
    config_arguments,
    decorator_argument,
    find_launches,
)
from flopsmith.judge.cards import Card
from flopsmith.judge.evidence import Survey

_MOST_HINTS = 256


@dataclass(frozen=True)
class Pinned:
    source: str
    hints: Hints


def pin_autotune(code: Code, survey: Survey, card: Card) -> Pinned:
    """Fixes each autotuned kernel at the config that the survey saw.

    `reset_to_zero` and `restore_value` only undo the autotuner's own trial runs, so they go
    with it. A config's `pre_hook` runs at every launch, so there one config stays listed.
    """
    sites = find_launches(code, survey)
    changes: dict[cst.CSTNode, cst.CSTNode] = {}
    removed: set[cst.CSTNode] = set()
    hints: Hints = {}
    for kernel, site in {site.kernel: site for site in sites if site.seen}.items():
        listed = decorator_argument(kernel, "autotune", "configs")
        if listed is None:
            continue
        configs = autotune_configs(code, kernel)
        rows = [row for config in configs for row in _rows(code, config)]
        hints[kernel.name.value] = rows[:_MOST_HINTS]
        values = _seen_config(code, site, configs, card)
        if hook := _pre_hook(code, configs):
            changes[listed] = _only_config(code, configs[0], values, hook)
            continue
        removed |= {d for d in kernel.decorators if syntax.is_call(d.decorator, "autotune")}
        changes |= {s.call: add_keywords(s.call, values) for s in sites if s.kernel is kernel}
    if not hints:
        return Pinned(code.source, hints)
    pinned = code.module.visit(_Editor(changes, removed))
    return Pinned(_without_orphans(code.module, pinned).code, hints)


def _seen_config(
    code: Code, site: LaunchSite, configs: list[cst.Call], card: Card
) -> dict[str, object]:
    launch = site.seen[0]
    listed = {name for config in configs for name in config_arguments(code, config)}
    by_config = config_arguments(code, configs[0]) if len(configs) == 1 else {}
    by_call = site.passed.keys() - by_config.keys()
    constants = {
        name: value
        for name, value in launch.constants.items()
        if name in listed or name not in site.constants
    }
    defaults = option_defaults(card)
    options = {k: v for k, v in launch.options.items() if v != defaults.get(k, v)}
    return {name: value for name, value in (constants | options).items() if name not in by_call}


def _rows(code: Code, config: cst.Call) -> list[dict[str, int]]:
    """The configs that one `triton.Config(...)` stands for, which in a loop is many."""
    columns: dict[object, list[dict[str, int]]] = {}
    for name, expressions in config_arguments(code, config).items():
        nodes = [node for node in code.values(*expressions) if syntax.integer(node) is not None]
        if not nodes:
            continue
        # Names unpacked from one table of tuples vary together.
        tables = [n for n in code.ancestors(nodes[0])[:4] if isinstance(n, cst.List | cst.Tuple)]
        rows = columns.setdefault(tables[1] if len(tables) == 2 else name, [{} for _ in nodes])
        for row, node in zip(rows, nodes, strict=False):
            row[name] = syntax.integer(node) or 0
    combined = islice(product(*columns.values()), _MOST_HINTS)
    return [{name: value for part in parts for name, value in part.items()} for parts in combined]


def _pre_hook(code: Code, configs: list[cst.Call]) -> cst.CSTNode | None:
    written = [hook for config in configs if (hook := syntax.keywords(config).get("pre_hook"))]
    for hook in written:
        match code.values(hook):
            case [cst.Name(value="None")]:
                continue
            case [cst.FunctionDef() as function] if function in code.module.body:
                return function.name
        return hook
    return None


def _only_config(
    code: Code, example: cst.Call, values: dict[str, object], hook: cst.CSTNode
) -> cst.BaseExpression:
    named = [name for name in ("num_warps", "num_stages") if name in values]
    table = ", ".join(f'"{k}": {v!r}' for k, v in values.items() if k not in named)
    options = "".join(f"{name}={values[name]}, " for name in named)
    config, function = map(code.module.code_for_node, (example.func, hook))
    return cst.parse_expression(f"[{config}({{{table}}}, {options}pre_hook={function})]")


def _without_orphans(before: cst.Module, after: cst.Module) -> cst.Module:
    """Drops the lists and functions that only the autotuner used."""
    unused = _unused(before).keys()
    while orphans := {node for name, node in _unused(after).items() if name not in unused}:
        after = after.visit(_Editor({}, orphans))
    return after


def _unused(module: cst.Module) -> dict[str, cst.CSTNode]:
    mentions = [node.value for node in syntax.walk(module) if isinstance(node, cst.Name)]
    unused: dict[str, cst.CSTNode] = {}
    for statement in module.body:
        match statement:
            case (
                cst.FunctionDef(name=cst.Name(value=name))
                | cst.SimpleStatementLine(
                    body=[cst.Assign(targets=[cst.AssignTarget(target=cst.Name(value=name))])]
                )
            ) if mentions.count(name) == 1:
                unused[name] = statement
    return unused


class _Editor(cst.CSTTransformer):
    def __init__(self, changes: dict[cst.CSTNode, cst.CSTNode], removed: set[cst.CSTNode]) -> None:
        self._changes = changes
        self._removed = removed

    def on_leave(
        self, original_node: cst.CSTNodeT, updated_node: cst.CSTNodeT
    ) -> cst.CSTNodeT | cst.RemovalSentinel:
        if original_node in self._removed:
            return cst.RemovalSentinel.REMOVE
        return self._changes.get(original_node, updated_node)  # type: ignore[return-value]
