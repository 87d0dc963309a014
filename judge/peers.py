"""`torch.compile` as a peer: compiled while a run goes on, and kept for its winner's last check.

The compiles have a referee of their own, which judges no attempt. So no verdict waits for them, and
the winner meets them there in fresh processes.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from flopsmith.judge.referees import RefereeClient, Referees
from flopsmith.protocol.errors import Disturbed, FlopsmithError
from flopsmith.protocol.failures import Note
from flopsmith.protocol.measurements import Benchmark
from flopsmith.protocol.referee import CompilePeers, Compiles, Evaluate

_SLICE = CompilePeers(seconds=1.0)
_WAIT_FOR_ALL = "`--torch-compile full` waits for it, also on a resume."


class Peers:
    def __init__(self, referees: Referees, timeout: float) -> None:
        self._referees, self._timeout = referees, timeout
        self._starting, self._is_wanted = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None
        self._referee: RefereeClient | None = None
        self._compiles: Compiles | None = None
        """Set once theirs is the task's only referee."""
        self.benchmarks: list[Benchmark] = []
        """Of the start against those that are ready."""

    def start(self, timing: Evaluate | None) -> None:
        """Returns at once, and does nothing if there is no room. `timing` fills `benchmarks`."""
        with self._starting:
            if self._thread or self._is_wanted.is_set():
                return
            if referee := self._referees.set_aside():
                self._thread = threading.Thread(
                    target=self._compile, args=(referee, timing), daemon=True
                )
                self._thread.start()

    def bring_in(self, patience: float, say: Callable[[str], None], tuned: bool) -> Compiles:
        """Makes theirs the only referee, and waits: for one compile, and `patience` for all."""
        if self._compiles is None:
            began = time.monotonic()
            self._is_wanted.set()
            if self._thread:
                self._thread.join(self._timeout)
            self._referees.restart(keeping=self._referee)
            self._compiles = self._wait(began, patience, say, tuned)
        return self._compiles

    def forget(self) -> None:
        """Their referee is about to end."""
        self._is_wanted.set()
        self._compiles = self._referee = None

    def _compile(self, referee: RefereeClient, timing: Evaluate | None) -> None:
        timed = 0
        try:
            while not self._is_wanted.is_set():
                compiles = referee.ask(_SLICE, self._timeout)
                # When the first is ready, and again when all are.
                is_news = len(compiles.ready) > timed and not (timed and compiles.pending)
                if timing and is_news and not self._is_wanted.is_set():
                    timed = len(compiles.ready)
                    self.benchmarks = referee.ask(timing, 4 * self._timeout).benchmarks
                if not compiles.pending:
                    break
            self._referee = referee
        except (FlopsmithError, Disturbed) as error:
            logging.getLogger(__name__).info("torch.compile is put off to the end: %s", error)
            self._referees.remove(referee)

    def _wait(
        self, began: float, patience: float, say: Callable[[str], None], tuned: bool
    ) -> Compiles:
        with suppress(Disturbed):
            compiles = self._referees.ask(CompilePeers(0, tuned), self._timeout)
            if compiles.pending:
                say("waiting for torch.compile" + ", with all its tuning" * (patience == math.inf))
            while compiles.pending:
                limit = patience if compiles.ready else max(patience, self._timeout)
                if time.monotonic() > began + limit:
                    break
                compiles = self._referees.ask(_SLICE, self._timeout)
            return compiles
        return Compiles(failures={"default": "it took the judge's processes down"})


def shortfall(compiles: Compiles, was_timed: bool) -> Note | None:
    """What a verdict must say if it was not timed against every setting."""
    lacking = dict.fromkeys(compiles.pending, "it had not finished when the run ended")
    lacking = {
        setting: why
        for setting, why in (compiles.failures | lacking).items()
        if setting not in compiles.ready
    }
    remedy = f" {_WAIT_FOR_ALL}" * bool(compiles.pending)
    if not was_timed:
        why = "it failed, or filled the GPU's memory, in the benchmark"
        why = why if compiles.ready else next(iter(lacking.values()))
        text = f"torch.compile was not timed, and may be faster: {why.rstrip('.')}.{remedy}"
        return Note("no_compiled_peer", text)
    for setting, why in lacking.items():
        text = f"torch.compile ({setting}) was not timed, and may be faster: {why.rstrip('.')}."
        return Note("compiled_peer", text + remedy)
    return None
