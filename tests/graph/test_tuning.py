import re

import pytest

from tests.support.scripted_judge import make_finding, make_profile
from tests.support.toy_judge import START, ToyJudge, kernel, rewrite, write_task

TUNABLE = kernel(1, "likes BLOCK 512")
AUTOTUNED = START.replace(
    "@triton.jit",
    '@triton.autotune([triton.Config({"BLOCK": b}) for b in (128, 32)], key=["n"])\n@triton.jit',
).replace(
    "(triton.cdiv(n, 128),)](x, n, BLOCK=128)",
    'lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, n)',
)


def trials(toy):
    return [len(search["trials"]) for search in toy.events("tuned")]


def test_the_model_edits_a_tuned_start_and_gets_no_credit_for_its_parameters(toy, tmp_path):
    toy.task = write_task(tmp_path / "other", TUNABLE)
    ended = toy.run([rewrite(1, "likes BLOCK 512", "no real change")], "--tune")
    assert "BLOCK=512)" in toy.prompts[0]
    assert "BLOCK=512, num_warps=4, waves_per_eu=0: 1.0 us (estimated)" in toy.prompts[0]
    assert ended.column("promoted") == [False]
    best = ended.result["best"]
    assert (best["attempt"], best["tuning"]) == (0, "BLOCK 128 -> 512")
    assert best["verdict"]["speed"]["speedup"] == pytest.approx(1.2)
    assert toy.read("start.py") == TUNABLE


@pytest.mark.slow
def test_the_model_sees_what_each_config_takes_and_no_tuning_in_the_ledger(toy):
    toy.run([rewrite(2, "likes BLOCK 512"), rewrite("wrong")], "--tune")
    assert re.search(r"BLOCK=512.*; \d+ registers, \d+ KiB shared, \d+ a unit", toy.prompts[1])
    assert "[tuned: " in toy.read("attempts/001.json")
    assert "[tuned: " not in toy.prompts[1]


@pytest.mark.parametrize("measured", [True, False])
@pytest.mark.slow
def test_larger_tiles_are_not_advised_once_a_search_has_timed_them(toy, monkeypatch, measured):
    finding = make_finding("small_tiles").model_copy(update={"advice": "Try larger tiles."})
    monkeypatch.setattr(ToyJudge, "has_gpu", measured)
    monkeypatch.setattr(ToyJudge, "profile", lambda *_: make_profile(finding))
    toy.run([rewrite("wrong")], "--tune")
    assert ("Try larger tiles." in toy.prompts[0]) != measured


def test_without_tuning_the_start_stays_as_it_is(toy, tmp_path):
    toy.task = write_task(tmp_path / "other", TUNABLE)
    toy.run([rewrite("wrong")])
    assert (toy.read("best.py"), toy.events("tuned")) == (TUNABLE, [])
    assert "Configs tried" not in toy.prompts[0]


@pytest.mark.slow
def test_the_tuned_start_steps_in_for_a_winner_that_fails_afresh(toy, tmp_path):
    toy.task = write_task(tmp_path / "other", TUNABLE)
    best = toy.run([rewrite(2, "afresh: wrong")], "--tune").result["best"]
    assert (best["attempt"], best["tuning"]) == (0, "BLOCK 128 -> 512")


@pytest.mark.parametrize("replies", [None, [rewrite("wrong")]], ids=["builtin", "model"])
@pytest.mark.slow
def test_an_autotuned_start_is_pinned_though_it_is_merely_as_fast(toy, tmp_path, replies):
    toy.task = write_task(tmp_path / "other", AUTOTUNED)
    ended = toy.run(replies, "--tune") if replies else toy.start("--tune")
    assert ended.result["best"]["tuning"] == "pinned one config"
    assert "autotune" not in toy.read("best.py")


@pytest.mark.slow
def test_a_models_list_is_pinned_and_never_judged_whole(toy):
    listed = f"# speed: 2\n# likes BLOCK 32\n{AUTOTUNED}"
    toy.run([f"A list\n```python\n{listed}```\n", rewrite("wrong")], "--tune")
    assert "BLOCK=32" in toy.read("attempts/001.py")
    assert not any("autotune" in source for _, source in toy.work)
    assert "BLOCK=32, num_warps=4, waves_per_eu=0: 1.0 us" in toy.prompts[1]


@pytest.mark.slow
def test_effort_scales_the_searches_and_stays_with_the_run(toy, tmp_path):
    toy.run([rewrite(2), rewrite(3)], "--tune", "--effort", "quick", "--rounds", 1)
    assert trials(toy) == [4, 4, 10]
    toy.resume("--rounds", 2)
    assert trials(toy)[3:] == [4, 10]
    toy.resume("--effort", "normal")
    assert trials(toy)[5:] == [20]
    toy.resume("--effort", "quick")
    earlier, toy.out = toy.out, tmp_path / "replayed"
    toy.start("--tune", "--model", f"replay:{earlier}")
    assert trials(toy) == [4, 4, 4, 10]


def test_an_unknown_effort_is_refused(toy):
    assert "'quick', 'normal' or 'thorough'" in toy.start("--effort", "high").json["error"]
