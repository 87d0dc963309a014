"""The referee's handle on a runner. Nothing that comes back from one is trusted."""

import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from torch import Tensor

from flopsmith.worker.arena import Arena
from flopsmith.worker.errors import EnvironmentFault
from flopsmith.worker.process.spawner import Spawner
from flopsmith.worker.project import write_files
from flopsmith.worker.refusal import Kind, NotBuildable, NotRunnable, Refused
from flopsmith.worker.tensors import Arguments
from flopsmith.worker.wire import ChannelClosed, Message

_PREPARE_SECONDS = 180
_COMPILER_LINES = 6
_CATEGORIES = {each.__name__: each for each in (NotBuildable, NotRunnable)}


@dataclass(frozen=True)
class Stage:
    """What all runners of a task have in common."""

    spawner: Spawner
    device: str
    card: Message
    tf32: bool
    sealed: bool = True
    """False for PyTorch's own compiler, which replaces functions as no kernel may."""
    timed: bool = True
    """False spares a runner the start of the GPU's tracer."""
    files: dict[str, str] = field(default_factory=dict)
    """For each runner's folder."""

    def new_folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="runner-", dir=Path.cwd())).resolve()
        write_files(folder, self.files)
        return folder


class Remote:
    """`seconds` is all the time that the referee will ever wait for this runner's kernel."""

    def __init__(self, stage: Stage, folder: Path, seconds: float) -> None:
        self.folder = folder
        self.alive = True
        self._stage = stage
        self._child = stage.spawner.spawn(folder)
        self._arena = Arena(self._child.arena_fd)
        self._stays_awake = False
        self._staged: dict[str, Arguments] = {}
        self.allow(seconds)
        self._child.channel.send({"device": stage.device, "card": stage.card, "tf32": stage.tf32})

    def __enter__(self) -> "Remote":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def allow(self, seconds: float) -> None:
        self._limit = self._left = seconds

    def extend(self, seconds: float) -> None:
        """For work of the judge's own, which the kernel is not to pay for."""
        self._left += seconds

    def prepare(self) -> None:
        limit = self._limit
        self.allow(_PREPARE_SECONDS)
        try:
            self.ask("prepare", sealed=self._stage.sealed, timed=self._stage.timed)
        except Refused as refusal:
            raise EnvironmentFault(
                f"A runner could not start, before any kernel was loaded: {refusal.message}\n"
                "Run `flopsmith doctor` to check the GPU and the sandbox."
            ) from refusal
        self.allow(limit)

    def ask(self, do: str, **arguments: Any) -> Any:
        began = time.monotonic()
        try:
            if not self._stays_awake:
                self._child.thaw()
            self._child.channel.send({"do": do, **arguments}, timeout=max(self._left, 0.01))
            reply = self._child.channel.receive(timeout=max(self._left, 0.01))
            if not self._stays_awake:
                self._child.freeze()  # Between requests it must not be able to slow a rival down.
        except TimeoutError:
            self.stop()
            raise Refused("timeout", f"it did not finish within {self._limit:g} s") from None
        except ChannelClosed:
            cause = f"its process {self._child.cause_of_death()}{self._compiler_output()}"
            self.stop()
            raise Refused("runtime", cause) from None
        finally:
            self._left -= time.monotonic() - began
        if "answer" not in reply:
            raise self._refusal(reply)
        return reply["answer"]

    @contextmanager
    def awake(self) -> Iterator[None]:
        """For several requests in a row, while no rival is timed."""
        self._child.thaw()
        self._stays_awake = True
        try:
            yield
        finally:
            self._stays_awake = False
            self._child.freeze()

    def stage(self, key: str, arguments: Arguments) -> None:
        if self._staged.get(key) is not arguments:
            self.ask("stage", key=key, arguments=self._arena.write(arguments))
            self._staged[key] = arguments

    def read(self, description: Any, device: str | None = None) -> list[Tensor]:
        with well_formed():
            tensors = list(self._arena.read(description, device or self._stage.device))
            if not all(isinstance(each, Tensor) for each in tensors):
                raise TypeError("not tensors")
        return tensors

    def is_sound(self) -> bool:
        try:
            return self.alive and self.ask("use_device") is None
        except Refused:
            return False

    def stop(self) -> None:
        self.alive = False
        self._child.stop()

    def _refusal(self, reply: Message) -> Refused:
        with well_formed():
            kind, message, line = (reply["refused"][key] for key in ("kind", "message", "line"))
            if kind not in get_args(Kind) or not isinstance(line, int | None):
                raise ValueError("no such refusal")
            if "PassManager::run failed" in message:
                message += self._compiler_output()
        category = _CATEGORIES.get(str(reply.get("category")), Refused)
        return category(kind, str(message), line)

    def _compiler_output(self) -> str:
        """When Triton's compiler fails or crashes, the cause is only on stderr."""
        lines = re.findall(r"^.*(?:error: |LLVM ERROR|Assertion ).*$", self._child.output(), re.M)
        return "".join(f"\n{line[-300:]}" for line in lines[:_COMPILER_LINES])


@contextmanager
def well_formed() -> Iterator[None]:
    """For code that takes a runner's reply apart."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise Refused("rule", "its process sent a reply that the judge did not write") from error
