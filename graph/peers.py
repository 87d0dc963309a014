"""When a run has `torch.compile` compile, and how long its last check waits for that."""

import math

from flopsmith.agents.attempt import in_rounds
from flopsmith.graph.context import Run
from flopsmith.judge.verdict import Speed, Verdict
from flopsmith.protocol.failures import Note
from flopsmith.store.replies import answered

_WAIT_SHARE, _LEAST_WAIT_SECONDS = 0.1, 5.0
"""For the slower settings: a share of the run's own time."""


def has_peers(run: Run) -> bool:
    is_wanted = run.settings.optimize and run.settings.torch_compile != "off"
    return is_wanted and run.device.present and run.judge.setup.has_reference


def start_peers(run: Run) -> None:
    """It may be called often. Only a model that is still to answer needs their time early."""
    if has_peers(run) and not _ends_at_a_prompt(run):
        run.task_judge.start_peers(timed=run.models.author is not None)


def _ends_at_a_prompt(run: Run) -> bool:
    """A manual run's process does so before its last round, and takes its compiles with it."""
    return run.models.is_manual and not run.budget.out_of_rounds(len(in_rounds(run.attempts())) + 1)


def compiled_for_a_prompt(run: Run, attempt: int) -> Speed | None:
    """The start against `torch.compile`. Only a prompt that ends the process waits for that."""
    if has_peers(run) and run.models.is_manual and not answered(run.folder.path, attempt):
        return run.judge.compiled_now(run.events.working)
    return run.judge.compiled_so_far()


def judge_afresh(run: Run, source: str) -> Verdict:
    """The last check of a Triton kernel."""
    if not has_peers(run):
        return run.judge.confirm(source)
    patience = max(_WAIT_SHARE * run.budget.seconds, _LEAST_WAIT_SECONDS)
    patience = math.inf if run.settings.torch_compile == "full" else patience
    return run.judge.confirm_against_peers(source, patience, run.events.working)


def saying_if_untimed(run: Run, verdict: Verdict) -> Verdict:
    """A result with no figure for `torch.compile` says why, if there is PyTorch to compile."""
    is_timed = verdict.speed and verdict.speed.over_compiled
    if is_timed or "no_compiled_peer" in verdict.codes:
        return verdict
    if not (run.settings.optimize and run.judge.setup.has_reference):
        return verdict
    why = "A resume with `--torch-compile full` times it."
    why = why if run.device.present else "Timing it needs a GPU."
    return verdict.noting(Note("compiled_peer", f"torch.compile was not timed. {why}"))
