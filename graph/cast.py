"""Decides who plays the optimizer and the evaluator."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from langchain_core.language_models import BaseChatModel

from flopsmith.agents.access.faults import without_credentials
from flopsmith.agents.models import Model, default_model_name, open_model
from flopsmith.graph.settings import BUILTIN, MANUAL, REPLAY, Settings
from flopsmith.graph.store.folder import read_manifest
from flopsmith.graph.store.replies import find_recording
from flopsmith.judge.sources import TaskSources
from flopsmith.worker.errors import UsageError


@dataclass(frozen=True)
class Cast:
    """The settings of a run, with its models opened. Opening one makes no request."""

    settings: Settings
    optimizer: Model | None
    """None for `builtin`, `manual` and `replay:`."""
    evaluator: Model | None
    """None when the rules stand alone."""
    has_objects: bool
    """A model was given as an object, so its name does not say how to reach it."""

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Cast":
        """`model` and `evaluator` are names or LangChain chat models."""
        model: str | BaseChatModel | None = given.get("model")
        model = default_model_name() if model is None else model
        evaluator: str | BaseChatModel = given.get("evaluator") or model
        if isinstance(model, str) and model.startswith(REPLAY):
            model, given = _as_replayed(model, given)
        url = Settings.of({**given, "model": None, "evaluator": None}).base_url
        optimizer = None if _is_stand_in(model) else open_model(model, url)
        reviewer = None
        if not _is_stand_in(evaluator):
            reviewer = optimizer if evaluator is model else open_model(evaluator, url)
        elif given.get("evaluator") not in (None, BUILTIN):
            raise UsageError("--evaluator is a model's name, or builtin for the rules alone.")
        names = {
            "model": optimizer.name if optimizer else model,
            "evaluator": reviewer.name if reviewer else BUILTIN,
        }
        has_objects = not (isinstance(model, str) and isinstance(evaluator, str))
        return cls(Settings.of(given | names), optimizer, reviewer, has_objects)

    @property
    def name(self) -> str:
        assert self.settings.model
        return self.settings.model

    @property
    def is_builtin(self) -> bool:
        return self.name == BUILTIN

    @property
    def replayed(self) -> Path | None:
        return Path(self.name.removeprefix(REPLAY)) if self.name.startswith(REPLAY) else None

    def stored(self) -> dict[str, Any]:
        """The settings as the run folder keeps them: nothing secret, and not its own path."""
        stored = self.settings.model_dump(mode="json", exclude={"out"})
        if url := self.settings.base_url:
            stored["base_url"] = without_credentials(url)
        if self.settings.python:
            stored["python"] = str(self.settings.python.absolute())
        return stored | ({"model": None, "evaluator": None} if self.has_objects else {})

    def require_fits(self, task: TaskSources) -> None:
        if self.replayed and (recorded := read_manifest(self.replayed).task).start != task.start:
            raise UsageError(
                f"The replies in {self.replayed} edit the starting kernel of {recorded.name} as "
                f"it was then, and {task.name} starts from another. Replay them on that task."
            )


def _is_stand_in(model: object) -> bool:
    return isinstance(model, str) and (model in (BUILTIN, MANUAL) or model.startswith(REPLAY))


def _as_replayed(model: str, given: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A replay goes as wide and as far as the earlier run, unless it is told otherwise."""
    run = Path(model.removeprefix(REPLAY)).expanduser().absolute()
    earlier = read_manifest(run).settings
    if find_recording(run, 1) is None:
        raise UsageError(f"{run} holds no replies to play again. Name a run that used a model.")
    inherited = {name: earlier[name] for name in ("rounds", "width") if given.get(name) is None}
    return f"{REPLAY}{run}", given | inherited
