"""Completes the task.py of a leaderboard's problem, with what only running it can tell."""

from contextlib import ExitStack
from dataclasses import replace

from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.failures import Note
from flopsmith.protocol.recording import Problem
from flopsmith.protocol.referee import ImportedTask, ImportTask
from flopsmith.worker.arena import outline
from flopsmith.worker.capture.bench import Bench, bench_at
from flopsmith.worker.capture.codegen import shape_list
from flopsmith.worker.capture.input_roles import roles_of
from flopsmith.worker.capture.probing import Probe, drafted, scratch_folder
from flopsmith.worker.capture.problem_shapes import ProblemShapes
from flopsmith.worker.modules import import_as, import_file, runner_files
from flopsmith.worker.referee.acceptance import complaint
from flopsmith.worker.referee.oracle import OriginalRunner, expect
from flopsmith.worker.referee.runners import RunnerSetup
from flopsmith.worker.task import Shape, Task
from flopsmith.worker.task_folder import importing

_SECONDS_A_CALL = 30.0


def import_task(setup: RunnerSetup, request: ImportTask) -> ImportedTask:
    files, job, problem = request.files, request.job, request.job.problem
    assert problem
    if job.mode == "training":
        raise UsageError(f"{job.name} is a leaderboard's problem, which has no training mode.")
    with scratch_folder(files) as folder, importing(folder / "original.py", job.name):
        import_as(folder / "original.py", None)
        if (reference := folder / "project" / "reference.py").exists():
            import_file(reference)
    wanted = bench_at(problem.benchmarks, job.shapes) if job.shapes else None
    first = problem.benchmarks[:1]
    with ExitStack() as stack:
        draft = _source(problem, bench_at(first, []), first, ["BUFFERS = []"])
        task, original = stack.enter_context(drafted(files | {"task.py": draft})), None
        if task.reference is None:
            bound = replace(setup, files=runner_files(files, None))
            original = OriginalRunner(bound, files["original.py"], _SECONDS_A_CALL)
            stack.callback(original.kernel.discard)
            task = replace(task, run_original=original.run)
        _require_plain_inputs(task, (problem.tests or first)[0], job.name)
        probe = Probe(task, setup.device, request.seconds, original)
        shapes = ProblemShapes(problem, task, probe, setup.device)
        if not (checks := shapes.checks()):
            raise probe.complaint(job.name)
        bench = wanted or bench_at(shapes.benchmarks(), [])
        roles = roles_of(task, checks, setup.device, problem.has_buffers)
        if problem.checks_properties:
            _require_one_answer(task, checks[0], setup.device, job.name)
    own = [shape for shape in checks if shape in (*problem.tests, *problem.benchmarks)]
    checks.sort(key=lambda shape: shape not in own)
    settings = [f"BUFFERS = {roles.buffers!r}"] * problem.has_buffers
    if roles.fixed:
        settings.append(f"DOMAIN = {dict.fromkeys(roles.fixed, 'fixed')!r}")
    if task.accept and not problem.checks_properties:
        settings.append(f"ACCEPT_AT = BENCH + CHECK[:{len(own)}]")
    text = (
        "Scaled, negated and shuffled inputs: each of the problem's has a structure that this "
        "could break. They are drawn anew for every checked call."
    )
    notes = shapes.notes + [Note("dropped_shape", text)] * (not roles.has_free)
    return ImportedTask({"task.py": _source(problem, bench, checks, settings)}, notes)


def _source(problem: Problem, bench: Bench, checks: list[Shape], settings: list[str]) -> str:
    shapes = bench.statements(), shape_list("CHECK", checks)
    return "\n".join([problem.head.rstrip(), *shapes, *settings, "", problem.body])


def _require_plain_inputs(task: Task, shape: Shape, name: str) -> None:
    try:
        arguments = task.draw(shape, 0, "meta")
    except Exception:  # The search for shapes reports it.
        return
    try:
        outline(arguments)
    except TypeError as error:
        raise UsageError(
            f"{name} cannot be judged: {error}. Inputs may be tensors, numbers and strings, and "
            "lists or dicts of those."
        ) from None


def _require_one_answer(task: Task, shape: Shape, device: str, name: str) -> None:
    """Refuses a problem that leaves a sign free, as one about eigenvectors does."""
    arguments = task.draw(shape, 0, device)
    expected = expect(task, arguments, own_error=False)
    results = [standard.reference for standard in expected.standards]
    for at, result in enumerate(results[: len(results) - len(expected.mutated)]):
        if result.is_floating_point() and result.any():
            negated = [*results[:at], -result, *results[at + 1 :]]
            if complaint(task, shape, arguments, negated, expected) is None:
                raise UsageError(
                    f"{name} cannot be judged: its own check also takes output {at} negated, so it "
                    "has many right answers, and flopsmith holds a kernel to the reference's."
                )
