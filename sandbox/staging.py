"""The code that a worker gets: `worker/` alone, as a package that shadows any installed one."""

from pathlib import Path

from flopsmith.worker import wire


def worker_files() -> dict[str, bytes]:
    """Contents by path, relative to the folder that goes first on the worker's `sys.path`."""
    source = _worker_folder()
    files = {
        f"flopsmith/worker/{path.relative_to(source)}": path.read_bytes()
        for path in source.rglob("*")
        if "__pycache__" not in path.relative_to(source).parts and path.is_file()
    }
    return {"flopsmith/__init__.py": b""} | files


def checkout() -> Path | None:
    """The source tree that flopsmith runs from. None for an installed wheel."""
    folder = _worker_folder().parent
    return folder if (folder / "pyproject.toml").exists() else None


def _worker_folder() -> Path:
    return Path(wire.__file__).resolve().parent
