"""Turns any format into a task folder, so that all the rest knows only that one."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from flopsmith.protocol.failures import Note
from flopsmith.protocol.recording import ImportJob
from flopsmith.protocol.referee import ImportedTask, ImportTask
from flopsmith.worker.capture.kernelbench import Problem
from flopsmith.worker.capture.probing import Probe
from flopsmith.worker.capture.recording import Recording, written_for_tf32
from flopsmith.worker.capture.shape_lists import spelled, timed_shapes
from flopsmith.worker.modules import import_as, runner_files, write_files
from flopsmith.worker.referee.oracle import OriginalRunner
from flopsmith.worker.referee.runners import Kernel, RunnerSetup
from flopsmith.worker.task import Task, importing, read_folder

_PROBE_SECONDS = {"cpu": 20.0, "cuda": 120.0}


def import_task(setup: RunnerSetup, request: ImportTask) -> ImportedTask:
    files, job = request.files, request.job
    if job.format == "folder":
        with _read(files) as task:
            bench = spelled("BENCH", timed_shapes(task.bench, job.shapes))
        return ImportedTask({"task.py": f"{files['task.py']}\n\n{bench}\n"}, [])
    if job.format == "kernelbench":
        return ImportedTask({"task.py": _kernelbench(files, job, request.seconds)}, [])
    return _recorded(setup, files, job, request.seconds)


def _recorded(
    setup: RunnerSetup, files: dict[str, str], job: ImportJob, seconds: float
) -> ImportedTask:
    source = files["original.py"]
    # At the task's own precision, so that what is compiled here serves the task too.
    setup = replace(setup, tf32=written_for_tf32(source), files=runner_files(files, job.module))
    recorder = Kernel(replace(setup, sealed=False, timed=False), source, seconds)
    try:
        recording = Recording(recorder, job, seconds)
        recorder.save_cache()
    finally:
        recorder.discard()
    original = OriginalRunner(setup, source, _PROBE_SECONDS[setup.device])
    try:
        with _read(files | recording.draft()) as task:
            task = replace(task, example_data=recording.example_calls.data)
            written = recording.task_files(Probe(task, setup.device, seconds, original))
        original.kernel.save_cache()
        return ImportedTask(written, [Note("example", text) for text in recording.notes])
    finally:
        original.kernel.discard()


def _kernelbench(files: dict[str, str], job: ImportJob, seconds: float) -> str:
    with _folder(files) as folder, importing(folder / "original.py", job.name):
        import_as(folder / "original.py", None)
    problem = Problem(files["original.py"])
    bench = timed_shapes([problem.shape], job.shapes)
    with _read(files | {"task.py": problem.task_source(bench, bench)}) as task:
        probe = Probe(task, "cpu", seconds)
        finder = probe.finder({})
        small = finder.small(bench[0])
        if small is None:
            raise probe.complaint(job.name)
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
    with tempfile.TemporaryDirectory(prefix="importing-", dir=Path.cwd()) as name:
        write_files(folder := Path(name).resolve(), files)
        try:
            yield folder
        finally:
            for key, module in list(sys.modules.items()):
                spec = vars(module).get("__spec__") if hasattr(module, "__dict__") else None
                if spec and str(folder) in f"{spec.origin} {spec.submodule_search_locations}":
                    del sys.modules[key]
            sys.path[:] = paths
