import json
import os
import signal
from concurrent.futures import wait
from pathlib import Path

import pytest

from flopsmith.formats.registry import read_task
from flopsmith.judge.referees import Referees
from flopsmith.protocol.errors import Disturbed, EnvironmentFault
from flopsmith.protocol.referee import DryRunKernels, TimeQuickly
from flopsmith.sandbox.interface import Cards, Place, PlaceLost
from flopsmith.sandbox.local import share_out
from flopsmith.worker.isolation.limits import GB
from tests.sandbox.strings import eventually
from tests.scale.stand_ins import check


def occupy(machine, referees, threads, *names):
    """One held verdict for each name, and the diary's entry for each."""
    jobs = [threads.submit(check, referees, f"{name} hold-compile") for name in names]
    return jobs, [machine.wait_for("compile", name) for name in names]


@pytest.mark.slow
def test_one_request_at_a_time_uses_one_worker(machine, open_referees):
    referees = open_referees(cards=["A", "A"])
    assert len({check(referees, f"kernel{number}")["pid"] for number in range(5)}) == 1
    assert len(machine.events("DescribeMachine")) == 1


@pytest.mark.slow
def test_it_uses_every_chosen_card_of_the_first_model(machine, open_referees, threads, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,1,0,3")
    referees = open_referees(cards=["A", "B", "A", "A", "A"], cores=2)
    jobs, entries = occupy(machine, referees, threads, "a", "b", "c")
    late = threads.submit(check, referees, "d")
    assert not wait([late], 0.5).done
    machine.let_go("a", "b", "c")
    assert {entry["card"] for entry in entries} == {4, 0, 3}
    assert len({job.result()["pid"] for job in [*jobs, late]}) == 3


@pytest.mark.slow
@pytest.mark.parametrize(("use", "count"), [(0.15, 2), (0.4, 1)])
def test_a_card_gets_as_many_as_its_memory_holds(machine, open_referees, threads, use, count):
    referees = open_referees(cards=["A"], use=use)
    occupy(machine, referees, threads, *"ab"[:count])
    assert not wait([threads.submit(check, referees, "late")], 0.5).done
    assert len(machine.events("DescribeMachine")) == count


@pytest.mark.slow
def test_tasks_side_by_side_begin_on_different_cards(machine, open_referees):
    first = open_referees(cards=["A", "B", "A"])

    def card_of_a_new_task():
        return check(Referees(machine.pools[0], read_task("softmax"), None, 60), "k")["card"]

    assert (check(first, "k")["card"], card_of_a_new_task()) == (0, 2)
    first.stop()
    assert card_of_a_new_task() == 0


@pytest.mark.slow
def test_another_tasks_referee_takes_room_on_the_card(machine, open_referees, threads):
    referees = open_referees(cards=["A"], use=0.15)
    machine.pools[0].take(Place())
    occupy(machine, referees, threads, "a")
    assert not wait([threads.submit(check, referees, "late")], 0.5).done
    assert len(machine.events("DescribeMachine")) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cores", "use", "seat"), [(4, 0.01, 1), (8, 0.01, 3), (2, 0.01, None), (16, 0.15, None)]
)
def test_a_referee_is_set_aside_in_the_last_place(machine, open_referees, cores, use, seat):
    referees = open_referees(cards=["A"], use=use)
    machine.pools[0].sandbox.cores = cores
    aside = referees.set_aside()
    assert (aside and aside.place.seat) == seat


def test_a_small_machine_has_room_for_one():
    assert len(share_out(None, cores=16, memory=2 * GB)) == 1
    assert len(share_out(None, cores=1, memory=64 * GB)) == 1
    assert len(share_out(Cards([0, 1], False, 4), cores=16, memory=2 * GB)) == 1
    places = share_out(Cards([0, 1], False, 4), cores=12, memory=64 * GB)
    assert [place.card for place in places] == [0, 1, 0]


