"""A kernel under examination, with the runner that holds it."""

import shutil

from flopsmith.worker.referee.remote import Remote, Stage
from flopsmith.worker.refusal import Refused
from flopsmith.worker.triton_api.caches import copy_cache, copy_launchers


class Entrant:
    """Its folder, and so its compiler cache, is its own: no kernel can replace another's code."""

    def __init__(self, stage: Stage, source: str, seconds: float, seed: "Entrant | None") -> None:
        """It inherits the launchers of `seed`, and its kernels too if it is the same program."""
        self.source = source
        self.folder = stage.new_folder()
        self._stage = stage
        self._seconds = seconds
        self._remote: Remote | None = None
        self._loaded = False
        if seed:
            is_same = (seed.source, seed._stage.tf32) == (source, stage.tf32)
            (copy_cache if is_same else copy_launchers)(seed.folder, self.folder)

    def prepare(self) -> Remote:
        """Starts the runner without importing the kernel, which may still be compiling."""
        if self._remote is None or not self._remote.alive:
            self._remote, self._loaded = Remote(self._stage, self.folder, self._seconds), False
            self._remote.prepare()
        return self._remote

    @property
    def remote(self) -> Remote:
        remote = self.prepare()
        if not self._loaded:
            remote.ask("load", source=self.source)
            self._loaded = True
        return remote

    def allow(self, seconds: float) -> None:
        self._seconds = seconds
        if self._remote:
            self._remote.allow(seconds)

    def reset(self) -> None:
        """After an error: an illegal access leaves the process without a usable GPU."""
        if self._remote:
            self._remote.stop()

    def recover(self, refusal: Refused) -> None:
        """Keeps the runner if its kernel only raised an error. On a GPU a new one takes seconds."""
        only_raised = refusal.kind in ("compile", "runtime") and self._loaded
        holds_memory = "out of memory" in refusal.message
        if holds_memory or not (only_raised and self._remote and self._remote.is_sound()):
            self.reset()

    def discard(self) -> None:
        self.reset()
        shutil.rmtree(self.folder, ignore_errors=True)
