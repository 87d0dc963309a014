"""The user's own module, with an example that calls it."""

import ast
import base64
import re
from dataclasses import replace
from pathlib import Path

from flopsmith.files import expanded, read_text
from flopsmith.formats.imports import Imports, module_path
from flopsmith.formats.task import ORIGINAL, Format, Origin, TaskLocation, TaskSources, parsed
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.recording import EXAMPLE_CLASSES, ImportJob
from flopsmith.pysource.parsing import parse
from flopsmith.pysource.statements import File, reached, text_of

MAX_DATA_BYTES = 8 * 2**20
_OWN_EXAMPLE = re.compile(r"^(?:if .*__main__|def test|class Test)", re.MULTILINE)


def _read(given: TaskLocation) -> TaskSources:
    """With no example, the file's own `__main__` block or tests are one."""
    text, path, function = given.text, given.path.resolve(), given.function
    example = given.example and expanded(given.example).resolve()
    example = None if example == path else example
    if example is None and not _OWN_EXAMPLE.search(text):
        raise UsageError(
            f"Give --example FILE: a script or pytest file that calls `{function}` of {path.name}. "
            "For `bench`, first make a task folder from the two with `flopsmith init`."
        )
    imports = Imports(path, example)
    job = ImportJob("function", path.name, function=function, has_callers=FORMAT.has_callers)
    if example:
        place = Path("project", module_path(example))
        needed = _example_files(example, place, imports)
        encoded = {name: base64.b64encode(data).decode() for name, data in needed.items()}
        job = replace(job, example=str(place), example_name=example.name, example_files=encoded)
    return TaskSources(
        name=re.sub(r"[^\w.-]", "_", function or path.stem),
        files={ORIGINAL: text, **imports.of(path)},
        start=text,
        origin=Origin.of(FORMAT.name, path),
        pending=replace(job, module=imports.name_of_original()),
    )


def _example_files(example: Path, place: Path, imports: Imports) -> dict[str, bytes]:
    """The example, each conftest.py above it, what they import and its data, by their places."""
    texts = imports.of(example) | {str(place): read_text(example)}
    for folder, folder_place in zip(example.parents, place.parents, strict=False):
        conftest = folder / "conftest.py"
        if conftest.is_file() and "pytest" in (text := read_text(conftest)):
            texts |= imports.of(conftest) | {str(folder_place / conftest.name): text}
    texts |= _classes_of(read_text(example))
    return {name: text.encode() for name, text in texts.items()} | _data_files(example, place)


def _classes_of(example: str) -> dict[str, str]:
    """Its classes, and its functions that need no global value, in a file that calls nothing."""
    body = File.of(example).body if parse(example) else []
    names = [
        line.name
        for line in body
        if line.name and not line.name.lower().startswith("test")
        if isinstance(line.node, ast.ClassDef)
        or all(needed.name or needed.is_import for needed in reached(body, [line.name]))
    ]
    wanted = {*reached(body, names), *(line for line in body if line.is_future_import)}
    text = text_of(line for line in body if line in wanted)
    return {f"project/{EXAMPLE_CLASSES}.py": text} if names else {}


def _data_files(example: Path, place: Path) -> dict[str, bytes]:
    """Those that the example names, whether it reads them from its folder or the working one."""
    nodes = ast.walk(parsed(example, read_text(example)))
    strings = {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
    names = (text for text in strings if re.fullmatch(r"[\w][\w /-]{0,200}(\.\w+)+", text))
    files: dict[str, bytes] = {}
    for name in sorted(name for name in names if not name.endswith(".py")):
        if path := next(filter(Path.is_file, (example.parent / name, Path(name))), None):
            if path.stat().st_size + sum(map(len, files.values())) // 2 > MAX_DATA_BYTES:
                raise UsageError(
                    f"{example.name} names {path}, and its data files may have "
                    f"{MAX_DATA_BYTES >> 20} MB in all. Have it make its inputs at random."
                )
            files[name] = files[str(place.parent / name)] = path.read_bytes()
    return files


FORMAT = Format(
    "function", lambda given: bool(given.function or given.example), _read, has_callers=True
)
