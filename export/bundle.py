"""Decides what an export holds: the patch, the module and its test, and the notes on them."""

from flopsmith.export.examiner import Examiner
from flopsmith.export.facts import Autograd, Facts, NoModule
from flopsmith.export.guards import Plan, plans_for
from flopsmith.export.module import ModuleWriter
from flopsmith.export.outcome import Export, Machine
from flopsmith.export.patch import Patch, make_patch, patched_file
from flopsmith.export.rendering import identifier
from flopsmith.export.retest import pytest_file
from flopsmith.export.statements import File, bound_by
from flopsmith.formats.task import TaskSources
from flopsmith.protocol.recording import stored_workloads
from flopsmith.report.result import Result
from flopsmith.worker.export.layout import place_in_project

_TRACING = ("opcheck", "compiles", "trace")


class Bundle:
    def __init__(
        self, task: TaskSources, result: Result, winner: str, winner_file: str, was_judged: bool
    ) -> None:
        """`was_judged` is false if the winner has been edited since the run."""
        self.task, self.result, self.winner = task, result, winner
        self._winner_file, self._was_judged = winner_file, was_judged
        self.facts: Facts | None = None
        self.files: dict[str, bytes] = {}
        self._name = identifier(self.task.name)
        speed = self.result.best.verdict.speed if self._was_judged else None
        # A run also reports the start with its autotuner pinned, which may be no faster.
        improved = self.winner != self.task.start and (speed is None or speed.standing == "faster")
        self.export = Export(task=self.task.name, improved=improved, speed=speed, patched_file="")
        if not self._was_judged:
            self.export.notes.append(
                f"{winner_file} has been edited, so the run's verdict is not on it."
            )

    def add_patch(self, examiner: Examiner) -> None:
        """Takes the first way to patch the file that passes its checks. If none does, no patch."""
        export, task, facts = self.export, self.task, self.facts
        export.patched_file = patched_file(task)
        if not export.improved:
            return
        called = facts.called if facts else _likely_entries(task)
        try:
            autograd = examiner.autograd(task.start, self.winner)
        except NoModule as reason:
            autograd, export.patch_unchecked = None, str(reason).rstrip(".")
        tried = set()
        for plan in plans_for(sorted(called), autograd):
            patch = make_patch(task, self.winner, called, facts.ran if facts else None, plan)
            if not patch.data:
                return
            if (attempt := (patch.patched, *plan.gradients.values())) in tried:
                continue
            tried.add(attempt)
            if autograd:
                export.patch_checks = examiner.rehearse(
                    task.start, self.winner, patch.patched, plan.gradients, patch.serves
                )
            if not export.patch_faults:
                self._take(patch, plan, autograd)
                return

    def _take(self, patch: Patch, plan: Plan, autograd: Autograd | None) -> None:
        export = self.export
        export.patch, export.patch_gradients = f"{self._name}.patch", patch.gradients
        self.files[export.patch] = patch.data
        export.notes += [*patch.notes, *self.result.best.verdict.warnings]
        for name, entry in autograd.entries.items() if autograd else ():
            if entry.only_mode is not None:
                mode = "in training mode" if entry.only_mode else "after `.eval()`"
                export.notes.append(f"The patched `{name}` runs the winner only {mode}, as judged.")
        if plan.refuses_double_backward:
            export.notes.append("The winner's backward raises under `create_graph=True`.")
        if self.task.origin and patch.has_guard:
            export.notes.append(
                f"Do not copy {self._winner_file} over {patch.target}: only the patch keeps the "
                "original's gradients."
            )

    def add_module(self, facts: Facts, examiner: Examiner) -> None:
        if self.result.best.verdict.language != "triton":
            raise NoModule("the winner is CUDA or HIP, which needs a compiler beside torch")
        writer = ModuleWriter(self.task, self.winner, facts)
        machines = self._machines(examiner.machine)
        export, is_traceable = self.export, True
        checks = examiner.verify(writer.source([], machines, is_traceable), facts, is_traceable)
        if untraced := [each for each in checks if each.problem and each.check in _TRACING]:
            whole = [each for each in checks if each.check != "trace"]
            if examiner.on_gpu:  # The interpreter has called it whole already.
                whole = examiner.verify(writer.source([], machines, False), facts, False)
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


def _likely_entries(task: TaskSources) -> set[str]:
    """For a task that could not be run here: its recorded calls, or the names in task.py."""
    if stored := stored_workloads(task.files):
        return {workloads[0].spec.function.partition(".")[0] for workloads in stored.values()}
    defined = bound_by(each for each in File.of(task.start).body if each.name)
    text = task.files["task.py"] + task.files.get("values.json", "")
    named = {
        name
        for name in defined
        if any(f"{q}{name}{end}" in text for q in "'\"" for end in (q, "."))
    }
    return named or defined & {"run", "ModelNew"} or defined
