"""What the judge says of one kernel. These models are also the stored JSON."""

from typing import Literal

from pydantic import BaseModel, Field

FailureKind = Literal["edit", "syntax", "compile", "runtime", "timeout", "mismatch", "rule"]
Language = Literal["triton", "native", "mixed"]
Basis = Literal["measured", "estimated"]

MEASURED_MARGIN = 1.01
ESTIMATED_MARGIN = 1.02
_KEPT_UNDER_STRESS = 0.8


class Failure(BaseModel):
    kind: FailureKind
    message: str
    line: int | None = None
    """In the candidate's own file."""
    needs_install: bool = Field(default=False, exclude_if=lambda value: not value)
    """It uses a header that this machine lacks. An agent can do without; a person installs it."""
    does_not_fit: bool = Field(default=False, exclude_if=lambda value: not value)
    """A launch compiles, but takes more than the card has. Another config may fit."""


class Ratio(BaseModel):
    """Another kernel's time over this one's. A measured ratio has a 95% interval."""

    speedup: float
    low: float | None = None
    high: float | None = None


class TracedKernel(BaseModel):
    """One piece of device work in a timed call."""

    name: str
    time_us: float


class Stress(BaseModel):
    """A kernel and the start on larger or more peaked data."""

    data: str
    """Such as: with `q` multiplied by 4."""
    speedup: float
    time_us: float
    start_us: float


class Speed(Ratio):
    """The ratio over the starting kernel. Times are summed over the BENCH shapes."""

    basis: Basis
    time_us: float
    start_us: float
    over_best: Ratio | None = None
    """Over the kernel that was best when this one was judged, if that was not the start."""
    torch_us: float | None = None
    over_torch: Ratio | None = None
    compiled_us: float | None = None
    """Of `torch.compile` with max-autotune, the better of two compiles. Only `bench` times it."""
    over_compiled: Ratio | None = None
    stress: Stress | None = None
    """The data on which its speedup is least. Only a kernel that is faster is timed on it."""
    host_us: float | None = None
    library_share: float | None = None
    """The share of its time in PyTorch's own kernels, where the task lets those stay."""
    kernels: list[TracedKernel] = []
    torch_kernels: list[TracedKernel] = []

    @property
    def gain(self) -> Ratio:
        """Over the best kernel at the time, which may be the start."""
        return self.over_best or self

    @property
    def depends_on_the_data(self) -> bool:
        """Whether it loses over a fifth of its speedup on larger or more peaked data."""
        return self.stress is not None and self.stress.speedup < _KEPT_UNDER_STRESS * self.speedup

    @property
    def beats_start(self) -> bool:
        return self.clears_the_noise(self) and not self.depends_on_the_data

    def clears_the_noise(self, ratio: Ratio) -> bool:
        """`ratio` is one of its own, and so has the same basis."""
        if self.basis == "estimated":
            return ratio.speedup > ESTIMATED_MARGIN
        return ratio.low is not None and ratio.low > MEASURED_MARGIN


class Accuracy(BaseModel):
    """The worst error against float64 over all calls, in units of which 3 are allowed."""

    max_units: float
    l2_units: float
    calls: int


class Verdict(BaseModel):
    correct: bool | None
    failure: Failure | None = None
    speed: Speed | None = None
    accuracy: Accuracy | None = None
    language: Language = "triton"
    """Of the kernels that did the work. `native` is CUDA or HIP."""
    sanitized: bool = False
    """Whether compute-sanitizer ran on it, and so found nothing."""
    warnings: list[str] = []
    unchecked: list[str] = []

    @classmethod
    def refusal(cls, failure: Failure) -> "Verdict":
        return cls(correct=False, failure=failure)

    @property
    def beats_best(self) -> bool:
        """Whether the gain over the best kernel at the time clears the noise, on any data."""
        if not self.correct or self.speed is None or self.speed.depends_on_the_data:
            return False
        return self.speed.clears_the_noise(self.speed.gain)


class Trial(BaseModel):
    """A quick look at one variant in a parameter search. It is never reported as a result."""

    time_us: float | None = None
    dropped: str | None = None
    """Why the variant has no time."""
