"""What the judge says of one kernel. These models are also the stored JSON."""

from typing import Any, Self

from pydantic import BaseModel, Field, field_validator

from flopsmith.protocol.domain import Domain
from flopsmith.protocol.failures import Failure, Note, NoteCode
from flopsmith.protocol.measurements import TracedKernel
from flopsmith.protocol.objective import Basis, Goal, Interval, Mode, Objective, Standing
from flopsmith.protocol.referee import Accuracy, Language


class Wall(BaseModel):
    """A ratio of wall times. A call's is the longer of its host time and its device time."""

    objective: Goal
    speedup: float
    low: float | None = None
    high: float | None = None
    time_us: float
    rival_us: float


class Ratio(BaseModel):
    """Another kernel's device time over this one's. A measured ratio has a 95% interval."""

    speedup: float
    low: float | None = None
    high: float | None = None
    wall: Wall | None = Field(default=None, exclude_if=lambda wall: wall is None)
    """Over the start or the best kernel, unless only device time counts."""

    @classmethod
    def of(cls, interval: Interval) -> "Ratio":
        return Ratio(speedup=interval.median, low=interval.low, high=interval.high)

    @property
    def standing(self) -> Standing:
        """Whether this kernel is faster or slower beyond the noise, in the time that counts."""
        goal = self.wall.objective if self.wall else "device"
        objective = Objective("estimated" if self.low is None else "measured", goal)
        return objective.standing(interval_of(self), interval_of(self.wall) if self.wall else None)

    @property
    def is_by_wall_time(self) -> bool:
        """Whether device time alone would give it another standing."""
        return self.standing != self.model_copy(update={"wall": None}).standing

    @property
    def score(self) -> float:
        """The speedup in the time that decides."""
        wall = self.wall
        is_wall = wall and (wall.objective == "wall" or self.is_by_wall_time)
        return wall.speedup if wall and is_wall else self.speedup


def interval_of(ratio: Ratio | Wall) -> Interval:
    return Interval(ratio.speedup, ratio.low or ratio.speedup, ratio.high or ratio.speedup)


class Stress(BaseModel):
    """A kernel and the start on larger or more peaked data."""

    data: str
    """Such as: with `q` multiplied by 4."""
    speedup: float
    time_us: float
    start_us: float


class Step(BaseModel):
    """A kernel's training step at one workload. The two passes add up to the pair's time."""

    forward_us: float | None
    """None if the GPU's trace does not tell the passes apart."""
    backward_us: float | None
    peak_bytes: int
    """The most that its tensors hold at any moment, with the inputs and upstream gradients."""
    saved_bytes: int
    """Held from the forward pass to the backward pass, beside inputs and outputs."""


class WorkloadSpeed(Ratio):
    """The ratio over the starting kernel at one BENCH shape."""

    shape: dict[str, int]
    label: str
    """The whole shape as `--shape` takes it, with the values that are no sizes."""
    mode: Mode = "forward"
    weight: float = 1
    time_us: float
    start_us: float
    over_best: Ratio | None = None
    step: Step | None = None
    """In training mode, as is the next."""
    start_step: Step | None = None
    compiled_us: float | None = None
    compiled_kernels: list[TracedKernel] = []

    @property
    def gain(self) -> Ratio:
        """Over the best kernel at the time, which may be the start."""
        return self.over_best or self

    @property
    def memory_ratio(self) -> float:
        """Its peak memory over the start's. 0 where that is not counted."""
        mine, start = self.step, self.start_step
        return mine.peak_bytes / max(start.peak_bytes, 1) if mine and start else 0

    @property
    def is_a_loss(self) -> bool:
        """Whether it is clearly slower here than the start or the best kernel."""
        return "slower" in (self.standing, self.gain.standing)


