"""Turns a finished run into a patch, a module and a test."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from flopsmith.graph.cast import involves_model_code
from flopsmith.graph.settings import Settings
from flopsmith.graph.store.folder import BEST, DIFF, RESULT, damaged, load, read_manifest, writing
from flopsmith.judge.task_sources import TaskSources
from flopsmith.report.export.destination import require_folder, write_export
from flopsmith.report.export.diff import diff
from flopsmith.report.export.examiner import Examiner
from flopsmith.report.export.facts import Facts, NoModule
from flopsmith.report.export.module import ModuleWriter
from flopsmith.report.export.outcome import Export, Machine
from flopsmith.report.export.patch import make_patch
from flopsmith.report.export.rendering import identifier
from flopsmith.report.export.retest import pytest_file
from flopsmith.report.export.statements import File, bound_by
from flopsmith.report.result import Result
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.sandbox.interface import Sandbox
from flopsmith.worker.errors import EnvironmentFault, UsageError
from flopsmith.worker.export.layout import place_in_project

_SECONDS = 600.0
_TRACING = ("opcheck", "compiles", "trace")


def export_run(
    run: Path, out: Path | None, given: dict[str, Any], working: Callable[[str], None]
) -> Export:
    """`given` may hold `sandbox`, `python` and `timeout`."""
    run = run.expanduser().absolute()
    out = out.expanduser().absolute() if out else run / "export"
    settings = Settings.of(
        {**given, "timeout": _SECONDS} if given.get("timeout") is None else given
    )
    job = _Job(run)
    require_folder(out)
    sandbox = _sandbox(settings, run, job.result)
    working("running the winner and the original")
    with Examiner(sandbox, job.task.files, job.result.device.target, settings.timeout) as examiner:
        try:
            job.facts = examiner.probe(job.task.start, job.winner)
            working("checking the module")
            job.add_module(job.facts, examiner)
        except NoModule as reason:
            job.export.no_module = str(reason).rstrip(".")
        job.add_patch(examiner)
    with writing(out):
        return write_export(out, job.export, job.files)


class _Job:
    def __init__(self, run: Path) -> None:
        self.task, self.result = read_manifest(run).task, _finished(run)
        self.winner = _read_winner(run / BEST)
        self.facts: Facts | None = None
        self.files: dict[str, bytes] = {}
        self._name = identifier(self.task.name)
        self._was_judged = _is_as_judged(run, self.task, self.winner)
        speed = self.result.best.verdict.speed if self._was_judged else None
        # A run also reports the start with its autotuner pinned, which may be no faster.
        improved = self.winner != self.task.start and (speed is None or speed.beats_start)
        self.export = Export(task=self.task.name, improved=improved, speed=speed, patched_file="")
        if not self._was_judged:
            self.export.notes.append(f"{BEST} has been edited, so the run's verdict is not on it.")

    def add_patch(self, examiner: Examiner) -> None:
        facts = self.facts
        called = facts.called if facts else _likely_entries(self.task)
        patch = make_patch(self.task, self.winner, called, facts.ran if facts else None)
        self.export.patched_file = patch.target
        if self.export.improved and patch.data:
            self.export.patch = f"{self._name}.patch"
            self.files[self.export.patch] = patch.data
            self.export.notes += [*patch.notes, *self.result.best.verdict.warnings]
            is_new = facts is not None and patch.patched != self.winner
            if is_new and (problem := examiner.rehearse(self.winner, patch.patched)):
                self.export.notes.insert(0, f"{problem.rstrip('.')}. Compare it with {BEST}.")

    def add_module(self, facts: Facts, examiner: Examiner) -> None:
        if self.result.best.verdict.language != "triton":
            raise NoModule("the winner is CUDA or HIP, which needs a compiler beside torch")
        writer = ModuleWriter(self.task, self.winner, facts)
        machines = self._machines(examiner.machine)
        export, is_traceable = self.export, True
        checks = examiner.verify(writer.source([], machines, is_traceable), facts)
        if untraced := [each for each in checks if each.problem and each.check in _TRACING]:
            whole = [each for each in checks if each.check != "trace"]
            if examiner.on_gpu:  # The interpreter has called it whole already.
                whole = examiner.verify(writer.source([], machines, False), facts)
            if sum(bool(each.problem) for each in whole if each.check in _TRACING) < len(untraced):
                checks, is_traceable = whole, False
                export.notes.append(
                    "The compiler cannot follow the winner's host code, so it is a `custom_op`, "
                    f"called whole, and no `triton_op`: {untraced[0].problem}"
                )
                if any(each.problem for each in whole):
                    export.notes.append("Called whole, it still fails the checks that are listed.")
        export.module, export.test = f"{self._name}_op.py", f"test_{self._name}_op.py"
        export.functions, export.ops = [each.name for each in facts.functions], writer.ops
        export.gradients = {each.name: each.operators[0].gradients for each in facts.functions}
        export.verified, export.checks = machines, checks
        if facts.left_out:
            export.notes.append(f"With no GPU the module leaves out {', '.join(facts.left_out)}.")
        about = [
            f"{self.task.name} as a PyTorch op, exported by flopsmith. {export.gain}",
            f"Call {', '.join(export.functions)} as you would the original.",
            *(f"{label}: {text}" for label, text in export.about_the_module()),
        ]
        inputs = self.task.files
        inputs = inputs | (
            {place_in_project(facts.module): self.task.start} if facts.module else {}
        )
        texts = {
            export.module: writer.source(about, machines, is_traceable),
            export.test: pytest_file(self._name, self.task, self.winner, facts, export.improved),
            **{f"{self._name}_task/{name}": text for name, text in inputs.items()},
        }
        self.files |= {name: text.encode() for name, text in texts.items()}

    def _machines(self, here: Machine) -> list[Machine]:
        device = self.result.device
        if not (device.present and self._was_judged):
            return [here]
        torch, triton = (each.partition("+")[0] for each in (device.torch, device.triton))
        shapes = ("CHECK", "BENCH")
        judged = Machine(device=device.name, torch=torch, triton=triton, shapes=shapes, by=["run"])
        is_here = str(judged) == str(here)
        return [here.model_copy(update={"by": ["run", "export"]})] if is_here else [judged, here]


def _finished(run: Path) -> Result:
    result = load(run / RESULT, Result)
    if result is None or result.status != "done":
        raise UsageError(
            f"{run} is not finished, so its winner has not been confirmed. Finish it with "
            "`flopsmith run --resume`."
        )
    return result


def _read_winner(path: Path) -> str:
    try:
        source = path.read_text(encoding="utf-8-sig")
        compile(source, path.name, "exec", dont_inherit=True)
    except (OSError, ValueError, SyntaxError) as error:
        raise damaged(path, error) from error
    if not bound_by(File.of(source).body):
        raise damaged(path, "it defines nothing")
    return source


def _is_as_judged(run: Path, task: TaskSources, winner: str) -> bool:
    """The run wrote the diff together with the winner. Without one, nothing speaks against it."""
    if not (run / DIFF).is_file():
        return True
    expected = diff("kernel.py", task.start.encode(), winner.encode())
    return expected.splitlines()[2:] == (run / DIFF).read_bytes().splitlines()[2:]


def _likely_entries(task: TaskSources) -> set[str]:
    """For a task that could not be run here: the names that task.py or its values mention."""
    defined = bound_by(each for each in File.of(task.start).body if each.name)
    text = task.files["task.py"] + task.files.get("values.json", "")
    named = {
        name
        for name in defined
        if any(f"{q}{name}{end}" in text for q in "'\"" for end in (q, "."))
    }
    return named or defined & {"run", "ModelNew"} or defined


def _sandbox(settings: Settings, run: Path, result: Result) -> Sandbox:
    sandbox = choose_sandbox(settings.sandbox, settings.python)
    if not sandbox.isolation.admits_model_code and involves_model_code(result.model, run):
        raise EnvironmentFault(
            "This machine can isolate nothing, and the export runs a model's code. Use --sandbox "
            "docker, or --sandbox process if you trust the winner."
        )
    return sandbox
