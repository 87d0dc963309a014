"""A benchmark's plan, and each of its run folders, may be someone else's."""

import shlex
import shutil

import pytest

from tests.graph.foreign import KEY, as_another_user, assert_stops, editing, marking_python, store
from tests.support.model_server import http_error
from tests.support.toy_judge import START, kernel, rewrite, write_task

_STOPPING = (http_error(401), rewrite(2))


@pytest.fixture
def bench(toy, tmp_path, monkeypatch):
    """By default it stops in its first task, before the second has begun."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    tasks = ["--task", toy.task, "--task", write_task(tmp_path / "other", f"# other\n{START}")]

    def start(replies=_STOPPING):
        flags = ["--out", toy.out, "--sandbox", "process", "--no-tune", "--rounds", 1]
        toy.flopsmith("bench", *tasks, *flags, *toy.serve(replies))
        toy.server.keys.clear()

    return start


@pytest.fixture
def resume(toy):
    return lambda *flags: toy.flopsmith("bench", "--resume", toy.out, "--json", *flags)


def named_flags(error):
    return shlex.split(error.rpartition("adding: ")[2])


def errors(ended):
    return [row["error"] for row in ended.result["rows"]]


@pytest.mark.parametrize("has_owner", [True, False], ids=["another's", "from before receipts"])
def test_the_named_flags_confirm_it_for_good(toy, bench, resume, tmp_path, has_owner):
    with as_another_user(tmp_path):
        bench()
    if not has_owner:
        with editing(toy.out / "bench.json") as plan:
            del plan["owner"]
    flags = named_flags(assert_stops(toy, resume))
    other = str(tmp_path / "other")
    assert flags == ["--base-url", toy.server.url, "--sandbox", "process", "--task", other]
    assert toy.server.keys == []
    assert errors(resume(*flags)) == errors(resume("--rounds", 2)) == [None, None]
    assert toy.server.keys == [KEY] * 4


def test_my_own_goes_on_after_a_move(toy, bench, resume, tmp_path):
    bench()
    toy.out = toy.out.rename(tmp_path / "moved")
    assert errors(resume()) == [None, None]
    toy.out /= "other"
    assert toy.resume().status == 0


def test_a_later_tasks_folder_stops_it_before_the_first_runs(toy, bench, resume, tmp_path):
    bench([rewrite(2)])
    python, mark = marking_python(tmp_path)
    store(toy.out / "other/run.json", python=str(python))
    assert_stops(toy, lambda: resume("--rounds", 2), f"--python {python}")
    assert (toy.server.keys, mark.exists()) == ([], False)


def test_my_plan_does_not_vouch_for_their_code(toy, bench, resume):
    bench([rewrite(2)])
    (toy.out / "other/attempts/001.py").write_text(kernel(9))
    assert_stops(toy, resume, "--sandbox process")
    assert resume("--sandbox", "process").status == resume().status == 0


def test_a_harmless_plan_does_not_vouch_for_a_tasks_url(toy, bench, resume, tmp_path):
    with as_another_user(tmp_path):
        bench([rewrite(2)])
    store(toy.out / "bench.json", base_url=None, model=f"replay:{tmp_path}")
    assert_stops(toy, lambda: resume("--sandbox", "process", "--rounds", 2), toy.server.url)


def test_an_unused_url_is_not_confirmed_for_a_new_task(toy, bench, resume, tmp_path):
    with as_another_user(tmp_path):
        bench()
    assert resume("--model", "manual", "--sandbox", "process", "--task", "other").status == 3
    assert_stops(toy, lambda: resume("--model", "scripted"), toy.server.url)
    assert toy.server.url not in toy.read("other/run.json")


def test_a_replay_reads_no_task_that_i_did_not_name(toy, bench, tmp_path):
    with as_another_user(tmp_path):
        bench([rewrite(2)])
    replay = ["bench", "--model", f"replay:{toy.out}", "--out", "again", "--sandbox", "process"]
    error = assert_stops(toy, lambda: toy.flopsmith(*replay, "--json"), f"--task {toy.task}")
    assert not (tmp_path / "again").exists()
    assert errors(toy.flopsmith(*replay, "--json", *named_flags(error))) == [None, None]


def test_task_adds_nothing_to_a_resumed_benchmark(toy, bench, resume):
    bench()
    assert_stops(toy, lambda: resume("--task", "softmax"), "keeps its tasks")


def test_a_stored_example_is_not_read(toy, bench, resume):
    bench()
    store(toy.out / "bench.json", example="private.py")
    assert errors(resume()) == [None, None]


@pytest.mark.parametrize("name", ["../escaped", "..", "a/b", ""])
def test_a_tasks_name_cannot_lead_out(toy, bench, resume, name):
    bench()
    with editing(toy.out / "bench.json") as plan:
        plan["tasks"][name] = "softmax"
    assert_stops(toy, resume, "bench.json is damaged")


@pytest.mark.parametrize("name", ["other", "prompts", "toy/attempts"])
def test_a_link_is_not_followed(toy, bench, resume, tmp_path, name):
    bench()
    (outside := tmp_path / "outside").mkdir()
    shutil.rmtree(toy.out / name, ignore_errors=True)
    (toy.out / name).symlink_to(outside)
    assert_stops(toy, resume, "is a link")
    assert list(outside.iterdir()) == []
