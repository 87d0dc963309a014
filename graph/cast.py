"""Decides who plays the optimizer and the evaluator."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from langchain_core.language_models import BaseChatModel

from flopsmith.agents.models import Model, default_base_url, default_model_name, open_model
from flopsmith.files import expanded
from flopsmith.formats.registry import TaskSources
from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.store.folder import read_manifest, require_plain_run
from flopsmith.store.replies import all_answered
from flopsmith.store.settings import (
    BUILTIN,
    DEFAULT_URL,
    NEVER_STORED,
    REPLAY,
    Settings,
    is_stand_in,
    storable_url,
)

_INHERITED = {"rounds", "tune", "effort", "optimize", "translate"}
"""What a replay takes from the earlier run."""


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
    unchosen: frozenset[str] = frozenset()
    """Stored settings that this user has not confirmed. They stay, and make no difference."""

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Cast":
        """`model` and `evaluator` are names or LangChain chat models."""
        model: str | BaseChatModel | None = given.get("model")
        model = default_model_name() if model is None else model
        evaluator: str | BaseChatModel | None = given.get("evaluator") or None
        if isinstance(model, str) and model.startswith(REPLAY):
            model, given = _as_replayed(model, given)
        if is_stand_in(evaluator) and evaluator != BUILTIN:
            raise UsageError("--evaluator is a model's name, or builtin for the rules alone.")
        url = Settings.of({**given, "model": None, "evaluator": None}).base_url
        reviewer = optimizer = None if is_stand_in(model) else open_model(model, url)
        if evaluator is not None:
            reviewer = None if is_stand_in(evaluator) else open_model(evaluator, url)
        names = {
            "model": optimizer.name if optimizer else model,
            "evaluator": evaluator and (reviewer.name if reviewer else BUILTIN),
        }
        has_objects = not (isinstance(model, str) and isinstance(evaluator, str | None))
        settings = Settings.of(given | names)
        if settings.translate and model == BUILTIN:
            fault = UsageError if given.get("model") else EnvironmentFault
            raise fault(
                "Translating needs a model. Set OPENAI_API_KEY, give --model and --base-url, or "
                "use --model manual with a chat window."
            )
        return cls(settings, optimizer, reviewer, has_objects)

    @classmethod
    def resumed(
        cls, stored: dict[str, Any], given: dict[str, Any], unchosen: frozenset[str]
    ) -> "Cast":
        """The run keeps its settings, except for those that are `given` anew."""
        if stored.get("optimize") and given.get("optimize") is False:
            raise UsageError(
                "This run optimizes. To translate its winner, use `flopsmith run --resume DIR "
                "--translate`."
            )
        settings = updated(stored, given)
        model = settings.get("model")
        if model is None:
            raise UsageError("This run was started with a model object. Name one with --model.")
        if str(model).startswith(REPLAY) and model != stored.get("model"):
            raise UsageError("A replay is a run of its own. Leave out --resume.")
        # With these set, a replay does not look into the earlier run again.
        defaults = Settings().model_dump(include=_INHERITED)
        known = {name: value for name, value in settings.items() if value is not None}
        return replace(cls.of(defaults | known), unchosen=unchosen)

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
        stored = self.settings.model_dump(mode="json", exclude=NEVER_STORED)
        if url := self.settings.base_url or default_base_url():
            stored["base_url" if self.settings.base_url else DEFAULT_URL] = storable_url(url)
        # A bare name is looked up in PATH, and stays as it is.
        if self.settings.python and (python := expanded(self.settings.python)).exists():
            stored["python"] = str(python.absolute())
        return stored | ({"model": None, "evaluator": None} if self.has_objects else {})

    def require_fits(self, task: TaskSources) -> None:
        if self.replayed is None:
            return
        require_plain_run(self.replayed)
        if (recorded := read_manifest(self.replayed).task).start != task.start:
            raise UsageError(
                f"The replies in {self.replayed} edit the starting kernel of {recorded.name} as "
                f"it was then, and {task.name} starts from another. Leave out --task."
            )
        if not any(all_answered(self.replayed)):
            raise UsageError(f"{self.replayed} holds no replies. Name a run that used a model.")


def involves_model_code(model: str, run: Path) -> bool:
    """A run that goes on as `builtin` still has the kernels that a model wrote for it."""
    return model != BUILTIN or any(all_answered(run))


def updated(stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Stored settings, with those that are given anew in their place."""
    settings = {name: value for name, value in stored.items() if name not in NEVER_STORED}
    settings |= {name: value for name, value in given.items() if value is not None}
    earlier_url = settings.pop(DEFAULT_URL, None)
    # In a new shell, the run must not stray from a private endpoint to OpenAI.
    if earlier_url and not (settings.get("base_url") or default_base_url()):
        settings["base_url"] = earlier_url
    if given.get("sandbox") == "docker":  # An image has its own.
        settings["python"] = given.get("python")
    return settings


def _as_replayed(model: str, given: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A replay goes as far as the earlier run and does what it did, unless told otherwise."""
    run = expanded(model.removeprefix(REPLAY)).absolute()
    earlier = {}
    if unset := [name for name in _INHERITED if given.get(name) is None]:
        require_plain_run(run)
        stored = read_manifest(run).settings
        earlier = {name: stored.get(name) for name in unset}
    # A run can be ended with a budget below what it has spent.
    if (rounds := earlier.get("rounds")) is not None:
        played = (each.round for each in all_answered(run) if each.agent == "optimizer")
        earlier["rounds"] = max([rounds, *played])
    return f"{REPLAY}{run}", given | earlier
