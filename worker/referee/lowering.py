"""Turns any format into a task folder, so that all the rest knows only that one."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from flopsmith.worker.formats.folder import importing, read_folder
from flopsmith.worker.formats.kernelbench import Problem
from flopsmith.worker.formats.shape_lists import spelled, timed_shapes
from flopsmith.worker.project import import_as, runner_files, write_files
from flopsmith.worker.referee.entrant import Entrant
from flopsmith.worker.referee.original import OriginalRunner
from flopsmith.worker.referee.probing import Probe
from flopsmith.worker.referee.recording import Recording, written_for_tf32
from flopsmith.worker.referee.remote import Stage
from flopsmith.worker.task import Task
from flopsmith.worker.wire import Message

_PROBE_SECONDS = {"cpu": 20.0, "cuda": 120.0}


@dataclass
class Lowered:
    files: dict[str, str]
    """To add to the task's."""
    notes: list[str] = field(default_factory=list)
    original: Entrant | None = None
    """Stopped. Its cache has the original compiled at the task's shapes."""


def lower(stage: Stage, files: dict[str, str], job: Message, seconds: float) -> Lowered:
    if job["format"] == "folder":
        with _read(files) as task:
            bench = spelled("BENCH", timed_shapes(task.bench, job["shapes"]))
        return Lowered({"task.py": f"{files['task.py']}\n\n{bench}\n"})
    if job["format"] == "kernelbench":
        return Lowered({"task.py": _kernelbench(files, job, seconds)})
    return _recorded(stage, files, job, seconds)


def _recorded(stage: Stage, files: dict[str, str], job: Message, seconds: float) -> Lowered:
    source = files["original.py"]
    # At the task's own precision, so that what is compiled here serves the task too.
    stage = replace(stage, tf32=written_for_tf32(source), files=runner_files(files, job["module"]))
    recorder = Entrant(replace(stage, sealed=False, timed=False), source, seconds, seed=None)
    try:
        recording = Recording(recorder, job, seconds)
        original = OriginalRunner(stage, source, _PROBE_SECONDS[stage.device], seed=recorder)
    finally:
        recorder.discard()
    try:
        with _read(files | recording.draft()) as task:
            task = replace(task, example_data=recording.example_calls.data)
            probe = Probe(task, stage.device, seconds, original)
            return Lowered(recording.task_files(probe), recording.notes, original.entrant)
    finally:
        original.entrant.reset()


def _kernelbench(files: dict[str, str], job: Message, seconds: float) -> str:
    with _folder(files) as folder, importing(folder / "original.py", job["name"]):
        import_as(folder / "original.py", None)
    problem = Problem(files["original.py"])
    bench = timed_shapes([problem.shape], job["shapes"])
    with _read(files | {"task.py": problem.task_source(bench, bench)}) as task:
        probe = Probe(task, "cpu", seconds)
        finder = probe.finder({})
        small = finder.small(bench[0])
        if small is None:
            raise probe.complaint(job["name"])
        checks = [each for each in (small, finder.ragged(small), finder.wide(bench[0])) if each]
        settings = {"TF32": probe.has_products(small), "DOMAIN": probe.patterns(small)}
        return problem.task_source(bench, checks or [small], **settings)


@contextmanager
def _read(files: dict[str, str]) -> Iterator[Task]:
    with _folder(files) as folder:
        yield read_folder(folder)


@contextmanager
def _folder(files: dict[str, str]) -> Iterator[Path]:
    """What is imported from it is forgotten, so that the finished task can be opened here."""
    paths = list(sys.path)
    with tempfile.TemporaryDirectory(prefix="lowering-", dir=Path.cwd()) as name:
        write_files(folder := Path(name).resolve(), files)
        try:
            yield folder
        finally:
            for key, module in list(sys.modules.items()):
                spec = vars(module).get("__spec__") if hasattr(module, "__dict__") else None
                if spec and str(folder) in f"{spec.origin} {spec.submodule_search_locations}":
                    del sys.modules[key]
            sys.path[:] = paths
