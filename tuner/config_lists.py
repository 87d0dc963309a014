"""The configs that a kernel's author proposes: in `triton.autotune`, or in a plain list.

A plain list is a list of dicts at the top of the file, of which only entry 0 is ever read.
Pinning turns each list into one fixed config, and its rows become choices of the search.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, product

import libcst as cst

from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.machine import Card
from flopsmith.pysource import syntax
from flopsmith.pysource.dataflow import Code, Edit, Unreadable
from flopsmith.tuner.knobs import Keyword, Knob, Number, Place, option_defaults
from flopsmith.tuner.launch_sites import (
    CONFIG_DEFAULTS,
    LaunchSite,
    autotune_configs,
    config_arguments,
    find_launches,
    is_autotuner,
    listed_configs,
)

Row = dict[str, int]
"""One config of a list. A flag is 0 or 1."""

MOST_PROPOSED = 16
"""So many configs of each list in a kernel's file are tried, however short the search."""
_MOST_ROWS = 256


@dataclass(frozen=True)
class ConfigList:
    owner: str
    """The name of the autotuned kernel, or of the plain list."""
    rows: list[Row]


@lru_cache(maxsize=64)
def has_config_list(source: str) -> bool:
    """Whether there is anything to pin."""
    try:
        code = Code(source)
    except Unreadable:
        return False
    kernels = (node for node in code.nodes if isinstance(node, cst.FunctionDef))
    return bool(_plain_lists(code)) or any(_unpinned_list(code, kernel) for kernel in kernels)


def pin_lists(code: Code, dry_run: DryRun, card: Card) -> tuple[str, list[ConfigList]]:
    """The source with each list fixed at one config, and the lists as they were.

    A plain list keeps its first entry, and an autotuned kernel what the dry run saw.
    `reset_to_zero` and `restore_value` only undo the autotuner's own trial runs, so they go
    with it. Where the file needs the autotuner itself, it stays with one config.
    """
    sites, lists, edits = find_launches(code, dry_run), [], []
    for name, table in _plain_lists(code).items():
        rows = [_plain_row(code, row) for row in syntax.items(table)[:_MOST_ROWS]]
        lists.append(ConfigList(name, rows))
        # A new list, without the old one's comments: they speak of values that may not stay.
        edits.append(_replacing(table, cst.List([cst.Element(syntax.items(table)[0])])))
    for kernel, site in {site.kernel: site for site in sites if site.seen}.items():
        listed, configs = _unpinned_list(code, kernel), autotune_configs(code, kernel)
        if listed is None:
            continue
        lists.append(ConfigList(kernel.name.value, _autotune_rows(code, configs)))
        if _needs_autotuner(code, configs):
            values = _seen_config(code, site, configs, option_defaults(card) | CONFIG_DEFAULTS)
            edits.append(_replacing(listed, _only_config(code, configs, values)))
            continue
        values = _seen_config(code, site, configs, option_defaults(card))
        decorators = list(filter(is_autotuner, kernel.decorators))
        calls = [other.call for other in sites if other.kernel is kernel]
        edits += [_replacing(decorator, cst.RemovalSentinel.REMOVE) for decorator in decorators]
        edits += [_replacing(call, syntax.add_keywords(call, values)) for call in calls]
    if not lists:
        return code.source, lists
    return code.text_of(_without_orphans(code.module, code.edited(edits))), lists


def with_other_firsts(code: Code) -> Iterator[str]:
    """The file once for each later entry of a plain list, which trades places with the first."""
    for table in _plain_lists(code).values():
        first, *others = syntax.items(table)[:MOST_PROPOSED]
        for other in others:
            yield code.text_of(code.edited([_replacing(first, other), _replacing(other, first)]))


def add_listed_choices(
    code: Code, sites: list[LaunchSite], knobs: list[Knob], listed: ConfigList
) -> list[dict[Knob, int]]:
    """Makes every listed value a choice, whatever the kernel does with it. Returns the rows.

    `code` is the pinned file. Widens `knobs`, and adds those that are missing.
    """
    columns: list[tuple[str, Knob]] = []
    for name, place, start in _pinned_values(code, sites, listed):
        choices = {start, *(row[name] for row in listed.rows if name in row)}
        knob = next((knob for knob in knobs if place in knob.places), None)
        if knob is None and len(choices) > 1:
            uses = _uses(code, sites, place) or [(site, name) for site in sites[:1]]
            knobs.append(knob := Knob(name, "count", start, set(), [place], uses))
        if knob:
            knob.choices |= choices
            columns.append((name, knob))
    return [{knob: row[name] for name, knob in columns if name in row} for row in listed.rows]


def _plain_lists(code: Code, shortest: int = 2) -> dict[str, cst.BaseExpression]:
    lines = [line for line in code.module.body if isinstance(line, cst.SimpleStatementLine)]
    assignments = (syntax.assignment(statement) for line in lines for statement in line.body)
    return {
        name.value: table
        for name, table in filter(None, assignments)
        if len(syntax.items(table)) >= shortest and all(map(syntax.entries, syntax.items(table)))
        if _only_first_is_read(code, name)
    }


