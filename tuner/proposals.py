"""The configs that a kernel's author proposes: in `triton.autotune`, or in a plain list.

A plain list is a list of dicts at the top of the file, of which only entry 0 is ever read.
"""

from dataclasses import dataclass
from itertools import islice, product

import libcst as cst

from flopsmith.pysource import syntax
from flopsmith.tuner.code import Code
from flopsmith.tuner.launches import autotune_configs, config_arguments

Row = dict[str, int]
"""A flag is 0 or 1."""

CONFIG_DEFAULTS = {"num_warps": 4, "num_stages": 3, "num_ctas": 1, "maxnreg": 0}
"""What `triton.Config` takes as keywords. It has the same defaults on every card."""

_MOST_ROWS = 256


@dataclass(frozen=True)
class ConfigList:
    owner: str
    """The name of the autotuned kernel, or of the plain list."""
    rows: list[Row]


def plain_lists(code: Code) -> dict[str, cst.List | cst.Tuple]:
    found = {}
    lines = [line for line in code.module.body if isinstance(line, cst.SimpleStatementLine)]
    for statement in (statement for line in lines for statement in line.body):
        match statement:
            case (
                cst.AnnAssign(target=cst.Name() as name, value=cst.List() | cst.Tuple() as rows)
                | cst.Assign(
                    targets=[cst.AssignTarget(target=cst.Name() as name)],
                    value=cst.List() | cst.Tuple() as rows,
                )
            ) if rows.elements and all(map(syntax.entries, syntax.items(rows))):
                if _only_first_is_read(code, name):
                    found[name.value] = rows
    return found


def plain_rows(code: Code, rows: cst.List | cst.Tuple) -> list[Row]:
    return [
        {
            name: value
            for name, written in syntax.entries(row).items()
            for node in code.values(written)
            if (value := syntax.literal(node)) is not None
        }
        for row in syntax.items(rows)[:_MOST_ROWS]
    ]


def autotune_rows(code: Code, kernel: cst.FunctionDef) -> list[Row]:
    configs = autotune_configs(code, kernel)
    rows = [row for config in configs for row in _rows(code, config)][:_MOST_ROWS]
    defaults = {k: v for k, v in CONFIG_DEFAULTS.items() if any(k in row for row in rows)}
    return [defaults | row for row in rows]


def _only_first_is_read(code: Code, target: cst.Name) -> bool:
    names = (node for node in code.nodes if isinstance(node, cst.Name) and node is not target)
    uses = [syntax.index_of(code.ancestors(n)[0]) for n in names if n.value == target.value]
    return bool(uses) and all(index and syntax.integer(index) == 0 for index in uses)


def _rows(code: Code, config: cst.Call) -> list[Row]:
    """The configs that one `triton.Config(...)` stands for, which in a loop is many."""
    columns: dict[object, list[Row]] = {}
    for name, expressions in config_arguments(code, config).items():
        nodes = [node for node in code.values(*expressions) if syntax.literal(node) is not None]
        if not nodes:
            continue
        rows = columns.setdefault(_table_around(code, nodes[0]) or name, [{} for _ in nodes])
        for row, node in zip(rows, nodes, strict=False):
            row[name] = syntax.literal(node) or 0
    combined = islice(product(*columns.values()), _MOST_ROWS)
    return [{name: value for part in parts for name, value in part.items()} for parts in combined]


def _table_around(code: Code, value: cst.CSTNode) -> cst.CSTNode | None:
    """Values from one list of tuples, dicts or calls vary together."""
    match code.ancestors(value):
        case [_, _, cst.Element(), cst.List() | cst.Tuple() as table, *_]:
            return table
    return None
