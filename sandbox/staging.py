"""The code that a worker gets: `worker/` and `protocol/`, shadowing any installed flopsmith."""

from pathlib import Path

from flopsmith import files

_ROOT = Path(__file__).resolve().parents[1]


def worker_files() -> dict[str, bytes]:
    """Contents by path, relative to the folder that goes first on the worker's `sys.path`."""
    protocol = _files("protocol")
    return {"flopsmith/__init__.py": b""} | protocol | _files("worker")


def node_files() -> dict[str, bytes]:
    """What another machine needs to sandbox a worker."""
    return (
        worker_files()
        | _files("sandbox")
        | {"flopsmith/files.py": Path(files.__file__).read_bytes()}
    )


def _files(package: str) -> dict[str, bytes]:
    source = _ROOT / package
    return {
        f"flopsmith/{package}/{path.relative_to(source)}": path.read_bytes()
        for path in source.rglob("*")
        if "__pycache__" not in path.relative_to(source).parts and path.is_file()
    }


def checkout() -> Path | None:
    """The source tree that flopsmith runs from. None for an installed wheel."""
    return _ROOT if (_ROOT / "pyproject.toml").exists() else None
