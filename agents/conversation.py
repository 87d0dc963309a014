"""An agent's exchange with a model: the opening prompts, then a bounded number of tool calls."""

from collections.abc import Callable, Sequence

from langchain_core.messages import BaseMessage, HumanMessage, SystemMessage, ToolCall, ToolMessage
from langchain_core.tools import BaseTool, StructuredTool

from flopsmith.agents.access.reply import Reply
from flopsmith.agents.models import Model
from flopsmith.profiler.roofline import Setup
from flopsmith.profiler.techniques import Platform
from flopsmith.prompts.render import render
from flopsmith.protocol.model import region_in

_MAX_RESULT_CHARS = 6000
_NO_CALLS_LEFT = "No tool calls are left. Give your final answer now."


def opening_messages(agent: str, setup: Setup, **values: object) -> list[BaseMessage]:
    """The agent's system prompt and its request, from `AGENT.j2` and `AGENT/request.j2`.

    The first should use nothing that changes during a run, so that providers can cache it.
    """
    values |= {"setup": setup, "platform": Platform.of(setup)}
    values["region"] = region_in(setup.task_source)
    system, request = render(agent, **values), render(f"{agent}/request", **values)
    return [SystemMessage(system), HumanMessage(request)]


def final_reply(
    model: Model, opening: list[BaseMessage], actions: Sequence[Callable[..., str]], calls_left: int
) -> Reply:
    """The first reply that calls no tool, is cut off, or comes after the last allowed call.

    Each action is offered as a tool, described by its docstring. Its arguments are all strings.
    """
    tools, messages = [StructuredTool.from_function(action) for action in actions], opening
    while True:
        reply = model.ask(messages, tools)
        if reply.cut_off or not reply.message.tool_calls or calls_left <= 0:
            return reply
        messages = [*messages, reply.message]
        for call in reply.message.tool_calls:
            result = _run(call, tools)[:_MAX_RESULT_CHARS] if calls_left > 0 else "Not run."
            calls_left -= 1
            if calls_left <= 0:
                result += f"\n\n{_NO_CALLS_LEFT}"
            messages.append(ToolMessage(result, tool_call_id=call["id"], name=call["name"]))


def _run(call: ToolCall, tools: Sequence[BaseTool]) -> str:
    tool = next((tool for tool in tools if tool.name == call["name"]), None)
    if tool is None:
        return f"There is no such tool. The tools are: {', '.join(tool.name for tool in tools)}."
    arguments = {name: call["args"].get(name) for name in tool.args}
    if not all(isinstance(value, str) for value in arguments.values()):
        wanted = ", ".join(arguments)
        return f"Bad arguments: {tool.name} takes a valid JSON object with a string: {wanted}."
    return str(tool.invoke(arguments))