class Speed(Ratio):
    """The ratio over the starting kernel.

    Every ratio is the weighted geomean of the workloads', and every time is their plain sum.
    """

    basis: Basis
    time_us: float
    start_us: float
    workloads: list[WorkloadSpeed] = []
    """Empty in a verdict that was stored without them."""
    over_best: Ratio | None = None
    """Over the kernel that was best when this one was judged, if that was not the start."""
    torch_us: float | None = None
    over_torch: Ratio | None = None
    compiled_us: float | None = None
    """Of `torch.compile`, in its fastest setting. Only a run's last check has it."""
    over_compiled: Ratio | None = None
    compiled_with: str | None = None
    """That setting."""
    stress: Stress | None = None
    """The data on which its speedup is least. Only a kernel that is faster is timed on it."""
    host_us: float | None = None
    library_share: float | None = None
    """The share of its time in PyTorch's own kernels, where the task lets those stay."""
    max_memory: float | None = None
    """In training mode, the most peak memory that a winner may need, over the start's."""
    kernels: list[TracedKernel] = []
    torch_kernels: list[TracedKernel] = []

    @property
    def gain(self) -> Ratio:
        """Over the best kernel at the time, which may be the start."""
        return self.over_best or self

    @property
    def losses(self) -> list[WorkloadSpeed]:
        """Of several workloads, those at which it is clearly slower than the start or the best."""
        return [at for at in self.workloads if at.is_a_loss] if len(self.workloads) > 1 else []

    @property
    def backward_us(self) -> float | None:
        """Summed over the workloads in training mode, if it is known at all of them."""
        steps = [at.step for at in self.workloads if at.mode == "training"]
        times = [step.backward_us for step in steps if step and step.backward_us is not None]
        return sum(times) if times and len(times) == len(steps) else None

    @property
    def memory_ratio(self) -> float:
        return max((at.memory_ratio for at in self.workloads), default=0)

    @property
    def needs_too_much_memory(self) -> bool:
        return self.max_memory is not None and self.memory_ratio > self.max_memory

    @property
    def is_barred(self) -> bool:
        """Whether it cannot win, however fast it is. The first warning says why."""
        return self.depends_on_the_data or self.needs_too_much_memory

    @property
    def depends_on_the_data(self) -> bool:
        """Whether it loses over a fifth of its speedup on larger or more peaked data."""
        stress, objective = self.stress, Objective(self.basis)
        return stress is not None and not objective.holds_under_stress(self.speedup, stress.speedup)


class Verdict(BaseModel):
    correct: bool | None
    failure: Failure | None = None
    speed: Speed | None = None
    accuracy: Accuracy | None = None
    language: Language = "triton"
    """Of the kernels that did the work. `native` is CUDA or HIP."""
    sanitized: bool = False
    """Whether compute-sanitizer ran on it, and so found nothing."""
    prepared_bytes: int | None = Field(default=None, exclude_if=lambda size: size is None)
    """The memory that what its `prepare` makes takes beside the weights, at the largest shape."""
    warnings: list[str] = []
    unchecked: list[str] = []
    codes: list[NoteCode] = []
    """Of the warnings and of what is unchecked."""
    domain: Domain | None = None
    """For a kernel that passed against the user's own function, the calls that it may serve."""
    coverage: list[str] = []
    """That domain in words: what was checked, and which calls run the original."""

    @field_validator("failure", mode="before")
    @classmethod
    def _flags_as_code(cls, failure: Any) -> Any:
        """A failure that was stored without a code may have one of two flags instead."""
        for flag, code in (("needs_install", "needs_compiler"), ("does_not_fit", "does_not_fit")):
            if isinstance(failure, dict) and failure.get(flag):
                return failure | {"code": code}
        return failure

    @classmethod
    def refusal(cls, failure: Failure) -> Self:
        return cls(correct=False, failure=failure)

    def noting(self, *notes: Note) -> Self:
        added = {
            "warnings": [*self.warnings, *(note.text for note in notes if note.is_warning)],
            "unchecked": [*self.unchecked, *(note.text for note in notes if not note.is_warning)],
            "codes": list(dict.fromkeys([*self.codes, *(note.code for note in notes)])),
        }
        return self.model_copy(update=added)

    @property
    def gain(self) -> float:
        """Its speedup over the best kernel of its time. 0 for one that can win nowhere."""
        return self._sound.gain.score if self._sound else 0

    @property
    def beats_best(self) -> bool:
        """Overall, and with no clear loss at any workload."""
        speed = self._sound
        return speed is not None and speed.gain.standing == "faster" and not speed.losses

    @property
    def beats_start(self) -> bool:
        speed = self._sound
        if speed is None or any(at.standing == "slower" for at in speed.losses):
            return False
        return speed.standing == "faster"

    @property
    def is_no_slower(self) -> bool:
        """Than the best kernel of its time, at any workload."""
        speed = self._sound
        return speed is not None and speed.gain.standing != "slower" and not speed.losses

    @property
    def _sound(self) -> Speed | None:
        """Its speed, if it is right, keeps that speed on any data and has enough memory."""
        speed = self.speed
        return speed if self.correct and speed and not speed.is_barred else None
