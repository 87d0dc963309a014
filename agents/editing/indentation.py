"""Carries a replacement from the model's indentation to the file's."""

_TAB_COLUMNS = 4


def depth_map(search: list[str], found: list[str]) -> dict[int, int] | None:
    """The file's depth for each depth in SEARCH, or None if the two nest differently."""
    pairs = sorted(set(zip(_depths(search), _depths(found), strict=True)))
    mapping = dict(pairs)
    targets = list(mapping.values())
    return mapping if len(mapping) == len(pairs) and targets == sorted(targets) else None


def reindent(replace: list[str], mapping: dict[int, int], tabs: bool) -> list[str]:
    if min(_depths(replace), default=None) == min(mapping.values()) > min(mapping):
        mapping = {0: 0}  # Only SEARCH had lost its indentation.
    return [_moved(line, mapping, tabs) if line else line for line in replace]


def uses_tabs(lines: list[str]) -> bool:
    starts = [line[0] for line in lines if line.strip()]
    return starts.count("\t") > starts.count(" ")


def _moved(line: str, mapping: dict[int, int], tabs: bool) -> str:
    depth = _depth(line)
    anchor = depth if depth in mapping else max((d for d in mapping if d < depth), default=None)
    anchor = min(mapping) if anchor is None else anchor
    columns = max(mapping[anchor] + depth - anchor, 0)
    levels, spaces = divmod(columns, _TAB_COLUMNS) if tabs else (0, columns)
    return "\t" * levels + " " * spaces + line.lstrip()


def _depths(lines: list[str]) -> list[int]:
    return [_depth(line) for line in lines if line.strip()]


def _depth(line: str) -> int:
    return len(line[: len(line) - len(line.lstrip())].expandtabs(_TAB_COLUMNS))
