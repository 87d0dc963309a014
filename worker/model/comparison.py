"""The referee's verdict on a whole step. It keeps the references and the peer between verdicts."""

import secrets
from dataclasses import replace

import torch

from flopsmith.protocol.errors import EnvironmentFault, UsageError, is_out_of_memory
from flopsmith.protocol.failures import Refused
from flopsmith.protocol.measurements import BEST, CANDIDATE, START
from flopsmith.protocol.model import Setting
from flopsmith.protocol.step import (
    JudgeStep,
    RunSteps,
    StepEvaluation,
    StepTime,
    Way,
)
from flopsmith.worker.model.accuracy import References, Sketched
from flopsmith.worker.model.host import FREE_SHARE, AppHost
from flopsmith.worker.model.settings import WARM_STEPS
from flopsmith.worker.model.sides import Side

_STEPS, _STEPS_WITH_STATE = WARM_STEPS + 2, 24
_INTERPRETED_STEPS, _INTERPRETED_STEPS_WITH_STATE, _INTERPRETED_SECONDS = 3, 8, 20.0
_TURNS, _PILOT_TURNS, _TURN_SECONDS, _MOST_STEPS_A_TURN = 10, 2, 0.05, 24
_SHORT_TURNS = 30
"""Where turns are cheap. Two disturbed ones among ten would hide a gain of a quarter."""
_HOST_BOUND_FROM = 0.9
_PROCESS_BYTES, _MEMORY_MARGIN = 2**30, 1.25
_ROOM_FOR_A_PAIR, _ROOM_FOR_ALL, _ROOM_FOR_THE_REFERENCE = 2, 4, 2
"""In models' worth of memory. All are the peer, the best and two of ours."""
_EAGER, _CAPTURED = Setting(), Setting("eager", "captured")


class _Unaffordable(Exception):
    """With no GPU, why the step cannot be run."""


class _RanOut(Exception):
    """The app does not last for as many steps as its timing took, as when its data ends."""


