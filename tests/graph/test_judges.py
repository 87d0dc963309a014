"""Where a command's judges come from, and how many it runs at a time."""

import inspect
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from flopsmith.graph.judges import Judges, one_shot_check, tasks_that_fit
from flopsmith.judge.client import SandboxedJudge
from flopsmith.judge.interface import Judge, TaskJudge
from flopsmith.protocol.machine import Device
from flopsmith.store.settings import Settings
from tests.graph.foreign import as_another_user, assert_stops
from tests.support.toy_judge import ToyJudge, ToyJudges, kernel, rewrite

GIB = 2**30
H100 = Device("H100", "sm_90", 132, 227 * 1024, 50 * 2**20, memory_bytes=85_017_493_504)


@pytest.mark.parametrize("kind", [ToyJudge, SandboxedJudge])
def test_each_judge_has_the_methods_of_the_protocol(kind):
    def parameters(method):
        return [(one.name, one.default) for one in inspect.signature(method).parameters.values()]

    members = (vars(Judge) | vars(TaskJudge)).items()
    methods = {name: one for name, one in members if inspect.isfunction(one) and name[0] != "_"}
    assert {"check", "restart", "time_quickly"} <= methods.keys()
    for name, declared in methods.items():
        assert parameters(vars(kind)[name]) == parameters(declared), name


@pytest.mark.parametrize(
    ("cores", "memory", "gpu_memory", "tasks"),
    [
        (16, 128 * GIB, H100.memory_bytes, 8),
        (64, 512 * GIB, H100.memory_bytes, 8),
        (16, 32 * GIB, H100.memory_bytes, 4),
        (16, 128 * GIB, 24 * GIB, 2),
        (16, 128 * GIB, 8 * GIB, 1),
        (16, 8 * GIB, None, 4),
        (8, 64 * GIB, None, 4),
        (1, GIB, None, 1),
    ],
)
def test_cores_and_both_memories_bound_the_tasks_at_a_time(cores, memory, gpu_memory, tasks):
    assert tasks_that_fit(cores, memory, gpu_memory) == tasks


@pytest.mark.parametrize(
    ("sandbox", "uses_gpu", "tasks"), [("local", True, 8), ("local", False, 32), ("ray", True, 3)]
)
def test_the_room_is_that_of_the_gpu_in_use_or_of_the_cluster(
    monkeypatch, sandbox, uses_gpu, tasks
):
    class OnThreeNodes(ToyJudges):
        tasks_at_a_time = Judges.tasks_at_a_time

        def pool(self, settings):
            return SimpleNamespace(sandbox=SimpleNamespace(places=lambda _: [0, 1, 2]))

    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr("flopsmith.graph.judges.machine_memory", lambda: 512 * GIB)
    monkeypatch.setattr(ToyJudge, "machine", replace(ToyJudge.machine, device=H100))
    monkeypatch.setattr(ToyJudge, "has_gpu", uses_gpu)
    assert OnThreeNodes().tasks_at_a_time(Settings(sandbox=sandbox)) == tasks


def test_a_one_shot_check_takes_a_file_or_its_source(toy, tmp_path):
    (tmp_path / "mine.py").write_text(kernel(2))
    for given in ("mine.py", kernel(2)):
        with closing(ToyJudges()) as judges:
            with one_shot_check(toy.task, given, Settings(), judges) as asked:
                assert asked.verdict().speed.speedup == 2
            assert asked.judge.is_closed


def test_a_run_has_one_judge_from_start_to_confirmation_and_closes_it(toy):
    assert toy.run([rewrite(2)]).status == 0
    assert [judge.is_closed for judge in toy.judges] == [True]


def test_no_worker_starts_on_settings_that_are_in_doubt(toy, tmp_path, monkeypatch):
    with as_another_user(tmp_path):
        toy.start("--model", "manual")
    started = []
    monkeypatch.setattr(ToyJudges, "start_worker", lambda _, settings: started.append(settings))
    assert_stops(toy, toy.resume, "--sandbox process")
    assert started == []
    assert toy.resume("--sandbox", "process").status == 3
    assert [settings.sandbox for settings in started] == ["process"]
