"""LangChain's OpenAI client, changed to give a server back the fields that it added to a reply.

DeepSeek and Gemini refuse a tool's result without their reasoning fields, which LangChain drops,
also in `ChatDeepSeek`.
"""

import json
from collections.abc import Iterator
from typing import Any
from uuid import uuid4

from langchain_core.callbacks import CallbackManagerForLLMRun
from langchain_core.language_models import LanguageModelInput
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_openai.chat_models.base import BaseChatOpenAI

from flopsmith.agents.access.deltas import Json, add_delta

_EXTRA = "extra_fields"
"""In a message's `additional_kwargs`: its own under "", and each tool call's under its id."""
_STANDARD = {"role", "content", "tool_calls", "function_call", "refusal", "annotations", "audio"}
_STANDARD_OF_CALL = {"index", "id", "type", "function"}


class Endpoint(BaseChatOpenAI):
    """OpenAI, or a server that speaks its chat completions."""

    name: str | None = "ChatOpenAI"
    withheld: frozenset[str] = frozenset()
    """Extra fields that the server sends, but does not take back."""
    limit_parameter: str = "max_tokens"
    """Ollama and DeepSeek know only this name, which OpenAI's models behind a gateway refuse."""

    def _get_request_payload(
        self, input_: LanguageModelInput, *, stop: list[str] | None = None, **kwargs: Any
    ) -> Json:
        payload = super()._get_request_payload(input_, stop=stop, **kwargs)
        if self.use_responses_api:
            return payload
        if "max_tokens" in payload:
            payload[self.limit_parameter] = payload.pop("max_tokens")
        messages = self._convert_input(input_).to_messages()
        for message, sent in zip(messages, payload["messages"], strict=True):
            extras = message.additional_kwargs.get(_EXTRA, {})
            for part in (sent, *sent.get("tool_calls", [])):
                fields = extras.get(part.get("id", ""), {})
                part.update({name: fields[name] for name in fields if name not in self.withheld})
        return payload

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        if self.use_responses_api:
            return self._stream_responses(messages, stop, run_manager, **kwargs)
        if self.stream_usage:
            kwargs["stream_options"] = {"include_usage": True}
        kwargs["stream"] = True
        return self._chunks(self._get_request_payload(messages, **kwargs))

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        kwargs["stream"] = False
        if self.use_responses_api:
            return super()._generate(messages, stop, run_manager, **kwargs)
        return generate_from_stream(self._chunks(self._get_request_payload(messages, **kwargs)))

    def _chunks(self, payload: Json) -> Iterator[ChatGenerationChunk]:
        """The text as it comes, then one chunk with all the rest."""
        message: Json = {}
        usage = finish_reason = response_id = None
        for event in self._events(payload):
            usage = event.get("usage") or usage  # Some servers repeat it, as a running total.
            response_id = event.get("id") or response_id
            for choice in (event.get("choices") or [])[:1]:
                finish_reason = choice.get("finish_reason") or finish_reason
                add_delta(message, delta := choice.get("delta") or {})
                if text := AIMessage(delta.get("content") or "").text:
                    yield ChatGenerationChunk(message=AIMessageChunk(content=str(text)))
        yield self._last_chunk(message, finish_reason, usage, response_id)

    def _events(self, payload: Json) -> Iterator[Json]:
        """The chunks of the response. A whole completion, asked for or not, is one chunk."""
        response = self.client.with_raw_response.create(**payload)
        if payload["stream"] and "json" not in response.headers.get("content-type", ""):
            with response.parse() as stream:
                yield from (chunk.to_dict(warnings=False) for chunk in stream)
            return
        whole = json.loads(response.http_response.read())
        if not (isinstance(whole, dict) and whole.get("choices")):
            raise ValueError(f"the response is no completion: {whole}")
        choice = whole["choices"][0]
        ending = choice.get("finish_reason") or "stop"
        yield whole | {"choices": [{"delta": choice["message"], "finish_reason": ending}]}

    def _last_chunk(
        self, message: Json, finish_reason: str | None, usage: Json | None, response_id: str | None
    ) -> ChatGenerationChunk:
        extras = {"": _beyond(_STANDARD, message)}
        for call in message.get("tool_calls", []):
            call["id"] = call.get("id") or uuid4().hex
            extras[call["id"]] = _beyond(_STANDARD_OF_CALL, call)
        if usage and (cached := usage.get("prompt_cache_hit_tokens")):  # DeepSeek's name for it.
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        choice = {"message": message | {"role": "assistant"}, "finish_reason": finish_reason}
        (generation,) = self._create_chat_result({"choices": [choice], "usage": usage}).generations
        parsed = generation.message
        assert isinstance(parsed, AIMessage)
        # Broken arguments go as none: from a chunk, LangChain would salvage a part of them.
        calls = [(call["name"], call["args"], call["id"]) for call in parsed.tool_calls]
        calls += [(call["name"] or "", {}, call["id"]) for call in parsed.invalid_tool_calls]
        last = AIMessageChunk(
            content="",
            additional_kwargs={_EXTRA: extras} if any(extras.values()) else {},
            tool_call_chunks=[
                tool_call_chunk(name=name, args=json.dumps(args), id=id_, index=index)
                for index, (name, args, id_) in enumerate(calls)
            ],
            usage_metadata=parsed.usage_metadata,
            response_metadata={"model_name": self.model_name, "id": response_id},
        )
        ending = generation.generation_info if finish_reason else None
        return ChatGenerationChunk(message=last, generation_info=ending)


def extra_field_names(messages: list[BaseMessage]) -> set[str]:
    parts = (part for sent in messages for part in sent.additional_kwargs.get(_EXTRA, {}).values())
    return {name for part in parts for name in part}


def _beyond(standard: set[str], part: Json) -> Json:
    return {name: part[name] for name in part if name not in standard and part[name] is not None}
