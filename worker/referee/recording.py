"""Has a runner record the user's example, and chooses the shapes of a task from its calls."""

import re
from dataclasses import replace

from flopsmith.worker.errors import EnvironmentFault, UsageError
from flopsmith.worker.formats import recorded
from flopsmith.worker.formats.recorded import MAX_FORMS, MAX_TIMED, Form
from flopsmith.worker.formats.shape_lists import timed_shapes
from flopsmith.worker.referee.entrant import Entrant
from flopsmith.worker.referee.probing import Probe
from flopsmith.worker.referee.remote import Stage
from flopsmith.worker.refusal import Refused
from flopsmith.worker.task import Shape
from flopsmith.worker.wire import Message

_ENOUGH_CHECKS = 8
_EXACT_DOTS = re.compile(r"allow_tf32\s*=\s*False|[\"']ieee[\"']")


class Recording:
    """Making one raises `UsageError` if no call could be recorded."""

    def __init__(self, stage: Stage, source: str, job: Message, seconds: float) -> None:
        self._job = job
        report = _run_example(stage, source, job, seconds)
        calls = [each for each in report["calls"] if each["launches"]] or report["calls"]
        is_triton = any(each["launches"] for each in calls)
        if not calls or (report["fault"] and not is_triton and "triton" in source):
            raise self._nothing_recorded(report)
        self.notes = [f"Some calls were left out: {each}." for each in report["undescribed"][:1]]
        if fault := report["fault"]:
            cause = "Long launches were cut short, with no GPU. " * report["cut_short"]
            self.notes.append(f"{cause}The example did not pass: {fault['message']}")
        self._forms = recorded.forms_of(calls)
        if left_out := self._forms[MAX_FORMS:]:
            self.notes.append(f"{len(left_out)} more kinds of call than {MAX_FORMS} are left out.")
            del self._forms[MAX_FORMS:]
        if all(form.call.square for form in self._forms):
            self.notes.append(
                f"Two axes of `{self._forms[0].call.square}` are equal in the example, so they are "
                "equal in every check. If they need not be, give it a call in which they differ."
            )
        has_backward = job["format"] == "function" and "def backward" in source
        for call in (form.call for form in self._forms if has_backward):
            call.wrt = call.wrt or [name for name in dict.fromkeys(call.floats) if "." not in name]
        self._settings: dict[str, object] = {
            "MODULE": job["module"],
            "LIBRARY_CALLS": not is_triton,
            # Triton's own default for fp32 products, which the original was written for.
            "TF32": is_triton and ".dot(" in source and not _EXACT_DOTS.search(source),
        }

    def draft(self) -> dict[str, str]:
        shapes = [form.shapes[0] for form in self._forms]
        return recorded.task_files(self._forms, self._settings, shapes, shapes)

    def task_files(self, probe: Probe) -> dict[str, str]:
        found = [(form, self._checks(form, probe)) for form in self._forms]
        forms = [form for form, checks in found if checks]
        if not forms:
            raise probe.complaint(self._job["name"])
        if len(forms) < len(found):
            self.notes.append(f"Some calls were left out. {probe.complaint('One')}")
        by_rank = [c[rank] for rank in range(5) for _, c in found if rank < len(c)]
        essential = sum(len(checks[:2]) for _, checks in found if checks and _is_needed(checks))
        checks = by_rank[: max(_ENOUGH_CHECKS, len(forms) + essential)]
        largest = sorted(forms, key=lambda form: -form.call.elements)
        bench = timed_shapes([form.shapes[0] for form in largest], self._job["shapes"])
        bench = bench if self._job["shapes"] else bench[:MAX_TIMED]
        return recorded.task_files(forms, self._settings, bench, checks)

    def _checks(self, form: Form, probe: Probe) -> list[Shape]:
        """The most telling first."""
        finder, largest = probe.finder(form.call.floors), form.shapes[0]
        probe.needs_finite = True
        if (small := finder.small(largest)) is None:
            probe.needs_finite = False  # It may leave parts of its outputs unwritten.
            return [largest] if probe.works(largest) else []
        checks: list[Shape | None] = [small]
        ragged = finder.ragged(small)
        if form.call.wrt:
            with_gradients = [each | {"gradients": True} for each in (ragged, small) if each]
            checks.append(next(filter(probe.works, with_gradients), None))
            if checks[-1] is None:
                self.notes.append(f"The gradients of `{form.call.function}` cannot be checked.")
        checks.append(ragged)
        checks.append(finder.wide(largest) if small != largest else None)
        checks.append(finder.small(form.shapes[-1]) if form.shapes[-1] != largest else None)
        return [each for each in checks if each is not None]

    def _nothing_recorded(self, report: Message) -> Exception:
        if fault := report["fault"]:
            if fault["needs_gpu"]:
                return EnvironmentFault(f"{fault['message']}\nRun this task on a GPU.")
            return UsageError(fault["message"])
        if report["undescribed"]:
            return UsageError(
                f"No call could be recorded. {report['undescribed'][0]}. Arguments may be "
                "tensors, numbers, strings, dtypes, and lists and dicts of those."
            )
        job = self._job
        wanted = f"`{job['function']}`" if job["function"] else "one of the file's functions"
        return UsageError(
            f"{job['example_name'] or job['name']} never calls {wanted} with a tensor. Give a "
            "script or a pytest file that does, with --example."
        )


def _is_needed(checks: list[Shape]) -> bool:
    return any(each.get("gradients") for each in checks)


def _run_example(stage: Stage, source: str, job: Message, seconds: float) -> Message:
    entrant = Entrant(replace(stage, sealed=False), source, seconds, seed=None)
    try:
        job = job | {"seconds": seconds / 3}
        return dict(entrant.prepare().ask("record", source=source, job=job))
    except Refused as refusal:
        example = job["example_name"] or job["name"]
        remedy = " Make it shorter, or raise --timeout." * (refusal.kind == "timeout")
        raise UsageError(f"{example} could not be recorded: {refusal.message}.{remedy}") from None
    finally:
        entrant.discard()
