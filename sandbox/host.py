"""Runs workers on this machine, under whichever mechanisms it is given."""

import dataclasses
import json
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.sandbox import staging
from flopsmith.sandbox.connection import start_subprocess_worker
from flopsmith.sandbox.environment import worker_environment
from flopsmith.sandbox.interface import Cards, Isolation, Place, Worker
from flopsmith.sandbox.interpreter import python_environment
from flopsmith.sandbox.places import local_places
from flopsmith.worker.isolation.confinement import UNCONFINED_VARIABLE
from flopsmith.worker.isolation.linux import remove_tree
from flopsmith.worker.isolation.plan import Namespaces, Plan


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
        command = [str(self.python), "-m", "flopsmith.worker.isolation.launch", _as_json(plan)]
        # The launcher removes the tree itself, unless something has killed it.
        return start_subprocess_worker(command, tree, environment, partial(remove_tree, tree))


def _as_json(plan: Plan) -> str:
    return json.dumps(dataclasses.asdict(plan))


def _fill(tree: Path) -> None:
    (tree / "scratch").mkdir()
    (tree / "root").mkdir()
    for name, content in staging.worker_files().items():
        file = tree / "code" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
