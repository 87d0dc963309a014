"""Moves this process into new namespaces, and into a root that holds only what it needs."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from flopsmith.protocol.sandbox import Namespaces
from flopsmith.worker.isolation import confinement, linux

_CLONE_FLAGS = {
    Namespaces.NETWORK: 0x10000000 | 0x40000000 | 0x08000000,  # User, network and IPC.
    Namespaces.FILES: 0x00020000,
    Namespaces.PROCESSES: 0x20000000,
}
_READ_ONLY, _NO_SUID, _NO_DEVICES, _NO_EXEC = 1, 2, 4, 8
_REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1 << 5, 1 << 12, 1 << 14, 1 << 18
_DETACH = 2

# Root may write these by ownership alone, with no capability.
_KERNEL_SETTINGS = ("sys", "sysrq-trigger", "irq", "bus", "fs", "acpi", "scsi", "driver")
_DESCRIPTOR_LINKS = {"fd": "", "stdin": "0", "stdout": "1", "stderr": "2"}


def unshare(level: int) -> None:
    """Enters new namespaces. That of processes takes effect in the next child."""
    user, group = os.geteuid(), os.getegid()
    linux.call("unshare", sum(flags for since, flags in _CLONE_FLAGS.items() if since <= level))
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with suppress(OSError):  # Counted for this namespace: no one in it gets capabilities anew.
        Path("/proc/sys/user/max_user_namespaces").write_text("0")


def change_root(root: Path, readable: Sequence[Path], scratch: Path, *, own_proc: bool) -> None:
    """Makes the empty folder `root` the root. Paths inside are the same as outside."""
    _mount(None, Path("/"), _RECURSIVE | _PRIVATE)
    _mount("tmpfs", root, _NO_SUID, kind="tmpfs", options="mode=755")
    shown: list[Path] = []
    for real in sorted({_copy_links(path, root) for path in readable}):
        if not any(real.is_relative_to(folder) for folder in shown):
            _bind(real, root)
            shown.append(real)
    _make_read_only(_mounts_under(root))
    _bind(_copy_links(scratch, root), root)
    _add_devices(root)
    _add_proc(root, own_proc)
    _make_read_only([root])
    os.chdir(root)
    linux.call("pivot_root", b".", b".")
    linux.call("umount2", b".", _DETACH)


def _add_devices(root: Path) -> None:
    for device in confinement.devices():
        _bind(_copy_links(device, root), root)
    for name, number in _DESCRIPTOR_LINKS.items():
        (root / "dev" / name).symlink_to(Path("/proc/self/fd", number))
    (root / "dev/shm").mkdir()
    _mount("tmpfs", root / "dev/shm", _NO_SUID | _NO_DEVICES, kind="tmpfs", options="size=256m")


def _add_proc(root: Path, own_proc: bool) -> None:
    proc = root / "proc"
    proc.mkdir()
    if own_proc:
        _mount("proc", proc, _NO_SUID | _NO_DEVICES | _NO_EXEC, kind="proc")
    else:
        _mount("/proc", proc, _BIND | _RECURSIVE)
    for path in (proc / name for name in _KERNEL_SETTINGS):
        if path.exists():
            _mount(str(path), path, _BIND | _RECURSIVE)
            _make_read_only([path])


def _copy_links(path: Path, root: Path) -> Path:
    """Gives `root` each symbolic link on the way to `path`. Returns where the way ends."""
    here = Path("/")
    for part in path.parts[1:]:
        here = here.parent if part == ".." else here / part
        if here.is_symlink():
            copy = root / here.relative_to("/")
            if not copy.is_symlink():
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.symlink_to(here.readlink())
            here = _copy_links(here.parent / here.readlink(), root)
    return here


def _bind(source: Path, root: Path) -> None:
    target = root / source.relative_to("/")
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            target.mkdir()
        else:
            target.touch()
    _mount(str(source), target, _BIND | _RECURSIVE)


def _mounts_under(root: Path) -> list[Path]:
    points = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    unescaped = (re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), p) for p in points)
    return [path for path in map(Path, map(os.fsdecode, unescaped)) if root in path.parents]


def _make_read_only(mounts: Sequence[Path]) -> None:
    for path in mounts:
        try:
            present = os.statvfs(path).f_flag
        except (PermissionError, FileNotFoundError):
            continue  # Out of our reach, and so of the worker's.
        if not present & _READ_ONLY:
            # The kernel refuses a remount that would clear a flag that was set outside.
            kept = present & (_NO_SUID | _NO_DEVICES | _NO_EXEC)
            _mount(None, path, _REMOUNT | _BIND | _READ_ONLY | kept)


def _mount(source: str | None, target: Path, flags: int, kind: str = "", options: str = "") -> None:
    try:
        origin = os.fsencode(source or "none")
        linux.call("mount", origin, bytes(target), kind.encode(), flags, options.encode() or None)
    except OSError as error:
        error.filename = str(target)
        raise
