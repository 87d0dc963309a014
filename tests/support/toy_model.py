"""A `ModelJudge` with no worker, for a step of 1,000 µs whose regions have the toy task.

A comment in a winner says what it does to the step, whatever its speed alone:

    # step: 1.5         that much faster; or `wrong`, or `unused`
"""

import math
import re
from dataclasses import replace

from flopsmith.export.model import ModelExport
from flopsmith.formats.task import TaskSources
from flopsmith.judge.step import StepVerdict
from flopsmith.judge.verdict import Ratio, Speed
from flopsmith.protocol.failures import Failure
from flopsmith.protocol.model import Region, Setting, SettingTime
from flopsmith.protocol.step import RegionCalls
from flopsmith.report.result import RunDevice
from flopsmith.report.scan import Scanned
from tests.support.toy_judge import START, ToyJudge

APP = "def build():\n    pass\n\n\ndef step():\n    pass\n"


def region(name, time_us, floor_us, calls=4, **inside):
    times = (time_us, floor_us, "measured")
    return Region(name, name, calls, *times, "memory", 0, 0, 1, inside=inside, served=1)


REGIONS = [
    region("Block", 800, 200),
    region("Attention", 450, 100, Block=4),
    region("Mlp", 300, 100, Block=4),
    region("Head", 150, 50, calls=1),
    region("Embedding", 15, 5, calls=1),
]


class ToyModelJudge:
    regions, best = REGIONS, Setting("compiled", "captured")
    start = START
    work: list
    """What any of them was asked. Tests put a list here."""

    def __init__(self, app, settings, judges):
        self.app, self._basis = app, "measured" if ToyJudge.has_gpu else "estimated"
        task = TaskSources(name=app.name, files={}, start=START)
        self.device = RunDevice.of(ToyJudge(task, settings))

    def scan(self, say, best=None, module=None, wanted=(), time_us=None):
        self.work.append("rescan" if module else "task" if best else "scan")
        factors = _factors(module)
        regions = [
            replace(one, time_us=one.time_us / float(factors.get(one.id, 1)), basis=self._basis)
            for one in self.regions
        ]
        if module:  # As when a winner hides the first regions of a class.
            regions = [replace(one, id=f"{one.id}-2") for one in regions if one.id != "Head"]
        names = [] if module else [one.id for one in regions[:4]] + list(wanted)
        return Scanned(
            app=self.app.name,
            device=self.device,
            basis=self._basis,
            best=self.best,
            time_us=1000,
            floor_us=300,
            outside_us=35,
            settings=[SettingTime(Setting(), 3000), SettingTime(self.best, 1000)],
            regions=regions,
            tasks={
                name: {
                    "task.py": f"# region {name}\n",
                    "binding.py": "#\n",
                    "kernel.py": self.start,
                }
                for name in names
            },
        )

    def export(self, setting, winners):
        assert all("binding.py" in winner.files for winner in winners)
        said = {one.name: re.search(r"# step: (\S+)", one.source)[1] for one in winners}
        module = "".join(f"# {name}: {factor}\n" for name, factor in said.items())
        return ModelExport(
            name="fast.py",
            files={"fast.py": module, "test_fast.py": "#\n", "app/project/app.py": APP},
        )

    def check(self, setting, module, best, estimate):
        factors = _factors(module)
        self.work.append("+".join(factors))
        if "wrong" in factors.values():
            return StepVerdict(correct=False, failure=Failure.of("mismatch", "logits are off"))
        calls = {
            name: RegionCalls(0, 4) if said == "unused" else RegionCalls(4)
            for name, said in factors.items()
        }
        speedup = _speedup(module)
        over_best = Ratio(**_interval(speedup / _speedup(best))) if best else None
        times = {"time_us": 1000 / speedup, "start_us": 1000, "over_best": over_best}
        speed = Speed(basis=self._basis, **times, **_interval(speedup))
        return StepVerdict(correct=True, calls=calls, speed=speed, setting=str(setting))

    def close(self):
        pass

    give_way = close


def _factors(module):
    return dict(re.findall(r"# (\w+): (\S+)", module or ""))


def _speedup(module):
    return math.prod(2 if said == "unused" else float(said) for said in _factors(module).values())


def _interval(speedup):
    return {"speedup": speedup, "low": speedup / 1.02, "high": speedup * 1.02}
