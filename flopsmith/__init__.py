"""Agents that make a Triton kernel faster, and a judge that proves it.

Importing this is quick: everything loads on first use, and torch never does.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from flopsmith.worker.errors import EnvironmentFault, FlopsmithError, UsageError

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel

    from flopsmith.graph.wiring import Graph

__all__ = ["EnvironmentFault", "FlopsmithError", "UsageError", "build_graph", "check", "optimize"]


def build_graph(model: "str | BaseChatModel | None" = None, **settings: Any) -> "Graph":
    """A compiled graph from `{"task": name_or_path}` to `{"result": {...}}`.

    `settings` are the flags of `flopsmith run`, by name: `rounds=2, tune=False, out="runs/a"`.
    """
    from flopsmith.graph.embedded import embedded

    return embedded({"model": model, **settings})


def optimize(
    task: str | Path, model: "str | BaseChatModel | None" = None, **settings: Any
) -> dict[str, Any]:
    """A whole run. Returns what it writes to `result.json`."""
    from flopsmith.graph.driver import begin, drive

    return drive(*begin(task, {"model": model, **settings})).model_dump(mode="json")


def check(task: str | Path, kernel: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    """The verdict on `kernel` (a path, or source of several lines), or on the task's own kernel.

    `settings` are `example`, `shape`, `target`, `sandbox`, `python` and `timeout`.
    """
    from flopsmith.graph.single import Subject

    with Subject(task, kernel, settings) as subject:
        return subject.verdict().model_dump(mode="json")
