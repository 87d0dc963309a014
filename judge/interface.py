"""What agents may ask of the judge."""

from collections.abc import Sequence
from typing import Protocol

from flopsmith.judge.evidence import Survey
from flopsmith.judge.profile import Profile
from flopsmith.judge.setup import Setup
from flopsmith.judge.verdict import Failure, Trial, Verdict


class Judge(Protocol):
    """Kernels are passed as source text. A bad kernel is an answer, never an exception."""

    @property
    def setup(self) -> Setup: ...

    @property
    def parallelism(self) -> int:
        """How many variants `screen` compiles at once."""

    def check(self, source: str, best: str | None = None) -> Verdict:
        """The full verdict. `best` is a third kernel to time it against."""

    def profile(self, source: str) -> Profile | Failure: ...

    def survey(self, source: str) -> Survey: ...

    def survey_variants(self, sources: Sequence[str]) -> list[Survey]:
        """Compiles them side by side, under the short time limit of `screen`."""

    def screen(self, sources: Sequence[str]) -> list[Trial]:
        """Cheap times for variants of a correct kernel: measured on a GPU, else estimated."""
