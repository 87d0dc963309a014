"""The export's folder. Only what an earlier export wrote, and nobody has changed, is replaced."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from flopsmith.export.outcome import Export
from flopsmith.protocol.errors import UsageError

INDEX = "export.json"


def require_folder(folder: Path) -> None:
    if any(os.path.lexists(each) and not each.is_dir() for each in (folder, *folder.parents)):
        raise UsageError(f"{folder} cannot be a folder: a file is in the way. Give another --out.")


def write_export(folder: Path, export: Export, files: Mapping[str, bytes]) -> Export:
    """Checks every path before it writes any."""
    earlier = _written_earlier(folder)
    for name, data in files.items():
        path = folder / name
        if not path.resolve().is_relative_to(folder.resolve()):
            raise UsageError(f"{path} would lie outside {folder}. Give another --out.")
        require_folder(path.parent)
        if os.path.lexists(path) and _digest_of(path) not in (earlier.get(name, ""), _digest(data)):
            raise _would_overwrite(path)
    digests = {name: _digest(data) for name, data in files.items()}
    export = export.model_copy(update={"files": digests})
    index = export.model_dump_json(indent=2, exclude={"folder"}, ensure_ascii=True) + "\n"
    for name, data in {**files, INDEX: index.encode()}.items():
        _replace(folder / name, data)
    for path, digest in ((folder / name, earlier[name]) for name in earlier.keys() - files.keys()):
        if path.resolve().is_relative_to(folder.resolve()) and _digest_of(path) == digest:
            path.unlink()
            with suppress(OSError):
                path.parent.rmdir()
    return export.model_copy(update={"folder": str(folder)})


def _written_earlier(folder: Path) -> dict[str, str]:
    if not os.path.lexists(folder / INDEX):
        return {}
    try:
        return Export.model_validate_json((folder / INDEX).read_bytes()).files
    except (ValidationError, OSError):
        raise _would_overwrite(folder / INDEX) from None


def _would_overwrite(path: Path) -> UsageError:
    return UsageError(
        f"The export would overwrite {path}, which is yours or has been edited. Nothing was "
        "written. Move it away, or give another --out."
    )


def _replace(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        draft.unlink(missing_ok=True)  # Someone else's folder may hold a link of this name.
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _digest_of(path: Path) -> str | None:
    return _digest(path.read_bytes()) if path.is_file() and not path.is_symlink() else None
