"""Turns each list of configs into one fixed config, and keeps its rows for the search."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import libcst as cst

from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.machine import Card
from flopsmith.pysource import syntax
from flopsmith.tuner.code import Code, Unreadable, parse
from flopsmith.tuner.edits import add_keywords
from flopsmith.tuner.knobs import option_defaults
from flopsmith.tuner.launches import (
    LaunchSite,
    autotune_configs,
    config_arguments,
    decorator_argument,
    find_launches,
)
from flopsmith.tuner.proposals import (
    CONFIG_DEFAULTS,
    ConfigList,
    autotune_rows,
    plain_lists,
    plain_rows,
)
from flopsmith.tuner.tuning import MOST_PROPOSED


@dataclass(frozen=True)
class Pinned:
    source: str
    lists: list[ConfigList]


@lru_cache(maxsize=64)
def has_config_list(source: str) -> bool:
    """Whether there is anything to pin."""
    try:
        code = parse(source)
    except Unreadable:
        return False
    kernels = (node for node in code.nodes if isinstance(node, cst.FunctionDef))
    return bool(_long_plain_lists(code)) or any(_unpinned_list(code, each) for each in kernels)


def pin_lists(code: Code, dry_run: DryRun, card: Card) -> Pinned:
    """Fixes a plain list at its first entry, and an autotuned kernel at what the survey saw.

    `reset_to_zero` and `restore_value` only undo the autotuner's own trial runs, so they go
    with it. Where the file needs the autotuner itself, it stays with one config.
    """
    sites, plain = find_launches(code, dry_run), _long_plain_lists(code)
    changes: dict[cst.CSTNode, cst.CSTNode] = {rows: _first_only(rows) for rows in plain.values()}
    removed: set[cst.CSTNode] = set()
    lists = [ConfigList(name, plain_rows(code, rows)) for name, rows in plain.items()]
    for kernel, site in {site.kernel: site for site in sites if site.seen}.items():
        listed, configs = _unpinned_list(code, kernel), autotune_configs(code, kernel)
        if listed is None:
            continue
        lists.append(ConfigList(kernel.name.value, autotune_rows(code, kernel)))
        if _needs_autotuner(code, configs):
            values = _seen_config(code, site, configs, option_defaults(card) | CONFIG_DEFAULTS)
            changes[listed] = _only_config(code, configs, values)
            continue
        values = _seen_config(code, site, configs, option_defaults(card))
        removed |= {d for d in kernel.decorators if syntax.is_call(d.decorator, "autotune")}
        changes |= {s.call: add_keywords(s.call, values) for s in sites if s.kernel is kernel}
    if not lists:
        return Pinned(code.source, lists)
    pinned = code.module.visit(_Editor(changes, removed))
    return Pinned(_without_orphans(code.module, pinned).code, lists)


def with_other_firsts(code: Code) -> Iterator[str]:
    """The file once for each later entry of a plain list, which trades places with the first."""
    for rows in _long_plain_lists(code).values():
        first, *others = syntax.items(rows)[:MOST_PROPOSED]
        for other in others:
            yield code.module.visit(_Editor({first: other, other: first}, set())).code


def _long_plain_lists(code: Code) -> dict[str, cst.List | cst.Tuple]:
    return {name: rows for name, rows in plain_lists(code).items() if len(rows.elements) > 1}


def _first_only(rows: cst.List | cst.Tuple) -> cst.List:
    """Without the list's comments, which speak of values that may not stay."""
    return cst.List([cst.Element(rows.elements[0].value)])


def _unpinned_list(code: Code, kernel: cst.FunctionDef) -> cst.CSTNode | None:
    listed, configs = (
        decorator_argument(kernel, "autotune", "configs"),
        autotune_configs(code, kernel),
    )
    is_single = listed is not None and len(configs) == 1 and syntax.items(listed) == configs
    return None if is_single and _needs_autotuner(code, configs) else listed


def _needs_autotuner(code: Code, configs: list[cst.Call]) -> bool:
    """It calls a config's `pre_hook` at every launch, and tells the host its `best_config`."""
    asks = any(isinstance(n, cst.Attribute) and n.attr.value == "best_config" for n in code.nodes)
    return bool(configs) and (asks or _pre_hook(code, configs) is not None)


def _seen_config(
    code: Code, site: LaunchSite, configs: list[cst.Call], defaults: dict[str, int]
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
    options = {k: v for k, v in launch.options.items() if v != defaults.get(k, v)}
    return {name: value for name, value in (constants | options).items() if name not in by_call}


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
    code: Code, configs: list[cst.Call], values: dict[str, object]
) -> cst.BaseExpression:
    table = ", ".join(f'"{k}": {v!r}' for k, v in values.items() if k not in CONFIG_DEFAULTS)
    options = "".join(f", {k}={v}" for k, v in values.items() if k in CONFIG_DEFAULTS)
    if hook := _pre_hook(code, configs):
        options += f", pre_hook={code.module.code_for_node(hook)}"
    config = code.module.code_for_node(configs[0].func)
    return cst.parse_expression(f"[{config}({{{table}}}{options})]")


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
