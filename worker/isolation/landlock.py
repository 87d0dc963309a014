"""Landlock: a process denies itself files, ports and signals, with no privilege needed."""

import os
import stat
import struct
from collections.abc import Iterable
from pathlib import Path

from flopsmith.worker.isolation import linux

# The first version of the kernel's interface that covers each of these.
TRUNCATION_ABI = 3
TCP_ABI = 4
SCOPE_ABI = 6
UNIX_SOCKET_ABI = 9
UDP_ABI = 10

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER = 1, 2, 4, 8
_MAKE_DEVICE = 1 << 6 | 1 << 11
_REFER, _TRUNCATE, _CONNECT_UNIX = 1 << 13, 1 << 14, 1 << 16
_READ = _EXECUTE | _READ_FILE | _READ_FOLDER
_FOR_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE

# Device ioctls are left alone: a GPU needs them, and no other device can be opened.
_FILE_RIGHTS = {1: _REFER - 1, 2: _REFER, TRUNCATION_ABI: _TRUNCATE, UNIX_SOCKET_ABI: _CONNECT_UNIX}
_NETWORK_RIGHTS = {TCP_ABI: 0b0011, UDP_ABI: 0b1100}
_SCOPES = {SCOPE_ABI: 0b11}


def abi() -> int:
    """The version of Landlock here, or 0 without it."""
    try:
        return linux.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def restrict(*, read: Iterable[Path], use: Iterable[Path], own: Iterable[Path]) -> None:
    """Denies this thread and its future children all else that this kernel can deny.

    Files under `use` can be written too; under `own`, also made and removed.
    """
    version = abi()
    files, network, scopes = (
        sum(rights for since, rights in table.items() if since <= version)
        for table in (_FILE_RIGHTS, _NETWORK_RIGHTS, _SCOPES)
    )
    attributes = struct.pack("QQQ", files, network, scopes)
    ruleset = linux.call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    try:
        for paths, rights in ((read, _READ), (use, _READ | _FOR_FILES), (own, ~_MAKE_DEVICE)):
            for path in paths:
                _allow(ruleset, path, rights & files)
        _allow(ruleset, Path("/dev"), _READ_FOLDER)  # To find out which GPUs there are.
        linux.call("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: Path, rights: int) -> None:
    try:
        descriptor = os.open(path, os.O_PATH)
    except OSError:
        return
    try:
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            rights &= _FOR_FILES
        rule = struct.pack("=Qi", rights, descriptor)
        linux.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
    finally:
        os.close(descriptor)
