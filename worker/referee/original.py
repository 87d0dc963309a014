"""The user's Triton code as a reference. It has a runner of its own, since kernels can crash."""

from contextlib import suppress
from dataclasses import replace

from flopsmith.worker.referee.entrant import Entrant
from flopsmith.worker.referee.remote import Stage, well_formed
from flopsmith.worker.refusal import Refused
from flopsmith.worker.runtime.expected import Outcome
from flopsmith.worker.tensors import Arguments

_KEY = "reference"


class OriginalFailed(Exception):
    """No fault of a candidate's."""


class OriginalRunner:
    def __init__(self, stage: Stage, source: str, seconds: float, seed: Entrant | None) -> None:
        """`seconds` is for each call."""
        self.entrant = Entrant(replace(stage, timed=False), source, seconds, seed)
        self.seconds = seconds
        self.on_gpu = stage.device == "cuda"
        self.configs = 1
        """The most that an autotuner had to choose from, in the latest call with a `config`."""

    def start(self) -> None:
        """Ahead of a call whose time matters. If it fails, `run` will say why."""
        with suppress(Refused):
            self.entrant.allow(self.seconds)
            self.entrant.remote.is_sound()

    def run(
        self, arguments: Arguments, config: int | None = None, zero_bands: bool = False
    ) -> Outcome:
        """With `config`, no autotuner chooses. With `zero_bands`, a stray read finds no NaN."""
        plainly = {"recipe": [], "veiled": False, "same_address": False, "sampling": None}
        try:
            self.entrant.allow(self.seconds)
            remote = self.entrant.remote
            remote.stage(_KEY, arguments)
            seen = remote.ask(
                "call", key=_KEY, mutated=None, config=config, zero_bands=zero_bands, **plainly
            )
            with well_formed():
                self.configs = int(seen["configs"])
                if seen["overrun"]:
                    raise Refused("rule", f"it writes {seen['overrun']}")
                results = remote.read(seen["results"])
                return Outcome(seen["structure"], results, seen["mutated"], seen["in_place"])
        except Refused as refusal:
            self.entrant.recover(refusal)
            where = f" (line {refusal.line})" if refusal.line else ""
            if "SIGSEGV" in refusal.message:
                where = ", as an access far out of bounds does"
            raise OriginalFailed(f"{refusal.message.rstrip('.')}{where}") from refusal
