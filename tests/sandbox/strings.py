"""Drives the puppet worker and its runners."""

import os
import time
from contextlib import suppress
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
WORKERS = Path(__file__).parent / "workers"
PUPPET_ENVIRONMENT = {"PYTHONPATH": str(WORKERS), "FLOPSMITH_SANDBOX_PATHS": str(WORKERS)}
REFUSALS = ("PermissionError", "FileNotFoundError", "OSError", "ConnectionRefusedError")


class Failed(Exception):
    """The code raised. The message starts with the exception's name."""


def _value(reply):
    if "error" in reply:
        raise Failed(f"{reply['error']}\n{reply.get('trace', '')}")
    return reply["value"]


class _Evaluator:
    def can(self, code):
        """False if the system refuses it."""
        try:
            self(code)
        except Failed as error:
            if str(error).split()[0] not in REFUSALS:
                raise
            return False
        return True


class Puppet(_Evaluator):
    """Calling it runs statements in the worker, and returns the value of the last line."""

    def __init__(self, sandbox):
        self.worker = sandbox.start("puppet")
        self._runners = 0

    def __call__(self, code):
        return _value(self.worker.ask({"code": code}, 300))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.worker.stop()

    def spawn(self, folder=None):
        self._runners += 1
        name = f"runner{self._runners}"
        self(f"{name} = spawner.spawn(Path({folder or name!r}))\nNone")
        return Runner(self, name)


class Runner(_Evaluator):
    def __init__(self, puppet, name):
        self._puppet = puppet
        self.name = name

    def __call__(self, code, seconds=50):
        self.child(f"channel.send({{'code': {code!r}}})")
        return _value(self.child(f"channel.receive({seconds})"))

    def child(self, expression):
        return self._puppet(f"{self.name}.{expression}")


def eventually(condition):
    deadline = time.monotonic() + 30
    # Not asked again once it holds: a process has no command line for a moment during exec.
    while not (outcome := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return outcome


def processes_with(marker):
    """The processes of this machine whose command line holds `marker`."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        with suppress(OSError):
            if marker.encode() in Path(f"/proc/{pid}/cmdline").read_bytes():
                found.append(int(pid))
    return found


def daemon(marker):
    """Code that leaves an orphan in a session of its own, which `marker` identifies."""
    return (
        "import subprocess\n"
        f"subprocess.run(['sh', '-c', 'setsid sh -c \"sleep 120; : {marker}\" &']).returncode"
    )
