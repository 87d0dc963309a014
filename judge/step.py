"""The verdict on a whole step: is it right with the winners in, did they run, and is it faster."""

from pydantic import BaseModel

from flopsmith.judge.verdict import Speed
from flopsmith.protocol.failures import Failure
from flopsmith.protocol.step import RegionCalls, StepAccuracy


class StepVerdict(BaseModel):
    correct: bool | None
    """None if the step could not be run with no GPU. `unchecked` says why."""
    failure: Failure | None = None
    accuracy: StepAccuracy | None = None
    calls: dict[str, RegionCalls] = {}
    """By region."""
    speed: Speed | None = None
    """In wall time a step. Its start is the best PyTorch setting."""
    setting: str | None = None
    """The PyTorch setting under which the step has that time."""
    peak_bytes: int | None = None
    peer_peak_bytes: int | None = None
    unchecked: list[str] = []

    def objection(self, region: str) -> str | None:
        """Why the change that put in this region's winner is not to be kept, if it is not."""
        if self.failure:
            return f"the step fails with it: {self.failure.message}"
        if self.correct:
            calls = self.calls.get(region, RegionCalls())
            if not calls.winner:
                return f"its winner never ran in the step, and {calls.original} calls fell back"
            if calls.timed == 0:
                return f"its winner never ran under the timed setting, {self.setting}"
        if self.speed is None:
            return "the step has no time with it"
        rivals = ("the best PyTorch setting", self.speed), ("without it", self.speed.gain)
        for rival, ratio in rivals:
            if ratio.standing != "faster":
                word = "slower" if ratio.standing == "slower" else "no faster"
                basis = self.speed.basis
                return f"the step is {word} than {rival}: {ratio.speedup:.3f}x, {basis}"
        return None
