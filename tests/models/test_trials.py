"""The search for the best PyTorch setting, with scripted runners in place of a GPU's."""

from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest
import torch

from flopsmith.protocol import model as jobs
from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.protocol.failures import Refused
from flopsmith.protocol.model import COMPILERS, KernelTime, Setting, Started
from flopsmith.worker.model import trials
from flopsmith.worker.model.host import _copy_caches
from flopsmith.worker.model.scan import scan
from flopsmith.worker.referee.lease import GpuLease

GB = 2**30
MOVING = [[[float(step)]] for step in range(1, 8)]
STUCK = MOVING[:4] + MOVING[3:4] * 3


class Host:
    """`script` has each setting's time; or its refusal, its samples, or None if it hangs."""

    def __init__(self, script, model_bytes=GB, model_calls=1):
        self.setup = SimpleNamespace(app=SimpleNamespace(entry="app.py", files={}), on_gpu=True)
        self.lease, self.script = GpuLease(), script
        self.started = lambda samples: Started(samples, model_calls, 1, model_bytes, GB)
        self.alive = self.most_alive = 0

    @contextmanager
    def runner(self, setting, seconds, trusted):
        outcome = self.script.get(str(setting), 500.0)
        polls = iter([False] * 5)

        def reply_to(job):
            if isinstance(outcome, Refused):
                raise outcome
            return self.started(outcome if isinstance(outcome, list) else MOVING)

        def ask(job):
            if isinstance(job, jobs.FindRegions):
                found = job.trials
                return jobs.Scan(
                    "measured", found.best, found.time_us, 0, 0, found.settings, [], []
                )
            busy = [KernelTime([], False, False, outcome / 2, 1)]
            return outcome if isinstance(job, jobs.TimeSteps) else busy

        self.alive += 1
        self.most_alive = max(self.most_alive, self.alive)
        yield SimpleNamespace(
            send=id,
            allow=id,
            has_reply=lambda: outcome is not None and next(polls, True),
            reply_to=reply_to,
            ask=ask,
        )
        self.alive -= 1


@pytest.fixture(autouse=True)
def card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (78 * GB, 80 * GB))
    monkeypatch.setattr(trials, "machine_memory", lambda: 128 * GB)
    monkeypatch.setattr(trials.os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr(trials, "CHECK_IN_SECONDS", 0)


def search(host, only=None, time_us=None):
    request = jobs.ScanApp(None, None, COMPILERS, 0.2, only, time_us)
    with closing(trials.Search(request, host)) as searching:
        found = searching.run()
        host.has_kept_one = searching.first_runner is not None
        assert host.alive == host.has_kept_one
    assert host.alive == 0
    return found, {str(time.setting): time.time_us or time.problem for time in found.settings}


def test_the_fastest_setting_that_is_right_wins():
    script = {"eager": 9000.0, "compiled": 400.0, "max-autotune": None}
    script |= {"compiled + CUDA graph": STUCK, "compiled + reduce-overhead": 250.0}
    script |= {"coordinate-descent": Refused("runtime", "step() failed: no compiler\nmore")}
    found, times = search(Host(script, 40 * GB, model_calls=8))
    assert (found.best, found.time_us) == (Setting("compiled", "reduce-overhead", "model"), 250)
    assert [kernel.time_us for kernel in found.kernels] == [200]
    assert times["compiled + CUDA graph"] == "its replays give other results than the step itself"
    assert times["coordinate-descent"] == "step() failed: no compiler"
    assert "did not finish" in times["max-autotune"]
    assert times["eager + CUDA graph"] == "not tried, as its kernels alone take 4,500 µs"


@pytest.mark.parametrize(("model_gb", "at_once"), [(2, 5), (17, 2), (40, 1), (70, 1)])
def test_settings_run_side_by_side_only_as_far_as_they_fit(model_gb, at_once):
    _, times = search(host := Host({}, model_gb * GB))
    assert (host.most_alive, len(times)) == (at_once, 8)
    assert host.has_kept_one == (model_gb == 2)


def test_what_cannot_win_is_not_tried():
    _, times = search(Host({"compiled": None}, 40 * GB))
    assert times["max-autotune"] == "not tried, as compiled has no time"
    _, times = search(Host({"compiled": 400.0, "compiled + CUDA graph": 150.0}, 40 * GB))
    assert times["max-autotune + CUDA graph"] == "not tried, as its kernels alone take 250 µs"


def test_an_app_that_fails_as_it_is_ends_the_search():
    with pytest.raises(Refused, match="line 3"):
        search(Host({"eager": Refused("runtime", "line 3")}))


def test_a_rescan_tries_its_setting_with_and_without_the_graph():
    _, times = search(Host({}), Setting("compiled", "captured"))
    assert list(times) == ["compiled", "compiled + CUDA graph"]
    _, times = search(host := Host({}, 70 * GB), Setting("compiled", "captured"), time_us=90)
    assert (times, host.most_alive, host.has_kept_one) == ({"compiled + CUDA graph": 90}, 1, True)


def test_noise_between_processes_is_not_taken_for_a_stuck_graph():
    steady = [[[1.0, 2.0]]] * 7
    assert trials.same_results(steady, [*steady[:5], [[1.004, 2.0]], steady[0]])
    assert not trials.same_results(steady, [*steady[:6], [[1.5, 2.0]]])
    creeping = [[[1 + step / 1e4]] for step in range(7)]
    assert not trials.same_results(creeping, creeping[:4] + creeping[3:4] * 3)


def test_a_copied_kernel_is_found_in_its_new_folder(tmp_path):
    old, new = tmp_path / "peer/a/app", tmp_path / "ours/a/app"
    for name in ("triton/key/__grp__k.json", ".inductor/fxgraph/x", ".inductor/ab/k.best_config"):
        (old / name).parent.mkdir(parents=True)
        (old / name).write_text(f"{old}/triton/key/k.cubin")
    _copy_caches(old, new)
    assert (new / "triton/key/__grp__k.json").read_text() == f"{new}/triton/key/k.cubin"
    assert [path.name for path in (new / ".inductor").iterdir()] == ["ab"]


def test_a_scan_does_not_go_on_without_a_setting_that_other_jobs_starved(monkeypatch):
    def scanned(starved):
        host = Host({starved: Refused("runtime", "OutOfMemoryError: CUDA out of memory")})
        return scan(jobs.ScanApp(None, None, COMPILERS, 0.2), host).scan

    assert sum("out of memory" in str(one.problem) for one in scanned("compiled").settings) == 1
    with pytest.raises(UsageError, match="cannot be scanned"):
        scanned("eager")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (40 * GB, 80 * GB))
    for starved, what in {"compiled": "the setting compiled", "eager": "the step"}.items():
        with pytest.raises(EnvironmentFault, match=f"for {what}: other jobs hold 43 of its 86 GB"):
            scanned(starved)
    assert scanned(None).time_us == 500
