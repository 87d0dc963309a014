"""Puts what several files need of themselves into one, renaming whatever would collide."""

import ast
import builtins
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from flopsmith.export.renaming import rename_globals
from flopsmith.export.statements import File, bound_by, reached, unused_name

_WORKER = Path(__file__).parents[1] / "worker"


@dataclass(frozen=True)
class Linked:
    text: str
    """Without its imports."""
    names: dict[str, str]
    """What each of its globals is called now."""

    def name_for(self, dotted: str) -> str:
        head, dot, rest = dotted.partition(".")
        return self.names[head] + dot + rest


class Linker:
    def __init__(self, reserved: Iterable[str], imports: str) -> None:
        self._taken = {*dir(builtins), *reserved}
        self._imported: dict[str, str] = {}
        self._imports: dict[tuple[str, str], None] = {}
        self.add(imports, bound_by(File.of(imports).body), "")

    def add(
        self, source: str, wanted: Iterable[str], suffix: str, marks_all: bool = False
    ) -> Linked:
        """A name gets the suffix if it is taken. With `marks_all`, all but imports do."""
        body = File.of(source).body
        # They are needed for what they do, and not for a name.
        effects = [
            each
            for each in body
            if "__future__" in "".join(each.imports.values())
            or re.match(r"triton\.set_allocator\(", ast.unparse(each.tree))
        ]
        needed = reached(body, {*wanted, *(name for each in effects for name in each.uses)})
        body = [each for each in body if each in needed or each in effects]
        own = bound_by(body) - {"*"}
        defined = bound_by(each for each in body if not each.is_import)
        imported = {k: v for e in body for k, v in e.imports.items() if k not in defined}
        names = {}
        for name in sorted(own):
            is_shared = name in imported and self._imported.get(name) == imported[name]
            is_free = name not in self._taken and not (marks_all and name in defined)
            new = name if is_shared or is_free else unused_name(name + suffix, self._taken | own)
            names[name] = new
            self._taken.add(new)
            if name in imported:
                self._imported[new] = imported[name]
        renames = {name: new for name, new in names.items() if new != name}
        body = File.of(rename_globals("".join(each.text for each in body), renames)).body
        for each in body:
            self._note_imports(each.tree.body if each.is_import else [])
        return Linked("".join(each.text for each in body if not each.is_import).strip("\n"), names)

    def new_name(self, wanted: str) -> str:
        name = unused_name(wanted, self._taken)
        self._taken.add(name)
        return name

    @property
    def imports(self) -> str:
        lines: dict[str, list[str]] = {}
        for source, name in sorted(self._imports):
            lines.setdefault(f"from {source} import " if source else f"import {name}", [])
            lines.get(f"from {source} import ", []).append(name)
        groups: dict[int, list[str]] = {}
        for start, names in lines.items():
            package = re.split(r"[ .]", start)[1]
            rank = 0 if package == "__future__" else 1 if package in sys.stdlib_module_names else 2
            groups.setdefault(rank, []).extend([start + "*"] * ("*" in names))
            if names != ["*"]:
                groups[rank].append(start + ", ".join(each for each in names if each != "*"))
        return "\n\n".join("\n".join(groups[rank]) for rank in sorted(groups))

    def _note_imports(self, nodes: list[ast.stmt]) -> None:
        for node in nodes:
            assert isinstance(node, ast.Import | ast.ImportFrom)
            source = node.module or "" if isinstance(node, ast.ImportFrom) else ""
            self._imports |= dict.fromkeys((source, ast.unparse(each)) for each in node.names)


def carried(*files: str, without: str = "") -> str:
    """Files of the worker's as one source. `without` is a name to leave undefined."""
    source = "\n\n".join(
        "".join(
            each.text
            for each in File.of(_read(name)).body
            if not each.is_import or "from flopsmith" not in each.text
            if without not in each.binds
        )
        for name in files
    )
    return re.sub(r"  # type: ignore.*", "", source)


def _read(name: str) -> str:
    paths = (
        _WORKER / folder / f"{name}.py"
        for folder in ("export/carried", "runtime", "", "../protocol")
    )
    return next(each for each in paths if each.exists()).read_text(encoding="utf-8")
