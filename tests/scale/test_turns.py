import os
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import wait
from contextlib import contextmanager

import pytest

from flopsmith.judge.client import SandboxedJudge
from flopsmith.judge.sources import read_task
from flopsmith.sandbox import card_lock
from flopsmith.sandbox.card_lock import CardLock, working_seconds
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.sandbox.interface import WorkerLost
from flopsmith.worker.errors import EnvironmentFault
from tests.sandbox.strings import PUPPET_ENVIRONMENT, Puppet, eventually
from tests.scale.stand_ins import check
from tests.support.machine import CASES, ROOT

ANOTHER_RUN = """
import sys, pathlib
from tests.scale.stand_ins import Machine, check
check(Machine(pathlib.Path(sys.argv[1]), ["A"]).pool(), "theirs hold-time")
"""


@contextmanager
def held(mode):
    lock = CardLock(threading.Event())
    lock.change("stand-in-0", mode)
    try:
        yield
    finally:
        lock.release()


@pytest.fixture
def turned_away(monkeypatch):
    """The files that this process has tried to lock in vain."""
    files, real_try = [], card_lock._try

    def noted_try(path, operation):
        if (descriptor := real_try(path, operation)) is None:
            files.append(path.suffix)
        return descriptor

    monkeypatch.setattr(card_lock, "_try", noted_try)
    return files


def test_a_timing_in_another_run_holds_up_all_but_compiles_until_kill_9(
    machine, open_pool, threads, turned_away
):
    pool = open_pool(cards=["A"])
    with subprocess.Popen([sys.executable, "-c", ANOTHER_RUN, machine.folder], cwd=ROOT) as other:
        try:
            machine.wait_for("time", "theirs")
            ours = threads.submit(check, pool, "ours")
            machine.wait_for("compile", "ours")
            assert eventually(lambda: ".lock" in turned_away)
            assert not machine.events("examine", "ours")
        finally:
            other.kill()
    assert ours.result(30)


def test_examinations_share_a_card_and_a_waiting_timing_goes_first(
    machine, open_pool, threads, turned_away
):
    pool = open_pool(cards=["A"])
    jobs = [threads.submit(check, pool, "slow hold-examine")]
    machine.wait_for("examine", "slow")
    jobs.append(threads.submit(check, pool, "quick"))
    machine.wait_for("examine", "quick")
    assert not wait(jobs, 0.3).done
    assert eventually(lambda: ".lock" in turned_away)
    jobs.append(threads.submit(check, pool, "late"))
    machine.wait_for("compile", "late")
    assert not machine.events("time")
    machine.let_go("slow")
    assert all(job.result(30) for job in jobs)
    story = [(each["event"], each["name"]) for each in machine.events()]
    assert story.index(("timed", "quick")) < story.index(("examine", "late"))


def test_every_waiting_timing_goes_before_a_sharer_that_came_earlier(machine, threads, turned_away):
    order = []

    def take(mode):
        with held(mode):
            order.append(mode)

    with held("alone"):
        jobs = [threads.submit(take, "shared")]
        assert eventually(lambda: ".lock" in turned_away)
        jobs += [threads.submit(take, "alone") for _ in range(2)]
        assert not wait(jobs, 0.5).done
    assert not wait(jobs, 30).not_done
    assert order == ["alone", "alone", "shared"]


def test_a_sharer_gives_way_only_for_so_long(machine, threads, turned_away, monkeypatch):
    def take(mode):
        with held(mode):
            return True

    monkeypatch.setattr(card_lock, "_GIVES_WAY_SECONDS", 0.1)
    with held("shared"):
        timing = threads.submit(take, "alone")
        assert eventually(lambda: ".lock" in turned_away)
        assert threads.submit(take, "shared").result(30)
    assert timing.result(30)


def test_a_search_is_not_charged_for_waiting(machine, threads, turned_away):
    def uncounted_seconds():
        before = time.monotonic() - working_seconds()
        with held("shared"):
            return time.monotonic() - working_seconds() - before

    with held("alone"):
        job = threads.submit(uncounted_seconds)
        assert eventually(lambda: turned_away)
        assert not wait([job], 0.3).done
    assert job.result(30) >= 0.25


def test_two_cards_time_at_once(machine, open_pool, threads):
    pool = open_pool(cards=["A", "A"])
    for name in "ab":
        threads.submit(check, pool, f"{name} hold-time")
    assert {machine.wait_for("time", name)["card"] for name in "ab"} == {0, 1}


def test_waiting_is_not_charged_but_working_is(machine, threads):
    machine.cards = ["A"]
    worker = machine.start("stand_in")
    worker.ask({"do": "open", "on_gpu": True}, 60)
    with held("alone"):
        patient = threads.submit(worker.ask, {"do": "check", "source": "patient"}, 1)
        assert not wait([patient], 1.5).done
    assert "answer" in patient.result(30)
    with pytest.raises(WorkerLost, match="no answer"):
        worker.ask({"do": "check", "source": "stuck hold-time"}, 0.3)
    with held("alone"):
        assert not machine.events("timed", "stuck")


def test_closing_ends_a_wait_for_the_card(machine, open_pool, threads, turned_away):
    pool = open_pool(cards=["A"])
    with held("alone"):
        waiting = threads.submit(check, pool, "waiting")
        assert eventually(lambda: ".lock" in turned_away)
        pool.stop()
        with pytest.raises(EnvironmentFault, match="closed"):
            waiting.result(30)


def test_other_users_can_lock_and_runners_cannot(machine, monkeypatch):
    umask = os.umask(0o077)
    with held("shared"):
        os.umask(umask)
    files = [*machine.folder.glob("flopsmith-gpu-*")]
    assert [stat.S_IMODE(file.stat().st_mode) for file in files] == [0o644, 0o644]
    for name, value in PUPPET_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    sandbox = choose_sandbox("local")
    if sandbox.isolation.gaps:
        pytest.skip("needs namespaces and Landlock")
    with Puppet(sandbox) as puppet:
        runner = puppet.spawn()
        assert not any(runner.can(f"os.open({str(file)!r}, os.O_RDONLY)") for file in files)


def test_a_lock_folder_that_is_missing_is_named(machine, open_pool, monkeypatch):
    monkeypatch.setenv("FLOPSMITH_LOCK_DIR", str(machine.folder / "absent"))
    with pytest.raises(EnvironmentFault, match="FLOPSMITH_LOCK_DIR"):
        check(open_pool(cards=["A"]), "kernel")


def test_the_real_referee_compiles_while_it_waits_and_judges_a_kernel_once(
    machine, threads, turned_away
):
    vars(machine).update(module="on_a_stand_in_card", kind="local", cores=1)
    task = read_task(CASES / "relu")
    # No test machine has this card, so the referee keeps to the CPU.
    with SandboxedJudge(task, machine, target="gfx90a") as judge:
        setups = [*threads.map(lambda _: judge.setup, range(3))]
        assert all(each is setups[0] for each in setups)
        ask, asked = judge._pool.ask, []
        judge._pool.ask = lambda do, *rest, **named: asked.append(do) or ask(do, *rest, **named)
        with held("alone"):
            assert judge.survey(f"{task.start}\n# compiled meanwhile").launches
            twins = [threads.submit(judge.check, f"{task.start}\n# twin") for _ in range(2)]
            assert eventually(lambda: ".lock" in turned_away)
            assert not wait(twins, 0.3).done
        assert all(each.result(100).correct for each in twins)
        assert asked == ["survey", "check"]
