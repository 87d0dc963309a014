"""A `Judge` that answers from a script, and builders for what judges say."""

from flopsmith.agents.attempt import Attempt, route_of
from flopsmith.judge.verdict import Speed, Verdict
from flopsmith.profiler.bottlenecks.finding import Finding
from flopsmith.profiler.cards import card_for_target, datasheet_ceilings
from flopsmith.profiler.profile import Profile
from flopsmith.profiler.roofline import Setup
from flopsmith.protocol.failures import Failure
from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.referee import BenchWorkload, QuickTime, Work

TASK = """\
import torch

BENCH = [{"n": 2**24}]
CHECK = [{"n": 77}]


def reference(x):
    return x * 2


def make_inputs(n):
    return (torch.randn(n, dtype=torch.float16),)
"""

KERNEL = """\
import torch
import triton
import triton.language as tl


@triton.jit
def double(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offs, mask=offs < n)
    tl.store(y_ptr + offs, x * 2.0, mask=offs < n)


def run(x):
    y = torch.empty_like(x)
    double[(triton.cdiv(x.numel(), 128),)](x, y, x.numel(), BLOCK=128)
    return y
"""


def make_setup(target="gfx942", bench=({"n": 2**24},), work=None, **fields) -> Setup:
    work = work or Work(input_bytes=2**25, output_bytes=2**25, matrix_flops=0, operators=["mul"])
    card = card_for_target(target)
    defaults = {
        "task": "doubling",
        "task_source": TASK,
        "start_source": KERNEL,
        "workloads": [BenchWorkload(shape, work) for shape in bench],
        "signature": "run(float16[16777216]) -> float16[16777216]",
        "card": card,
        "ceilings": datasheet_ceilings(card),
        "has_gpu": False,
        "torch_version": "2.13.0",
        "triton_version": "3.9.0",
    }
    return Setup(**defaults | fields)


def passed(speedup=1.0, basis="estimated", **fields) -> Verdict:
    interval = {"low": speedup * 0.99, "high": speedup * 1.01} if basis == "measured" else {}
    times = {"time_us": 100 / speedup, "start_us": 100}
    return Verdict(
        correct=True, speed=Speed(basis=basis, speedup=speedup, **times, **interval, **fields)
    )


def failed(code, message, line=None) -> Verdict:
    return Verdict.refusal(Failure.of(code, message, line=line))


def make_finding(bottleneck, gain=2.0, line=9) -> Finding:
    return Finding(
        bottleneck=bottleneck,
        line=line,
        evidence=f"Evidence of {bottleneck}.",
        technique=f"cure for {bottleneck}",
        advice=f"Advice on {bottleneck}.",
        gain=gain,
    )


def make_profile(*findings, **fields) -> Profile:
    defaults = {
        "basis": "estimated",
        "kernels": [],
        "launches": 1,
        "bytes_moved": 2**26,
        "bytes_needed": 2**26,
        "bound": "memory",
        "time_us": 100,
        "floor_us": 25,
        "at_floor": False,
        "findings": list(findings),
    }
    return Profile(**defaults | fields)


def make_attempt(number, verdict, **fields) -> Attempt:
    defaults = {"parent": 0, "feedback": "", "file": None, "summary": f"idea {number}"}
    defaults["round"] = number
    return Attempt(id=number, verdict=verdict, route=route_of(verdict), **defaults | fields)


class ScriptedJudge:
    """`verdict` and `profile` are functions of a kernel's source."""

    parallelism = 1

    def __init__(self, verdict=lambda _: passed(), profile=lambda _: make_profile(), setup=None):
        self.setup = setup or make_setup()
        self.checked: list[str] = []
        self.profiled: list[str] = []
        self._verdict = verdict
        self._profile = profile

    def check(self, source, best=None):
        self.checked.append(source)
        return self._verdict(source)

    def profile(self, source):
        self.profiled.append(source)
        return self._profile(source)

    def dry_run(self, source):
        return DryRun(gap="a scripted judge compiles nothing")

    def dry_run_variants(self, sources, at=None):
        return [self.dry_run(source) for source in sources]

    def time_quickly(self, sources, at=None):
        return [QuickTime(dropped="a scripted judge times nothing") for _ in sources]
