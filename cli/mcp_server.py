"""The MCP server: its instructions and its list of tools."""

from inspect import getdoc
from typing import Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import Tool, ToolAnnotations

from flopsmith.cli.mcp_kernel_tools import KernelTools
from flopsmith.cli.mcp_model_tools import ModelTools
from flopsmith.cli.mcp_queue import CallQueue
from flopsmith.formats.registry import built_in_tasks
from flopsmith.graph.judges import Judges
from flopsmith.store.settings import Settings
from flopsmith.version import __version__

_INSTRUCTIONS = """\
A judge for Triton GPU kernels. A task is a folder with task.py (reference(*inputs) in PyTorch, \
make_inputs(**shape), and the lists of shape dicts BENCH and CHECK) and kernel.py (run(*inputs), \
the starting kernel). A kernel is one Python file that exposes run(*inputs) and does its \
arithmetic in Triton. Profile first, change the algorithm, check, tune, then export. Keep your \
kernel apart from the task's kernel.py, since speedups are over that file. Where `basis` is \
"estimated", no GPU ran the kernel: never report such a figure as measured. For a whole model, \
scan first: it writes a task for each region that is worth a kernel. Built-in tasks: """


class _StrictServer(MCPServer[Any]):
    """Refuses unknown arguments. The library drops them, and so would answer another question."""

    async def list_tools(self) -> list[Tool]:
        tools = await super().list_tools()
        for tool in tools:
            tool.input_schema = tool.input_schema | {"additionalProperties": False}
        return tools

    async def call_tool(self, name: str, arguments: dict[str, Any], context: Any = None) -> Any:
        for tool in await self.list_tools():
            known = tool.input_schema["properties"]
            if tool.name == name and (unknown := [key for key in arguments if key not in known]):
                raise ToolError(
                    f"{name} has no argument {unknown[0]!r}. It takes: {', '.join(known)}."
                )
        return await super().call_tool(name, arguments, context)


def serve(settings: Settings, judges: Judges) -> None:
    instructions = f"{_INSTRUCTIONS}{', '.join(built_in_tasks())}."
    server = _StrictServer(
        "flopsmith", instructions=instructions, version=__version__, log_level="WARNING"
    )
    harmless = ToolAnnotations(read_only_hint=True, open_world_hint=False)
    queue = CallQueue()
    tools = KernelTools(settings, judges, queue)
    models = ModelTools(settings, judges, queue, tools.close_warm_judge)
    for tool in (tools.check, tools.profile, tools.tune):
        server.add_tool(tool, description=getdoc(tool), annotations=harmless)
    adds_files = ToolAnnotations(
        read_only_hint=False, destructive_hint=False, open_world_hint=False
    )
    for writer in (tools.export, models.scan, models.accelerate):
        server.add_tool(writer, description=getdoc(writer), annotations=adds_files)
    server.run("stdio")
