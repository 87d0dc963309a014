"""The MCP server: the tools as an agent reads them, and a loop that is never kept waiting."""

import asyncio
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from importlib.metadata import version
from inspect import getdoc
from queue import SimpleQueue
from typing import Annotated, Any, TypeVar

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

from flopsmith.cli.options import TASK_HELP
from flopsmith.cli.serving.desk import Checked, Desk, Profiled, Question, Say, Tuned
from flopsmith.formats.registry import built_in_tasks
from flopsmith.protocol.errors import FlopsmithError
from flopsmith.store.settings import Settings
from flopsmith.tuner.tune import Effort

_POLL_SECONDS = 0.05
_POLLS_A_HEARTBEAT = 100
_INSTRUCTIONS = """\
A judge for Triton GPU kernels. A task is a folder with task.py (reference(*inputs) in PyTorch, \
make_inputs(**shape), and the lists of shape dicts BENCH and CHECK) and kernel.py (run(*inputs), \
the starting kernel). A kernel is one Python file that exposes run(*inputs) and does its \
arithmetic in Triton. Profile first, change the algorithm, check, then tune the parameters. Keep \
your kernel apart from the task's kernel.py, since speedups are over that file. Where `basis` is \
"estimated", no GPU ran the kernel: never report such a figure as measured. Built-in tasks: """

_Task = Annotated[str, Field(description=TASK_HELP)]
_Example = Annotated[
    str | None, Field(description="For FILE.py:FUNCTION, a script or pytest file that calls it.")
]
_Kernel = Annotated[
    str | None,
    Field(description="The path of a kernel's .py file. Without it or `source`: the task's own."),
]
_Source = Annotated[
    str | None, Field(description="A kernel's whole Python source, in place of `kernel`.")
]
_Search = Annotated[Effort, Field(description="brief tries 8 to 28 configs; thorough, 20 to 84.")]
_Answer = TypeVar("_Answer")


def serve(settings: Settings) -> None:
    instructions = f"{_INSTRUCTIONS}{', '.join(built_in_tasks())}."
    server: MCPServer[Any] = MCPServer(
        "flopsmith", instructions=instructions, version=version("flopsmith"), log_level="WARNING"
    )
    harmless = ToolAnnotations(read_only_hint=True, open_world_hint=False)
    with closing(Desk(settings)) as desk:
        tools = _Tools(desk)
        for tool in (tools.check, tools.profile, tools.tune):
            server.add_tool(tool, description=getdoc(tool), annotations=harmless)
        server.run("stdio")


class _Tools:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._turn = threading.Lock()

    async def check(
        self,
        context: Context,
        task: _Task,
        kernel: _Kernel = None,
        source: _Source = None,
        example: _Example = None,
    ) -> Checked:
        """Judge a Triton kernel in a sandbox: is it right, and how fast is it?

        Compares it with the task's PyTorch reference on ragged and hidden shapes, and times it
        against the task's starting kernel. A wrong kernel is an answer: `correct` is false, and
        `failure` gives the kind, the cause and the line. `correct` is null if it compiles but
        cannot run on this machine. `speed.basis` is "measured" (with a 95% interval from `low`
        to `high`) or, with no GPU, "estimated".
        """
        question = Question(task=task, kernel=kernel, source=source, example=example)
        return await self._answer(context, partial(self._desk.check, question))

    async def profile(
        self,
        context: Context,
        task: _Task,
        kernel: _Kernel = None,
        source: _Source = None,
        example: _Example = None,
    ) -> Profiled:
        """Say where a Triton kernel's time goes, and what would make it faster.

        Gives launches, bytes moved against bytes needed, registers, spills, occupancy, the card's
        floor, and findings ranked by expected gain, each with a line and a technique. `at_floor`
        means that little is left to gain. A profile is no proof of correctness: use check.
        """
        question = Question(task=task, kernel=kernel, source=source, example=example)
        return await self._answer(context, partial(self._desk.profile, question))

    async def tune(
        self,
        context: Context,
        task: _Task,
        kernel: _Kernel = None,
        source: _Source = None,
        search: _Search = "brief",
        example: _Example = None,
    ) -> Tuned:
        """Search a correct Triton kernel's block sizes, warps and stages.

        Returns the tuned source, its verdict and the table of configs tried. No file is written:
        save `source` yourself if `changed` is true. Tune a new algorithm before you compare it
        with another. It can take a minute or more.
        """
        question = Question(task=task, kernel=kernel, source=source, example=example)
        return await self._answer(context, partial(self._desk.tune, question, search))

    async def _answer(self, context: Context, work: Callable[[Say], _Answer]) -> _Answer:
        news: SimpleQueue[str] = SimpleQueue()
        answer: Future[_Answer] = Future()
        withdrawn = threading.Event()

        def say(text: str) -> None:
            if withdrawn.is_set():
                raise asyncio.CancelledError
            news.put(text)

        def in_turn() -> None:
            with self._turn:
                try:
                    say("reading the task")
                    answer.set_result(work(say))
                except BaseException as error:
                    answer.set_exception(error)

        # A daemon, so that the server ends as soon as its client hangs up.
        threading.Thread(target=in_turn, daemon=True).start()
        try:
            await _report_progress(context, news, answer)
            return answer.result()
        except FlopsmithError as error:
            raise ToolError(str(error)) from error
        finally:
            withdrawn.set()


async def _report_progress(context: Context, news: SimpleQueue[str], answer: Future[Any]) -> None:
    """Repeats itself while nothing is new, since clients give up on a call that falls silent."""
    text, steps, polls = "waiting for an earlier call", itertools.count(1), 0
    while not answer.done():
        await asyncio.sleep(_POLL_SECONDS)
        polls += 1
        if news.empty() and polls % _POLLS_A_HEARTBEAT == 0:
            await context.report_progress(next(steps), message=f"{text} (not done yet)")
        while not news.empty():
            text = news.get()
            await context.report_progress(next(steps), message=text)
