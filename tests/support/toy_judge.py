"""Stands in for `SandboxedJudge`, so that a whole run takes a fraction of a second.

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

from flopsmith.judge.verdict import Ratio, Verdict
from flopsmith.protocol.machine import Machine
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
    return "".join(f"# {each}\n" for each in (f"speed: {speed}", *comments)) + START


def rewrite(speed, *comments) -> str:
    """A reply that holds a whole file, and so fits any parent."""
    return f"A kernel of speed {speed}\n```python\n{kernel(speed, *comments)}```\n"


class ToyJudge:
    machine = Machine(None, [], "2.13.0", "3.9.0", 2)
    parallelism = 2
    has_gpu = False
    at_floor = False
    favourite_block = None
    """Overrides what the kernels like."""

    def __init__(self, task, sandbox, target, timeout):
        self.setup = make_setup(target or "gfx942", start_source=task.start, has_gpu=self.has_gpu)
        self.card = self.setup.card
        self._restarted, self._timeout = False, timeout

    @classmethod
    def alone(cls, *arguments):
        return cls(*arguments)

    def note(self, work, source):
        """Called for each piece of work. Tests put their own here."""

    def close(self):
        pass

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

    def check_against_peers(self, source):
        """Eager PyTorch takes as long as the start, and torch.compile half of that."""
        self.note("peers", source)
        verdict = self.check(source)
        if speed := verdict.speed:
            speed.torch_us, speed.over_torch = 100, Ratio(speedup=speed.speedup)
            speed.compiled_us, speed.over_compiled = 50, Ratio(speedup=speed.speedup / 2)
        return verdict

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def missing_compiler(self):
        return None

    def profile(self, source, counters=False):
        self.note("profile", source)
        return make_profile(make_finding("strided"), make_finding("spills"), at_floor=self.at_floor)

    def dry_run(self, source):
        return self._surface(source).dry_run(source)

    def dry_run_variants(self, sources):
        return [self.dry_run(source) for source in sources]

    def time_quickly(self, sources):
        self.note("screen", sources[0])
        return self._surface(sources[0]).time_quickly(sources)

    def _speedup(self, source):
        labels = ["afresh"] * self._restarted + [self.card.target, "speed"]
        said = [value for label in labels for value in re.findall(rf"# {label}: (\S+)", source)]
        if said[:1] == ["wrong"]:
            return None
        start = self.setup.start_source
        costs = [self._cost(each, self._surface(each).launches(each)) for each in (start, source)]
        return float(said[0] if said else 1) * costs[0] / costs[1]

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