def _only_first_is_read(code: Code, target: cst.Name) -> bool:
    names = (node for node in code.nodes if isinstance(node, cst.Name) and node is not target)
    uses = [syntax.index_of(code.ancestors(n)[0]) for n in names if n.value == target.value]
    return bool(uses) and all(index and syntax.integer(index) == 0 for index in uses)


def _literals(code: Code, *expressions: cst.CSTNode) -> dict[cst.CSTNode, int]:
    """The integers and flags that the expressions may stand for."""
    found = ((node, syntax.literal(node)) for node in code.values(*expressions))
    return {node: value for node, value in found if value is not None}


def _plain_row(code: Code, row: cst.CSTNode) -> Row:
    entries = syntax.entries(row).items()
    return {name: value for name, node in entries for value in _literals(code, node).values()}


def _autotune_rows(code: Code, configs: list[cst.Call]) -> list[Row]:
    rows = [row for config in configs for row in _config_rows(code, config)][:_MOST_ROWS]
    defaults = {k: v for k, v in CONFIG_DEFAULTS.items() if any(k in row for row in rows)}
    return [defaults | row for row in rows]


def _config_rows(code: Code, config: cst.Call) -> list[Row]:
    """The configs that one `triton.Config(...)` stands for, which in a loop is many."""
    columns: dict[object, list[Row]] = {}
    for name, expressions in config_arguments(code, config).items():
        if literals := _literals(code, *expressions):
            table = _table_around(code, next(iter(literals)))
            rows = columns.setdefault(table or name, [{} for _ in literals])
            for row, value in zip(rows, literals.values(), strict=False):
                row[name] = value
    combined = islice(product(*columns.values()), _MOST_ROWS)
    return [{name: value for part in parts for name, value in part.items()} for parts in combined]


def _table_around(code: Code, value: cst.CSTNode) -> cst.CSTNode | None:
    """The list of tuples, dicts or calls that holds the value. Its columns vary together."""
    match code.ancestors(value):
        case [_, _, cst.Element(), cst.List() | cst.Tuple() as table, *_]:
            return table
    return None


def _replacing(node: cst.CSTNode, new: cst.CSTNode | cst.RemovalSentinel) -> Edit:
    return node, lambda _: new


def _unpinned_list(code: Code, kernel: cst.FunctionDef) -> cst.CSTNode | None:
    """The `configs` of the kernel's autotuner, unless pinning would leave them as they are."""
    listed = listed_configs(kernel)
    configs = autotune_configs(code, kernel)
    is_single = listed is not None and len(configs) == 1 and syntax.items(listed) == configs
    return None if is_single and _needs_autotuner(code, configs) else listed


def _needs_autotuner(code: Code, configs: list[cst.Call]) -> bool:
    """Whether the autotuner must stay, to call a `pre_hook` or to give the host `best_config`."""
    asks = any(isinstance(n, cst.Attribute) and n.attr.value == "best_config" for n in code.nodes)
    return bool(configs) and (asks or _pre_hook(code, configs) is not None)


def _seen_config(
    code: Code, site: LaunchSite, configs: list[cst.Call], defaults: dict[str, int]
) -> dict[str, object]:
    """The values that the autotuner gave the launch in the dry run, less default options."""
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
    """A list of one `triton.Config`, with those values and the old list's `pre_hook`."""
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
        after = after.with_changes(body=[node for node in after.body if node not in orphans])
    return after


def _unused(module: cst.Module) -> dict[str, cst.CSTNode]:
    """The top-level functions and assignments whose names nothing else mentions."""
    mentions = Counter(node.value for node in syntax.walk(module) if isinstance(node, cst.Name))
    unused: dict[str, cst.CSTNode] = {}
    for statement in module.body:
        match statement:
            case (
                cst.FunctionDef(name=cst.Name(value=name))
                | cst.SimpleStatementLine(
                    body=[cst.Assign(targets=[cst.AssignTarget(target=cst.Name(value=name))])]
                )
            ) if mentions[name] == 1:
                unused[name] = statement
    return unused


def _pinned_values(
    code: Code, sites: list[LaunchSite], listed: ConfigList
) -> Iterator[tuple[str, Place, int]]:
    """Each key of the list, with a place where the pinned file holds its value, and that value."""
    if table := _plain_lists(code, shortest=1).get(listed.owner):
        for name, written in syntax.entries(syntax.items(table)[0]).items():
            yield from ((name, Number(n), value) for n, value in _literals(code, written).items())
    for site in (site for site in sites if site.kernel.name.value == listed.owner):
        for name in dict.fromkeys(name for row in listed.rows for name in row):
            if name in site.passed:
                literals = _literals(code, *site.passed[name])
                yield from ((name, Number(node), value) for node, value in literals.items())
            else:
                start = site.seen[0].options.get(name, CONFIG_DEFAULTS.get(name, 0))
                yield name, Keyword(site.options_call, name), start


def _uses(code: Code, sites: list[LaunchSite], place: Place) -> list[tuple[LaunchSite, str]]:
    """The launches that a place reaches, and its name in each."""
    if isinstance(place, Keyword):
        return [(site, place.name) for site in sites if site.options_call is place.node]
    return [
        (site, name)
        for site in sites
        for name, expressions in site.passed.items()
        if place.node in code.values(*expressions)
    ]
