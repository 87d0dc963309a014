"""Has a runner record the user's example, and chooses the shapes of a task from its calls."""

import ast
import itertools
import re
from dataclasses import replace

from flopsmith.protocol.calls import AxisSize, CallSpec
from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.protocol.failures import Refused
from flopsmith.protocol.launches import named_precision
from flopsmith.protocol.recording import DATA_FILE, ExampleReport, ImportJob
from flopsmith.protocol.runner import Record
from flopsmith.worker.capture import recorded
from flopsmith.worker.capture.coverage import Coverage
from flopsmith.worker.capture.example_calls import STRAYS, ExampleCalls
from flopsmith.worker.capture.example_data import data_as_text
from flopsmith.worker.capture.probing import Probe
from flopsmith.worker.capture.recorded import MAX_FORMS, MAX_TIMED, Form, layout_of
from flopsmith.worker.capture.shape_lists import timed_shapes
from flopsmith.worker.referee.runners import Kernel
from flopsmith.worker.task import MAX_SHAPES, Shape, is_rare

_ENOUGH_CHECKS = 6
_INTERPRETED_SECONDS = 6
"""For one call at each CHECK shape. A verdict makes about ten times as many."""
_DOT = re.compile(r"(?<!torch\.)\bdot\(")

_Checked = tuple[Form, list[Shape]]


def written_for_tf32(source: str) -> bool:
    """That is Triton's own default for fp32 products."""
    tree = ast.parse(source)
    return bool(_DOT.search(ast.unparse(tree))) and named_precision(tree) != "ieee"


