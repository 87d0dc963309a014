"""A bounded exchange with a model that may call tools, whose arguments are all strings."""

from collections.abc import Sequence

from langchain_core.messages import BaseMessage, ToolCall, ToolMessage
from langchain_core.tools import BaseTool

from flopsmith.agents.access.reply import Reply
from flopsmith.agents.models import Model

_MAX_RESULT_CHARS = 6000
_NO_CALLS_LEFT = "No tool calls are left. Give your final answer now."


class Conversation:
    def __init__(self, model: Model, tools: Sequence[BaseTool], max_tool_calls: int) -> None:
        self._model = model
        self._tools = {tool.name: tool for tool in tools}
        self._calls_left = max_tool_calls

    def final_reply(self, opening: Sequence[BaseMessage]) -> Reply:
        """The first reply that calls no tool, is cut off, or comes after the last allowed call."""
        messages = list(opening)
        while True:
            reply = self._model.ask(messages, list(self._tools.values()))
            if reply.cut_off or not reply.message.tool_calls or not self._calls_left:
                return reply
            messages = [*messages, reply.message, *map(self._answer, reply.message.tool_calls)]

    def _answer(self, call: ToolCall) -> ToolMessage:
        if not self._calls_left:
            result = f"Not run. {_NO_CALLS_LEFT}"
        else:
            self._calls_left -= 1
            result = self._run(call)[:_MAX_RESULT_CHARS]
            if not self._calls_left:
                result += f"\n\n{_NO_CALLS_LEFT}"
        return ToolMessage(result, tool_call_id=call["id"], name=call["name"])

    def _run(self, call: ToolCall) -> str:
        tool = self._tools.get(call["name"])
        if tool is None:
            return f"There is no such tool. The tools are: {', '.join(self._tools)}."
        arguments = {name: call["args"].get(name) for name in tool.args}
        if not all(isinstance(value, str) for value in arguments.values()):
            wanted = ", ".join(arguments)
            return f"Bad arguments: {tool.name} takes a valid JSON object with a string: {wanted}."
        return str(tool.invoke(arguments))
