"""The graph that accelerates a model: its nodes and edges, and the two ways to call it."""

import hashlib
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NotRequired

from langgraph.channels import EphemeralValue
from langgraph.config import get_config
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from typing_extensions import TypedDict

from flopsmith.files import expanded
from flopsmith.graph.embedded import with_invocations
from flopsmith.graph.invocation import InInvocation, Invocation, wait_until_left
from flopsmith.graph.judges import Judges
from flopsmith.graph.model import nodes
from flopsmith.graph.model.context import Acceleration, accelerating
from flopsmith.graph.state import Output
from flopsmith.protocol.errors import UsageError
from flopsmith.report.acceleration import ModelResult
from flopsmith.store.events import MODEL_GRAPH_NAME
from flopsmith.store.model_folder import PLAN, ModelFolder, ModelPlan
from flopsmith.store.run_folder import RESULT, damaged, load
from flopsmith.store.settings import Given, Settings, joined_hints

_MOST_STEPS = 10_000
_MOST_THREADS = 80


class ModelInput(TypedDict):
    app: str
    hint: NotRequired[Annotated[str | list[str] | None, EphemeralValue]]


class ModelState(ModelInput, Output, total=False):
    folder: str
    has_run: bool
    """Whether the runs that the folder holds have been gone on with."""


ModelGraph = CompiledStateGraph[ModelState, None, ModelInput, Output]


@cache
def wire() -> ModelGraph:
    graph = StateGraph(ModelState, input_schema=ModelInput, output_schema=Output)
    for node, destinations in {
        nodes.scan: None,
        nodes.choose: ("optimize_region", "finish"),
        nodes.optimize_region: None,
        nodes.judge_step: ("ask", "scan_again", "choose"),
        nodes.ask: None,
        nodes.scan_again: None,
        nodes.finish: None,
    }.items():
        graph.add_node(node.__name__, InInvocation(node), destinations=destinations)
    graph.add_edge(START, "scan")
    for node_before in ("scan", "ask", "scan_again"):
        graph.add_edge(node_before, "choose")
    graph.add_edge("optimize_region", "judge_step")
    graph.add_edge("finish", END)
    compiled = graph.compile(name=MODEL_GRAPH_NAME)
    return compiled.with_config(recursion_limit=_MOST_STEPS, max_concurrency=_MOST_THREADS)


def drive(work: Acceleration) -> ModelResult:
    """Runs the graph to its end, or with the status `waiting` until it needs manual replies."""
    invocation = Invocation(lambda _: nullcontext(work), nodes.take_up)
    graph = wire().copy({"checkpointer": False}).with_config(callbacks=[invocation])
    # A thread of its own keeps its interrupt from any graph that it is called in.
    graph.invoke({"app": work.plan.app.name}, {"configurable": {"thread_id": "accelerate"}})
    if (result := work.folder.files.load(RESULT, ModelResult)) is None:
        raise damaged(work.folder.path / RESULT, "it is missing")
    return result


def embedded(given: Given, new_judges: Callable[[], Judges] = Judges) -> ModelGraph:
    """`new_judges` is called once for each invocation."""
    folders = _Folders(given, new_judges)
    return with_invocations(wire(), lambda: Invocation(folders.open, nodes.take_up))


class _Folders:
    """Finds the folders of one graph's calls. The first gets `out`, and later ones go inside."""

    def __init__(self, given: Given, new_judges: Callable[[], Judges]) -> None:
        out = Settings.without_models(given).out
        self._given, self._new_judges = given, new_judges
        self._out = expanded(out).absolute() if out else None
        self._first_owner: str | None = None
        self._claiming = threading.Lock()

    @contextmanager
    def open(self, state: Mapping[str, Any]) -> Iterator[Acceleration]:
        with closing(self._new_judges()) as judges, accelerating(self._find(state), judges) as work:
            yield work

    def _find(self, state: Mapping[str, Any]) -> ModelFolder:
        metadata = get_config()["metadata"]
        if metadata["langgraph_node"] != "scan":
            return self._resumed(Path(state["folder"]))
        if not isinstance(app := state.get("app"), str | Path):
            raise UsageError('The input must be {"app": name_or_path}.')
        # The same when this node is resumed, and different for every other call.
        owner = hashlib.sha256(metadata["langgraph_checkpoint_ns"].encode()).hexdigest()[:32]
        with self._claiming:
            self._first_owner = self._first_owner or owner
        place = (self._out or Path("runs")) / f"{Path(app).stem}-{owner[:8]}"
        if self._out and owner == self._first_owner and not place.exists():
            place = self._out
        if (plan := load(place / PLAN, ModelPlan)) and plan.owner == owner:
            return self._resumed(place)
        hints = joined_hints(self._given.get("hint"), state.get("hint"))
        return ModelFolder.new(place, app, self._given | {"hint": hints}, owner)

    def _resumed(self, path: Path) -> ModelFolder:
        wait_until_left(path)
        # Only the folder still has the hints that came in the input.
        flags = self._given | {"hint": None, "kernel": None}
        return ModelFolder.resumed(path, None, flags, accepts_code=False)
