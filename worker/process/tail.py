"""The end of what a process printed."""

_KEPT_BYTES = 8192


class Tail:
    def __init__(self) -> None:
        self.total_bytes = 0
        self._kept = b""

    def add(self, chunk: bytes) -> None:
        self.total_bytes += len(chunk)
        self._kept = (self._kept + chunk)[-_KEPT_BYTES:]

    def text(self) -> str:
        return self._kept.decode(errors="replace")
