"""`--hint` and `--kernel`."""

import pytest

from tests.support.toy_judge import START, kernel, rewrite


@pytest.fixture
def mine(tmp_path):
    def write(speed, *comments):
        (path := tmp_path / "mine.py").write_text(kernel(speed, *comments))
        return path

    return write


def notices(toy):
    return " ".join(event["text"] for event in toy.events("notice"))


def test_hints_reach_every_round_as_text(toy):
    hints = ["no atomics", "{{ 7 * 7 }} rows é"]
    ended = toy.run([rewrite(2), rewrite(3)], "--hint", hints[0], "--hint", hints[1])
    assert ended.column("hints") == [hints, hints]
    assert all("- no atomics\n- {{ 7 * 7 }} rows é\n" in prompt for prompt in toy.prompts)


def test_without_hints_the_prompt_has_no_word_of_them(toy):
    toy.run([rewrite(2)])
    assert "Hints" not in toy.prompts[0]


def test_a_hint_on_resume_is_added_and_an_empty_one_withdraws(toy):
    toy.run([rewrite(2), rewrite(3), rewrite(4), rewrite(5)], "--rounds", 1, "--hint", "first")
    toy.resume("--rounds", 2, "--hint", "second")
    toy.resume("--rounds", 3)
    ended = toy.resume("--rounds", 4, "--hint", "", "--hint", "third")
    both = ["first", "second"]
    assert ended.column("hints") == [["first"], both, both, ["third"]]
    assert ["- second" in prompt for prompt in toy.prompts] == [False, True, True, False]


def test_a_new_hint_renews_the_patience_once(toy):
    assert len(toy.run([rewrite(1)] * 6, "--patience", 2).column("id")) == 2
    assert len(toy.resume("--hint", "split the rows").column("id")) == 4
    assert len(toy.resume("--hint", "split the rows").column("id")) == 4


def test_a_new_hint_gets_a_round_at_the_floor(toy, monkeypatch):
    monkeypatch.setattr(toy.judge, "at_floor", True)
    monkeypatch.setattr(toy.judge, "has_gpu", True)
    assert len(toy.run([rewrite(2)] * 3).column("id")) == 1
    assert len(toy.resume("--hint", "use less memory").column("id")) == 2


def test_a_hint_that_no_round_is_left_for_is_said_to_be_unread(toy):
    toy.run([rewrite(2)], "--hint", "first")
    assert "hints" not in notices(toy)
    assert len(toy.resume("--hint", "late").column("id")) == 1
    assert "No round has had the latest hints, because the budget of 1 round" in notices(toy)


def test_the_tuner_is_said_to_read_no_hints(toy):
    assert toy.start("--model", "builtin", "--hint", "be quick").status == 0
    assert "No model reads the hints" in notices(toy)


def test_a_manual_prompt_is_rewritten_with_the_hint_and_a_reply_keeps_its_own(toy, tmp_path):
    assert toy.start("--model", "manual").status == 3
    assert toy.resume("--hint", "first").status == 3
    assert "- first" in toy.read("prompts/001.md")
    (reply := tmp_path / "reply.md").write_text(rewrite(2))
    ended = toy.resume("--reply", reply, "--hint", "second")
    assert ended.json["attempts"][0]["hints"] == ["first"]
    assert "- first\n- second" in toy.read("prompts/002.md")


def test_the_translator_gets_hints_and_a_round_for_a_new_one(toy):
    flags = toy.serve([rewrite(1, "native"), rewrite(1, "native", "again")])
    place = ["--task", toy.task, "--out", toy.out, "--sandbox", "process"]
    assert toy.flopsmith("translate", *place, *flags, "--hint", "use float4").status == 0
    assert toy.flopsmith("translate", "--resume", toy.out, "--hint", "no shared").status == 0
    assert ["- use float4" in prompt for prompt in toy.prompts] == [True, True]
    assert ["- no shared" in prompt for prompt in toy.prompts] == [False, True]


def test_hints_past_the_limit_are_refused_and_leave_the_run_as_it_was(toy):
    assert "8,000 in all" in toy.start("--model", "manual", "--hint", "x" * 8001).json["error"]
    assert not toy.out.exists()
    toy.start("--model", "manual", "--hint", "x" * 5000)
    assert toy.resume("--hint", "y" * 5000).status == 2
    assert toy.resume().status == 3


def test_a_faster_kernel_is_built_on_and_costs_no_round(toy, mine):
    ended = toy.run([rewrite(3)], "--kernel", mine(2, "mine"))
    assert ended.column("round") == [0, 1]
    assert ended.column("parent") == [0, 1]
    assert ended.column("promoted") == [True, True]
    assert "# mine" in toy.prompts[0]
    assert toy.read("start.py") == START


@pytest.mark.parametrize("speed", ["wrong", 0.5])
def test_a_worse_kernel_is_neither_built_on_nor_counted_against_patience(toy, mine, speed):
    ended = toy.run([rewrite(3)], "--kernel", mine(speed, "mine"), "--patience", 1)
    assert (ended.column("parent"), ended.column("repairs")) == ([0, 0], [0, 0])
    assert ended.column("promoted") == [False, True]


def test_with_no_model_and_no_round_it_is_judged_and_confirmed(toy, mine):
    best = toy.start("--model", "builtin", "--rounds", 0, "--kernel", mine(2)).result["best"]
    assert (best["attempt"], toy.read("best.py")) == (1, kernel(2))
    assert ("confirm", kernel(2)) in toy.work


def test_the_tuner_goes_on_from_it(toy, mine):
    ended = toy.start("--model", "builtin", "--tune", "--kernel", mine(2, "likes BLOCK 512"))
    assert ended.result["best"]["verdict"]["speed"]["speedup"] == pytest.approx(2)
    assert "BLOCK=512" in toy.read("best.py")
    assert "BLOCK=128" in toy.read("attempts/given.py")


def test_a_resume_and_a_replay_need_the_file_no_more(toy, mine, tmp_path):
    toy.run([rewrite(1.5), rewrite(3)], "--rounds", 1, "--kernel", path := mine(2))
    path.unlink()
    resumed = toy.resume("--rounds", 2)
    replayed = toy.flopsmith("run", "--model", f"replay:{toy.out}", "--json")
    for ended in (resumed, replayed):
        assert ended.column("promoted") == [True, False, True]
        assert ended.column("parent") == [0, 1, 1]


def test_an_edited_copy_of_it_is_not_the_users_own_code(toy, mine):
    toy.start("--model", "builtin", "--kernel", mine(2))
    (toy.out / "attempts" / "given.py").write_text(kernel(9))
    assert "--sandbox process" in toy.resume().json["error"]


def test_mistakes_with_it_are_refused_before_anything_is_made(toy, mine):
    assert "cannot be read" in toy.start("--kernel", "nowhere.py").json["error"]
    assert not toy.out.exists()
    toy.run([rewrite(2)])
    assert "no --resume" in toy.resume("--kernel", mine(2)).json["error"]
    replay = toy.flopsmith("run", "--model", f"replay:{toy.out}", "--kernel", mine(2), "--json")
    assert "Leave out --kernel" in replay.json["error"]
