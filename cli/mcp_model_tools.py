"""The MCP tools for a whole model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from mcp.server.mcpserver import Context
from pydantic import Field

from flopsmith.cli.mcp_queue import CallQueue, Say
from flopsmith.cli.scan import APP_HELP
from flopsmith.graph.judges import Judges
from flopsmith.graph.scanning import scan_to_folder
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.model import Compiler
from flopsmith.report.acceleration import ModelResult
from flopsmith.report.scan import ScanSummary
from flopsmith.store.model_folder import ModelFolder
from flopsmith.store.settings import BUILTIN, MANUAL, OF_THE_JUDGE, Given, Settings
from flopsmith.store.trust import accepts_any_code

_App = Annotated[str, Field(description=APP_HELP)]
_Out = Annotated[str | None, Field(description="A new folder. Default: one in runs/.")]
_Regions = Annotated[
    list[str] | None, Field(description="Regions that get a task however low they rank.")
]
_Compilers = Annotated[
    list[Compiler] | None, Field(description="PyTorch's settings to try. Default: all.")
]
_Seconds = Annotated[float | None, Field(description="For one setting to compile.")]
_Replies = Annotated[
    dict[str, str] | None,
    Field(description="With `resume`: your whole answers, by their prompts in `waiting_for`."),
]


class Accelerated(ModelResult):
    folder: str


@dataclass(frozen=True)
class ModelTools:
    settings: Settings
    judges: Judges
    queue: CallQueue
    free_the_gpu: Callable[[], None]

    async def scan(
        self,
        context: Context,
        app: _App,
        out: _Out = None,
        region: _Regions = None,
        setting: _Compilers = None,
        setting_seconds: _Seconds = None,
    ) -> ScanSummary:
        """Say where a whole PyTorch model's step spends its time, and what is worth a kernel.

        Finds the fastest of PyTorch's own settings, and ranks the modules and functions of one
        step by `time_us` minus `floor_us`. Regions nest, so their times do not add up. A region's
        `task`, below `folder`, can be given to the other tools. On a GPU it takes minutes.
        """
        given = {"out": out, "setting": setting, "setting_seconds": setting_seconds}

        def work(say: Say) -> ScanSummary:
            return scan_to_folder(app, region or [], self._prepared(app, given), self.judges, say)

        return await self.queue.answer(context, work)

    async def accelerate(
        self,
        context: Context,
        app: Annotated[str | None, Field(description=f"{APP_HELP} Only to begin.")] = None,
        out: _Out = None,
        resume: Annotated[str | None, Field(description="The `folder` to go on with.")] = None,
        replies: _Replies = None,
        region: Annotated[list[str] | None, Field(description="Work on these alone.")] = None,
        max_regions: Annotated[int | None, Field(description="Default: 3.")] = None,
        rounds: Annotated[int | None, Field(description="For each region. Default: 8.")] = None,
        hint: Annotated[str | None, Field(description="Goes into every later prompt.")] = None,
        setting: _Compilers = None,
        setting_seconds: _Seconds = None,
    ) -> Accelerated:
        """Make a whole PyTorch model faster than torch.compile does, with kernels that you write.

        While `status` is "waiting", read the prompts in `waiting_for`, below `folder`, and call
        again with `resume` and your `replies`. To end early, set `rounds` to those done so far. A
        kernel is kept only if the whole step stays right and gets faster. `module` is then a file
        with `apply(model)`. No other model is called. On a GPU each call takes minutes.
        """
        flags: Given = {
            "region": region,
            "max_regions": max_regions,
            "rounds": rounds,
            "hint": hint,
        }
        flags |= {"setting": setting, "setting_seconds": setting_seconds}
        # An agent never chooses what gets the user's key, or what is run.
        given: Given = {"model": MANUAL, "evaluator": BUILTIN, **flags}
        given |= self.settings.model_dump(include=set(OF_THE_JUDGE))

        def work(say: Say) -> Accelerated:
            from flopsmith.graph.model.context import accelerating
            from flopsmith.graph.model.wiring import drive

            def listen(event: dict[str, Any]) -> None:
                if event["event"] == "working":
                    say(": ".join(filter(None, (event.get("region"), event["text"]))))

            self._prepared(app, {})
            if resume:
                folder = ModelFolder.resumed(Path(resume), app, given, accepts_any_code(given))
            else:
                folder = ModelFolder.new(Path(out) if out else None, app, given)
            answers = folder.replies_by_name(replies or {})
            with accelerating(folder, self.judges, listen) as acceleration:
                acceleration.replies = answers
                return Accelerated(**dict(drive(acceleration)), folder=str(folder.path))

        return await self.queue.answer(context, work)

    def _prepared(self, app: str | None, given: Given) -> Settings:
        """The call's settings, once an app that an agent may have written can be run."""
        # An error quotes names from the file, and must not become a way to read any file.
        if app is not None and not (app.endswith(".py") or app.isidentifier()):
            raise UsageError("`app` is the path of a .py file, or the name of a built-in model.")
        self.free_the_gpu()
        self.judges.require_isolation(self.settings)
        return Settings.of(self.settings.model_dump(include=set(OF_THE_JUDGE)) | given)
