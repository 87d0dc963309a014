"""Has a runner record the user's example, and chooses the shapes of a task from its calls."""

import ast
import base64
import itertools
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.protocol.failures import Note, NoteCode, Refused
from flopsmith.protocol.launches import DryRun, named_precision
from flopsmith.protocol.recording import (
    DATA_FILE,
    MODE_NAME,
    ExampleReport,
    ImportJob,
    RecordedCall,
)
from flopsmith.protocol.referee import ImportedTask, ImportTask
from flopsmith.protocol.runner import Record
from flopsmith.worker.arena import outline
from flopsmith.worker.capture import codegen
from flopsmith.worker.capture.axes import square_tensor, untie
from flopsmith.worker.capture.bench import bench_at
from flopsmith.worker.capture.codegen import Signature
from flopsmith.worker.capture.example_calls import STRAYS, ExampleCalls
from flopsmith.worker.capture.example_data import data_as_text
from flopsmith.worker.capture.growth import Growth
from flopsmith.worker.capture.modes import Training, ask_for_gradients
from flopsmith.worker.capture.probing import Probe, drafted
from flopsmith.worker.capture.shape_search import ShapeSearch
from flopsmith.worker.capture.structure import settle_structure
from flopsmith.worker.capture.workloads import Workloads
from flopsmith.worker.modules import runner_files
from flopsmith.worker.referee.oracle import OriginalRunner
from flopsmith.worker.referee.runners import Kernel, RunnerSetup
from flopsmith.worker.task import MAX_SHAPES, Shape, is_rare

_MOST_SEARCHED = 8
"""Of signatures."""
_ENOUGH_CHECKS = 6
_INTERPRETED_SECONDS = 6
"""For one call at each CHECK shape. A verdict makes about ten times as many."""
_PROBE_SECONDS = {"cpu": 20.0, "cuda": 120.0}
_UNTYING_SECONDS = 15.0
_DOT = re.compile(r"(?<!torch\.)\bdot\(")


def import_task(setup: RunnerSetup, request: ImportTask) -> ImportedTask:
    files, job, source = request.files, request.job, request.files["original.py"]
    # At the task's own precision, so that what is compiled here serves the task too.
    setup = replace(setup, tf32=written_for_tf32(source), files=runner_files(files, job.module))
    recording = Recording(report := _run_example(setup, request), job, source)
    classes = _files_of_classes(report, request)
    files, setup = files | classes, replace(setup, files=setup.files | classes)
    original = OriginalRunner(setup, source, _PROBE_SECONDS[setup.device])

    @contextmanager
    def probe_of(draft: dict[str, str], seconds: float) -> Iterator[Probe]:
        with drafted(files | draft) as task:
            task = replace(task, example_data=recording.example_calls.data)
            yield Probe(task, setup.device, seconds, original)

    def dry_run(shape: Shape) -> DryRun:
        return original.dry_run([outline(probe.without_values(shape))], count=True)

    try:
        recording.untie_axes(probe_of)
        with probe_of(recording.draft(), request.seconds) as probe:
            written = recording.task_files(probe, Growth(probe, request.card, dry_run))
        original.kernel.save_cache()
        return ImportedTask(written | classes, list(dict.fromkeys(recording.notes)))
    finally:
        original.kernel.discard()


def _files_of_classes(report: ExampleReport, request: ImportTask) -> dict[str, str]:
    """What only the example imports, if a recorded object has its class there."""
    job = request.job
    files = {
        name: base64.b64decode(data).decode()
        for name, data in job.example_files.items()
        if name.startswith("project/") and name.endswith(".py") and name not in request.files
        if name != job.example and not name.endswith("conftest.py")
    }
    modules = (re.sub(r"^project/|(/__init__)?\.py$", "", name).replace("/", ".") for name in files)
    is_needed = any(f'"{name}:' in call.spec.objects for name in modules for call in report.calls)
    return files if is_needed else {}


def written_for_tf32(source: str) -> bool:
    """Whether it leaves a `tl.dot` at Triton's own default for fp32 products."""
    tree = ast.parse(source)
    return bool(_DOT.search(ast.unparse(tree))) and named_precision(tree) != "ieee"