class Comparison:
    """Of one app under one setting. All its verdicts use the same secret inputs."""

    def __init__(self, host: AppHost, request: JudgeStep) -> None:
        self._host, self.setting = host, request.setting
        self._seconds, self._is_timed = request.seconds, request.timed
        self._plan = RunSteps(
            host.setup.app.entry, secrets.randbits(31), "original", _STEPS, _STEPS_WITH_STATE
        )
        if not request.timed:
            self._plan = replace(
                self._plan,
                steps=_INTERPRETED_STEPS,
                steps_with_state=_INTERPRETED_STEPS_WITH_STATE,
                seconds=_INTERPRETED_SECONDS,
            )
        self._references: References | None = None
        self._lack: str | None = None
        self._notes: list[str] = []
        self._model_bytes = _MEMORY_MARGIN * request.peak_bytes + _PROCESS_BYTES
        self._room, self._is_frugal = self._rooms()[0], False
        self._kept: dict[str | None, Side] = {}
        """By their modules, the processes that were timed last. The peer has none."""
        self._started: list[Side] = []

    def judge(self, module: str, best: str | None) -> StepEvaluation:
        self._release(but=(None, best) if best != module else (None,))
        try:
            with self._host.lease.held("shared"):
                return self._evaluate(module, best)
        except _RanOut:
            self._is_frugal = True
            self.close()
            return self.judge(module, best)
        except _Unaffordable as reason:
            return StepEvaluation(None, unchecked=[f"The whole step was not run: {reason}."])
        except (Refused, UsageError) as error:
            if is_out_of_memory(error) and self._room > _ROOM_FOR_A_PAIR and self._is_timed:
                self._room = _ROOM_FOR_A_PAIR  # Prepared weights and other jobs take some too.
                self.close()
                return self.judge(module, best)
            if is_out_of_memory(error):
                self.close()
                self._require_room(_ROOM_FOR_ALL)
            if isinstance(error, Refused):
                return StepEvaluation(False, error.failure)
            self.close()
            raise
        except BaseException:
            self.close()
            raise
        finally:
            keeps = self._room >= _ROOM_FOR_ALL and not self._is_frugal
            self._release(but=tuple(self._kept) if keeps else ())

    def close(self) -> None:
        self._release(but=())

    def _release(self, but: tuple[str | None, ...]) -> None:
        self._kept = {module: side for module, side in self._kept.items() if module in but}
        for side in [side for side in self._started if side not in self._kept.values()]:
            self._started.remove(side)
            side.stop()

    def _rooms(self) -> tuple[int, int]:
        """How many models the GPU holds now, and how many with no other job on it."""
        if not self._host.setup.on_gpu:
            return 2 * _ROOM_FOR_ALL, 2 * _ROOM_FOR_ALL
        free, whole = torch.cuda.mem_get_info()
        return int(free / self._model_bytes), int(max(free, FREE_SHARE * whole) / self._model_bytes)

    def _require_room(self, models: int) -> int:
        """As many of these as the GPU can hold. Raises if other jobs have taken that room."""
        free, whole = self._rooms()
        if free < (room := min(whole, models)):
            raise EnvironmentFault(
                f"The GPU has too little free memory: the step needs about "
                f"{room * self._model_bytes / 1e9:.0f} GB. Resume when its other jobs have ended."
            )
        return room

    def _evaluate(self, module: str, best: str | None) -> StepEvaluation:
        if self._lack:
            raise _Unaffordable(self._lack)
        needed = _ROOM_FOR_ALL + _ROOM_FOR_THE_REFERENCE + (1 if best else -1)
        if self._references is None and not (self._is_timed and self._room >= needed):
            self._finish_references(*self._begin_references(self._side("original")))
        if self._is_timed and self._room >= _ROOM_FOR_ALL:
            return self._side_by_side(module, best)
        watched = self._side("watched", module=module)
        evaluation = self._checked(self._watched_steps(watched))
        watched.stop()
        if not self._is_timed:
            return evaluation
        if self._room < _ROOM_FOR_A_PAIR:
            self._room = self._require_room(_ROOM_FOR_A_PAIR)
        if self._room < _ROOM_FOR_A_PAIR:
            note = "The step was not timed: the GPU does not hold the model twice."
            return replace(evaluation, unchecked=[*evaluation.unchecked, note])
        self._peer()
        mine = [self._side("plain", self.setting, module)]
        theirs = self._sides_of_the_best(best) if self._room > _ROOM_FOR_A_PAIR else []
        return self._timed(evaluation, mine, theirs)

    def _side_by_side(self, module: str, best: str | None) -> StepEvaluation:
        """All processes start at once, the slowest first, and compile while the checks run."""
        mine = [self._side("plain", self.setting, module)]
        first = None if self._references else self._side("original")
        watched = self._side("watched", module=module)
        self._peer().go_on()
        theirs = self._sides_of_the_best(best)
        unfinished = self._begin_references(first) if first else None
        try:
            sketched = watched.sketched()
            if watched.request.choices != self._plan.choices:  # They were not yet known.
                sketched = watched.begin(self._steps("watched", module=module)).sketched()
            if self._offers_capture:
                mine.append(watched.begin(self._steps("plain", _CAPTURED, module)))
            else:
                watched.stop()
        finally:
            if unfinished:
                self._finish_references(*unfinished)
        return self._timed(self._checked(sketched), mine, theirs)

    # ---- Accuracy ----

    def _begin_references(self, side: Side) -> tuple[Side, Sketched]:
        """Waits for the original, which settles the steps and the tokens for all others."""
        try:
            original = side.sketched()
        except Refused as refusal:
            if self._is_timed:
                raise self._fault_of_the_app(refusal) from refusal
            self._lack = f"on the CPU, with no winner in it, {refusal.message}"
            raise _Unaffordable(self._lack) from refusal
        found = original.trajectory
        if not any(found.steps):
            raise UsageError("step() must return tensors or leave gradients, to be checked by.")
        self._plan = self._plan.following(found)
        return side.begin(self._steps("wide")), original

    def _finish_references(self, side: Side, original: Sketched) -> None:
        def rerun(way: Way) -> Sketched:
            try:
                return side.begin(self._steps(way)).sketched()
            except Refused as refusal:
                raise self._fault_of_the_app(refusal) from refusal

        try:
            references, lack = References(original, side.sketched(), None), None
        except Refused as refusal:
            side.stop()
            side = Side(self._host, _EAGER, self._seconds, trusted=False)
            self._started.append(side)
            references = References(original, None, None)
            lack = f"it does not run in a wider dtype: {refusal.message[:300]}"
        error, alone = references.weakness(original), References(original, None, None)
        if error and not alone.weakness(rerun("watched")):
            references, error, lack = alone, None, "it draws other random numbers in a wider dtype"
        if original.trajectory.has_top_k:
            references = replace(references, ties=rerun("ties"))
        side.stop()
        self._references = references
        if lack:
            self._notes.append(f"The step was held to the original's results, because {lack}.")
        if error:
            self._notes.append(
                f"The check of the whole step is weak: the original itself is {error:.0%} from "
                "the reference, because build() or step() does not repeat."
            )

    def _watched_steps(self, watched: Side) -> Sketched:
        try:
            return watched.sketched()
        except Refused as refusal:
            is_too_much = refusal.code in ("timeout", "not_runnable") or "of memory" in str(refusal)
            if is_too_much and not self._is_timed:
                raise _Unaffordable(f"in Triton's interpreter, {refusal.message}") from refusal
            raise

    def _checked(self, sketched: Sketched) -> StepEvaluation:
        assert self._references
        accuracy, calls = self._references.judge(sketched), sketched.trajectory.calls.items()
        if self._is_timed and len(sketched.steps) < self._plan.steps:
            raise Refused("mismatch", "its first step changes no state, and the original's does")
        return StepEvaluation(
            True,
            accuracy=accuracy,
            calls={name: replace(count, timed=None) for name, count in calls},
            unchecked=list(self._notes),
        )

    def _is_sound(self, side: Side, notes: list[str], has_other: bool) -> bool:
        """Whether it is right as it will be timed. Raises `Refused` where it has to be."""
        assert self._references
        setting, peer = side.request.setting, self._peers_steps()
        try:
            sketched = side.sketched()
            steps = self._references.judge(sketched, peer).steps
        except Refused as refusal:
            is_optional = setting != self.setting  # The app itself may be unfit for that one.
            if not (is_optional or (refusal.code == "timeout" and has_other)):
                raise refusal.during(f"That was under the setting {setting}") from refusal
            notes.append(f"It was not timed under {setting}: {refusal.message[:300]}")
            return False
        if steps < _STEPS:
            if setting != self.setting:
                return False
            notes.append(f"Under {setting} it chose other tokens, so only {steps} steps compare.")
        elif self._references.weakness(peer):
            notes.append(f"Under {setting} the check is weak: PyTorch's own results differ there.")
        return True

    # ---- Time ----

    def _timed(
        self, evaluation: StepEvaluation, mine: list[Side], theirs: list[Side]
    ) -> StepEvaluation:
        notes, options = list(evaluation.unchecked), {START: [self._peer()]}
        options[CANDIDATE] = [side for side in mine if self._is_sound(side, notes, len(mine) > 1)]
        if not options[CANDIDATE]:
            raise Refused("timeout", " ".join(notes[-len(mine) :]))
        options[CANDIDATE] = [*filter(_runs_all, options[CANDIDATE])] or options[CANDIDATE]
        options[BEST] = [side for side in theirs if self._is_still_sound(side)]
        options = {name: sides for name, sides in options.items() if sides}
        with self._host.lease.held("alone"):
            everyone = [side for sides in options.values() for side in sides]
            steps = 1 if self._is_frugal else self._steps_a_turn(everyone)
            # The faster setting is chosen on turns of its own, or luck would enter the result.
            pilot = self._turns(everyone, steps, _PILOT_TURNS * (len(everyone) > len(options)))
            chosen = {
                name: min(sides, key=lambda side: sum(pilot[side].turns_us))
                for name, sides in options.items()
            }
            times = self._turns(list(chosen.values()), steps, _SHORT_TURNS if steps > 1 else _TURNS)
        self._kept |= {side.request.module: side for side in chosen.values()}
        timed = chosen[CANDIDATE].sketched().trajectory.calls
        calls = {
            name: replace(count, timed=timed[name].timed if name in timed else 0)
            for name, count in evaluation.calls.items()
        }
        named = {name: times[side] for name, side in chosen.items()}
        return replace(evaluation, calls=calls, times=named, unchecked=list(dict.fromkeys(notes)))

    def _is_still_sound(self, side: Side) -> bool:
        try:
            return self._is_sound(side, [], has_other=True)
        except Refused:
            return False

    def _steps_a_turn(self, sides: list[Side]) -> int:
        fastest = min(self._turn(side, 1)[0] for side in sides)
        return min(round(_TURN_SECONDS / fastest) + 1, _MOST_STEPS_A_TURN)

    def _turns(self, sides: list[Side], steps: int, turns: int) -> dict[Side, StepTime]:
        """All make equally many steps, in an order that is reversed from turn to turn."""
        results: dict[Side, list[tuple[float, float]]] = {side: [] for side in sides}
        message_seconds = min(self._turn(self._peer(), 0)[0] for _ in range(3)) if turns else 0
        for turn in range(turns):
            for side in sides[:: -1 if turn % 2 else 1]:
                results[side].append(self._turn(side, steps))
            self._host.lease.between_turns()
        return {
            side: StepTime(
                setting := side.request.setting,
                [1e6 * max(took - message_seconds, took / 2) / steps for took, _ in found],
                not setting.uses_graphs and 2 * sum(s > _HOST_BOUND_FROM for _, s in found) > turns,
                side.sketched().trajectory.peak_bytes,
            )
            for side, found in results.items()
        }

    def _turn(self, side: Side, steps: int) -> tuple[float, float]:
        try:
            return side.turn(steps)
        except Refused as refusal:
            if side.request.module is None:
                raise self._fault_of_the_app(refusal) if self._is_frugal else _RanOut from refusal
            self._turn(self._peer(), steps)  # It has made as many steps, and may fail next.
            self._kept.pop(side.request.module, None)
            raise refusal.during("That was while it was timed") from refusal

    # ---- Processes ----

    @property
    def _offers_capture(self) -> bool:
        """With fewer launches, eager code in a CUDA graph may beat the compiler, or now fit one."""
        return self._host.setup.on_gpu and self.setting != _CAPTURED

    def _peer(self) -> Side:
        if None not in self._kept:
            self._kept[None] = self._side("plain", self.setting)
        return self._kept[None]

    def _peers_steps(self) -> Sketched:
        try:
            return self._peer().sketched()
        except Refused as refusal:
            raise self._fault_of_the_app(refusal.during(f"It ran as {self.setting}")) from refusal

    def _sides_of_the_best(self, best: str | None) -> list[Side]:
        if best is None or best in self._kept:
            return [self._kept[best]] if best else []
        captures = self._offers_capture and self._room > _ROOM_FOR_ALL
        return [self._side("plain", one, best) for one in [self.setting, *[_CAPTURED] * captures]]

    def _steps(self, way: Way, setting: Setting = _EAGER, module: str | None = None) -> RunSteps:
        choices, setting = ([], setting) if way == "plain" else (self._plan.choices, self.setting)
        return replace(self._plan, way=way, setting=setting, module=module, choices=choices)

    def _side(self, way: Way, setting: Setting = _EAGER, module: str | None = None) -> Side:
        # Only the peer writes to the caches that are kept.
        side = Side(self._host, setting, self._seconds, trusted=way == "plain" and not module)
        self._started.append(side)
        return side.begin(self._steps(way, setting, module))

    def _fault_of_the_app(self, refusal: Refused) -> UsageError:
        return UsageError(
            f"{self._host.setup.app.name} fails with no winner in it, on slightly varied weights: "
            f"{refusal.message}\nIt has to last for 50 steps on what one build() returns."
        )


def _runs_all(side: Side) -> bool:
    return all(calls.timed for calls in side.sketched().trajectory.calls.values())


_comparisons: list[Comparison] = []
"""At most one. A referee serves one app."""


def judge_step(request: JudgeStep, host: AppHost) -> StepEvaluation:
    if _comparisons and _comparisons[0].setting != request.setting:
        _comparisons.pop().close()
    if not _comparisons:
        _comparisons.append(Comparison(host, request))
    return _comparisons[0].judge(request.module, request.best)
