"""The whole command, with the toy judges and a scripted server."""

import json
import threading

import pytest

from flopsmith.protocol.model import RegionMark, Setting
from tests.support.model_server import Reply
from tests.support.toy_judge import START, ToyJudge, ToyJudges, kernel, rewrite
from tests.support.toy_model import ToyModelJudge


def test_winners_that_speed_up_the_step_are_kept(model, toy):
    result = model.start(*model.serve(Block=2, Head=1.1)).result
    assert model.kept(result) == {"Block": True, "Head": True}
    assert model.work == ["scan", "Block", "Block+Head", "rescan"]
    assert result["speed"]["speedup"] == pytest.approx(2.2)
    assert toy.read(result["module"]) == "# Block: 2\n# Head: 1.1\n"
    assert result == json.loads(toy.read("result.json"))
    after = {times["id"]: times["after_us"] for times in result["times"]}
    assert (after["Block"], after["Attention"]) == (400, None)
    assert (after["Head"], result["times"][3]["after_basis"]) == (25, "estimated")
    for region in result["regions"]:
        assert json.loads(toy.read(f"{region['run']}/result.json"))["status"] == "done"

    (toy.out / "report.html").unlink()
    assert toy.flopsmith("report", toy.out).status == 0
    page = toy.read("report.html")
    assert all(text in page for text in ("2.20x", "800 µs", "400 µs", "runs/Block/report.html"))


@pytest.mark.parametrize(
    ("effect", "reason"),
    [(0.8, "slower"), (1.02, "no faster"), ("wrong", "logits are off"), ("unused", "never ran")],
)
def test_a_region_that_is_faster_alone_is_dropped_and_an_inner_one_tried(
    model, toy, effect, reason
):
    result = model.start(*model.serve(Block=effect, Head=1.1, Attention=1.5)).result
    assert model.kept(result) == {"Block": False, "Head": True, "Attention": True}
    block = result["regions"][0]
    assert block["time_us"] < block["to_beat_us"]
    assert reason in block["reason"]
    assert toy.read(result["module"]) == "# Head: 1.1\n# Attention: 1.5\n"
    assert [event["kept"] for event in toy.events("judged")] == [False, True, True]


def test_a_change_has_to_beat_the_step_with_what_is_kept(model):
    result = model.start(*model.serve(Block=2, Head=0.9)).result
    assert model.kept(result) == {"Block": True, "Head": False}
    assert result["speed"]["speedup"] == 2


@pytest.mark.parametrize(("effect", "kept"), [(1.6, ["Attention", "Mlp"]), (2, ["Block"])])
def test_an_outer_region_has_to_beat_its_inner_ones_together(model, effect, kept):
    named = ["--region", "Block", "--region", "Attention", "--region", "Mlp"]
    result = model.start(*model.serve(Block=effect, Attention=1.5, Mlp=1.2), *named).result
    assert [name for name, is_kept in model.kept(result).items() if is_kept] == kept


def test_it_says_so_when_nothing_is_faster(model, toy):
    ended = model.start(*model.serve())
    assert (ended.result["module"], ended.result["speed"]["speedup"]) == (None, 1)
    assert (model.asked, model.work) == (["Attention", "Block", "Head"], ["scan"])
    assert "Nothing faster than the best PyTorch setting (compiled + CUDA graph)" in ended.stderr
    assert "the limit of 3 regions" in ended.stderr
    assert not list(toy.out.glob("*.py"))


@pytest.mark.parametrize(("graphs", "objective"), [("captured", "device"), ("none", "auto")])
def test_a_run_knows_what_it_has_to_beat(model, toy, monkeypatch, graphs, objective):
    monkeypatch.setattr(ToyModelJudge, "best", Setting("compiled", graphs))
    model.start(*model.serve(), "--max-regions", 1, "--hint", "No atomics.")
    assert "a call takes 200.0 µs" in toy.prompts[0]
    assert "No atomics." in toy.prompts[0]
    assert json.loads(toy.read("runs/Block/run.json"))["task"]["objective"] == objective