def _run_example(setup: RunnerSetup, request: ImportTask) -> ExampleReport:
    source, job = request.files["original.py"], request.job
    recorder = Kernel(replace(setup, sealed=False, timed=False), source, request.seconds)
    try:
        report = recorder.prepare().ask(Record(source, job, request.seconds / 3))
        recorder.save_cache()
        return report
    except Refused as refusal:
        example = job.example_name or job.name
        remedy = " Make it shorter, or raise --timeout." * (refusal.kind == "timeout")
        raise UsageError(f"{example} could not be recorded: {refusal.message}.{remedy}") from None
    finally:
        recorder.discard()


class Recording:
    """An example's calls on their way to a task. Raises `UsageError` if there are none."""

    def __init__(self, report: ExampleReport, job: ImportJob, source: str) -> None:
        self._job, self._values, calls = job, report.values, report.calls
        launching = {call.function for call in calls if call.behaviour.launches}
        is_triton, example = bool(launching), job.example_name or job.name
        if not calls or (report.error and not is_triton and "triton" in source):
            raise _nothing_recorded(report, job)
        self.notes: list[Note] = []
        self._report, self._source = report, source
        self._note_early_end(report, example)
        of_kernels = [call for call in calls if call.function in launching]
        self._signatures = signatures = codegen.signatures_of(of_kernels or calls)
        self.example_calls = ExampleCalls(signatures, report, example)
        self._coverage = self.example_calls.coverage
        self._unsearched = self.example_calls.unsearched
        for skipped in report.skipped:
            self._coverage.add("calls_unchecked", skipped, skipped.reason)
        for call in (call for call in calls if is_triton and call.function not in launching):
            self._coverage.add("calls_unchecked", call, "that function launches no Triton kernel")
        idle = [s for s in signatures if is_triton and not s.call.behaviour.launches]
        searched = [signature for signature in signatures if signature not in idle]
        limit = f"that is done for {_MOST_SEARCHED} of {len(searched)} call signatures"
        self._unsearched |= dict.fromkeys(idle, "it launches no kernel")
        self._unsearched |= dict.fromkeys(searched[_MOST_SEARCHED:], limit)
        for signature in signatures if job.has_callers and "def backward" in source else ():
            ask_for_gradients(signature)
        self._training, self._no_gradients = Training(signatures, job.mode), "it takes no floats"
        self._settings: dict[str, object] = {"MODULE": job.module, "LIBRARY_CALLS": not is_triton}
        self._settings["TF32"] = is_triton and written_for_tf32(source)

    def untie_axes(
        self, probe_of: Callable[[dict[str, str], float], AbstractContextManager[Probe]]
    ) -> None:
        """`probe_of` opens a draft, with the seconds for which it may try shapes."""
        searched = [s for s in self._signatures if s not in self._unsearched]
        deadline = time.monotonic() + _UNTYING_SECONDS

        def alone(signature: Signature) -> AbstractContextManager[Probe]:
            return probe_of(self.draft([signature]), deadline - time.monotonic())

        for signature in searched:
            settle_structure(signature, self._source, alone)
            untie(signature, alone, frees_batch=not signature.lacks_an_axis_of(searched))
        if all(square_tensor(signature.spec) for signature in searched):
            self._note(
                "equal_axes",
                f"Two axes of `{square_tensor(searched[0].spec)}` are equal in the example, and "
                "no call in which they differ was found to work, so they are equal in every "
                "check. If they need not be, give the example such a call.",
            )

    def draft(self, signatures: list[Signature] | None = None) -> dict[str, str]:
        """A task that can make every call, or those of some signatures, to try shapes on."""
        signatures = signatures or self._signatures
        shapes = dict.fromkeys(("BENCH", "CHECK"), signatures[0].shapes[:1])
        return codegen.task_files(signatures, self._values, self._settings, shapes)

    def task_files(self, probe: Probe, growth: Growth) -> dict[str, str]:
        judgeable, all_stray = self._judgeable(probe)
        checks = self._affordable(list(judgeable.values()), probe)
        workloads = Workloads({s: shapes[0] for s, shapes in judgeable.items()}, self._report)
        bench = bench_at(workloads.own_shapes(), self._job.shapes)
        for signature, shape in itertools.product(judgeable, bench.shapes):
            _require_room_for_indices(signature, shape)
        calls = self.example_calls.choose(probe, bench.shapes, may_stray=all_stray)
        if not self._job.shapes:
            bench = workloads.choose(
                self.example_calls,
                lambda of, call: self._works_where_timed(of, call, judgeable[of][0], probe),
            )
        if self._job.has_callers:
            self._note_missing_zero()
        self.notes += self._coverage.notes()
        self._settings["ROUNDED"] = probe.rounded(checks)
        if not self._job.shapes:
            self.notes += workloads.grow(bench, growth)
        used = codegen.used_by([*checks, *calls], self._signatures)
        self._training.require_possible(self._job.name, self._no_gradients)
        if self._training.mode == "training":
            self._settings[MODE_NAME] = "training"
        bench = self._training.workloads(bench, self._report)
        shapes = {"CHECK": self._training.checks(checks), "EXAMPLE_CALLS": calls}
        files = codegen.task_files(
            used, self._values, self._settings, shapes, bench.statements(), self._report.sites_like
        )
        data = {c["example_call"]: self.example_calls.data[c["example_call"]] for c in calls}
        return files | ({DATA_FILE: data_as_text(data)} if data else {})

    def _judgeable(self, probe: Probe) -> tuple[dict[Signature, list[Shape]], bool]:
        """The signatures that have an answer, with their CHECK shapes; and whether all stray."""
        sound: dict[Signature, list[Shape]] = {}
        straying: dict[Signature, list[Shape]] = {}
        for signature in [s for s in self._signatures if s not in self._unsearched]:
            shapes = self._checks(signature, probe)
            if shapes and self._works_where_timed(signature, signature.call, shapes[0], probe):
                shapes += self._rare_checks(signature, shapes[0], probe)
                (straying if probe.found(signature.shapes[0]).strays else sound)[signature] = shapes
            else:
                self._unsearched[signature] = probe.last_error
        if not (sound or straying):
            raise probe.complaint(self._job.name)
        self._unsearched |= dict.fromkeys(straying if sound else (), STRAYS)
        for signature in () if sound else straying:
            self._note(
                "original_reads_out_of_bounds",
                f"A call of `{signature.call.function}` reads out of bounds at the example's "
                "shape, and a candidate must get the same NaNs from that. Mend it first.",
            )
        return sound or straying, not sound

    def _works_where_timed(
        self, signature: Signature, call: RecordedCall, checked: Shape, probe: Probe
    ) -> bool:
        """Tries the example's own sizes, which a fault may need. True if that is too slow."""
        own = signature.shape_of(call)
        can_afford = probe.can_afford(own, checked, call.seconds)
        if own == checked or self._job.shapes or not can_afford:
            return True
        probe.needs_finite = False
        return probe.works(own)

    def _affordable(self, groups: list[list[Shape]], probe: Probe) -> list[Shape]:
        """Each signature's first shape and its gradients, the others in turn, and all repeats."""
        repeats = [shape for shapes in groups for shape in shapes if _repeats_a_shape(shape)]
        groups = [[shape for shape in shapes if shape not in repeats] for shapes in groups]
        chosen = [s for shapes in groups for s in shapes if s is shapes[0] or "gradients" in s]
        for shape in itertools.chain.from_iterable(itertools.zip_longest(*groups)):
            if shape is None or shape in chosen or len(chosen) >= _ENOUGH_CHECKS + len(groups):
                continue
            if sum(map(probe.interpreted_seconds, [*chosen, shape])) > _INTERPRETED_SECONDS:
                self._note(
                    "fewer_check_shapes",
                    f"Fresh data is tried at {len(chosen)} of {sum(map(len, groups))} shapes, "
                    "because the interpreter is slow.",
                )
                break
            chosen.append(shape)
        if (excess := len(chosen) + len(repeats) - MAX_SHAPES) > 0:
            self._note(
                "fewer_check_shapes",
                f"CHECK has room for {MAX_SHAPES} shapes, so {excess} that put special values or "
                "strided gradients into fresh data are left out.",
            )
        return (chosen + repeats)[:MAX_SHAPES]

    def _checks(self, signature: Signature, probe: Probe) -> list[Shape]:
        """A signature's CHECK shapes, the most telling first."""
        search = ShapeSearch(probe, signature.spec.floors)
        largest, smallest = signature.shapes[0], signature.shapes[-1]
        probe.needs_finite = True
        if (small := search.small(largest)) is None:
            probe.needs_finite = False  # It may leave parts of its outputs unwritten.
            return [largest] if probe.works(largest) else []
        ragged = search.ragged(small)
        backward = self._gradient_checks(signature, [ragged, small] if ragged else [small], probe)
        if backward is None:
            reason = probe.last_error
            # A backward pass may refuse sizes of ours at which the forward pass gives nonsense.
            if small != largest and (trained := search.small(largest | {"gradients": True})):
                small = {name: trained[name] for name in largest}
                return [small, *(self._gradient_checks(signature, [small], probe) or ())]
            self._give_up_gradients(signature, reason)
        wide = search.wide(largest) if small != largest else None
        other = search.small(smallest) if smallest != largest else None
        return [
            shape for shape in (small, *(backward or ()), ragged, wide, other) if shape is not None
        ]

    def _rare_checks(self, signature: Signature, small: Shape, probe: Probe) -> list[Shape]:
        """A shape for each rare value, or a kernel that looks for any could overlook one."""
        probe.needs_finite, checks = False, []
        for value in signature.spec.rare_kinds:
            if probe.works(shape := small | {"rare": value}):
                checks.append(shape)
            else:
                call = f"`{signature.call.function}` on {value} values"
                self._note("rare_values_unchecked", str(probe.complaint(call)))
        return checks

    def _gradient_checks(
        self, of: Signature, shapes: list[Shape], probe: Probe
    ) -> list[Shape] | None:
        """None if the original has gradients at none of the shapes."""
        if not of.spec.wrt:
            return []
        plain = next(filter(probe.works, (shape | {"gradients": True} for shape in shapes)), None)
        if plain is None:
            return None
        # A candidate need take such an upstream gradient only if the original does.
        strided = plain | {"gradients": "strided"}
        return [plain, strided] if probe.agree(plain, strided) else [plain]

    def _give_up_gradients(self, of: Signature, reason: str) -> None:
        self._no_gradients = reason
        text = f"The gradients of `{of.call.function}` cannot be checked: {reason}."
        self._note("gradients_unchecked", text)
        of.spec = replace(of.spec, wrt=())

    def _note_early_end(self, report: ExampleReport, example: str) -> None:
        if report.ran_out_of_time:
            self._note(
                "example_stopped",
                f"{example} was stopped after call {report.count}, at a third of --timeout, so its "
                "later calls are not checked. Raise --timeout, or put the edge cases first.",
            )
        if report.error:
            cause = "Long launches were cut short, with no GPU. " * report.cut_short
            self._note(
                "example_failed",
                f"{cause}The example did not pass: {report.error.message} Any call that it would "
                "have made after that is not checked.",
            )

    def _note_missing_zero(self) -> None:
        calls = self.example_calls.checked or [self._signatures[0].call]
        without_zero = {name for call in calls for name in call.without_zero}
        without_zero -= {name for call in calls for name in call.spec.fixed - {*call.without_zero}}
        if without_zero:
            self._note(
                "no_index_zero",
                f"`{min(without_zero)}` keeps the example's values in every check, and none is 0. "
                "If it holds indices, give it that one and your other edge cases.",
            )

    def _note(self, code: NoteCode, text: str) -> None:
        self.notes.append(Note(code, text))


