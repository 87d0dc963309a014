"""Finds the user's modules that a file imports, by reading and never by running it."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

from flopsmith.files import read_text
from flopsmith.protocol.errors import UsageError
from flopsmith.pysource.parsing import parse_python

MAX_FILES = 500
MAX_BYTES = 4 * 2**20
_FOLDERS_ABOVE = 3
_NEVER_THE_USERS = {*sys.stdlib_module_names, "torch", "triton", "numpy", "pytest"}


class Imports:
    """`subject` is the file that candidates stand in for. It is followed, but not collected."""

    def __init__(self, subject: Path, example: Path | None) -> None:
        self._subject = subject
        self._names: list[str] = []
        roots = [example.parent, package_root(example)] if example else []
        own = package_root(subject)
        roots += [own, Path.cwd(), *own.parents[:_FOLDERS_ABOVE]]
        # The sandbox sees installed packages where they are.
        self._roots = [each for each in dict.fromkeys(roots) if not any(each.glob("*.dist-info"))]

    def name_of_subject(self) -> str | None:
        """As it is imported. `.__init__` stays, for a package's own file."""
        own = module_path(self._subject).with_suffix("").parts
        name = max([".".join(own), *self._names], key=lambda each: each.count("."))
        is_usable = name.partition(".")[0] not in _NEVER_THE_USERS and "." not in self._subject.stem
        return name if is_usable or len(own) > 1 else None

    def of(self, start: Path) -> dict[str, str]:
        """By their place in a task folder."""
        name = self.name_of_subject() if start == self._subject else None
        place = Path(*name.split(".")) if name else module_path(start)
        files: dict[str, str] = {}
        waiting, seen = [(start, place)], {(start, place)}
        while waiting:
            path, place = waiting.pop()
            for found in filter(None, map(self._find, _imported(path, place))):
                if found in seen:
                    continue
                seen.add(found)
                if found[0] == self._subject:
                    self._names.append(".".join(found[1].with_suffix("").parts))
                else:
                    waiting.append(found)
                    files[f"project/{found[1]}"] = read_text(found[0])
            if len(files) > MAX_FILES or sum(map(len, files.values())) > MAX_BYTES:
                raise UsageError(
                    f"{start.name} imports over {MAX_FILES} files or {MAX_BYTES >> 20} MB of your "
                    "code. Install the package, or move the kernel to a module with fewer imports."
                )
        return files

    def _find(self, parts: tuple[str, ...]) -> tuple[Path, Path] | None:
        if not parts or parts[0] in _NEVER_THE_USERS:
            return None
        places = (Path(*parts, "__init__.py"), Path(*parts[:-1], f"{parts[-1]}.py"))
        options = ((root / place, place) for root in self._roots for place in places)
        return next(((path.resolve(), at) for path, at in options if path.is_file()), None)


def package_root(path: Path) -> Path:
    return next(each for each in path.parents if not (each / "__init__.py").is_file())


def module_path(path: Path) -> Path:
    return path.relative_to(package_root(path))


def parsed(path: Path, text: str | None = None) -> ast.Module:
    try:
        return parse_python(read_text(path) if text is None else text)
    except SyntaxError as error:
        raise UsageError(f"{path}, line {error.lineno}, is not Python: {error.msg}.") from error
    except (RecursionError, MemoryError) as error:
        raise UsageError(f"{path} is nested too deeply to be read.") from error


def _imported(path: Path, place: Path) -> Iterator[tuple[str, ...]]:
    """All that might be modules, with the packages above them and above the file itself."""
    names = [place.parent.parts]
    try:
        tree = parsed(path)
    except UsageError:  # It may never be imported.
        tree = ast.Module([], [])
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [tuple(each.name.split(".")) for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = place.parts[: -node.level] if node.level else ()
            base += tuple(node.module.split(".")) if node.module else ()
            names += [(*base, each.name) for each in node.names]
    for name in names:
        yield from (name[:length] for length in range(1, len(name) + 1))
