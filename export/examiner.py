"""The line to the export's worker, which runs all that needs torch."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Self, TypeVar

from pydantic import TypeAdapter, ValidationError

from flopsmith.export.facts import Autograd, Facts, Finding, NoModule
from flopsmith.export.outcome import INTERPRETER, Machine
from flopsmith.export.retest import places_of, samples_of
from flopsmith.judge.referees import DEFAULT_TARGET
from flopsmith.profiler.cards import card_for_target
from flopsmith.protocol.codec import Message
from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.sandbox.interface import Sandbox, WorkerLost

_OWN_SECONDS = 240.0
_Answer = TypeVar("_Answer")


class Examiner:
    def __init__(
        self, sandbox: Sandbox, files: Mapping[str, str], target: str, seconds: float
    ) -> None:
        """With no GPU, code that asks is told that it has a card for `target`."""
        self._seconds, self._was_miscompiled = seconds, False
        self._worker = sandbox.start("flopsmith.worker.export.serve")
        try:
            found = self._request({"do": "machine"})["answer"]
        except BaseException:
            self._worker.stop()
            raise
        self.on_gpu = found["card"] is not None
        self._card = _card_for(target)
        self._stage = {"files": files, "absent_card": None if self.on_gpu else self._card}
        self.machine = Machine(
            device=found["card"] or INTERPRETER,
            torch=found["torch"].partition("+")[0],
            triton=found["triton"].partition("+")[0],
            shapes=("CHECK", "BENCH") if self.on_gpu else ("CHECK",),
            by=["export"],
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.stop()

    def probe(self, start: str, winner: str) -> Facts:
        """Raises `NoModule` if they cannot be run here."""
        job = {"start": start, "winner": winner, "stores": self._stores(start)}
        return self._ask(Facts, "probe", "its calls fail here", **job)

    def verify(self, source: str, facts: Facts, is_traceable: bool) -> list[Finding]:
        """Raises `NoModule` if the module gives a wrong number."""
        places = [each for each in places_of(facts) if each[0] in self.machine.shapes]
        job = {"source": source, "places": places, "samples": samples_of(facts)}
        findings = self._ask(list[Finding], "verify", "it fails as an op", **job)
        self._refuse_wrong_numbers(findings, is_traceable)
        if self.on_gpu:
            return findings
        try:
            return findings + self._ask(
                list[Finding], "trace", "it cannot be loaded", source=source
            )
        except NoModule as error:
            return [*findings, Finding(check="trace", problem=str(error))]

    def autograd(self, start: str, winner: str) -> Autograd:
        """Raises `NoModule` if they cannot be run here."""
        return self._ask(Autograd, "autograd", "its calls fail here", start=start, winner=winner)

    def rehearse(
        self, start: str, winner: str, patched: str, gradients: Mapping[str, str], serves: bool
    ) -> list[Finding]:
        """Checks the patched file against the original, up to the first check that it fails."""
        job = {"start": start, "winner": winner, "patched": patched, "gradients": dict(gradients)}
        try:
            return self._ask(list[Finding], "rehearse", "it cannot be run", serves=serves, **job)
        except NoModule as error:
            return [Finding(check="values", problem=str(error))]

    def _refuse_wrong_numbers(self, findings: list[Finding], is_traceable: bool) -> None:
        """A `triton_op` that compiles wrongly gets one more round, as a `custom_op`."""
        may_try_again = self.on_gpu and is_traceable
        failed = [each for each in findings if each.problem]
        fatal = [each for each in failed if each.is_wrong or each.check == "values"]
        if self._was_miscompiled:  # Unless these pass, the first round's op might be kept.
            fatal += [each for each in failed if each.check in ("opcheck", "compiles")]
        elif may_try_again and fatal and all(each.check == "compiles" for each in fatal):
            self._was_miscompiled = True
            return
        if fatal:
            check = {"compiles": "compiled form", "cuda_graph": "CUDA graph"}.get(
                fatal[0].check, fatal[0].check
            )
            raise NoModule(f"as an op it fails the check of its {check}: {fatal[0].problem}")

    def _stores(self, start: str) -> list[list[int]]:
        on_paper = self._stage | {"absent_card": self._card}
        try:
            job = {"start": start, "card": self._card, "stage": on_paper}
            return self._ask(list[list[int]], "stores", "it cannot be compiled", **job)
        except NoModule:  # The real calls still show what they change.
            return []

    def _ask(self, kind: type[_Answer], do: str, failure: str, **arguments: Any) -> _Answer:
        reply = self._request(
            {"do": do, "seconds": self._seconds, "stage": self._stage, **arguments}
        )
        try:
            return TypeAdapter(kind).validate_python(reply["answer"])
        except (KeyError, ValidationError):
            raise NoModule(
                f"{failure}: {reply.get('failed', 'its reply makes no sense')}"
            ) from None

    def _request(self, request: Message) -> Message:
        remedy = "Run `flopsmith doctor` to find the cause."
        try:
            reply = self._worker.ask(request, _OWN_SECONDS + self._seconds)
        except WorkerLost as error:
            raise EnvironmentFault(f"{error}\n{remedy}") from error
        if "fault" in reply:
            raise EnvironmentFault(f"{reply['fault']}. {remedy}")
        return reply


def _card_for(target: str) -> Message:
    try:
        return asdict(card_for_target(target))
    except UsageError:  # The run had a card that is not in the table.
        return asdict(card_for_target("sm_90" if "sm_" in target else DEFAULT_TARGET))
