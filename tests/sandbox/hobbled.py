"""An orchestrator on a poorer machine: `hobbled.py FOLDER HANDICAP...` prints what it finds."""

import ctypes
import dataclasses
import json
import os
import platform
import struct
import sys
from pathlib import Path

from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.worker.isolation import linux
from tests.sandbox.reach import what_a_runner_reaches

SYSTEM_CALLS = {
    "x86_64": {"unshare": 272, "mount": 165, "landlock": 444},
    "aarch64": {"unshare": 97, "mount": 40, "landlock": 444},
}


def forbid(name):
    """Fail one system call with EPERM from now on, as a container's seccomp profile does."""
    number = SYSTEM_CALLS[platform.machine()][name]
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    linux.call("prctl", 38, 1, 0, 0, 0)
    linux.call("prctl", 22, 2, struct.pack("HP", len(steps), ctypes.addressof(program)), 0, 0)


def become(user):
    outside = os.geteuid(), os.getegid()
    linux.call("unshare", 0x10000000 | 0x20000)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {outside[0]} 1")
    Path("/proc/self/gid_map").write_text(f"{user} {outside[1]} 1")


if __name__ == "__main__":
    for handicap in sys.argv[2:]:
        if handicap == "not-root":
            become(1000)
        elif handicap == "masked-proc":  # As in a container, where no new /proc can be mounted.
            become(0)
            linux.call("mount", b"/dev/null", b"/proc/version", None, 1 << 12, None)
        else:
            forbid(handicap)
    sandbox = choose_sandbox("local")
    reached = sorted(what_a_runner_reaches(sandbox, Path(sys.argv[1])))
    print(json.dumps(dataclasses.asdict(sandbox.isolation) | {"reached": reached}))
