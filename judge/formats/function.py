"""The user's own module, with an example that calls it."""

import ast
import base64
import re
from pathlib import Path

from flopsmith.judge.formats.imports import Imports, module_path, parsed
from flopsmith.judge.origin import Origin
from flopsmith.judge.task_sources import ORIGINAL, Pending, TaskSources
from flopsmith.judge.text_files import read_text
from flopsmith.worker.errors import UsageError
from flopsmith.worker.home import expanded

MAX_DATA_BYTES = 8 * 2**20
_OWN_EXAMPLE = re.compile(r"^(?:if .*__main__|def test|class Test)", re.MULTILINE)


def read_function(path: Path, text: str, function: str | None, example: Path | None) -> TaskSources:
    """With no `example`, the file's own `__main__` block or tests are one."""
    path, example = path.resolve(), example and expanded(example).resolve()
    example = None if example == path else example
    if example is None and not _OWN_EXAMPLE.search(text):
        raise UsageError(
            f"Give --example FILE: a script or pytest file that calls `{function}` of {path.name}. "
            "For `bench`, first make a task folder from the two with `flopsmith init`."
        )
    imports = Imports(path, example)
    pending = Pending(format="function", name=path.name, function=function)
    if example:
        place = Path("project", module_path(example))
        needed = imports.of(example) | {str(place): read_text(example)}
        for conftest, at in _conftests(example, place):
            needed |= imports.of(conftest) | {str(at): read_text(conftest)}
        encoded = {name: each.encode() for name, each in needed.items()}
        encoded |= _data_files(example, place.parent)
        pending.example, pending.example_name = str(place), example.name
        pending.example_files = {k: base64.b64encode(v).decode() for k, v in encoded.items()}
    files = {ORIGINAL: text, **imports.of(path)}
    pending.module = imports.name_of_subject()
    name = re.sub(r"[^\w.-]", "_", function or path.stem)
    origin = Origin.of("function", path)
    return TaskSources(name=name, files=files, start=text, origin=origin, pending=pending)


def _conftests(example: Path, place: Path) -> list[tuple[Path, Path]]:
    """Each stays as many folders above the example as it is."""
    pairs = zip(example.parents, place.parents, strict=False)
    found = ((folder / "conftest.py", at / "conftest.py") for folder, at in pairs)
    return [(path, at) for path, at in found if path.is_file() and "pytest" in read_text(path)]


def _data_files(example: Path, place: Path) -> dict[str, bytes]:
    """Those that the example names, whether it reads them from its folder or the working one."""
    constants = (each for each in ast.walk(parsed(example)) if isinstance(each, ast.Constant))
    names = {each.value for each in constants if isinstance(each.value, str)}
    names = {name for name in names if re.fullmatch(r"[\w][\w /-]{0,200}(\.\w+)+", name)}
    files: dict[str, bytes] = {}
    for name in sorted(each for each in names if not each.endswith(".py")):
        path = next((p for p in (example.parent / name, Path(name)) if p.is_file()), None)
        if path is None:
            continue
        if path.stat().st_size + sum(map(len, files.values())) // 2 > MAX_DATA_BYTES:
            raise UsageError(
                f"{example.name} names {path}, and its data files may have "
                f"{MAX_DATA_BYTES >> 20} MB in all. Have it make its inputs at random."
            )
        files[name] = files[str(place / name)] = path.read_bytes()
    return files
