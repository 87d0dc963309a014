"""One reply of a model, read the same way whatever the provider."""

from dataclasses import dataclass
from uuid import uuid4

from langchain_core.messages import AIMessage, BaseMessage, ToolCall

from flopsmith.agents.attempt import Usage

_REASON_FIELDS = (
    "normalized_finish_reason",
    "finish_reason",
    "stop_reason",
    "stopReason",
    "done_reason",
    "status",
)
_AT_THE_LIMIT = {"length", "max_tokens", "max_output_tokens"}
_CUT_OFF = _AT_THE_LIMIT | {
    "model_length",
    "model_context_window_exceeded",
    "incomplete",
    "content_filter",
    "safety",
    "recitation",
    "refusal",
    "prohibited_content",
    "malformed_function_call",
    "insufficient_system_resource",
    "abort",
    "error",
}


@dataclass(frozen=True)
class Reply:
    message: AIMessage
    """All there is to a reply: store this to record one."""

    @classmethod
    def of(cls, message: BaseMessage) -> "Reply":
        """Mends what a server would refuse to be sent back: calls with no id or broken JSON."""
        if not isinstance(message, AIMessage):
            message = AIMessage(message.content, response_metadata=message.response_metadata)
        given = [(call["name"], call["args"], call["id"]) for call in message.tool_calls]
        given += [(call["name"] or "", {}, call["id"]) for call in message.invalid_tool_calls]
        calls = [
            ToolCall(name=name or "unnamed", args=args, id=id_ or uuid4().hex, type="tool_call")
            for name, args, id_ in given
        ]
        return cls(message.model_copy(update={"tool_calls": calls, "invalid_tool_calls": []}))

    @property
    def text(self) -> str:
        return self.message.text.encode(errors="replace").decode()

    @property
    def cut_off(self) -> bool:
        return bool(self._endings & _CUT_OFF)

    @property
    def hit_output_limit(self) -> bool:
        return bool(self._endings & _AT_THE_LIMIT)

    @property
    def _endings(self) -> set[str]:
        metadata = self.message.response_metadata
        return {str(metadata.get(field)).lower() for field in _REASON_FIELDS}

    @property
    def usage(self) -> Usage:
        counts = self.message.usage_metadata
        if counts is None:
            return Usage()
        # Gemini's compatible endpoint has its thinking tokens only in the total.
        output = max(counts["output_tokens"], counts["total_tokens"] - counts["input_tokens"])
        return Usage(input_tokens=counts["input_tokens"], output_tokens=output)