class Recording:
    """Making one raises `UsageError` if no call could be recorded."""

    def __init__(self, recorder: Kernel, job: ImportJob, seconds: float) -> None:
        self._job, source = job, recorder.source
        report = _run_example(recorder, job, seconds)
        calls, self._values = report.calls, report.values
        launching = {call.function for call in calls if call.behaviour.launches}
        is_triton = bool(launching)
        if not calls or (report.fault and not is_triton and "triton" in source):
            raise self._nothing_recorded(report)
        example = job.example_name or job.name
        count = sum(len(call.sites) for call in calls) + sum(len(s.sites) for s in report.skipped)
        self.notes = _why_it_ended_early(report, example, count)
        self._coverage = Coverage(example, count)
        for skipped in report.skipped:
            self._coverage.add("unchecked", skipped, skipped.reason)
        for call in (call for call in calls if is_triton and call.function not in launching):
            self._coverage.add("unchecked", call, "that function launches no Triton kernel")
        self._forms = recorded.forms_of([c for c in calls if c.function in launching] or calls)
        self.example_calls = ExampleCalls(self._forms, report, example, self._coverage)
        self._unsearched = {
            form: "it launches no kernel"
            for form in self._forms
            if is_triton and not form.call.behaviour.launches
        }
        """The forms that get no CHECK shapes, and why."""
        searched = [form for form in self._forms if form not in self._unsearched]
        limit = f"that is done for {MAX_FORMS} of {len(searched)} call signatures"
        self._unsearched |= dict.fromkeys(searched[MAX_FORMS:], limit)
        if all(_square(form.spec) for form in searched):
            self.notes.append(
                f"Two axes of `{_square(searched[0].spec)}` are equal in the example, so they are "
                "equal in every check. If they need not be, give it a call in which they differ."
            )
        has_backward = job.format == "function" and "def backward" in source
        for form in self._forms if has_backward else ():
            floats = [t.name for t in form.spec.inputs if "float" in t.dtype and "." not in t.name]
            wrt = dict.fromkeys([*(form.spec.wrt or floats), *form.call.learnable])
            form.spec = replace(form.spec, wrt=tuple(wrt))
        self._settings: dict[str, object] = {
            "MODULE": job.module,
            "LIBRARY_CALLS": not is_triton,
            "TF32": is_triton and written_for_tf32(source),
        }

    def draft(self) -> dict[str, str]:
        shapes = dict.fromkeys(("BENCH", "CHECK"), self._forms[0].shapes[:1])
        return recorded.task_files(self._forms, self._values, self._settings, shapes)

    def task_files(self, probe: Probe) -> dict[str, str]:
        judgeable, all_stray = self._judgeable(probe)
        forms, by_form = map(list, zip(*judgeable, strict=True))
        checks = self._affordable(by_form, probe)
        worth_timing = [form for form in forms if not form.call.behaviour.is_empty] or forms
        largest = sorted(worth_timing, key=lambda form: -form.call.elements)
        bench = timed_shapes([form.shapes[0] for form in largest], self._job.shapes)
        for form, shape in itertools.product(forms, bench):
            _require_room_for_indices(form, shape)
        bench = bench if self._job.shapes else bench[:MAX_TIMED]
        calls = self.example_calls.choose(probe, self._unsearched, bench, may_stray=all_stray)
        self._note_missing_zero()
        if not self._job.shapes:
            self._note_untimed(largest)
        self.notes += self._coverage.notes()
        files = recorded.task_files(
            recorded.used_by([*checks, *calls], self._forms),
            self._values,
            self._settings,
            {"BENCH": bench, "CHECK": checks, "EXAMPLE_CALLS": calls},
        )
        data = {c["example_call"]: self.example_calls.data[c["example_call"]] for c in calls}
        return files | ({DATA_FILE: data_as_text(data)} if data else {})

    def _note_missing_zero(self) -> None:
        calls = self.example_calls.checked or [self._forms[0].call]
        without_zero = {name for call in calls for name in call.without_zero}
        without_zero -= {name for call in calls for name in call.spec.fixed - {*call.without_zero}}
        if self._job.format == "function" and without_zero:
            self.notes.append(
                f"`{min(without_zero)}` keeps the example's values in every check, and none is 0. "
                "If it holds indices, give it that one and your other edge cases."
            )

    def _note_untimed(self, largest: list[Form]) -> None:
        timed = {(layout_of(form.spec), form.call.elements) for form in largest[:MAX_TIMED]}
        reason = (
            f"only the largest call of each signature is timed, for up to {MAX_TIMED} signatures "
            "(--shape chooses others)"
        )
        for call in self.example_calls.checked:
            if not (call.behaviour.is_empty or (layout_of(call.spec), call.elements) in timed):
                self._coverage.add("untimed", call, reason)

    def _judgeable(self, probe: Probe) -> tuple[list[_Checked], bool]:
        """The forms that have an answer, with their CHECK shapes; and whether all of them stray."""
        sound: list[_Checked] = []
        straying: list[_Checked] = []
        for form in [form for form in self._forms if form not in self._unsearched]:
            shapes, largest = self._checks(form, probe), form.shapes[0]
            if not (shapes and self._works_where_timed(form, shapes[0], probe)):
                self._unsearched[form] = probe.last_error
            else:
                shapes += self._rare_checks(form, shapes[0], probe)
                (straying if probe.strays(largest) else sound).append((form, shapes))
        if not (sound or straying):
            raise probe.complaint(self._job.name)
        for form, _ in straying:
            if sound:
                self._unsearched[form] = STRAYS
            else:
                self._note_once(
                    f"A call of `{form.call.function}` reads out of bounds at the example's shape, "
                    "and a candidate must get the same NaNs from that. Mend it first."
                )
        return sound or straying, not sound

    def _works_where_timed(self, form: Form, checked: Shape, probe: Probe) -> bool:
        """As far as can be told. A fault may need the example's own sizes."""
        largest = form.shapes[0]
        can_afford = probe.can_afford(largest, checked, form.call.seconds)
        if largest == checked or self._job.shapes or not can_afford:
            return True
        probe.needs_finite = False
        return probe.works(largest)

    def _affordable(self, by_form: list[list[Shape]], probe: Probe) -> list[Shape]:
        """Each form's first shape and its gradients, the next ones in turn, and all repeats."""
        repeats = [each for shapes in by_form for each in shapes if _repeats_a_shape(each)]
        by_form = [[each for each in shapes if each not in repeats] for shapes in by_form]
        chosen = [s for shapes in by_form for s in shapes if s is shapes[0] or "gradients" in s]
        in_turn = itertools.chain.from_iterable(itertools.zip_longest(*by_form))
        for shape in (each for each in in_turn if each is not None and each not in chosen):
            if len(chosen) >= _ENOUGH_CHECKS + len(by_form):
                break
            if sum(map(probe.interpreted_seconds, [*chosen, shape])) > _INTERPRETED_SECONDS:
                self.notes.append(
                    f"Fresh data is tried at {len(chosen)} of {sum(map(len, by_form))} shapes, "
                    "because the interpreter is slow."
                )
                break
            chosen.append(shape)
        if (excess := len(chosen) + len(repeats) - MAX_SHAPES) > 0:
            self.notes.append(
                f"CHECK has room for {MAX_SHAPES} shapes, so {excess} that put special values or "
                "strided gradients into fresh data are left out."
            )
        return (chosen + repeats)[:MAX_SHAPES]

    def _checks(self, form: Form, probe: Probe) -> list[Shape]:
        """The most telling first."""
        finder, largest = probe.finder(form.spec.floors), form.shapes[0]
        probe.needs_finite = True
        if (small := finder.small(largest)) is None:
            probe.needs_finite = False  # It may leave parts of its outputs unwritten.
            return [largest] if probe.works(largest) else []
        checks: list[Shape | None] = [small]
        ragged = finder.ragged(small)
        if form.spec.wrt:
            checks += self._gradient_checks(form, [e for e in (ragged, small) if e], probe)
        checks.append(ragged)
        checks.append(finder.wide(largest) if small != largest else None)
        checks.append(finder.small(form.shapes[-1]) if form.shapes[-1] != largest else None)
        return [each for each in checks if each is not None]

    def _rare_checks(self, form: Form, small: Shape, probe: Probe) -> list[Shape]:
        """One for each value, or a kernel that looks for any of them could overlook one."""
        probe.needs_finite, checks = False, []
        for value in form.spec.rare_kinds:
            if probe.works(shape := small | {"rare": value}):
                checks.append(shape)
            else:
                self._note_once(str(probe.complaint(f"`{form.call.function}` on {value} values")))
        return checks

    def _gradient_checks(self, form: Form, shapes: list[Shape], probe: Probe) -> list[Shape]:
        plain = next(filter(probe.works, (each | {"gradients": True} for each in shapes)), None)
        if plain is None:
            self._note_once(f"The gradients of `{form.call.function}` cannot be checked.")
            form.spec = replace(form.spec, wrt=())
            return []
        # A candidate need take such an upstream gradient only if the original does.
        strided = plain | {"gradients": "strided"}
        return [plain, strided] if probe.agree(plain, strided) else [plain]

    def _note_once(self, note: str) -> None:
        """Several forms of one function often have the same fault."""
        if note not in self.notes:
            self.notes.append(note)

    def _nothing_recorded(self, report: ExampleReport) -> Exception:
        if fault := report.fault:
            if fault.needs_gpu:
                return EnvironmentFault(f"{fault.message}\nRun this task on a GPU.")
            return UsageError(fault.message)
        if report.undescribed:
            return UsageError(
                f"No call could be recorded. {report.undescribed}. Arguments may be "
                "tensors, numbers, strings, dtypes, and lists and dicts of those."
            )
        job = self._job
        wanted = f"`{job.function}`" if job.function else "one of the file's functions"
        return UsageError(
            f"{job.example_name or job.name} never calls {wanted} with a tensor. Give a "
            "script or a pytest file that does, with --example."
        )


