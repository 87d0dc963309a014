"""The ways in which a verdict ends early."""

from typing import Literal

from flopsmith.worker.wire import Message

Kind = Literal["syntax", "compile", "runtime", "timeout", "mismatch", "rule"]

MAX_MESSAGE_CHARS = 3000


class Refused(Exception):
    """The kernel is at fault."""

    def __init__(self, kind: Kind, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.kind: Kind = kind
        self.message = message[:MAX_MESSAGE_CHARS]
        self.line = line

    def during(self, circumstances: str) -> "Refused":
        return type(self)(self.kind, f"{self.message.rstrip('.')}. {circumstances}.", self.line)

    def as_message(self) -> Message:
        return {"kind": self.kind, "message": self.message, "line": self.line}


class NotRunnable(Refused):
    """With no GPU: Triton's interpreter failed, or the code is native.

    That is the kernel's fault only if it does not compile either.
    """


class NotBuildable(Refused):
    """Native code needs a compiler or a header that the runner did not find."""
