"""The replies behind the published figures must stay playable."""

import pytest

from flopsmith.agents.edits import apply_reply
from flopsmith.formats.registry import built_in_tasks, read_task
from flopsmith.store.replies import Transcript, all_answered, transcript_name
from flopsmith.store.run_folder import load, read_manifest
from tests.support.machine import ROOT


def run_of(task):
    suite = "replies" if task in built_in_tasks("forward") else "training"
    return ROOT / "benchmarks" / suite / task


def first_transcript(run):
    return load(run / transcript_name(1, "author"), Transcript)


@pytest.mark.parametrize("task", built_in_tasks())
def test_each_benchmark_reply_edits_its_tasks_start(task):
    run = run_of(task)
    transcript, start = first_transcript(run), read_task(task).start
    assert read_manifest(run).task == read_task(task)
    assert transcript.assignment.source == start
    assert apply_reply(start, transcript.replies[0].message.text) != start


@pytest.mark.parametrize("task", built_in_tasks())
def test_each_benchmark_reply_edits_the_kernel_that_it_was_shown(task):
    run = run_of(task)
    for assignment in all_answered(run):
        (reply,) = load(run / transcript_name(assignment.id, "author"), Transcript).replies
        assert apply_reply(assignment.source, reply.message.text) != assignment.source
        assert assignment.round <= read_manifest(run).settings["rounds"]


def test_each_translation_can_be_replayed():
    runs = sorted((ROOT / "benchmarks/translations").iterdir())
    assert len(runs) == 5
    for run in runs:
        assert read_manifest(run).settings["translate"]
        transcript = first_transcript(run)
        assert [assignment.agent for assignment in all_answered(run)][:1] == ["translator"]
        assert "load_inline" in apply_reply(
            transcript.assignment.source, transcript.replies[0].message.text
        )


def test_each_regions_reply_can_be_replayed():
    runs = sorted((ROOT / "benchmarks/models").glob("*/runs/*"))
    assert runs
    for run in runs:
        transcript = first_transcript(run)
        source = apply_reply(transcript.assignment.source, transcript.replies[0].message.text)
        assert "@triton.jit" in source
