"""The models of a run: which ones it asks, and how their replies are stored and charged."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.tools import BaseTool
from langgraph.types import interrupt

from flopsmith.agents.access.deadline import Caller, OutOfTime
from flopsmith.agents.access.faults import CallFailed
from flopsmith.agents.access.history import as_one_request
from flopsmith.agents.access.providers import OPENAI
from flopsmith.agents.access.reply import Reply
from flopsmith.agents.models import (
    HOW_TO_GET_A_MODEL,
    ModelOptions,
    SharedModel,
    default_model_name,
    open_model,
    unusable_key,
)
from flopsmith.files import expanded
from flopsmith.formats.registry import read_kernel
from flopsmith.formats.task import TaskSources
from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.store import replies
from flopsmith.store.run_folder import PROMPTS, given_kernel, read_plain_run, require_plain_run
from flopsmith.store.run_set import RunSet
from flopsmith.store.settings import (
    BUILTIN,
    DEFAULT_URL,
    MANUAL,
    NEVER_STORED,
    REPLAY,
    Given,
    Settings,
    joined_hints,
    opens_no_model,
    provider_at_base_url,
    provider_of,
    storable_url,
)
from flopsmith.store.trust import is_default_url, updated

if TYPE_CHECKING:
    from flopsmith.graph.context import Run

_INHERITED = {"rounds", "tune", "effort", "optimize", "translate"}
"""What a replay takes from the earlier run."""


@dataclass(frozen=True)
class Models:
    """The settings of a run, with its models opened. Opening one makes no request."""

    settings: Settings
    author: SharedModel | None
    """The optimizer and translator. None for `builtin`, `manual` and `replay:`."""
    evaluator: SharedModel | None
    """None when the rules stand alone."""
    has_objects: bool
    """A model was given as an object, so its name does not say how to reach it."""
    is_default: bool
    """No model was named."""
    unchosen: frozenset[str] = frozenset()
    """Stored settings that this user has not confirmed. They stay, and make no difference."""

    @classmethod
    def of(cls, given: Given) -> Self:
        """`model` and `evaluator` are names or LangChain chat models."""
        model: str | BaseChatModel | None = given.get("model")
        model = default_model_name(given.get("base_url")) if model is None else model
        evaluator: str | BaseChatModel | None = given.get("evaluator") or None
        if isinstance(model, str) and model.startswith(REPLAY):
            model, given = _as_replayed(model, given)
        if opens_no_model(evaluator) and evaluator != BUILTIN:
            raise UsageError("--evaluator is a model's name, or builtin for the rules alone.")
        plain = Settings.without_models(given)
        options = ModelOptions(plain.reasoning_effort, plain.max_output_tokens)
        at_base_url = provider_at_base_url({"model": model, "evaluator": evaluator})

        def opened(model: str | BaseChatModel) -> SharedModel | None:
            url = plain.base_url if provider_of(model) is at_base_url else None
            return None if opens_no_model(model) else open_model(model, url, options)

        author = opened(model)
        reviewer = author if evaluator is None else opened(evaluator)
        names = {
            "model": author.name if author else model,
            "evaluator": evaluator and (reviewer.name if reviewer else BUILTIN),
        }
        has_objects = not (isinstance(model, str) and isinstance(evaluator, str | None))
        settings = Settings.of(given | names)
        if settings.translate and model == BUILTIN:
            fault = UsageError if given.get("model") else EnvironmentFault
            raise fault(
                f"Translating needs a model: {HOW_TO_GET_A_MODEL}. --model manual works with a "
                "chat window."
            )
        return cls(settings, author, reviewer, has_objects, given.get("model") is None)

    @classmethod
    def of_set(cls, runs: RunSet[Any]) -> Self:
        """Refuses bad settings now, and not once for each run. Each run has a replay of its own."""
        if runs.replayed:
            return cls.of(runs.settings | {"model": BUILTIN, "translate": None})
        return cls.of(runs.settings)

    @classmethod
    def resumed(cls, stored: Given, given: Given, unchosen: frozenset[str]) -> Self:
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
    def is_manual(self) -> bool:
        return self.name == MANUAL

    @property
    def replayed(self) -> Path | None:
        """The run whose replies are played."""
        return Path(self.name.removeprefix(REPLAY)) if self.name.startswith(REPLAY) else None

    def stored(self) -> Given:
        """The settings as the run folder keeps them: nothing secret, and not its own path."""
        stored = self.settings.model_dump(mode="json", exclude=NEVER_STORED)
        stored["hint"] = self.settings.hints
        provider = provider_at_base_url(stored) or OPENAI
        if url := self.settings.base_url or provider.url_from_environment:
            stored["base_url" if self.settings.base_url else DEFAULT_URL] = storable_url(url)
        # A bare name is looked up in PATH, and stays as it is.
        if self.settings.python and (python := expanded(self.settings.python)).exists():
            stored["python"] = str(python.absolute())
        return stored | ({"model": None, "evaluator": None} if self.has_objects else {})

    def with_hints(self, *given: object) -> Self:
        """With these values of `hint`, in turn, in place of its own."""
        settings = self.settings.model_copy(update={"hint": joined_hints(*given)})
        return replace(self, settings=settings)

    def first_attempt(self, task: TaskSources) -> str | None:
        """The kernel that a new run judges before it asks for one."""
        kernel = self.settings.kernel
        if self.replayed and kernel is not None and self.settings.optimize:
            raise UsageError("A replay makes the earlier run's attempts. Leave out --kernel.")
        if self.replayed:
            require_plain_run(self.replayed)
            return given_kernel(self.replayed)
        return None if kernel is None or not self.settings.optimize else read_kernel(task, kernel)

    def notices(self) -> Iterator[str]:
        """What the user may not expect of these settings."""
        settings, provider = self.settings, provider_at_base_url(self.settings.model_dump())
        url = settings.base_url
        if url and provider and provider.url_from_environment and not is_default_url(url, provider):
            yield (
                f"Your key goes to this run's --base-url, {storable_url(url)}, and not to "
                f"{provider.url_variables[0]}. Give --base-url to change that."
            )
        if self.is_default and self.is_builtin and (remedy := unusable_key()):
            yield remedy
        has_options = settings.reasoning_effort or settings.max_output_tokens
        if has_options and self.author and (self.has_objects or not provider_of(self.name)):
            yield (
                "--reasoning-effort and --max-output-tokens reach only named models. A program "
                "or a model object has settings of its own."
            )

    def require_replies_for(self, task: TaskSources) -> None:
        """Raises `UsageError` for a replay of a run that has no replies for this task."""
        if self.replayed is None:
            return
        recorded = read_plain_run(self.replayed).task
        # A region's start is generated, and may differ from one machine to another.
        if recorded.start != task.start and not task.to_beat:
            raise UsageError(
                f"The replies in {self.replayed} edit the starting kernel of {recorded.name} as "
                f"it was then, and {task.name} starts from another. Leave out --task."
            )
        if not any(replies.all_answered(self.replayed)):
            raise UsageError(f"{self.replayed} holds no replies. Name a run that used a model.")


class RecordedModel:
    """A `Model` for one attempt. It gives the stored replies first, and only then asks.

    With no `model`, `manual` asks the user, and a replay has nothing more to say.
    """

    def __init__(
        self, model: SharedModel | None, run: "Run", attempt: int, role: replies.Role
    ) -> None:
        self.name = model.name if model else run.models.name
        self.takes_tools = model.takes_tools if model else self.name != MANUAL
        self._model, self._run, self._attempt, self._role = model, run, attempt, role
        self._file = replies.transcript_name(attempt, role)
        self._transcript = run.folder.load(self._file, replies.Transcript) or replies.Transcript()
        self._asked = 0

    def assign(self, assignment: replies.Assignment) -> None:
        self._transcript.assignment = assignment
        self._run.folder.store(self._file, self._transcript)

    def ask(self, messages: Sequence[BaseMessage], tools: Sequence[BaseTool] = ()) -> Reply:
        """An empty reply ends the attempt, whose draft then stands as it is.

        Raises `OutOfTime` if the time is spent before an author's first reply.
        """
        run, stored = self._run, self._transcript.replies
        number, self._asked = self._asked, self._asked + 1
        if number < len(stored):
            return Reply(stored[number].message)
        # An attempt's first call was within the budget when its round began.
        is_first = self._role == "author" and not number
        if not is_first and (spent := run.budget.out_of_credit() or run.budget.out_of_time()):
            return self._without_reply(spent)
        if self._model is None and self.name != MANUAL:
            return replies.typed_reply("")
        if any(earlier.model != self.name for earlier in stored) and self._model:
            messages = as_one_request(messages)
        caller = Caller(run.budget.deadline, run.events.notice_once, run.events.notice)
        try:
            reply = (
                self._model.ask(messages, tools, caller)
                if self._model
                else self._ask_user(messages)
            )
        except OutOfTime:
            spent = run.budget.out_of_time() or "the time is spent"
            if not is_first:
                return self._without_reply(spent)
            run.events.notice(
                f"Attempt {self._attempt} ends with no reply from {self.name}: {spent}."
            )
            raise
        self._transcript.add(self.name, reply)
        run.folder.store(self._file, self._transcript)
        run.budget.charge(stored[-1])
        return reply

    def _without_reply(self, spent: str) -> Reply:
        if self._role == "evaluator":
            raise CallFailed(f"The evaluator gave no reply: {spent}.")
        self._run.events.notice(f"A draft is judged as it stands: {spent}.")
        return replies.typed_reply("")

    def _ask_user(self, messages: Sequence[BaseMessage]) -> Reply:
        """Writes the prompt to a file and interrupts the graph, which is resumed with the reply."""
        folder, file = self._run.folder, f"{PROMPTS}/{self._attempt:03}.md"
        prompt = "\n\n".join(message.text for message in messages) + "\n"
        folder.write(file, prompt)
        self._run.page.is_stale = True  # It has to name the prompt.
        text = interrupt({"prompt": prompt, "file": str(folder.path / file)})
        return replies.typed_reply(str(text))


def _as_replayed(model: str, given: Given) -> tuple[str, Given]:
    """A replay's model and settings: it does what the earlier run did, unless told otherwise."""
    run = expanded(model.removeprefix(REPLAY)).absolute()
    earlier = {}
    if unset := [name for name in _INHERITED if given.get(name) is None]:
        stored = read_plain_run(run).settings
        earlier = {name: stored.get(name) for name in unset}
    # A run can be ended with a budget below what it has spent.
    if (rounds := earlier.get("rounds")) is not None:
        played = (one.round for one in replies.all_answered(run) if one.agent == "optimizer")
        earlier["rounds"] = max([rounds, *played])
    return f"{REPLAY}{run}", given | earlier
