"""`result.json`: what a run has found."""

from typing import Literal

from pydantic import BaseModel

from flopsmith.agents.attempt import Attempt, Usage
from flopsmith.judge.client import SandboxedJudge
from flopsmith.judge.verdict import Verdict

PAGE = "report.html"


class Spend(Usage):
    dollars: float | None = 0.0
    """At list prices. None when a model's price is unknown."""

    def plus(self, other: "Spend") -> "Spend":
        unknown = self.dollars is None or other.dollars is None
        dollars = None if unknown else (self.dollars or 0) + (other.dollars or 0)
        return Spend(**(self + other).model_dump(), dollars=dollars)

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __str__(self) -> str:
        if self.dollars is None:
            return f"{self.tokens:,} tokens, cost unknown"
        price = "under $0.01" if 0 < self.dollars < 0.01 else f"about ${self.dollars:.2f}"
        return f"{self.tokens:,} tokens, {price}"


class Device(BaseModel):
    name: str
    target: str
    present: bool
    """If not, every time is an estimate."""
    torch: str
    triton: str

    @classmethod
    def of(cls, judge: SandboxedJudge) -> "Device":
        card = judge.card
        return cls(
            name=card.name,
            target=card.target,
            present=judge.has_gpu,
            torch=judge.machine.torch,
            triton=judge.machine.triton,
        )

    def __str__(self) -> str:
        if self.present:
            return f"{self.name} ({self.target})"
        return f"no GPU, so times are estimates for {self.name} ({self.target})"


class Best(BaseModel):
    file: str
    verdict: Verdict
    attempt: int
    """Where it comes from; 0 is the starting kernel."""
    tuning: str | None = None
    """What the searches that are no part of an attempt changed in it."""

    @property
    def is_start(self) -> bool:
        return self.attempt == 0 and self.tuning is None


class Translation(BaseModel):
    file: str
    verdict: Verdict
    """`speed.over_best` is over the best Triton kernel, and null if that is the start."""
    attempt: int


class Result(BaseModel):
    format: Literal[1] = 1
    run: str
    """The name that the run folder was given."""
    task: str
    model: str
    device: Device
    starts_from_eager: bool = False
    """The start is the PyTorch reference itself, so every speedup is over eager PyTorch."""
    status: Literal["running", "waiting", "done"]
    """Only when `done` has the best kernel been confirmed in a fresh process."""
    stopped: str | None = None
    waiting_for: list[str] = []
    """The prompts that need a reply."""
    best: Best
    translation: Translation | None = None
    """It never takes the place of `best`."""
    attempts: list[Attempt]
    usage: Spend
    notes: list[str] = []
