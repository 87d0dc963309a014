"""Adds wall time to a verdict's speed: measured with a GPU, and else estimated from launches."""

from collections.abc import Sequence
from typing import TypeVar

from flopsmith.judge.verdict import Ratio, Speed, Wall, WorkloadSpeed, interval_of
from flopsmith.profiler.cost import HOST_LAUNCH_US
from flopsmith.profiler.roofline import Setup
from flopsmith.protocol.failures import Note
from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.measurements import BEST, CANDIDATE, START, Benchmark
from flopsmith.protocol.objective import Interval, overall_wall, wall_speedup, wall_us

_Ratio = TypeVar("_Ratio", bound=Ratio)


def with_measured_wall(speed: Speed, setup: Setup, benchmarks: Sequence[Benchmark]) -> Speed:
    def wall(at: WorkloadSpeed, benchmark: Benchmark, name: str, ratio: Ratio) -> Wall:
        mine, rival = benchmark.contenders[CANDIDATE], benchmark.contenders[name]
        found = wall_speedup(mine, rival, at.time_us, interval_of(ratio))
        times = wall_us(at.time_us, mine), wall_us(at.time_us * ratio.speedup, rival)
        return _wall(setup, found, *times)

    pairs = list(zip(speed.workloads, benchmarks, strict=True))
    over_best = [wall(at, found, BEST, at.over_best) for at, found in pairs if at.over_best]
    return _with(speed, setup, [wall(at, found, START, at) for at, found in pairs], over_best)


def with_estimated_wall(
    speed: Speed, setup: Setup, mine: DryRun, start: DryRun, best: DryRun | None
) -> Speed:
    def walls(rival: DryRun, ratios: Sequence[Ratio]) -> list[Wall]:
        found = []
        for index, (at, ratio) in enumerate(zip(speed.workloads, ratios, strict=False)):
            own = max(at.time_us, HOST_LAUNCH_US * mine.at(index).launch_count)
            other = max(at.time_us * ratio.speedup, HOST_LAUNCH_US * rival.at(index).launch_count)
            found.append(_wall(setup, Interval(*[other / own] * 3), own, other))
        return found

    over_best = (
        walls(best, [at.over_best for at in speed.workloads if at.over_best]) if best else []
    )
    return _with(speed, setup, walls(start, speed.workloads), over_best)


def wall_note(speed: Speed) -> Note | None:
    """Says so where wall time has decided otherwise than device time would."""
    gain = speed.gain
    if not (gain.wall and gain.is_by_wall_time):
        return None
    outcome = "it counts as faster" if gain.standing == "faster" else "it does not count as faster"
    return Note(
        "decided_by_wall_time",
        f"With the host's time for its launches, a call takes {gain.wall.time_us:.1f} us against "
        f"{gain.wall.rival_us:.1f} us ({speed.basis}), so {outcome}, at {gain.speedup:.2f}x in "
        "device time. Under CUDA or HIP graphs only device time counts: give --objective device.",
    )


def _wall(setup: Setup, ratio: Interval, time_us: float, rival_us: float) -> Wall:
    low, high = (ratio.low, ratio.high) if setup.has_gpu else (None, None)
    times = {"time_us": time_us, "rival_us": rival_us}
    return Wall(objective=setup.objective, speedup=ratio.median, low=low, high=high, **times)


def _with(speed: Speed, setup: Setup, over_start: list[Wall], over_best: list[Wall]) -> Speed:
    if setup.objective == "device":
        return speed

    def overall(walls: list[Wall]) -> Wall:
        ratio = overall_wall(list(map(interval_of, walls)), setup.weights)
        return _wall(setup, ratio, sum(w.time_us for w in walls), sum(w.rival_us for w in walls))

    workloads = [_walled(at, wall) for at, wall in zip(speed.workloads, over_start, strict=True)]
    for at, wall in zip(workloads, over_best, strict=False):
        at.over_best = at.over_best and _walled(at.over_best, wall)
    best = speed.over_best and _walled(speed.over_best, overall(over_best))
    changed = _walled(speed, overall(over_start))
    return changed.model_copy(update={"workloads": workloads, "over_best": best})


def _walled(ratio: _Ratio, wall: Wall) -> _Ratio:
    return ratio.model_copy(update={"wall": wall})
