"""Has a runner record the user's example, and chooses the shapes of a task from its calls."""

import ast
import itertools
import re

from flopsmith.worker.errors import EnvironmentFault, UsageError
from flopsmith.worker.formats import recorded
from flopsmith.worker.formats.recorded import MAX_FORMS, MAX_TIMED, Form
from flopsmith.worker.formats.shape_lists import timed_shapes
from flopsmith.worker.referee.entrant import Entrant
from flopsmith.worker.referee.probing import Probe
from flopsmith.worker.refusal import Refused
from flopsmith.worker.task import Shape, is_rare
from flopsmith.worker.wire import Message

_ENOUGH_CHECKS = 6
_INTERPRETED_SECONDS = 6
"""For one call at each CHECK shape. A verdict makes about ten times as many."""
_DOT = re.compile(r"(?<!torch\.)\bdot\(")
_EXACT_DOTS = re.compile(r"allow_tf32\s*=\s*False|[\"']ieee[\"']")

_Checked = tuple[Form, list[Shape]]


def written_for_tf32(source: str) -> bool:
    """That is Triton's own default for fp32 products."""
    without_comments = ast.unparse(ast.parse(source))
    return bool(_DOT.search(without_comments) and not _EXACT_DOTS.search(without_comments))


class Recording:
    """Making one raises `UsageError` if no call could be recorded."""

    def __init__(self, recorder: Entrant, job: Message, seconds: float) -> None:
        self._job, source = job, recorder.source
        report = _run_example(recorder, job, seconds)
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
        spelled = [form.call for form in self._forms]
        without_zero = {name for call in spelled for name in call.without_zero}
        without_zero -= {name for call in spelled for name in call.fixed - call.without_zero}
        if job["format"] == "function" and without_zero:
            self.notes.append(
                f"`{min(without_zero)}` keeps the example's values in every check, and none is 0. "
                "If it holds indices, give it that one and your other edge cases."
            )
        has_backward = job["format"] == "function" and "def backward" in source
        for call in (form.call for form in self._forms if has_backward):
            wrt = call.wrt or [name for name in call.floats if "." not in name]
            call.wrt = list(dict.fromkeys([*wrt, *call.learnable]))
        self._settings: dict[str, object] = {
            "MODULE": job["module"],
            "LIBRARY_CALLS": not is_triton,
            "TF32": is_triton and written_for_tf32(source),
        }

    def draft(self) -> dict[str, str]:
        shapes = [form.shapes[0] for form in self._forms]
        return recorded.task_files(self._forms, self._settings, shapes, shapes)

    def task_files(self, probe: Probe) -> dict[str, str]:
        forms, by_form = map(list, zip(*self._judgeable(probe), strict=True))
        checks = self._affordable(by_form, probe)
        worth_timing = [form for form in forms if not form.call.is_empty] or forms
        largest = sorted(worth_timing, key=lambda form: -form.call.elements)
        bench = timed_shapes([form.shapes[0] for form in largest], self._job["shapes"])
        for form, shape in itertools.product(forms, bench):
            _require_room_for_indices(form, shape)
        bench = bench if self._job["shapes"] else bench[:MAX_TIMED]
        return recorded.task_files(forms, self._settings, bench, checks)

    def _judgeable(self, probe: Probe) -> list[_Checked]:
        """The forms that have an answer to be held to, each with its CHECK shapes."""
        sound: list[_Checked] = []
        straying: list[_Checked] = []
        for form in self._forms:
            shapes, largest = self._checks(form, probe), form.shapes[0]
            if not (shapes and self._works_where_timed(largest, shapes[0], probe)):
                call = f"A call of `{form.call.function}`"
                self._note_once(f"Some calls were left out. {probe.complaint(call)}")
            else:
                shapes += self._rare_checks(form, shapes[0], probe)
                (straying if probe.strays(largest) else sound).append((form, shapes))
        if not (sound or straying):
            raise probe.complaint(self._job["name"])
        for form, _ in straying:
            fault = f"A call of `{form.call.function}` reads out of bounds at the example's shape"
            self._note_once(
                f"Some calls were left out. {fault}."
                if sound
                else f"{fault}, and a candidate must get the same NaNs from that. Mend it first."
            )
        return sound or straying

    def _works_where_timed(self, largest: Shape, checked: Shape, probe: Probe) -> bool:
        """As far as can be told. A fault may need the example's own sizes."""
        if largest == checked or self._job["shapes"] or not probe.can_afford(largest, checked):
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
                self.notes.append("It is slow to interpret, so it is checked at fewer shapes.")
                break
            chosen.append(shape)
        return chosen + repeats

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
            checks += self._gradient_checks(form, [e for e in (ragged, small) if e], probe)
        checks.append(ragged)
        checks.append(finder.wide(largest) if small != largest else None)
        checks.append(finder.small(form.shapes[-1]) if form.shapes[-1] != largest else None)
        return [each for each in checks if each is not None]

    def _rare_checks(self, form: Form, small: Shape, probe: Probe) -> list[Shape]:
        """One for each value, or a kernel that looks for any of them could overlook one."""
        probe.needs_finite, checks = False, []
        for value in form.call.rare_kinds:
            if probe.works(shape := small | {"rare": value}):
                checks.append(shape)
            else:
                self._note_once(str(probe.complaint(f"`{form.call.function}` on {value} values")))
        return checks

    def _gradient_checks(self, form: Form, shapes: list[Shape], probe: Probe) -> list[Shape]:
        plain = next(filter(probe.works, (each | {"gradients": True} for each in shapes)), None)
        if plain is None:
            self._note_once(f"The gradients of `{form.call.function}` cannot be checked.")
            return []
        # A candidate need take such an upstream gradient only if the original does.
        strided = plain | {"gradients": "strided"}
        return [plain, strided] if probe.agree(plain, strided) else [plain]

    def _note_once(self, note: str) -> None:
        """Several forms of one function often have the same fault."""
        if note not in self.notes:
            self.notes.append(note)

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


def _repeats_a_shape(shape: Shape) -> bool:
    """With other data, so it cannot take the place of a new shape."""
    return is_rare(shape) or shape.get("gradients") == "strided"


def _require_room_for_indices(form: Form, shape: Shape) -> None:
    if shape.get("call", form.name) != form.name:
        return
    for name, floor in form.call.floors.items():
        if shape[name] < floor <= form.shapes[0][name]:
            raise UsageError(
                f"--shape sets {name} to {shape[name]}, and the example has indices up to "
                f"{floor - 1} that may go into it. Give {floor} or more, or change the example."
            )


def _run_example(recorder: Entrant, job: Message, seconds: float) -> Message:
    try:
        job = job | {"seconds": seconds / 3}
        return dict(recorder.prepare().ask("record", source=recorder.source, job=job))
    except Refused as refusal:
        example = job["example_name"] or job["name"]
        remedy = " Make it shorter, or raise --timeout." * (refusal.kind == "timeout")
        raise UsageError(f"{example} could not be recorded: {refusal.message}.{remedy}") from None
    finally:
        recorder.reset()
