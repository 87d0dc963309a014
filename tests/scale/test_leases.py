import os
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import wait
from contextlib import contextmanager

import pytest

from flopsmith.profiler.cards import card_for_target
from flopsmith.protocol.codec import encode
from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.protocol.machine import LeaseRequest
from flopsmith.protocol.referee import Evaluate, OpenTask
from flopsmith.sandbox import gpu_lock
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.sandbox.gpu_lock import GpuLock, working_seconds
from flopsmith.sandbox.interface import WorkerLost
from tests.sandbox.strings import PUPPET_ENVIRONMENT, Puppet, eventually
from tests.scale.stand_ins import check
from tests.support.machine import ROOT

ANOTHER_RUN = """
import sys, pathlib
from tests.scale.stand_ins import Machine, check
check(Machine(pathlib.Path(sys.argv[1]), ["A"]).referees(), "theirs hold-time")
"""


@contextmanager
def held(mode):
    lock = GpuLock(threading.Event())
    lock.grant(LeaseRequest("stand-in-0", mode))
    try:
        yield
    finally:
        lock.release()


@pytest.fixture
def turned_away(monkeypatch):
    """The files that this process has tried to lock in vain."""
    files, real_try = [], gpu_lock._try

    def noted_try(path, operation):
        if (descriptor := real_try(path, operation)) is None:
            files.append(path.suffix)
        return descriptor

    monkeypatch.setattr(gpu_lock, "_try", noted_try)
    return files


@pytest.mark.slow
def test_a_timing_in_another_run_holds_up_all_but_compiles_until_kill_9(
    machine, open_referees, threads, turned_away
):
    referees = open_referees(cards=["A"])
    with subprocess.Popen([sys.executable, "-c", ANOTHER_RUN, machine.folder], cwd=ROOT) as other:
        try:
            machine.wait_for("time", "theirs")
            ours = threads.submit(check, referees, "ours")
            machine.wait_for("compile", "ours")
            assert eventually(lambda: ".lock" in turned_away)
            assert not machine.events("check", "ours")
        finally:
            other.kill()
    assert ours.result(30)


@pytest.mark.slow
def test_checks_share_a_gpu_and_pause_for_a_timing(machine, open_referees, threads):
    referees = open_referees(cards=["A"])
    slow = threads.submit(check, referees, "slow hold-check checks-in")
    machine.wait_for("check", "slow")
    assert check(referees, "quick")
    assert not slow.done()
    machine.let_go("slow")
    assert slow.result(30)


@pytest.mark.slow
def test_a_sharer_that_is_silent_holds_up_no_timing(machine, open_referees, threads):
    stuck = threads.submit(check, open_referees(cards=["A"]), "stuck hold-check")
    machine.wait_for("check", "stuck")
    with held("alone"):
        machine.let_go("stuck")
        assert not wait([stuck], 0.3).done
    assert stuck.result(30)


def test_a_sharer_does_not_overtake_a_timing_that_waits(machine, threads, turned_away):
    order = []

    def take(mode):
        with held(mode):
            order.append(mode)

    with held("shared"):
        jobs = [threads.submit(take, "alone")]
        assert eventually(lambda: ".lock" in turned_away)
        jobs.append(threads.submit(take, "shared"))
        assert eventually(lambda: ".next" in turned_away)
    assert not wait(jobs, 30).not_done
    assert order == ["alone", "shared"]


def test_a_holder_that_is_suspended_is_waited_for_only_once(machine, monkeypatch, caplog):
    monkeypatch.setattr(gpu_lock, "_STUCK_SECONDS", 0.2)
    with held("alone"):
        for mode in ("alone", "shared"):
            with held(mode):
                assert len(caplog.records) == 1


@pytest.mark.slow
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


@pytest.mark.slow
def test_two_cards_time_at_once(machine, open_referees, threads):
    referees = open_referees(cards=["A", "A"])
    for name in "ab":
        threads.submit(check, referees, f"{name} hold-time")
    assert {machine.wait_for("time", name)["card"] for name in "ab"} == {0, 1}


@pytest.mark.slow
def test_waiting_is_not_charged_but_working_is(machine, threads):
    machine.cards = ["A"]
    worker = machine.start("stand_in")
    worker.ask(encode(OpenTask({}, "", card_for_target("sm_90"), True, 1)), 60)
    with held("alone"):
        patient = threads.submit(worker.ask, encode(Evaluate("patient", None, 1)), 1)
        assert not wait([patient], 1.5).done
    assert patient.result(30)["value"]["correct"]
    with pytest.raises(WorkerLost, match="no answer"):
        worker.ask(encode(Evaluate("stuck hold-time", None, 1)), 0.3)
    with held("alone"):
        assert not machine.events("timed", "stuck")


@pytest.mark.slow
def test_closing_ends_a_wait_for_the_card(machine, open_referees, threads, turned_away):
    referees = open_referees(cards=["A"])
    with held("alone"):
        waiting = threads.submit(check, referees, "waiting")
        assert eventually(lambda: ".lock" in turned_away)
        referees.stop()
        with pytest.raises(EnvironmentFault, match="closed"):
            waiting.result(30)


@pytest.mark.slow
def test_other_users_can_lock_and_runners_cannot(machine, monkeypatch):
    umask = os.umask(0o077)
    with held("shared"):
        os.umask(umask)
    files = sorted(machine.folder.glob("flopsmith-gpu-*"))
    assert [stat.S_IMODE(file.stat().st_mode) for file in files] == [0o644, 0o644, 0o666]
    for name, value in PUPPET_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    sandbox = choose_sandbox("local")
    if sandbox.isolation.gaps:
        pytest.skip("needs namespaces and Landlock")
    with Puppet(sandbox) as puppet:
        runner = puppet.spawn()
        assert not any(runner.can(f"os.open({str(file)!r}, os.O_RDONLY)") for file in files)


@pytest.mark.slow
def test_a_lock_folder_that_is_missing_is_named(machine, open_referees, monkeypatch):
    monkeypatch.setenv("FLOPSMITH_LOCK_DIR", str(machine.folder / "absent"))
    with pytest.raises(EnvironmentFault, match="FLOPSMITH_LOCK_DIR"):
        check(open_referees(cards=["A"]), "kernel")
