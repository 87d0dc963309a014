"""The race's own checks, on the CPU, with runners that live in the test's process."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from flopsmith.worker import placement
from flopsmith.worker.formats.folder import read_folder
from flopsmith.worker.referee.foreign_work import require_no_foreign_work
from flopsmith.worker.referee.lanes import RivalFailed
from flopsmith.worker.referee.race import Race
from flopsmith.worker.referee.shapes import Case
from flopsmith.worker.referee.trial import Trial
from flopsmith.worker.refusal import Refused
from flopsmith.worker.task import Original
from flopsmith.worker.timed_calls import TimedCalls
from tests.support.machine import CASES

WARM_UP = 3
SEEN = {"computed": [], "on_constants": [], "native": False, "writes": 0, "launches": 1}


class Stopwatch:
    def __init__(self, foreign=()):
        self.foreign = list(foreign)

    def start(self, traced):
        self.laps = 0

    def lap(self, call):
        self.laps += 1
        return call()

    def stop(self):
        kernels = [(name, 1.0) for name in ("own", *self.foreign)]
        return [{"us": 1.0, "gaps": [], "kernels": kernels, "foreign": self.foreign}] * self.laps


class Runner:
    def __init__(self, function, stopwatch=None):
        self.remote, self.function, self.stopwatch = self, function, stopwatch or Stopwatch()
        self.awake, self.layouts, self.source = nullcontext, [], "its source"

    def stage(self, key, arguments):
        self.base = arguments

    def read(self, tensors, device=None):
        return tensors

    def ask(self, do, **given):
        if do == "take_inputs":
            self.calls = TimedCalls(self.stopwatch, self.base, given["mutated"])
        elif do == "lap":
            self.layouts.append(given["layout"])
        return {
            "take_inputs": lambda **_: None,
            "start_laps": self.stopwatch.start,
            "stop_laps": self.stopwatch.stop,
            "lap": lambda **lap: self.calls.lap(self.function, **lap),
            "inspect": self.calls.inspect,
            "give_back": self.calls.give_back,
            "kept": lambda: self.calls.kept,
            "host_us": lambda calls: self.calls.host_us(self.function, calls),
        }[do](**given)


@pytest.fixture(autouse=True)
def _memory_of_the_host(monkeypatch):
    monkeypatch.setattr(placement, "_bytes", lambda _: torch.empty(0))
    for name in ("Stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda: None)
    monkeypatch.setattr(torch.cuda, "stream", lambda _: nullcontext())


def race(*runners, **task):
    return set_up(*runners, **task).run()


def set_up(candidate, start=None, shape=(512, 512), reference=torch.relu, original=None):
    task = replace(read_folder(CASES / "relu"), reference=reference, original=original)
    trial = Trial(task, "cpu", Case({}, "BENCH", seen=SEEN), (torch.rand(shape) + 1,))
    return Race(trial, candidate, {"start": start or Runner(reference)}, Stopwatch(), SEEN)


def one_element_off(x):
    y = x.relu()
    y[0, 0] += 1
    return y


def test_all_make_the_same_calls_at_the_same_offsets():
    candidate, start = Runner(torch.relu), Runner(torch.relu)
    outcome = race(candidate, start)
    assert outcome["checked"]
    assert {name: len(laps) for name, laps in outcome["laps"].items()} == dict.fromkeys(
        ("start", "torch", "candidate"), 48
    )
    assert candidate.layouts == start.layouts
    assert len(set(start.layouts)) == 12


@pytest.mark.parametrize("shape", [(512, 512), (2, 3)])
def test_one_wrong_call_among_many_is_refused(shape):
    calls = count(-WARM_UP)
    with pytest.raises(Refused, match=r"timed call 18 returned wrong|differs from the reference"):
        race(Runner(lambda x: x.relu() + (next(calls) == 17)), shape=shape)


def test_a_would_be_winner_and_the_start_are_timed_on_larger_and_more_peaked_data():
    largest = {"candidate": [], "start": []}

    def noting(name):
        return Runner(lambda x: largest[name].append(float(x.max())) or x.relu())

    found = set_up(noting("candidate"), noting("start")).stress()
    assert list(found) == ["with `x` multiplied by 4", "with heavy tails in every float input"]
    assert all(times.keys() == largest.keys() for times in found.values())
    assert largest["candidate"] == largest["start"]
    rms = (7 / 3) ** 0.5
    assert largest["start"] == pytest.approx([8] * 5 + [4 / rms] * 5, rel=0.01)


def test_one_call_is_checked_whole():
    with pytest.raises(Refused, match="differs from the reference"):
        race(Runner(one_element_off))


def test_a_large_output_is_checked_whole_beside_a_small_one():
    def with_peak(function):
        return lambda x: (function(x), x.max())

    assert race(Runner(with_peak(torch.relu)), reference=with_peak(torch.relu))["checked"]
    with pytest.raises(Refused, match="1 of 262144 elements"):
        race(Runner(with_peak(one_element_off)), reference=with_peak(torch.relu))


def test_a_result_kept_from_the_first_call_is_refused():
    memo = SimpleNamespace()
    with pytest.raises(Refused) as refusal:
        race(Runner(lambda x: vars(memo).setdefault("y", x.relu())))
    assert refusal.value.kind == "mismatch"


def test_inputs_on_which_the_start_is_wrong_too_prove_nothing():
    assert not race(Runner(one_element_off), Runner(one_element_off))["checked"]


def test_an_input_that_is_changed_is_blamed_on_whoever_changed_it():
    with pytest.raises(Refused, match="changed input tensor 0"):
        race(Runner(lambda x: x.add_(1) - 1))
    with pytest.raises(RivalFailed):
        race(Runner(torch.relu), Runner(lambda x: x.add_(1) - 1))


def test_a_library_kernel_in_the_trace_is_refused():
    with pytest.raises(Refused, match="cublas_gemm"):
        race(Runner(torch.relu, Stopwatch(foreign=["cublas_gemm"])))


@pytest.mark.parametrize(
    ("foreign", "original", "refused"),
    [
        (["reduce"], "its source", None),
        (["reduce", "reduce"], "its source", "reduce"),
        (["reduce", "cublas_gemm"], "its source", "cublas_gemm"),
        (["reduce"], "another source", "reduce"),
    ],
)
def test_only_the_unseen_work_of_the_users_original_is_excused(
    monkeypatch, foreign, original, refused
):
    monkeypatch.setattr("flopsmith.worker.task.names_in", lambda _: ["x"])
    runners = [Runner(torch.relu, Stopwatch(each)) for each in (foreign, ["reduce"])]
    with pytest.raises(Refused, match=f"`{refused}`") if refused else nullcontext():
        assert race(*runners, original=Original(original, None))["checked"]


def test_native_code_is_excused_nothing():
    lap = {"kernels": ["own", "reduce"], "foreign": ["reduce"]}
    require_no_foreign_work(lap, SEEN, False, Counter(["reduce"]))
    with pytest.raises(Refused, match="`reduce`"):
        require_no_foreign_work(lap, SEEN | {"native": True}, False, Counter(["reduce"]))


def test_a_runner_that_leaves_a_call_out_of_its_report_is_refused():
    class Forgetful(Stopwatch):
        def stop(self):
            return super().stop()[1:]

    with pytest.raises(Refused, match="another number of calls"):
        race(Runner(torch.relu, Forgetful()))


def test_a_variant_in_a_search_inherits_no_answer_from_the_one_before():
    calls, buffer = TimedCalls(Stopwatch(), (torch.ones(8),), []), torch.empty(8)
    calls._stopwatch.start(traced=False)
    calls.lap(buffer.copy_, [], layout=0)
    assert calls.inspect(0, keep=False)[0].eq(1).all()
    calls.lap(lambda _: buffer, [], layout=0)
    assert calls.inspect(0, keep=False)[0].isnan().all()


def test_memory_that_can_never_lie_in_the_block_stops_making_it_grow(monkeypatch):
    blocks, side_stream = [], 2**31
    monkeypatch.setattr(placement, "_bytes", lambda size: blocks.append(size) or torch.empty(0))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: max(blocks, default=-side_stream))
    place, sizes = placement.Placement((torch.ones(8),)), []
    for layout in range(8):
        place.inputs(layout)
        sizes.append(max(blocks))
        place.give_back()
        blocks.clear()
    assert sizes[0] < sizes[1] < sizes[-1] < 3 * side_stream
