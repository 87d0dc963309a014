"""A `TaskJudge` with no worker, so that a whole run takes a fraction of a second.

Comments in a kernel say how it fares:

    # speed: 1.5        over the start; or `wrong`
    # gfx950: 0.8       the same, on that target only
    # afresh: wrong     the same, once the judge has been restarted
    # afresh takes 200  seconds for a verdict, once the judge has been restarted
    # likes BLOCK 512   each halving or doubling away from that costs a tenth
    # native            CUDA, which with no GPU is only compiled
"""

import math
import re

from flopsmith.graph.embedded import embedded
from flopsmith.graph.judges import Judges
from flopsmith.graph.standalone import begin, drive
from flopsmith.judge.interface import TaskJudge
from flopsmith.judge.verdict import Ratio, Verdict
from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.machine import Machine
from flopsmith.protocol.referee import QuickTime
from flopsmith.protocol.sandbox import Isolation
from tests.support.scripted_judge import failed, make_finding, make_profile, make_setup, passed
from tests.support.surface_judge import SurfaceJudge

START = """\
import triton
import triton.language as tl


@triton.jit
def double(x_ptr, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x_ptr + offs, tl.load(x_ptr + offs, mask=offs < n) * 2.0, mask=offs < n)


def run(x, n):
    double[(triton.cdiv(n, 128),)](x, n, BLOCK=128)
"""


def write_task(folder, start=START):
    folder.mkdir()
    (folder / "task.py").write_text("# The toy judge never runs this.\n")
    (folder / "kernel.py").write_text(start)
    return folder


def kernel(speed, *comments) -> str:
    return "".join(f"# {comment}\n" for comment in (f"speed: {speed}", *comments)) + START


def rewrite(speed, *comments) -> str:
    """A reply that holds a whole file, and so fits any parent."""
    return f"A kernel of speed {speed}\n```python\n{kernel(speed, *comments)}```\n"


class ToyJudge(TaskJudge):
    machine = Machine(None, [], "2.13.0", "3.9.0", 2)
    parallelism = 2
    setup = None
    has_gpu = False
    at_floor = False
    favourite_block = None
    """Overrides what the kernels like."""
    _restarted = _peers_are_timed = False

    def __init__(self, task, settings):
        about = {"task": task.name, "start_source": task.start, "has_gpu": self.has_gpu}
        about |= {"task_source": task.files["task.py"]} if task.to_beat else {}
        self.task, self.setup = task, make_setup(settings.target or "gfx942", **about)
        self.card, self.is_closed = self.setup.card, False
        self._timeout = settings.timeout

    def note(self, work, source):
        """Called for each piece of work. Tests put their own here."""

    def close(self):
        self.is_closed = True

    def restart(self):
        self._restarted = True

    def check(self, source, best=None, thorough=True):
        self.note("confirm" if self._restarted else "check", source)
        language = "native" if "# native" in source else "triton"
        if language == "native" and not self.has_gpu:
            return Verdict(correct=None, language=language)
        seconds = re.search(r"# afresh takes (\d+)", source)
        if self._restarted and seconds and int(seconds[1]) > self._timeout:
            return failed("timeout", f"it did not finish within {self._timeout:g} s")
        speedup = self._speedup(source)
        if speedup is None:
            return failed("mismatch", "3 of 77 values are off")
        basis = "measured" if self.has_gpu else "estimated"
        verdict = passed(speedup, basis)
        verdict.language = language
        if best:
            step = passed(speedup / self._speedup(best), basis).speed
            verdict.speed.over_best = Ratio(speedup=step.speedup, low=step.low, high=step.high)
        return verdict

    def start_peers(self, timed):
        self._peers_are_timed = timed

    def compiled_so_far(self):
        return self._with_peers(passed(1, "measured")).speed if self._peers_are_timed else None

    def check_against_peers(self, source, patience, say, tuned=True):
        self.restart()
        verdict = self.check(source)
        self.note("all peers" if patience == math.inf else "peers", source)
        return self._with_peers(verdict)

    def _with_peers(self, verdict):
        """Eager PyTorch takes as long as the start, and torch.compile half of that."""
        if speed := verdict.speed:
            half = passed(speed.speedup / 2, "measured").speed
            speed.torch_us, speed.over_torch = 100, Ratio(speedup=speed.speedup)
            speed.over_compiled = Ratio(speedup=half.speedup, low=half.low, high=half.high)
            speed.compiled_us, speed.compiled_with = 50, "default"
        return verdict

    def missing_compiler(self):
        return None

    def profile(self, source, counters=False):
        self.note("profile", source)
        return make_profile(make_finding("strided"), make_finding("spills"), at_floor=self.at_floor)

    def dry_run(self, source):
        return self._surface(source).dry_run(source)

    def dry_run_variants(self, sources, at=None):
        return [self.dry_run(source) for source in sources]

    def time_quickly(self, sources, at=None):
        self.note("screen", sources[0])
        return self._surface(sources[0]).time_quickly(sources)

    def _speedup(self, source):
        labels = ["afresh"] * self._restarted + [self.card.target, "speed"]
        said = [value for label in labels for value in re.findall(rf"# {label}: (\S+)", source)]
        if said[:1] == ["wrong"]:
            return None
        start = self.setup.start_source
        costs = [self._cost(code, self._launches(code)) for code in (start, source)]
        return float(said[0] if said else 1) * costs[0] / costs[1]

    def _launches(self, source):
        return self._surface(source).launches(source)

    def _surface(self, source):
        def cost(launches):
            return self._cost(source, launches)

        return SurfaceJudge(cost, None, 2**24, target=self.card.target)

    def _cost(self, source, launches):
        liked = re.search(r"# likes BLOCK (\d+)", source)
        if not liked:
            return 1.0
        block = launches[0].constants["BLOCK"]
        return 1 + abs(math.log2(block / (self.favourite_block or int(liked[1])))) / 10


class AnyTaskJudge(ToyJudge):
    """For real tasks, whose launches the toy judge cannot follow."""

    def dry_run(self, source):
        return DryRun(gap="this judge compiles nothing")

    def time_quickly(self, sources, at=None):
        return [QuickTime(dropped="this judge times nothing") for _ in sources]

    def _launches(self, source):
        return []


class ToyJudges(Judges):
    """Starts no worker. `--python` is still looked up, and `local` is taken to work."""

    room = 1
    """Tasks at a time."""

    def __init__(self, kind=ToyJudge, on_open=lambda judge: None):
        super().__init__()
        self._kind, self._on_open = kind, on_open

    def open(self, task, settings):
        self.pool(settings)
        self._on_open(judge := self._kind(task, settings))
        return judge

    def pool(self, settings):
        assert settings.sandbox not in ("docker", "ray")
        return super().pool(settings.model_copy(update={"sandbox": "process"}))

    def isolation(self, settings):
        of_process = super().isolation(settings)
        return of_process if settings.sandbox == "process" else Isolation("local", "a stand-in")

    def start_worker(self, settings):
        self.pool(settings)

    def tasks_at_a_time(self, settings, mode="forward"):
        super().tasks_at_a_time(settings, mode)
        return self.room


def toy_graph(model=None, new_judges=ToyJudges, **settings):
    """As `flopsmith.build_graph`."""
    return embedded({"model": model, **settings}, new_judges)


def toy_optimize(task, model, judges, **settings):
    """As `flopsmith.optimize`."""
    with begin(task, {"model": model, **settings}, judges) as run:
        return drive(run).model_dump(mode="json")
