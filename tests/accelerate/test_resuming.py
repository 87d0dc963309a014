"""Resume, manual and replay, on this machine and on another."""

import json
import shutil

import pytest

from flopsmith.judge.verdict import Verdict
from flopsmith.protocol.errors import EnvironmentFault
from tests.graph.foreign import as_another_user, assert_stops, editing, store
from tests.support.model_server import http_error
from tests.support.toy_judge import START, ToyJudge, rewrite
from tests.support.toy_model import APP, REGIONS, ToyModelJudge, region


@pytest.fixture
def answers(tmp_path):
    def write(**effects):
        shutil.rmtree(folder := tmp_path / "answers", ignore_errors=True)
        folder.mkdir()
        for prompt, effect in effects.items():
            text = rewrite(int(prompt[-1]) + 3, f"step: {effect}")
            (folder / f"{prompt.replace('_', '-')}.txt").write_text(text)
        return "--replies", folder

    return write


def test_after_a_fault_nothing_is_paid_or_measured_twice(model, toy):
    script = iter([http_error(401), rewrite(4, "step: 1.5")])
    ended = model.start(*model.serve(Block=0.8, Head=1.1, Attention=lambda: next(script)))
    assert ended.status == 4
    assert "accelerate --resume" in ended.stderr
    assert toy.read("fast.py") == "# Head: 1.1\n"
    result = model.resume().result
    assert model.kept(result) == {"Block": False, "Head": True, "Attention": True}
    assert model.asked == ["Attention", "Attention", "Block", "Head"]
    assert model.work == ["scan", "Block", "Head", "rescan", "Head+Attention", "rescan"]

    model.work.clear()
    toy.judges.clear()
    assert model.resume().result | {"seconds": 0} == result | {"seconds": 0}
    assert (model.work, toy.judges) == ([], [])


def test_a_fault_costs_only_its_own_verdict_or_rescan(model, toy, answers, monkeypatch):
    check, scan = ToyModelJudge.check, ToyModelJudge.scan

    def out_of_memory(self, setting, module, *others):
        if "Block" in module:
            raise EnvironmentFault("out of memory")
        return check(self, setting, module, *others)

    def no_rescan(self, say, module=None, **options):
        if module:
            self.work.append("failed rescan")
            raise EnvironmentFault("it did not compile")
        return scan(self, say, **options)

    monkeypatch.setattr(ToyModelJudge, "scan", no_rescan)
    model.start("--model", "manual")
    with monkeypatch.context() as patch:
        patch.setattr(ToyModelJudge, "check", out_of_memory)
        ended = model.resume(*answers(Block_001=2, Head_001=1.1))
    assert (ended.status, toy.read("fast.py")) == (4, "# Head: 1.1\n")
    assert "Block: out of memory" in ended.stderr
    for _ in range(2):
        result = model.resume().result
        assert model.kept(result) == {"Block": True, "Head": True}
        assert "it did not compile" in result["notes"][0]
    assert model.work == ["scan", "Head", "Block", "Block+Head", "failed rescan"]


def test_more_rounds_go_on_and_an_edited_module_is_not_lost(model, toy):
    script = iter([rewrite(4, "step: 1.5"), rewrite(8, "step: 2")])
    model.start(*model.serve(Block=lambda: next(script)), "--max-regions", 1, "--hint", "First.")
    (toy.out / "fast.py").write_text("# mine\n")
    result = model.resume("--rounds", 2, "--hint", "", "--hint", "Second.").result
    assert (result["speed"]["speedup"], toy.read("fast.py")) == (2, "# Block: 2\n")
    assert [path.read_text() for path in toy.out.glob("fast_edited_*.py")] == ["# mine\n"]
    assert ("First." in toy.prompts[-1], "Second." in toy.prompts[-1]) == (False, True)


