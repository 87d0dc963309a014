import pytest

from flopsmith.judge.verdict import Verdict
from flopsmith.protocol.failures import Failure
from tests.support.model_server import block
from tests.support.toy_judge import ToyJudge, kernel, rewrite


def native(speed, *comments):
    source = kernel(speed, "native", *comments)
    return f"```python\n{source}\n\nclass ModelNew:\n    pass\n```\n"


@pytest.fixture
def on_gpu(monkeypatch):
    monkeypatch.setattr(ToyJudge, "has_gpu", True)


def translate(toy, replies, *flags):
    place = ["--task", toy.task, "--out", toy.out, "--sandbox", "process", "--json"]
    return toy.flopsmith("translate", *place, *toy.serve(replies), *flags)


def test_a_translation_is_repaired_then_sped_up_by_diffs(toy, on_gpu):
    replies = [
        native("wrong"),
        block("# speed: wrong", "# speed: 0.5"),
        block("# speed: 0.5", "# speed: 1.0"),
    ]
    ended = translate(toy, replies)
    assert ended.column("route") == ["failed", "slow", "slow"]
    assert ended.column("parent") == [0, 1, 2]
    assert set(ended.column("agent")) == {"translator"}
    assert "ROOT CAUSE" in toy.prompts[1]
    assert "NEXT OPPORTUNITY" in toy.prompts[2]
    assert "as fast as the Triton kernel" in ended.result["stopped"]
    assert "# speed: 1.0" in toy.read(ended.result["translation"]["file"])
    assert toy.work[-1][0] == "confirm"


def test_it_never_takes_the_place_of_the_triton_winner(toy, on_gpu):
    ended = toy.run(
        [rewrite(2), rewrite(0.5), native(1.5), native(4)], "--translate", "--rounds", 2
    )
    assert ended.column("agent") == ["optimizer"] * 2 + ["translator"] * 2
    # 1.5x over the start, but behind the winner.
    assert ended.column("route") == ["good", "slow", "slow", "good"]
    assert "# speed: 2" in toy.prompts[2]
    best, translation = ended.result["best"], ended.result["translation"]
    assert (best["attempt"], best["verdict"]["speed"]["speedup"]) == (1, 2)
    assert translation["verdict"]["speed"]["over_best"]["speedup"] == 2
    assert toy.resume().result == ended.result
    assert len(toy.prompts) == 4


def test_the_triton_kernel_handed_back_is_no_translation(toy):
    ended = translate(toy, [rewrite(1)], "--rounds", 1)
    assert ended.status == 1
    assert ended.json["translation"] is None
    assert ended.json["attempts"][0]["verdict"]["failure"]["kind"] == "rule"


def test_one_that_fails_in_a_fresh_process_is_not_delivered(toy, on_gpu):
    ended = translate(toy, [native(1, "afresh: wrong")])
    assert (ended.status, ended.json["translation"]) == (1, None)
    assert "was set aside" in ended.json["notes"][0]


def test_one_that_was_only_compiled_is_run_when_its_folder_reaches_a_gpu(toy, monkeypatch):
    replies = [native("wrong"), block("# speed: wrong", "# speed: 1")]
    verdict = translate(toy, replies).result["translation"]["verdict"]
    assert (verdict["correct"], verdict["failure"]) == (None, None)
    assert len(toy.prompts) == 1

    monkeypatch.setattr(ToyJudge, "has_gpu", True)
    ended = toy.resume()
    assert ended.column("route") == ["failed", "slow"]
    assert ended.result["translation"]["verdict"]["correct"]


def test_manual_replies_translate_and_can_be_replayed(toy, on_gpu, tmp_path):
    waiting = translate(toy, [], "--model", "manual")
    assert waiting.status == 3
    assert "load_inline" in toy.read(waiting.json["waiting_for"][0])
    (tmp_path / "reply.md").write_text(native(1))
    assert toy.resume("--reply", tmp_path / "reply.md").result["translation"]["attempt"] == 1
    again = toy.flopsmith("run", "--model", f"replay:{toy.out}", "--sandbox", "process", "--json")
    assert again.result["translation"]["attempt"] == 1


def test_a_missing_compiler_is_named_before_any_model_call(toy, monkeypatch):
    monkeypatch.setattr(ToyJudge, "missing_compiler", lambda _: "It needs hipcc.")
    ended = translate(toy, [native(1)])
    assert (ended.status, toy.prompts) == (4, [])
    assert "hipcc" in ended.stderr


def test_a_missing_model_is_named_before_any_work(toy):
    ended = toy.flopsmith("translate", "--task", toy.task)
    assert (ended.status, toy.work) == (4, [])
    assert "needs a model" in ended.stderr


def test_progress_names_the_compile_error_and_says_what_was_not_run(toy, monkeypatch):
    error = Failure.of("compile", "it does not build:\nline 4: no such name\nmore")
    verdicts = {
        "broken": Verdict.refusal(error),
        "mended": Verdict(correct=None, language="native"),
    }
    check = ToyJudge.check

    def without_a_card(judge, source, *best):
        found = (verdict for word, verdict in verdicts.items() if word in source)
        return next(found, None) or check(judge, source, *best)

    monkeypatch.setattr(ToyJudge, "check", without_a_card)
    shown = translate(toy, [native("broken"), native("mended")]).stderr
    assert "compile: it does not build: line 4: no such name\n" in shown
    assert "Attempt 2, untimed: compiled, not run" in shown


def test_a_shortened_replay_gives_a_new_translation_an_id_of_its_own(toy, on_gpu, tmp_path):
    toy.run([rewrite(2), rewrite(3)])
    earlier, toy.out = toy.out, tmp_path / "again"
    toy.start("--model", f"replay:{earlier}", "--rounds", 1)
    ended = toy.resume(*toy.serve([native(2)]), "--translate")
    assert (ended.column("id"), ended.column("agent")) == ([1, 3], ["optimizer", "translator"])