def _nothing_recorded(report: ExampleReport, job: ImportJob) -> Exception:
    if report.error and report.error.needs_gpu:
        return EnvironmentFault(f"{report.error.message}\nRun this task on a GPU.")
    if report.error:
        return UsageError(report.error.message)
    if report.undescribed:
        return UsageError(
            f"No call could be recorded. {report.undescribed}. Arguments may be "
            "tensors, numbers, strings, dtypes, and lists and dicts of those. If --task names the "
            "function or class, they may also be objects of classes at the top of a file."
        )
    wanted = f"`{job.function}`" if job.function else "one of the file's functions"
    return UsageError(
        f"{job.example_name or job.name} never calls {wanted} with a tensor. Give a "
        "script or a pytest file that does, with --example."
    )


def _repeats_a_shape(shape: Shape) -> bool:
    """Whether it is another CHECK shape with other data, and so no substitute for a new one."""
    return is_rare(shape) or shape.get("gradients") == "strided"


def _require_room_for_indices(signature: Signature, shape: Shape) -> None:
    if shape.get("call", signature.name) != signature.name:
        return
    for name, floor in signature.spec.floors.items():
        if shape[name] < floor <= signature.shapes[0][name]:
            raise UsageError(
                f"--shape sets {name} to {shape[name]}, and the example has indices up to "
                f"{floor - 1} that may go into it. Give {floor} or more, or change the example."
            )
