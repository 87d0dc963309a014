"""However a run ends, its page is there and true of it."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from flopsmith.graph import publishing
from flopsmith.store import page as pages
from tests.report.pages import headline_in, text_of
from tests.support.machine import ROOT
from tests.support.model_server import http_error
from tests.support.toy_judge import START, ToyJudge, rewrite, toy_graph, write_task


def page_of(toy):
    return toy.read("report.html")


def test_a_run_writes_its_page_and_names_it(toy):
    ended = toy.run([rewrite(1.1), rewrite("wrong"), "No edit at all.", rewrite(3)])
    page = page_of(toy)
    assert "Report: out/report.html" in ended.stderr
    assert headline_in(page) == "3.00x faster than the original, estimated"
    assert "the budget of 4 rounds is spent" in text_of(page, "verdict")
    assert "67.1 MB" in text_of(page, "roofline")
    assert "Advice on strided." in text_of(page, "roofline")
    attempts = text_of(page, "attempts")
    assert (
        "From attempt 1 to attempts/002.py +1 \N{MINUS SIGN}1 # speed: 1.1 # speed: wrong"
        in attempts
    )
    for words in ("ROOT CAUSE", "CAN WE PUSH FURTHER", "The edit was refused", "Spent 110 tokens"):
        assert words in attempts


@pytest.mark.slow
def test_a_diff_is_from_the_tuned_start_that_the_model_was_given(toy, tmp_path):
    toy.task = write_task(tmp_path / "tunable", f"# likes BLOCK 512\n{START}")
    toy.run([rewrite(2)], "--tune")
    assert "From the tuned original to" in text_of(page_of(toy), "attempts")
    assert "The tuned original: 1.20x" in text_of(page_of(toy), "speedup")


def test_a_spent_budget_is_the_reason(toy):
    toy.run([rewrite(0.5), rewrite(3)], "--max-tokens", 1)
    assert headline_in(page_of(toy)) == "Nothing faster was found"
    assert "1 tokens is spent" in text_of(page_of(toy), "verdict")


def test_a_waiting_run_names_the_prompts_that_are_left(toy, tmp_path):
    waiting = toy.start("--model", "manual", "--width", 2, "--rounds", 1)
    assert (waiting.status, headline_in(page_of(toy))) == (3, "Waiting for a reply")
    assert "Report: out/report.html" in waiting.stderr
    assert "Give prompts/001.md, prompts/002.md to" in text_of(page_of(toy))
    (reply := tmp_path / "reply.md").write_text(rewrite(2))
    toy.resume("--reply", reply)
    assert "Give prompts/002.md to" in text_of(page_of(toy))
    toy.resume("--reply", reply)
    assert headline_in(page_of(toy)).startswith("2.00x")


def test_a_translation_that_waits_says_so(toy):
    flags = ["--task", toy.task, "--out", toy.out, "--sandbox", "process", "--model", "manual"]
    assert toy.flopsmith("translate", *flags).status == 3
    assert "Give prompts/001.md to" in text_of(page_of(toy), "verdict")


def test_a_graph_that_is_embedded_writes_it_too(toy):
    settings = {"model": "manual", "sandbox": "process", "tune": False, "out": toy.out}
    assert "__interrupt__" in toy_graph(**settings).invoke({"task": str(toy.task)})
    assert headline_in(page_of(toy)) == "Waiting for a reply"


def test_quick_rounds_do_not_each_write_it_and_a_fault_leaves_it_up_to_date(toy, monkeypatch):
    rendered, render = [], pages.render_page
    monkeypatch.setattr(pages, "render_page", lambda record: rendered.append(1) or render(record))
    monkeypatch.setattr(pages, "_SECONDS_AN_ATTEMPT", 1000)
    assert toy.run([rewrite(2), rewrite(3), rewrite(4), http_error(401)]).status == 4
    assert (headline_in(page_of(toy)), len(rendered)) == ("Not finished", 2)
    assert "The best so far: 4.00x" in text_of(page_of(toy), "verdict")


@pytest.mark.parametrize(
    ("has_gpu", "speed", "headline"),
    [
        (True, 2, "The translation is correct, at 2.00x over Triton"),
        (False, 2, "The translation compiles, but has not been run"),
        (True, "wrong", "No translation passed"),
    ],
)
def test_a_translation_has_its_own_verdict(toy, monkeypatch, has_gpu, speed, headline):
    monkeypatch.setattr(ToyJudge, "has_gpu", has_gpu)
    flags = ["--task", toy.task, "--out", toy.out, "--sandbox", "process", "--rounds", 1]
    toy.flopsmith("translate", *flags, *toy.serve([rewrite(speed, "native")]))
    assert headline_in(page_of(toy)) == headline
    assert "The whole of attempts/001.py" in text_of(page_of(toy), "attempts")


def test_a_benchmark_adds_torch_compile(toy, monkeypatch):
    monkeypatch.setattr(ToyJudge, "has_gpu", True)
    flags = ["--task", toy.task, "--out", toy.out, "--sandbox", "process", "--no-tune"]
    toy.flopsmith("bench", *flags, "--rounds", 1, *toy.serve([rewrite(1.5)]))
    page = toy.read("toy/report.html")
    assert "torch.compile: 2.00x" in text_of(page, "speedup")
    assert "slower than torch.compile" in text_of(page, "verdict")
    refused = toy.flopsmith("report", toy.out)
    assert (refused.status, f"such as {toy.out / 'toy'}" in refused.stderr) == (2, True)


def test_a_run_that_starts_from_pytorch_is_over_eager(toy, monkeypatch):
    monkeypatch.setattr("flopsmith.profiler.roofline.Setup.starts_from_eager", lambda *_: True)
    assert "over eager" in toy.run([rewrite(2)]).stderr
    assert headline_in(page_of(toy)) == "2.00x faster than eager PyTorch, estimated"


def test_a_fault_in_the_page_loses_no_run_and_leaves_no_old_page(toy, monkeypatch):
    toy.run([rewrite(2), rewrite(3)], "--rounds", 1)
    monkeypatch.setattr(pages, "render_page", lambda _: 1 / 0)
    monkeypatch.setattr(publishing, "Roof", SimpleNamespace(of=lambda *_: 1 / 0))
    ended = toy.resume("--rounds", 2)
    assert (ended.result["best"]["attempt"], (toy.out / "report.html").exists()) == (2, False)
    assert ended.stderr.count("division by zero") == 1
    assert "report.html could not be written" in ended.stderr


@pytest.mark.slow
def test_a_moved_folder_gives_the_same_page_without_torch(toy, tmp_path):
    toy.run([rewrite(2)])
    page = page_of(toy)
    toy.out = toy.out.rename(tmp_path / "a new plaçe")
    shutil.rmtree(toy.task)
    (toy.out / "report.html").unlink()
    command = [sys.executable, "-X", "importtime", "-m", "flopsmith", "report", toy.out, "--json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == {"report": str(toy.out / "report.html")}
    assert page_of(toy) == page
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"jinja2", "torch", "triton"} == {"jinja2"}


def test_what_is_no_run_is_refused(toy, tmp_path):
    def error(path):
        ended = toy.flopsmith("report", path, "--json")
        assert ended.status == ended.json["exit_code"] == 2
        return ended.json["error"]

    toy.start()
    assert "does not exist" in error(tmp_path / "nowhere")
    assert "cannot be read" in error(tmp_path / ("x" * 300))
    assert "is not a folder" in error(toy.out / "result.json")
    assert "it has no run.json" in error(toy.task)
    (toy.out / "result.json").write_text("{")
    assert "result.json is damaged" in error(toy.out)
    (toy.out / "result.json").unlink()
    assert "nothing to report" in error(toy.out)


def test_damaged_parts_are_left_out_and_no_file_outside_is_read(toy, tmp_path):
    toy.run([rewrite(2), rewrite(3)])
    (tmp_path / "private.py").write_text("not for the page")
    result = toy.read("result.json").replace("attempts/001.py", "../private.py")
    (toy.out / "result.json").write_text(result)
    for name in ("report.json", "attempts/002.py", "replies/002-author.json", "best.py"):
        (toy.out / name).write_bytes(b"\xff")
    assert toy.flopsmith("report", toy.out).status == 0
    assert text_of(page_of(toy)).count("cannot be read") == 3
    assert "not for the page" not in page_of(toy)


def test_a_very_long_run_keeps_its_winners_and_latest_attempts_in_full(toy, monkeypatch):
    monkeypatch.setattr(pages, "MOST_IN_FULL", 2)
    toy.run([rewrite(2), rewrite(0.5), rewrite(0.6)])
    attempts = text_of(page_of(toy), "attempts")
    assert [f"attempts/00{number}.py" in attempts for number in (1, 2, 3)] == [True, False, True]
    assert "2 slower 0.50x" in attempts