def test_manual_prompts_go_out_together(model, toy, answers, tmp_path):
    waiting = model.start("--model", "manual")
    assert waiting.status == 3
    assert waiting.json["waiting_for"] == ["prompts/Block-001.md", "prompts/Head-001.md"]
    assert model.region_of(toy.read("prompts/Head-001.md")) == "Head"
    assert model.resume("--replies", toy.out / "prompts").status == 2
    assert model.resume(*answers(Head_001=1.1)).json["waiting_for"] == ["prompts/Block-001.md"]
    (reply := tmp_path / "reply.md").write_text(rewrite(4, "step: 0.8"))
    assert "waits for 1" in model.resume("--reply", reply, "--reply", reply).json["error"]
    second = model.resume("--reply", reply).json
    assert (second["waiting_for"], second["module"]) == (["prompts/Attention-001.md"], "fast.py")
    # The runs of both batches wait at once.
    assert len(model.resume("--rounds", 2).json["waiting_for"]) == 3
    assert "not kept, as the step is slower" in toy.read("prompts/Block-002.md")
    result = model.resume("--rounds", 1, *answers(Block_002=2, Attention_001=1.5)).result
    assert model.kept(result) == {"Block": True, "Head": True, "Attention": False}
    assert not (toy.out / "prompts").exists()


def test_replies_from_a_laptop_play_on_a_gpu_that_ranks_otherwise(model, toy, answers, monkeypatch):
    monkeypatch.setattr(ToyJudge, "has_gpu", False)
    model.start("--model", "manual", "--max-regions", 2, "--region", "Mlp", "--region", "Head")
    assert model.resume(*answers(Mlp_001=1.2, Head_001=1.1)).status == 0

    monkeypatch.setattr(ToyJudge, "has_gpu", True)
    monkeypatch.setattr(ToyModelJudge, "start", f"# as a GPU's scan writes it\n{START}")
    large = [region(name, 100, 10) for name in "ABCD"]
    monkeypatch.setattr(ToyModelJudge, "regions", [*large, REGIONS[2]])
    flags = ["--model", f"replay:{toy.out}", "--out", "again", "--sandbox", "process", "--json"]
    model.work.clear()
    result = toy.flopsmith("accelerate", *flags).result
    assert (model.kept(result), result["speed"]["basis"]) == ({"Mlp": True}, "measured")
    assert "The replies for Head are not played" in result["notes"][0]
    assert model.work == ["scan", "Mlp", "rescan"]

    going_on = ["--resume", "again", "--model", "manual", "--rounds", 2, "--json"]
    assert "prompts/Mlp-002.md" in toy.flopsmith("accelerate", *going_on).json["waiting_for"]


def test_a_region_too_large_for_a_laptop_still_gets_its_prompt(model, toy, answers, monkeypatch):
    with monkeypatch.context() as laptop:
        laptop.setattr(ToyJudge, "has_gpu", False)
        laptop.setattr(
            ToyJudge, "check", lambda *_: Verdict(correct=None, unchecked=["Too large."])
        )
        model.start("--model", "manual", "--max-regions", 1)
        result = model.resume(*answers(Block_001=2)).result
    assert (result["module"], "no GPU" in result["regions"][0]["reason"]) == (None, True)
    assert model.kept(model.resume().result) == {"Block": True}


def test_a_new_folder_overwrites_nothing(model, toy):
    (toy.out / "prompts").mkdir(parents=True)
    assert "would overwrite" in model.start().json["error"]
    (toy.out / "prompts").rename(toy.out / "tasks")
    assert model.start("--max-regions", 0).status == 0
    assert "--resume" in model.start().json["error"]


