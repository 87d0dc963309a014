"""Agents that make a Triton kernel faster, and a judge that proves it.

Importing this is quick: everything loads on first use, and torch never does.
"""

from collections.abc import Sequence
from contextlib import closing
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flopsmith.protocol.errors import EnvironmentFault, FlopsmithError, UsageError
from flopsmith.version import __version__ as __version__

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel

    from flopsmith.graph.model.wiring import ModelGraph
    from flopsmith.graph.wiring import Graph

__all__ = [
    "EnvironmentFault",
    "FlopsmithError",
    "UsageError",
    "accelerate",
    "build_graph",
    "build_model_graph",
    "check",
    "export",
    "optimize",
    "scan",
]

# Python binds a subpackage's name when it first loads it, which would replace the function below.
import_module("flopsmith.export")


def build_graph(model: "str | BaseChatModel | None" = None, **settings: Any) -> "Graph":
    """A compiled graph from `{"task": name_or_path}` to `{"result": {...}}`.

    The input may also hold `example`, `shape`, `mode` and `hint`.
    `settings` are the flags of `flopsmith run`, by name: `rounds=2, tune=False, out="runs/a"`.
    """
    from flopsmith.graph.embedded import embedded

    _require_known(settings)
    return embedded({"model": model, **settings})


def optimize(
    task: str | Path, model: "str | BaseChatModel | None" = None, **settings: Any
) -> dict[str, Any]:
    """A whole run. Returns what it writes to `result.json`."""
    from flopsmith.graph.standalone import begin, drive
    from flopsmith.graph.judges import Judges

    _require_known(settings)
    with closing(Judges()) as judges, begin(task, {"model": model, **settings}, judges) as run:
        return drive(run).model_dump(mode="json")


def accelerate(
    app: str | Path, model: "str | BaseChatModel | None" = None, **settings: Any
) -> dict[str, Any]:
    """Makes a whole model faster. Returns what `flopsmith accelerate --json` prints.

    `settings` are that command's flags, by name. Paths in the answer are relative to `out`.
    """
    from flopsmith.graph.judges import Judges
    from flopsmith.graph.model.context import accelerating
    from flopsmith.graph.model.wiring import drive
    from flopsmith.store.model_folder import ModelFolder
    from flopsmith.store.settings import OF_A_MODEL

    _require_known(settings, OF_A_MODEL)
    folder = ModelFolder.new(settings.get("out"), app, {"model": model, **settings})
    with closing(Judges()) as judges, accelerating(folder, judges) as work:
        return drive(work).model_dump(mode="json")


def build_model_graph(model: "str | BaseChatModel | None" = None, **settings: Any) -> "ModelGraph":
    """`accelerate` as a compiled graph, from `{"app": name_or_path}` to `{"result": {...}}`."""
    from flopsmith.graph.model.wiring import embedded
    from flopsmith.store.settings import OF_A_MODEL

    _require_known(settings, OF_A_MODEL)
    return embedded({"model": model, **settings})


def check(task: str | Path, kernel: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    """The verdict on `kernel` (a path, or source of several lines), or on the task's own kernel.

    `settings` are `example`, `shape`, `mode`, `objective`, `max_memory`, `target`, `sandbox`,
    `python` and `timeout`.
    """
    from flopsmith.graph.judges import Judges, one_shot_check
    from flopsmith.store.settings import OF_THE_JUDGE, OF_THE_TASK, Settings

    _require_known(settings, (*OF_THE_TASK, "objective", "max_memory", *OF_THE_JUDGE))
    with (
        closing(Judges()) as judges,
        one_shot_check(task, kernel, Settings.of(settings), judges) as asked,
    ):
        return asked.verdict().model_dump(mode="json")


def scan(
    app: str | Path, out: str | Path | None = None, region: str | Sequence[str] = (), **settings: Any
) -> dict[str, Any]:
    """Where an app's step spends its time. Returns what it writes to `scan.json` in `out`.

    `settings` are `setting`, `setting_seconds`, `target`, `sandbox` and `python`.
    """
    from flopsmith.graph.judges import Judges
    from flopsmith.graph.scanning import scan_to_folder
    from flopsmith.store.settings import OF_THE_SCAN, Settings

    _require_known(settings, (*OF_THE_SCAN, "target", "sandbox", "python"))
    given = Settings.of({"out": out, **settings})
    regions = [region] if isinstance(region, str) else region
    with closing(Judges()) as judges:
        summary = scan_to_folder(app, regions, given, judges, lambda step: None)
    return summary.model_dump(mode="json")


def export(run: str | Path, out: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    """Writes the winner of the finished run in the folder `run` as a patch, an op and a test.

    Returns what `flopsmith export --json` prints. `settings` are `sandbox`, `python` and `timeout`.
    """
    from flopsmith.graph.exporting import export_run

    _require_known(settings, ("sandbox", "python", "timeout"))
    done = export_run(Path(run), Path(out) if out else None, settings, lambda step: None)
    return done.model_dump(mode="json")


def _require_known(settings: dict[str, Any], known: tuple[str, ...] | None = None) -> None:
    from flopsmith.store.settings import OF_THE_REGIONS, OF_THE_SCAN, Settings

    of_others = ("optimize", *OF_THE_REGIONS, *OF_THE_SCAN)
    known = known or tuple(name for name in Settings.model_fields if name not in of_others)
    if unknown := [name for name in settings if name not in known]:
        raise UsageError(f"There is no setting {unknown[0]!r}. These exist: {', '.join(known)}.")
