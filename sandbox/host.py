"""Runs workers on this machine, under whichever mechanisms it is given."""

import dataclasses
import json
import os
import signal
import socket
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from flopsmith.sandbox import staging
from flopsmith.sandbox.environment import worker_environment
from flopsmith.sandbox.interface import Cards, Isolation, Place, Worker
from flopsmith.sandbox.interpreter import python_environment
from flopsmith.sandbox.line import LineWorker
from flopsmith.sandbox.places import local_places
from flopsmith.worker.errors import EnvironmentFault
from flopsmith.worker.process.confinement import UNCONFINED_VARIABLE
from flopsmith.worker.process.plan import Namespaces, Plan
from flopsmith.worker.process.removal import remove_tree
from flopsmith.worker.process.tail import Tail

_CLEAN_UP_SECONDS = 30.0


@dataclass(frozen=True)
class HostSandbox:
    isolation: Isolation
    python: Path
    namespaces: Namespaces = Namespaces.NONE
    landlock: bool = False
    confines_runners: bool = True

    def start(self, module: str, place: Place | None = None) -> Worker:
        tree = None
        try:
            tree = Path(tempfile.mkdtemp(prefix="flopsmith-")).resolve()
            _fill(tree)
            return self._launch(module, tree, place or Place())
        except OSError as error:
            if tree:
                remove_tree(tree)
            raise EnvironmentFault(
                f"A worker could not be started: {error}. "
                "Check that TMPDIR has free space and the machine has free memory."
            ) from error

    def places(self, cards: Cards | None) -> list[Place]:
        return local_places(cards)

    def avoid(self, worker: Worker) -> bool:
        return False

    def _launch(self, module: str, tree: Path, place: Place) -> Worker:
        checkout = staging.checkout()
        plan = Plan(
            module=module,
            tree=str(tree),
            namespaces=self.namespaces,
            landlock=self.landlock,
            hidden=[str(checkout)] if checkout else [],
            personal=[str(Path.cwd()), str(Path.home() / ".local"), str(tree.parent)],
        )
        environment = worker_environment(str(tree / "scratch"), place)
        environment |= python_environment(self.python, tree / "code")
        if not self.confines_runners:
            environment[UNCONFINED_VARIABLE] = "1"
        ours, theirs = socket.socketpair()
        reader, writer = os.pipe()
        with theirs, os.fdopen(writer, "wb") as printed:
            launcher = subprocess.Popen(
                [self.python, "-m", "flopsmith.worker.process.launch", _as_json(plan)],
                stdin=theirs.fileno(),
                stdout=printed,
                stderr=printed,
                cwd=tree,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the orchestrator alone.
            )
        output = Tail()
        drain = threading.Thread(target=_drain, args=(reader, output), daemon=True)
        drain.start()
        return LineWorker(ours, output, partial(_clean_up, launcher, drain, tree))


def _as_json(plan: Plan) -> str:
    return json.dumps(dataclasses.asdict(plan))


def _fill(tree: Path) -> None:
    (tree / "scratch").mkdir()
    (tree / "root").mkdir()
    for name, content in staging.worker_files().items():
        file = tree / "code" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)


def _drain(reader: int, output: Tail) -> None:
    while chunk := os.read(reader, 65536):
        output.add(chunk)
    os.close(reader)


def _clean_up(launcher: subprocess.Popen[bytes], drain: threading.Thread, tree: Path) -> str:
    """The launcher does this itself once the line is cut, unless something has killed it."""
    drain.join(_CLEAN_UP_SECONDS)
    try:
        code = launcher.wait(1)
    except subprocess.TimeoutExpired:
        launcher.kill()
        code = launcher.wait()
    remove_tree(tree)
    fatal = {number.value: number.name for number in signal.Signals}.get(max(-code, code - 128))
    if fatal:
        return f"was ended by {fatal}"
    return f"exited with status {code}" if code else "ended"