def _why_it_ended_early(report: ExampleReport, example: str, count: int) -> list[str]:
    notes = [
        f"{example} was stopped after call {count}, at a third of --timeout, so its later calls "
        "are not checked. Raise --timeout, or put the edge cases first."
    ] * report.ran_out_of_time
    if fault := report.fault:
        cause = "Long launches were cut short, with no GPU. " * report.cut_short
        notes.append(
            f"{cause}The example did not pass: {fault.message} Any call that it would have "
            "made after that is not checked."
        )
    return notes


def _square(spec: CallSpec) -> str | None:
    """The name of a tensor with two axes that are one, perhaps only by chance."""
    for tensor in spec.inputs:
        if any(tensor.shape.count(size) > 1 for size in tensor.shape if isinstance(size, AxisSize)):
            return tensor.name
    return None


def _repeats_a_shape(shape: Shape) -> bool:
    """With other data, so it cannot take the place of a new shape."""
    return is_rare(shape) or shape.get("gradients") == "strided"


def _require_room_for_indices(form: Form, shape: Shape) -> None:
    if shape.get("call", form.name) != form.name:
        return
    for name, floor in form.spec.floors.items():
        if shape[name] < floor <= form.shapes[0][name]:
            raise UsageError(
                f"--shape sets {name} to {shape[name]}, and the example has indices up to "
                f"{floor - 1} that may go into it. Give {floor} or more, or change the example."
            )


def _run_example(recorder: Kernel, job: ImportJob, seconds: float) -> ExampleReport:
    try:
        return recorder.prepare().ask(Record(recorder.source, job, seconds / 3))
    except Refused as refusal:
        example = job.example_name or job.name
        remedy = " Make it shorter, or raise --timeout." * (refusal.kind == "timeout")
        raise UsageError(f"{example} could not be recorded: {refusal.message}.{remedy}") from None
    finally:
        recorder.reset()
