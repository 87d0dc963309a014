"""A machine with GPUs that are not there, whose referees are `workers/stand_in.py`."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from flopsmith.formats.registry import read_task
from flopsmith.judge.pool import Pool
from flopsmith.judge.referees import Referees
from flopsmith.protocol.referee import Evaluate
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.sandbox.interface import Place
from flopsmith.sandbox.local import share_out
from flopsmith.worker.isolation.limits import GB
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
    pools: list[Pool] = field(default_factory=list)

    def start(self, module, place=None):
        world = {key: getattr(self, key) for key in ("cards", "use", "torch")}
        place = place or Place()
        variables = {
            **place.variables,
            "STAND_IN": json.dumps(world | {"folder": str(self.folder)}),
        }
        return choose_sandbox("process").start("stand_in", replace(place, variables=variables))

    def places(self, cards):
        return share_out(cards, self.cores, self.memory)

    def avoid(self, worker):
        return False

    def referees(self):
        self.pools.append(Pool(self))
        referees = Referees(self.pools[-1], read_task(CASES / "relu"), None, 60)
        referees.open()
        return referees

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


def check(referees, source, best=None):
    return json.loads(referees.ask(Evaluate(source, best, 60)).dry_run.gap)