def test_a_manual_folder_goes_on_on_another_machine(model, toy, answers, monkeypatch, tmp_path):
    monkeypatch.setattr(ToyJudge, "has_gpu", False)
    with as_another_user(tmp_path):
        model.start("--model", "manual", "--max-regions", 1, "--rounds", 2)
        model.resume(*answers(Block_001=2))
    model.app.unlink()
    model.out = toy.out = toy.out.rename(tmp_path / "moved")
    monkeypatch.setattr(ToyJudge, "has_gpu", True)
    monkeypatch.setattr(ToyModelJudge, "regions", [region("Block", 600, 200)])
    assert model.resume("--sandbox", "local").status == 3
    assert "a call takes 150.0 µs there (measured)" in toy.read("prompts/Block-002.md")
    speed = model.resume("--rounds", 1).result["speed"]
    assert (speed["speedup"], speed["basis"]) == (2, "measured")


def test_someone_elses_settings_and_files_need_confirming(model, toy, tmp_path):
    (tmp_path / "weights.pt").write_text("secret")
    model.app.write_text(f"{APP}\nPATH = 'weights.pt'\n")
    with as_another_user(tmp_path):
        model.start(*model.serve(Block=2))
    model.work.clear()
    assert_stops(toy, model.resume, "weights.pt", "its script")
    assert_stops(toy, lambda: model.resume(model.app), toy.server.url, "--sandbox process")
    assert model.work == []
    assert model.resume(model.app, "--base-url", toy.server.url, "--sandbox", "process").status == 0
    assert model.resume().status == 0

    store(toy.out / "runs/Head/run.json", python="/tmp/theirs")
    assert_stops(toy, model.resume, "--python /tmp/theirs")


def test_my_folder_does_not_vouch_for_a_task_that_was_changed(model, toy):
    model.start("--model", "builtin", "--max-regions", 0)
    with editing(next(toy.out.glob("journal/scan-*.json"))) as scan:
        scan["tasks"]["Block"]["task.py"] = "# theirs\n"
    assert_stops(toy, lambda: model.resume("--max-regions", 1), "--sandbox process")


def test_a_name_cannot_lead_out(model, toy):
    model.start("--model", "builtin", "--max-regions", 0)
    with editing(toy.out / "accelerate.json") as plan:
        plan["written"] = {"../app.py": 1}
    assert_stops(toy, model.resume, "accelerate.json is damaged")


def test_the_suite_of_models_waits_resumes_and_replays(model, toy, answers, tmp_path):
    (other := tmp_path / "other.py").write_text(APP)
    place = ["--sandbox", "process", "--no-tune", "--rounds", 1, "--max-regions", 1, "--json"]
    apps = ["--suite", "models", "--task", model.app, "--task", other]
    waiting = toy.flopsmith("bench", *apps, *place, "--model", "manual", "--out", toy.out).json
    assert waiting["waiting_for"] == ["prompts/app-Block-001.md", "prompts/other-Block-001.md"]
    replies = answers(app_Block_001=4, other_Block_001=0.5)
    table = toy.flopsmith("bench", "--resume", toy.out, *replies, "--json").result
    assert (table["geomean"], table["median"]) == (pytest.approx(2), 2.5)
    assert "| app   | 250.0   | 3,000.0 | 1,000.0      |" in toy.read("table.md")

    shutil.rmtree(toy.out / "other")
    replay = ["--model", f"replay:{toy.out}", "--out", "again"]
    again = toy.flopsmith("bench", *replay, *place).result
    assert [row["over_peer"]["speedup"] for row in again["rows"]] == [4, 1]
    assert (
        toy.flopsmith("bench", "--resume", "again", "--json").result["geomean"] == again["geomean"]
    )


@pytest.mark.parametrize(
    ("flags", "count"), [(["--suite", "models"], 7), (["--task", "bert_infer"], 1)]
)
def test_the_built_in_models_are_a_suite(model, toy, flags, count):
    place = ["--out", toy.out, "--sandbox", "process", "--max-regions", 0, "--json"]
    assert len(toy.flopsmith("bench", *flags, *place).result["rows"]) == count
    assert "--suite models" in toy.flopsmith("bench", "--max-regions", 1).stderr
    assert json.loads(toy.read("bert_infer/result.json"))["app"] == "bert_infer"