def test_a_region_that_is_timed_smaller_has_its_times_scaled(model, toy, monkeypatch):
    scan = ToyModelJudge.scan

    def timing_a_quarter(*arguments, **options):
        scanned = scan(*arguments, **options)
        for files in scanned.tasks.values():
            files["task.py"] += f"{RegionMark(3, True, 0.25)}\n"
        return scanned

    monkeypatch.setattr(ToyModelJudge, "scan", timing_a_quarter)
    result = model.start(*model.serve(Block=1.5), "--max-regions", 1).result
    assert "BENCH is 25% of that call, so at BENCH that is about 50.0 µs" in toy.prompts[0]
    timed = json.loads(toy.read("runs/Block/result.json"))["best"]["verdict"]["speed"]["time_us"]
    assert [result["regions"][0][key] for key in ("time_us", "timed_share")] == [4 * timed, 0.25]


def test_a_region_whose_attempts_all_fail_says_so(model):
    result = model.start(*model.serve(), "--max-regions", 1).result
    assert result["regions"][0]["reason"].startswith("its run found no correct kernel, and")


def test_a_bad_task_ends_only_its_region_and_does_not_count(model, toy, monkeypatch):
    scan = ToyModelJudge.scan

    def with_a_wrong_start(*arguments, **options):
        scanned = scan(*arguments, **options)
        scanned.tasks.get("Block", {})["kernel.py"] = f"# speed: wrong\n{START}"
        return scanned

    monkeypatch.setattr(ToyModelJudge, "scan", with_a_wrong_start)
    result = model.start(*model.serve(Attention=1.5, Mlp=1.2)).result
    assert model.kept(result) == {"Block": False, "Head": False, "Attention": True, "Mlp": True}
    assert result["regions"][0]["run"] is None
    assert "starting kernel" in result["regions"][0]["reason"]


def test_a_named_region_may_rank_low_and_begin_with_a_kernel(model, tmp_path):
    (mine := tmp_path / "mine.py").write_text(kernel(3, "step: 1.2"))
    assert "--region" in model.start("--kernel", mine).json["error"]
    assert "Did you mean Embedding?" in model.start("--region", "Embeding").json["error"]
    flags = ["--model", "builtin", "--kernel", mine, "--region", "Embedding"]
    assert model.kept(model.start(*flags, "--out", "other").result) == {"Embedding": True}


def test_regions_run_side_by_side(model, monkeypatch):
    monkeypatch.setattr(ToyJudges, "room", 2)
    together = threading.Barrier(2, timeout=30)

    def reply():
        together.wait()
        return rewrite(4, "step: 1.5")

    result = model.start(*model.serve(Block=reply, Head=reply)).result
    assert model.kept(result) == {"Block": True, "Head": True}


def test_one_budget_is_shared_by_expected_gain(model):
    """Block has 600 of the 875 µs, and Head 100. What was held for Attention goes to them later."""
    speeds = iter(range(2, 99))

    def reply():
        return Reply(rewrite(1.1 ** next(speeds), "step: 1.5"), input_tokens=90, output_tokens=10)

    flags = [*model.serve(Block=reply, Head=reply), "--rounds", 30]
    result = model.start(*flags, "--max-tokens", 1400).result
    assert model.asked == ["Block"] * 12 + ["Head"] * 2
    assert result["stopped"] == "the budget of 1,400 tokens is spent"
    assert model.resume("--max-tokens", 2100).result["usage"]["input_tokens"] == 21 * 90


def test_with_no_gpu_the_times_after_are_estimates(model, monkeypatch):
    monkeypatch.setattr(ToyJudge, "has_gpu", False)
    result = model.start(*model.serve(Block=2), "--max-regions", 1).result
    assert (result["speed"]["basis"], result["times"][0]["after_us"]) == ("estimated", 100)
    assert "rescan" not in model.work
