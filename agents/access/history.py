"""A conversation in the forms that models need, and a check that a model has read all of it."""

from collections.abc import Sequence

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

_MOST_CHARS_A_TOKEN = 6
"""More than any tokenizer gets on code and prose, once runs of spaces count as one."""
_USUAL_CHARS_A_TOKEN = 3.5
_SMALLEST_CONTEXT = 500


def without_tools(message: BaseMessage) -> BaseMessage:
    """The message as plain text, since a server that refuses tools refuses their history too."""
    if isinstance(message, ToolMessage):
        return HumanMessage(f"The result of {message.name}:\n{message.text}")
    if isinstance(message, AIMessage) and message.tool_calls:
        calls = (f"I called {call['name']} with {call['args']}" for call in message.tool_calls)
        return AIMessage("\n".join([message.text, *calls]))
    return message


def as_text(messages: Sequence[BaseMessage]) -> str:
    return "\n\n".join(
        "You said:\n" * isinstance(message, AIMessage) + without_tools(message).text
        for message in messages
    )


def as_one_request(messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """With no turn of a model, for a server that would miss the reasoning and signatures."""
    system = [message for message in messages if isinstance(message, SystemMessage)]
    return [*system, HumanMessage(as_text(messages[len(system) :]))]


def with_cache_marks(messages: Sequence[BaseMessage], goes_on: bool) -> list[BaseMessage]:
    """Asks Anthropic to cache the system prompt, and all the rest if the conversation `goes_on`."""

    def marked(message: BaseMessage) -> BaseMessage:
        block = {"type": "text", "text": str(message.text), "cache_control": {"type": "ephemeral"}}
        return message.model_copy(update={"content": [block]})

    return [
        marked(message)
        if isinstance(message, SystemMessage) or (goes_on and message is messages[-1])
        else message
        for message in messages
    ]


def seems_cut(messages: Sequence[BaseMessage], input_tokens: int) -> bool:
    """Whether the server counted too few tokens for the prompt. Ollama cuts one silently."""
    if input_tokens < _SMALLEST_CONTEXT:
        return False
    chars_a_token = len(" ".join(as_text(messages).split())) / input_tokens
    fills_a_context = any(abs(input_tokens - 2**power) <= 4 for power in range(9, 18))
    return chars_a_token > (_USUAL_CHARS_A_TOKEN if fills_a_context else _MOST_CHARS_A_TOKEN)
