"""The code that a worker gets: `worker/` and `protocol/`, shadowing any installed flopsmith."""

from pathlib import Path

from flopsmith.worker import wire


def worker_files() -> dict[str, bytes]:
    """Contents by path, relative to the folder that goes first on the worker's `sys.path`."""
    protocol = _files("protocol", _worker_folder().with_name("protocol"))
    return {"flopsmith/__init__.py": b""} | protocol | _files("worker", _worker_folder())


def node_files() -> dict[str, bytes]:
    """What another machine needs to sandbox a worker."""
    return worker_files() | _files("sandbox", Path(__file__).resolve().parent)


def _files(package: str, source: Path) -> dict[str, bytes]:
    return {
        f"flopsmith/{package}/{path.relative_to(source)}": path.read_bytes()
        for path in source.rglob("*")
        if "__pycache__" not in path.relative_to(source).parts and path.is_file()
    }


def checkout() -> Path | None:
    """The source tree that flopsmith runs from. None for an installed wheel."""
    folder = _worker_folder().parent
    return folder if (folder / "pyproject.toml").exists() else None


def _worker_folder() -> Path:
    return Path(wire.__file__).resolve().parent