def test_amd_cards_are_counted_within_the_users_choice(monkeypatch):
    def second():
        return share_out(Cards([0, 1], True, 1), 8, 64 * GB)[1].variables

    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "4,5,6,7")
    for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    assert second() == {"HIP_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "1"}
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2,3")
    assert second() == {"HIP_VISIBLE_DEVICES": "3", "CUDA_VISIBLE_DEVICES": "3"}


@pytest.mark.slow
def test_requests_go_where_their_kernels_are(machine, open_referees, threads):
    referees = open_referees(cores=2)
    [first], _ = occupy(machine, referees, threads, "first")
    second = check(referees, "best")["pid"]
    assert json.loads(referees.ask(DryRunKernels(["variant"], 60))[0].gap)["pid"] == second
    machine.let_go("first")
    assert first.result()["pid"] != second

    rival = threads.submit(check, referees, "rival hold-compile", best="best")
    assert machine.wait_for("compile", "rival")["pid"] == second
    timing = threads.submit(referees.ask, TimeQuickly(["variant"]))
    assert check(referees, "passer-by")["pid"] != second
    machine.let_go("rival")
    assert rival.result()["pid"] == json.loads(timing.result()[0].dropped)["pid"] == second


@pytest.mark.slow
def test_a_worker_that_differs_gets_no_work(machine, open_referees, threads):
    referees = open_referees(cores=2)
    _, [entry] = occupy(machine, referees, threads, "first")
    machine.torch = "another"
    waiting = threads.submit(check, referees, "second")
    assert eventually(lambda: len(machine.events("DescribeMachine")) == 2)
    machine.let_go("first")
    assert waiting.result()["pid"] == entry["pid"]
    assert len(machine.events("OpenTask")) == 1


@pytest.mark.slow
def test_workers_that_died_while_idle_cost_no_verdict(machine, open_referees, threads):
    referees = open_referees(cores=3)
    jobs, entries = occupy(machine, referees, threads, "a", "b", "c")
    machine.let_go("a", "b", "c")
    wait(jobs)
    for entry in entries:
        os.kill(entry["pid"], signal.SIGKILL)
    assert check(referees, "innocent")["pid"] not in [entry["pid"] for entry in entries]


@pytest.mark.slow
def test_a_kernel_that_takes_two_workers_down_is_blamed(machine, open_referees):
    referees = open_referees()
    with pytest.raises(Disturbed):
        check(referees, "vandal crash")
    assert len(machine.events("compile", "vandal")) == 2
    assert check(referees, "next")


@pytest.mark.slow
@pytest.mark.parametrize("losses", [3, 100])
def test_lost_nodes_are_never_the_kernels_fault(machine, open_referees, losses):
    start, left = machine.start, [*range(losses)]

    def start_on_a_failing_node(*arguments):
        worker = start(*arguments)
        ask = worker.ask

        def ask_or_fail(request, timeout):
            if request["@"] == "Evaluate" and left:
                raise PlaceLost(f"node {left.pop()} is gone")
            return ask(request, timeout)

        worker.ask = ask_or_fail
        return worker

    machine.start = start_on_a_failing_node
    referees = open_referees()
    if losses == 3:
        assert check(referees, "innocent")
    else:
        with pytest.raises(EnvironmentFault, match="is gone"):
            check(referees, "innocent")


@pytest.mark.slow
def test_stop_ends_all_and_later_use_is_fresh(machine, open_referees, threads):
    referees = open_referees(cores=2)
    jobs, entries = occupy(machine, referees, threads, "a", "b")
    jobs.append(threads.submit(check, referees, "waiting"))
    assert eventually(lambda: referees._waiting)
    referees.stop()
    for job in jobs:
        with pytest.raises(EnvironmentFault, match="closed"):
            job.result()
    assert not any(Path(f"/proc/{entry['pid']}").exists() for entry in entries)
    assert len(machine.events("DescribeMachine")) == 2
    assert check(referees, "later")["pid"] not in [entry["pid"] for entry in entries]


@pytest.mark.slow
def test_the_next_task_gets_the_worker_of_the_last(machine, open_referees):
    first = open_referees()
    pid = check(first, "kernel")["pid"]
    first.stop()
    second = Referees(machine.pools[0], read_task("softmax"), None, 60)
    assert check(second, "kernel")["pid"] == pid
    assert len(machine.events("Restart")) == 1
