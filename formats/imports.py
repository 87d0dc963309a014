"""Finds the user's modules that a file imports."""

import ast
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from flopsmith.files import read_text
from flopsmith.formats.task import parsed
from flopsmith.protocol.errors import UsageError

MAX_IMPORTED_FILES = 500
MAX_IMPORTED_BYTES = 4 * 2**20
_FOLDERS_ABOVE = 3
_NEVER_THE_USERS = {*sys.stdlib_module_names, "torch", "triton", "numpy", "pytest"}


class Imports:
    """Finds the user's modules that a file imports, by reading and never by running it."""

    def __init__(self, original: Path, example: Path | None) -> None:
        """`original` is followed, but not collected: candidates take its place."""
        self._original = original
        self._names: list[str] = []
        roots = [example.parent, _package_root(example)] if example else []
        own = _package_root(original)
        roots += [own, Path.cwd(), *own.parents[:_FOLDERS_ABOVE]]
        # The sandbox sees installed packages where they are.
        self._roots = [root for root in dict.fromkeys(roots) if not any(root.glob("*.dist-info"))]

    def name_of_original(self) -> str | None:
        """As it is imported. `.__init__` stays, for a package's own file."""
        own = module_path(self._original).with_suffix("").parts
        name = max([".".join(own), *self._names], key=lambda dotted: dotted.count("."))
        is_usable = name.split(".")[0] not in _NEVER_THE_USERS and "." not in self._original.stem
        return name if is_usable or len(own) > 1 else None

    def of(self, start: Path) -> dict[str, str]:
        """The text of all that `start` imports, by its place in a task folder."""
        name = self.name_of_original() if start == self._original else None
        place = Path(*name.split(".")) if name else module_path(start)
        files: dict[str, str] = {}
        waiting, seen = [(start, place)], {(start, place)}
        while waiting:
            for path, place in filter(None, map(self._find, _imported(*waiting.pop()))):
                if (path, place) in seen:
                    continue
                seen.add((path, place))
                if path == self._original:
                    self._names.append(".".join(place.with_suffix("").parts))
                else:
                    waiting.append((path, place))
                    files[f"project/{place}"] = read_text(path)
            size = sum(map(len, files.values()))
            if len(files) > MAX_IMPORTED_FILES or size > MAX_IMPORTED_BYTES:
                raise UsageError(
                    f"{start.name} imports over {MAX_IMPORTED_FILES} files or "
                    f"{MAX_IMPORTED_BYTES >> 20} MB of your code. Install the package, or move the "
                    "kernel to a module with fewer imports."
                )
        return files

    def _find(self, parts: tuple[str, ...]) -> tuple[Path, Path] | None:
        """A module's file, and its path below the root that it is imported from."""
        if not parts or parts[0] in _NEVER_THE_USERS:
            return None
        places = (Path(*parts, "__init__.py"), Path(*parts[:-1], f"{parts[-1]}.py"))
        options = ((root / place, place) for root in self._roots for place in places)
        return next(((path.resolve(), place) for path, place in options if path.is_file()), None)


def _package_root(path: Path) -> Path:
    return next(folder for folder in path.parents if not (folder / "__init__.py").is_file())


def module_path(path: Path) -> Path:
    return path.relative_to(_package_root(path))


def _imported(path: Path, place: Path) -> Iterator[tuple[str, ...]]:
    """All that might be modules, with the packages above them and above the file itself."""
    names = [place.parent.parts]
    with suppress(UsageError):  # A file that is not Python may never be imported.
        for node in ast.walk(parsed(path, read_text(path))):
            if isinstance(node, ast.Import):
                names += [tuple(alias.name.split(".")) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = place.parts[: -node.level] if node.level else ()
                base += tuple(node.module.split(".")) if node.module else ()
                names += [(*base, alias.name) for alias in node.names]
    for name in names:
        yield from (name[:length] for length in range(1, len(name) + 1))
