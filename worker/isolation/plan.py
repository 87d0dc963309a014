"""What the orchestrator asks of the launcher."""

import enum
from dataclasses import dataclass


class Namespaces(enum.IntEnum):
    """How much of the machine is replaced. Each level includes those below it."""

    NONE = 0
    NETWORK = 1
    FILES = 2
    PROCESSES = 3


@dataclass(frozen=True)
class Plan:
    module: str
    tree: str
    """The folder to delete at the end. It holds `code`, `scratch` and `root`."""
    namespaces: int
    landlock: bool
    hidden: list[str]
    personal: list[str]
