"""What a run says of `torch.compile`. The toy judge's is twice as fast as the start."""

import pytest

from tests.report.pages import text_of
from tests.support.toy_judge import ToyJudge, kernel, rewrite


@pytest.fixture
def on_a_gpu(monkeypatch):
    monkeypatch.setattr(ToyJudge, "has_gpu", True)


def best_of(ended):
    return ended.result["best"]["verdict"]


def said(ended):
    return " ".join(ended.stderr.split())


@pytest.mark.parametrize(
    ("speed", "over", "advice"),
    [
        (5, 2.5, "It is 2.50x faster than torch.compile (default)."),
        (2, 1, "But torch.compile is as fast"),
        (1.6, 0.8, "But torch.compile is 1.25x faster still."),
        (0.5, 0.5, "or call torch.compile, which is 2.00x faster."),
    ],
)
def test_the_result_the_summary_and_the_page_have_it(toy, on_a_gpu, speed, over, advice):
    ended = toy.run([rewrite(speed)])
    assert best_of(ended)["speed"]["over_compiled"]["speedup"] == over
    page = text_of(toy.read("report.html"), "verdict")
    assert (advice in said(ended), advice in page) == (True, True)
    assert ("Use torch.compile instead" in page) == (1 < speed <= 2)
    assert f"Over torch.compile (default): {over:.2f}x" in said(ended)
    assert f"Over torch.compile {over:.2f}x" in page
    assert "torch.compile (default) is 2.00x over the starting kernel" in toy.prompts[0]


def test_a_manual_run_waits_for_it_once_and_shows_it_in_every_prompt(toy, on_a_gpu, tmp_path):
    toy.start("--model", "manual", "--rounds", 3)
    (reply := tmp_path / "reply.md").write_text(rewrite(5))
    for prompt in ("prompts/001.md", "prompts/002.md"):
        assert "torch.compile (default) is 2.00x over the starting kernel" in toy.read(prompt)
        toy.resume("--reply", reply)
    assert [work for work, _ in toy.work].count("peers") == 1


def test_with_no_gpu_it_is_said_to_be_untimed(toy):
    ended = toy.run([rewrite(5)])
    assert best_of(ended)["speed"]["over_compiled"] is None
    assert "torch.compile was not timed. Timing it needs a GPU." in best_of(ended)["unchecked"]
    assert "torch.compile" not in toy.prompts[0].rpartition("# The current kernel")[2]


def test_it_can_be_left_out_and_had_later_and_is_timed_once(toy, on_a_gpu):
    ended = toy.run([rewrite(5)], "--torch-compile", "off")
    assert "torch.compile was not timed" in best_of(ended)["unchecked"][-1]
    for how in ("full", "full", "auto"):
        verdict = best_of(toy.resume("--torch-compile", how))
        assert (verdict["speed"]["over_compiled"]["speedup"], verdict["unchecked"]) == (2.5, [])
    assert [work for work in toy.work if "peers" in work[0]] == [("all peers", kernel(5))]


def test_an_original_in_triton_has_no_such_peer(toy, on_a_gpu):
    class WithNoReference(ToyJudge):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.setup.has_reference = False

    toy.judge = WithNoReference
    verdict = best_of(toy.run([rewrite(5)]))
    assert (verdict["speed"]["over_compiled"], verdict["unchecked"]) == (None, [])
