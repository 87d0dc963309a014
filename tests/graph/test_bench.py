import json
import threading
from contextlib import closing

import pytest

from flopsmith.graph import bench as bench_module
from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.store.run_folder import LockedFolder
from tests.support.model_server import http_error
from tests.support.toy_judge import (
    START,
    ToyJudge,
    ToyJudges,
    kernel,
    rewrite,
    write_task,
)


@pytest.fixture
def bench(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(ToyJudge, "has_gpu", True)
    tasks = ["--task", toy.task, "--task", write_task(tmp_path / "other", f"# other\n{START}")]
    place = ["--out", toy.out, "--sandbox", "process", "--no-tune", "--rounds", 1, "--json"]
    return lambda *flags: toy.flopsmith("bench", *tasks, *place, *flags)


def resume(toy, *flags):
    return toy.flopsmith("bench", "--resume", toy.out, "--json", *flags)


def speedups(table):
    return [row["over_peer"]["speedup"] for row in table["rows"]]


def test_a_task_that_gains_nothing_stays_in_the_geomean(toy, bench):
    table = bench(*toy.serve([rewrite(16), rewrite("wrong")])).result
    assert speedups(table) == [8, 0.5]
    assert table["geomean"] == pytest.approx(2)
    assert table == json.loads(toy.read("table.json"))
    assert "Geomean 2.00x, median 4.25x." in toy.read("table.md")
    assert all(row["rounds"] == 1 and row["usage"]["input_tokens"] for row in table["rows"])


def test_a_task_with_no_time_withholds_the_geomean(toy, bench, tmp_path):
    broken = write_task(tmp_path / "broken", f"# speed: wrong\n{START}")
    table = bench("--task", broken).result
    assert table["geomean"] is None
    assert "starting kernel" in table["rows"][2]["error"]


def test_with_only_bad_tasks_nothing_is_called_measured(toy, tmp_path):
    broken = write_task(tmp_path / "broken", f"# speed: wrong\n{START}")
    toy.flopsmith("bench", "--task", broken, "--out", toy.out, "--sandbox", "process")
    assert "No task has a time." in toy.read("table.md")
    assert "measured" not in toy.read("table.md")


def test_it_goes_on_after_a_fault_and_repeats_nothing(toy, bench):
    ended = bench(*toy.serve([rewrite(4), http_error(401), rewrite(2)]))
    assert ended.status == 4
    assert "bench --resume" in ended.stderr
    assert speedups(resume(toy).result) == [2, 1]
    assert [work for work, _ in toy.work].count("all peers") == 2


def test_manual_prompts_go_out_together_and_the_replies_can_be_replayed(toy, bench, tmp_path):
    waiting = bench("--model", "manual", "--jobs", 2)
    assert waiting.status == 3
    assert waiting.json["waiting_for"] == ["prompts/toy-001.md", "prompts/other-001.md"]
    assert "# other" in toy.read("prompts/other-001.md")
    assert resume(toy, "--replies", toy.out / "prompts").status == 2

    (answers := tmp_path / "answers").mkdir()
    (answers / "other-001.txt").write_text(rewrite(6))
    assert resume(toy, "--replies", answers).json["waiting_for"] == ["prompts/toy-001.md"]
    (answers / "toy-001.md").write_text(rewrite(4))
    assert speedups(resume(toy, "--replies", answers).result) == [2, 3]

    toy.work.clear()
    flags = ["--out", tmp_path / "again", "--sandbox", "process", "--json"]
    again = toy.flopsmith("bench", "--model", f"replay:{toy.out}", *flags).result
    assert speedups(again) == [2, 3]
    assert [work for work, _ in toy.work].count("all peers") == 2


def test_a_folder_that_is_taken_or_in_use_is_refused(toy, bench):
    assert bench().status == 0
    assert "--resume" in bench().stderr
    with closing(LockedFolder(toy.out)):
        assert "in use" in resume(toy).stderr


def test_a_bad_flag_is_refused_and_spoils_nothing(toy, bench):
    assert (bench("--target", "gfx1").status, toy.out.exists()) == (2, False)
    table = bench().result
    assert resume(toy, "--target", "gfx1").status == 2
    assert speedups(resume(toy).result) == speedups(table)


def test_an_endpoint_from_the_environment_is_kept(toy, bench, monkeypatch):
    toy.serve([http_error(401), rewrite(4), rewrite(2)])
    monkeypatch.setenv("OPENAI_BASE_URL", toy.server.url)
    assert bench("--model", "scripted", "--evaluator", "builtin").status == 4
    monkeypatch.delenv("OPENAI_BASE_URL")
    assert speedups(resume(toy).result) == [2, 1]


def test_a_later_format_asks_for_an_upgrade(toy, bench):
    bench()
    (toy.out / "bench.json").write_text('{"format": 2}')
    assert "Upgrade flopsmith" in resume(toy).stderr


@pytest.mark.parametrize(("room", "flags"), [(2, []), (1, ["--jobs", 2])])
def test_as_many_tasks_run_at_a_time_as_fit_or_are_asked_for(toy, bench, monkeypatch, room, flags):
    monkeypatch.setattr(ToyJudges, "room", room)
    together = threading.Barrier(2, timeout=30)
    table = bench(*toy.serve(lambda _: (together.wait(), rewrite(4))[1]), *flags).result
    assert speedups(table) == [2, 2]


def test_a_task_meets_its_peers_with_its_own_judge_before_the_next_begins(toy, bench):
    bench(*toy.serve([rewrite(4), rewrite(2)]))
    other_begins = toy.work.index(("check", f"# other\n{START}"))
    assert toy.work.index(("all peers", kernel(4))) < other_begins
    # The first judge only examines the machine.
    assert [judge.task.name for judge in toy.judges[1:]] == ["toy", "other"]


def test_the_task_with_the_most_replies_starts_first_and_keeps_its_row(toy, bench, tmp_path):
    bench(*toy.serve([rewrite(4), rewrite(2), rewrite(6)]))
    assert toy.flopsmith("run", "--resume", toy.out / "other", "--rounds", 2).status == 0
    toy.judges.clear()
    flags = ["--out", tmp_path / "again", "--sandbox", "process", "--json"]
    table = toy.flopsmith("bench", "--model", f"replay:{toy.out}", *flags).result
    assert [judge.task.name for judge in toy.judges[1:]] == ["other", "toy"]
    assert ([row["task"] for row in table["rows"]], speedups(table)) == (["toy", "other"], [2, 3])


@pytest.mark.parametrize(("refusals", "rows"), [(1, 2), (2, 2), (99, 0)])
def test_a_task_that_finds_the_gpu_full_is_tried_again_with_fewer_beside_it(
    bench, monkeypatch, refusals, rows
):
    real, tries = bench_module._run, []

    def run(folder, task, *rest):
        tries.append(task)
        if len(tries) <= refusals:
            raise EnvironmentFault("The task does not fit the GPU's free memory.")
        return real(folder, task, *rest)

    monkeypatch.setattr(bench_module, "_run", run)
    done = bench("--model", "builtin", "--jobs", 2)
    if rows:
        assert len(done.result["rows"]) == rows
    else:
        assert done.status != 0
        assert "free memory" in done.stderr + done.stdout
    assert len(tries) == (refusals + 2 if rows else 3)
