"""A machine with GPUs that are not there, whose referees are `workers/stand_in.py`."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from flopsmith.judge.pool import Pool
from flopsmith.judge.sources import read_task
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.sandbox.interface import Place
from flopsmith.sandbox.places import share_out
from flopsmith.worker.process.limits import GB
from tests.sandbox.strings import eventually
from tests.support.machine import CASES

WORKERS = Path(__file__).parent / "workers"


@dataclass
class Machine:
    folder: Path
    cards: list[str] = field(default_factory=list)
    cores: int = 16
    memory: int = 64 * GB
    use: float = 0.01
    torch: str = "0"
    module: str = "stand_in"
    kind: str = "process"

    def start(self, module, place=None):
        world = {key: getattr(self, key) for key in ("cards", "use", "torch")}
        place = place or Place()
        variables = {
            **place.variables,
            "STAND_IN": json.dumps(world | {"folder": str(self.folder)}),
        }
        return choose_sandbox(self.kind).start(self.module, replace(place, variables=variables))

    def places(self, cards):
        return share_out(cards, self.cores, self.memory)

    def avoid(self, worker):
        return False

    def pool(self):
        pool = Pool(self, read_task(CASES / "relu"), None, 60)
        pool.open()
        return pool

    def events(self, event=None, name=None):
        diary = self.folder / "diary"
        lines = diary.read_text().split("\n")[:-1] if diary.exists() else []
        entries = map(json.loads, lines)
        return [e for e in entries if event in (None, e["event"]) and name in (None, e["name"])]

    def wait_for(self, event, name):
        found = eventually(lambda: self.events(event, name))
        assert found, f"{name} never came to {event}"
        return found[-1]

    def let_go(self, *names):
        for name in names:
            (self.folder / name).touch()


def check(pool, source, best=None):
    return pool.ask("check", 60, source=source, best=best)
