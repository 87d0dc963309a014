"""The MCP tools for a whole model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from mcp.server.mcpserver import Context
from pydantic import Field

from flopsmith.cli.mcp_queue import CallQueue, Say
from flopsmith.cli.scan import APP_HELP
from flopsmith.graph.judges import Judges
from flopsmith.graph.scanning import scan_to_folder
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.model import Compiler
from flopsmith.report.scan import ScanSummary
from flopsmith.store.settings import OF_THE_JUDGE, Given, Settings

_App = Annotated[str, Field(description=APP_HELP)]
_Out = Annotated[str | None, Field(description="A new folder. Default: one in runs/.")]
_Regions = Annotated[
    list[str] | None, Field(description="Regions that get a task however low they rank.")
]
_Compilers = Annotated[
    list[Compiler] | None, Field(description="PyTorch's settings to try. Default: all.")
]
_Seconds = Annotated[float | None, Field(description="For one setting to compile.")]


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

    def _prepared(self, app: str, given: Given) -> Settings:
        """The call's settings, once an app that an agent may have written can be run."""
        # An error quotes names from the file, and must not become a way to read any file.
        if not (app.endswith(".py") or app.isidentifier()):
            raise UsageError("`app` is the path of a .py file, or the name of a built-in model.")
        self.free_the_gpu()
        self.judges.require_isolation(self.settings)
        return Settings.of(self.settings.model_dump(include=set(OF_THE_JUDGE)) | given)
