"""The user's own module, with an example that calls it."""

import ast
import base64
import re
from dataclasses import replace
from pathlib import Path

from flopsmith.files import expanded, read_text
from flopsmith.formats.imports import Imports, module_path, parsed
from flopsmith.formats.task import ORIGINAL, Origin, TaskSources
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.recording import ImportJob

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
    pending = ImportJob(format="function", name=path.name, function=function)
    if example:
        place = Path("project", module_path(example))
        needed = imports.of(example) | {str(place): read_text(example)}
        for conftest, at in _conftests(example, place):
            needed |= imports.of(conftest) | {str(at): read_text(conftest)}
        encoded = {name: each.encode() for name, each in needed.items()}
        encoded |= _data_files(example, place.parent)
        texts = {name: base64.b64encode(data).decode() for name, data in encoded.items()}
        pending = replace(
            pending, example=str(place), example_name=example.name, example_files=texts
        )
    files = {ORIGINAL: text, **imports.of(path)}
    pending = replace(pending, module=imports.name_of_subject())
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
