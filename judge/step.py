"""The verdict on a whole step: is it right with the winners in, did they run, and is it faster."""

import statistics

from pydantic import BaseModel

from flopsmith.judge.model import AppJudge
from flopsmith.judge.verdict import Ratio, Speed, interval_of
from flopsmith.protocol.failures import Failure
from flopsmith.protocol.measurements import BEST, CANDIDATE, START
from flopsmith.protocol.model import SETTING_SECONDS, Setting
from flopsmith.protocol.objective import Interval, step_speedup
from flopsmith.protocol.step import JudgeStep, RegionCalls, StepAccuracy, StepEstimate, StepTime

_PHASES = 8
"""Of a verdict, one after the other, each within the time limit."""
_NO_GPU = (
    "With no GPU, the step's time is an estimate, and neither the compiled step nor a CUDA graph "
    "was run."
)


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
            return ". ".join(["the step has no time with it", *self.unchecked[-1:]])
        rivals = ("the best PyTorch setting", self.speed), ("without it", self.speed.gain)
        for rival, ratio in rivals:
            if ratio.standing != "faster":
                word = "slower" if ratio.standing == "slower" else "no faster"
                span = "" if ratio.low is None else f" ({ratio.low:.3f} to {ratio.high:.3f})"
                figure = f"{ratio.speedup:.3f}x{span}, {self.speed.basis}"
                return f"the step is {word} than {rival}: {figure}"
        return None


class StepJudge:
    """Judges modules that apply winners to one app, against its best PyTorch setting."""

    def __init__(self, judge: AppJudge, setting: Setting, seconds: float = SETTING_SECONDS) -> None:
        """`seconds` is a setting's time to compile. The peer lives as long as `judge`."""
        self._judge, self._setting = judge, setting
        self.is_timed = judge.has_gpu
        # A compile that only just made it in the scan now shares the host with others.
        self._seconds = 2 * seconds if judge.has_gpu else seconds
        self._speeds: dict[str, Speed | None] = {}

    def check(
        self, module: str, best: str | None = None, estimate: StepEstimate | None = None
    ) -> StepVerdict:
        """`best` is the module to beat, if there is one yet."""
        judge, best = self._judge, None if best == module else best
        limits = self.is_timed, estimate.peak_bytes if estimate else 0, self._seconds
        request = JudgeStep(judge.setup, self._setting, module, best, *limits)
        found = judge.ask(request, _PHASES * self._seconds)
        verdict = StepVerdict(
            correct=found.correct,
            failure=found.failure,
            accuracy=found.accuracy,
            calls=found.calls,
            unchecked=found.unchecked,
        )
        if found.times:
            mine, peer = found.times[CANDIDATE], found.times[START]
            verdict.speed = self._measured(found.times, best, estimate)
            verdict.setting = str(mine.setting)
            verdict.peak_bytes, verdict.peer_peak_bytes = mine.peak_bytes, peer.peak_bytes
        elif not (self.is_timed or found.failure):
            verdict.speed = _estimated(estimate) if estimate else None
            verdict.setting = str(self._setting)
            verdict.unchecked.append(_NO_GPU)
        self._speeds[module] = verdict.speed
        return verdict

    def _measured(
        self, times: dict[str, StepTime], best: str | None, estimate: StepEstimate | None
    ) -> Speed:
        def over(rival: StepTime) -> Interval:
            is_host_bound = mine.is_host_bound or rival.is_host_bound
            return step_speedup(mine.turns_us, rival.turns_us, is_host_bound)

        mine = times[CANDIDATE]
        own, over_best = over(times[START]), over(times[BEST]) if BEST in times else None
        if best and over_best is None:  # The GPU does not hold three models, so the peer links two.
            if best not in self._speeds:
                self.check(best, None, estimate)
            theirs = self._speeds[best]
            if other := theirs and interval_of(theirs):
                parts = own.median / other.median, own.low / other.high, own.high / other.low
                over_best = Interval(*parts)
        return Speed(
            basis="measured",
            speedup=own.median,
            low=own.low,
            high=own.high,
            time_us=statistics.median(mine.turns_us),
            start_us=statistics.median(times[START].turns_us),
            over_best=over_best and Ratio.of(over_best),
        )


def _estimated(estimate: StepEstimate) -> Speed:
    return Speed(
        basis="estimated",
        speedup=estimate.peer_us / estimate.time_us,
        time_us=estimate.time_us,
        start_us=estimate.peer_us,
        over_best=Ratio(speedup=estimate.best_us / estimate.time_us) if estimate.best_us else None,
    )
