"""Every variant that the tuner timed in a run on a GPU, as source, for a machine that has none."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from flopsmith.agents.edit_format import EditRefused
from flopsmith.agents.edits import apply_reply
from flopsmith.formats.task import TaskSources
from flopsmith.judge.client import SandboxedJudge
from flopsmith.pysource.dataflow import Unreadable
from flopsmith.report.result import RunDevice
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.store.journal import Journal
from flopsmith.store.replies import Transcript
from flopsmith.store.run_folder import ATTEMPTS, BEST, REPLIES, RunFolder
from flopsmith.tuner.tune import Tuning, read_space


class Variant(NamedTuple):
    source: str
    time_us: float
    config: dict[str, int]


class MeasuredRun(NamedTuple):
    task: TaskSources
    device: RunDevice
    variants: list[Variant]
    """The fastest first."""
    unreadable: list[str]
    """Why, for each search whose kernel this Triton cannot read. Its variants are missing."""


def judge_for(task: TaskSources, target: str) -> SandboxedJudge:
    return SandboxedJudge.alone(task, choose_sandbox("auto"), target)


def runs_among(arguments: Sequence[str], usage: str | None) -> list[Path]:
    """Exits with the usage if there is none."""
    runs = [run for run in map(Path, arguments) if (run / BEST).is_file()]
    if not runs:
        sys.exit(f"Name the run folders of a `flopsmith bench` on a GPU.\n\n{usage}")
    return runs


def read_run(path: Path) -> MeasuredRun:
    with closing(RunFolder.open(path)) as folder:
        task, device = folder.manifest.task, folder.manifest.device
        assert device
        journal = Journal(folder, device)
        variants: dict[str, Variant] = {}
        unreadable = []
        with judge_for(task, device.target) as judge:
            for source in dict.fromkeys(_kernels(folder, journal)):
                for search in _searches(journal, source):
                    try:
                        variants |= {one.source: one for one in _variants(judge, source, search)}
                    except Unreadable as reason:
                        unreadable.append(str(reason))
    ranked = sorted(variants.values(), key=lambda variant: variant.time_us)
    return MeasuredRun(task, device, ranked, unreadable)


def _kernels(folder: RunFolder, journal: Journal) -> Iterator[str]:
    """Those that a search can have begun with."""
    yield folder.manifest.task.start
    for search in _searches(journal, folder.manifest.task.start):
        yield from filter(None, [search.source])
    for recording in folder.load_all(REPLIES, Transcript):
        if recording.assignment and recording.replies:
            with suppress(EditRefused):
                yield apply_reply(recording.assignment.source, recording.replies[-1].message.text)
    for attempt in sorted((folder.path / ATTEMPTS).glob("*.py")):
        yield attempt.read_bytes().decode()


def _searches(journal: Journal, source: str) -> Iterator[Tuning]:
    for key in (["brief"], ["thorough", "normal"]):
        if search := journal.recall("tune", [source, *key], Tuning):
            yield search


def _variants(judge: SandboxedJudge, source: str, search: Tuning) -> Iterator[Variant]:
    if timed := [(trial.config, trial.time_us) for trial in search.trials if trial.time_us]:
        space = read_space(judge, source)
        for config, time_us in timed:
            variant = space.source(tuple(config[knob.label] for knob in space.knobs))
            yield Variant(variant, time_us, config)
