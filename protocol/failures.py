"""Every way in which a kernel can fail, and every remark that a verdict can carry.

Each has a code, which programs and tests go by. The sentences are for people and models.
"""

from dataclasses import dataclass
from typing import Literal, Self, get_args

FailureKind = Literal["edit", "syntax", "compile", "runtime", "timeout", "mismatch", "rule"]

_CompileCode = Literal[
    "does_not_fit",  # A launch takes more than the card has. Another config may fit.
    "needs_compiler",  # Native code needs a compiler or a header that this machine lacks.
]
_RuntimeCode = Literal[
    "crashed",  # Its process died, or passed a limit of memory, files or output.
    "not_runnable",  # With no GPU: native code, or Triton's interpreter failed.
    "sanitizer",  # compute-sanitizer found a stray access or a race.
    "took_the_judge_down",
]
_TimeoutCode = Literal["gpu_hang", "too_slow_to_interpret"]
_MismatchCode = Literal[
    "wrong_structure",  # Other results, shapes or devices than the reference's.
    "not_in_place",  # A copy, where the original returns the argument that it changed.
    "wrong_when_timed",
    "no_gradient",  # Its result is cut off from autograd.
    "race",  # Its result depends on the order of its programs, or they lose updates.
]
_RuleCode = Literal[
    "source_too_large",
    "protected_region",  # It changed tests, signatures or code outside EVOLVE-BLOCK markers.
    "no_entry_point",
    "no_launch",
    "pytorch_operator",  # PyTorch computes something that the start does not have it compute.
    "pytorch_result",  # PyTorch alone makes an output.
    "pytorch_copy",  # The task is to move data, and a PyTorch copy does that.
    "library_kernel",  # The GPU's trace has work that is not the candidate's.
    "unseen_work",  # It is right only while host code or a library can read its tensors.
    "narrow_product",  # It multiplies matrices in a narrower type than the original does.
    "unsound_prepare",  # Its `prepare` takes more than weights, or loses their digits.
    "output_aliases_input",
    "output_layout",
    "lazy_output",  # A tensor subclass, or a lazy or sparse tensor.
    "out_of_bounds",
    "offset_overflow",  # An offset wraps in 32 bits at a size that the original takes care of.
    "grid_overflow",  # Grid axis 1 or 2 passes 65,535, and the original's cannot.
    "changed_input",
    "reused_output",
    "outlives_the_call",  # Work on a stream that the caller's does not wait for.
    "broken_trace",
    "impossible_time",  # Faster than the card's datasheet allows.
    "tampering",  # It replaced a clock, a comparison or a part of the judge.
    "forged_reply",
    "not_native",  # A translation launches Triton.
]
FailureCode = Literal[
    FailureKind, _CompileCode, _RuntimeCode, _TimeoutCode, _MismatchCode, _RuleCode
]
"""A kind is also the code of a failure about which no more is known."""

_KIND_OF_CODE: dict[str, FailureKind] = {
    **{kind: kind for kind in get_args(FailureKind)},
    **dict.fromkeys(get_args(_CompileCode), "compile"),
    **dict.fromkeys(get_args(_RuntimeCode), "runtime"),
    **dict.fromkeys(get_args(_TimeoutCode), "timeout"),
    **dict.fromkeys(get_args(_MismatchCode), "mismatch"),
    **dict.fromkeys(get_args(_RuleCode), "rule"),
}
_MAX_MESSAGE_CHARS = 3000

WarningCode = Literal[
    "data_dependent_speed",
    "slower_at_a_shape",
    "more_memory",  # In training mode, more than --max-memory allows.
    "prepared_weights",  # How much memory they take.
    "host_bound",
    "decided_by_wall_time",
    "too_small_to_time",
    "fp32_dot",  # Judged in full precision, while Triton's own default is TF32.
    "fewer_flops",
    "skipped_work",
    "no_estimate",
    "no_compiled_peer",
    "smaller_bench",  # The file's own sizes do not fit the GPU.
    "larger_bench",  # The example's own sizes are too small to time.
    "constant_result",
    "drops_nan",  # In a maximum or minimum, where PyTorch hands it on.
    "not_accepted",  # With no GPU, it fails a check of the problem's that is meant for a GPU.
    "example_stopped",  # It ran out of time, so its later calls are not checked.
    "example_failed",
    "calls_unchecked",  # Some of the example's calls.
    "calls_partly_checked",
    "calls_untimed",
    "equal_axes",  # In stored verdicts, from before equal axes were varied apart.
    "no_index_zero",
    "original_reads_out_of_bounds",
    "fewer_check_shapes",
    "rare_values_unchecked",
    "gradients_unchecked",
    "example",  # Any of the notes on an example, in a run folder that has them as plain text.
]
UncheckedCode = Literal[
    "no_gpu",
    "not_run",
    "no_float64",
    "no_hidden_shapes",
    "dropped_shape",  # A shape or an input that flopsmith made up, and that the original fails.
    "slow_shapes",
    "unvaried",  # Calls that the interpreter could not make. Guards keep them from the winner.
    "plain_calls_only",  # It cannot become the best, so the other checks were not spent on it.
    "start_fails_too",
    "timed_values",
    "no_trace",
    "no_stress_data",
    "no_sanitizer",
    "compiled_peer",  # `torch.compile`, or one of its settings, was not timed.
]
ExportCode = Literal[
    "cannot_run",  # No module: the task or the module fails on this machine.
    "not_an_op",  # No module: an op cannot stand for this call or this code.
    "wrong_as_op",  # No module: a check found a wrong number.
    "custom_op",
    "fails_as_custom_op",
    "left_out_shapes",
    "edited_winner",
    "not_judged_again",
    "added_beside",
    "left_out_changes",
    "unjudged_changes",
    "unused_code",
    "new_signature",
    "lost_comments",
    "judged_mode",
    "no_double_backward",
    "do_not_copy",
]
NoteCode = Literal[WarningCode, UncheckedCode, ExportCode]


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    message: str
    line: int | None = None
    """In the candidate's own file."""
    code: FailureCode | None = None
    """None in a verdict that was stored before failures had codes."""

    @classmethod
    def of(cls, code: FailureCode, message: str, line: int | None = None) -> Self:
        return cls(_KIND_OF_CODE[code], message, line, code)


class Refused(Exception):
    """Raised with a failure that is the kernel's fault."""

    def __init__(self, code: FailureCode, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.code: FailureCode = code
        self.kind, self.message, self.line = _KIND_OF_CODE[code], message[:_MAX_MESSAGE_CHARS], line

    @classmethod
    def of(cls, failure: Failure) -> Self:
        return cls(failure.code or failure.kind, failure.message, failure.line)

    @property
    def failure(self) -> Failure:
        return Failure.of(self.code, self.message, self.line)

    def during(self, circumstances: str) -> "Refused":
        return Refused(self.code, f"{self.message.rstrip('.')}. {circumstances}.", self.line)


@dataclass(frozen=True)
class Note:
    """A warning, or something that was not checked."""

    code: NoteCode
    text: str

    @property
    def is_warning(self) -> bool:
        return self.code in get_args(WarningCode)
