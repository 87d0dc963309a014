"""Adapts requests to what a server has refused, or has left out of a reply."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from json import JSONDecodeError
from typing import Any, Self

from langchain_core.exceptions import IncompleteStreamError
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage

from flopsmith.agents.access import faults
from flopsmith.agents.access.compatible import Endpoint, extra_field_names
from flopsmith.agents.access.reply import Reply

ROOMY_OUTPUT_TOKENS = 32_000
"""Enough for a model to think and then write a whole kernel."""
_BROKEN_STREAMS = 2
"""After so many retries of one call, a broken stream is no accident."""

_SAMPLING = ("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty", "seed")
_LIMIT = r"max_?(completion_|output_?)?tokens"
# Fields of chat models, and how servers name them in a refusal.
_OPTIONAL = {name: name for name in _SAMPLING} | {
    "reasoning_effort": r"effort|thinking[ _]?(level|config)|support (thinking|reasoning)",
    "max_tokens": _LIMIT,
    "max_output_tokens": _LIMIT,
}
_FLAGS = {
    "reasoning_effort": "--reasoning-effort",
    "max_tokens": "--max-output-tokens",
    "max_output_tokens": "--max-output-tokens",
}
_NEEDS_RESPONSES = r"/responses\b|\bresponses api"
_LOST_REASONING = r"reasoning_(content|details)|signature"
_NO_STREAM = r"(?=.*\bstream(ing)?\b).*(support|cannot|not allowed|not implemented|verif|unknown)"


@dataclass(frozen=True)
class Variant:
    """A way to ask a model. It is kept for later calls once it has had a reply."""

    chat: BaseChatModel
    takes_tools: bool = True
    marks_cache: bool = False
    retells_history: bool = False
    """Earlier turns go as text, because the client drops reasoning that the server wants back."""
    may_raise_limit: bool = False
    """No output limit was chosen, and none has been tried."""
    has_raised_limit: bool = False
    has_tried_responses: bool = False
    caveats: tuple[str, ...] = ()
    """What the user does not get. Each continues a sentence that begins with the model's name."""

    def after_refusal(
        self, error: Exception, detail: str, messages: Sequence[BaseMessage], sent_tools: bool
    ) -> Self | None:
        """A variant without whatever the error refuses. None if it refuses nothing optional."""
        if isinstance(self.chat, Endpoint) and (changed := self._for_endpoint(error, messages)):
            return changed
        if not self.retells_history and faults.refuses(error, _LOST_REASONING):
            return replace(self, retells_history=True)
        if self.marks_cache and faults.refuses(error, "cache_control"):
            return replace(self, marks_cache=False)._noting(
                f"refuses prompt caching ({detail}), so each call pays for its whole prompt."
            )
        if getattr(self.chat, "stream_usage", None) and faults.refuses(error, "stream_options"):
            return self._setting(stream_usage=False)
        if self.is_streamed and faults.refuses_feature(error, _NO_STREAM):
            return self._setting(disable_streaming=True)
        for field, pattern in _OPTIONAL.items():
            if self._can_leave_out(field) and faults.refuses(error, pattern):
                return self._setting(**{field: None})._noting(
                    f"refuses {_FLAGS.get(field, field)} ({detail}), so it is asked without."
                )
        if sent_tools and (isinstance(error, NotImplementedError) or faults.refuses_tools(error)):
            return replace(self, takes_tools=False)._noting(
                f"refuses tools ({detail}), so it is asked without: it cannot check or profile a "
                "draft before it answers."
            )
        return None

    def after_failures(self, error: Exception, count: int) -> Self:
        is_broken = isinstance(error, IncompleteStreamError | JSONDecodeError)
        if is_broken and count > _BROKEN_STREAMS and isinstance(self.chat, Endpoint):
            return self._setting(disable_streaming=True)
        return self

    def after_reply(self, reply: Reply) -> Self:
        """Makes up for a low default limit, and for streams that hold no token counts."""
        if not isinstance(self.chat, Endpoint):
            return self
        is_low = reply.hit_output_limit and reply.usage.output_tokens < ROOMY_OUTPUT_TOKENS
        if is_low and self.may_raise_limit:
            raised = replace(self, may_raise_limit=False, has_raised_limit=True)
            return raised._setting(max_tokens=ROOMY_OUTPUT_TOKENS)
        if reply.message.usage_metadata is None and self.is_streamed:
            return self._setting(disable_streaming=True)
        return self

    @property
    def is_streamed(self) -> bool:
        return bool(getattr(self.chat, "streaming", False)) and not self.chat.disable_streaming

    def _for_endpoint(self, error: Exception, messages: Sequence[BaseMessage]) -> Self | None:
        chat = self.chat
        assert isinstance(chat, Endpoint)
        cause = faults.cause_of(error)
        if self.has_tried_responses and chat.use_responses_api and cause == "model":
            return self._setting(use_responses_api=False, store=None)  # The gateway lacks it.
        may_try_responses = not (self.has_tried_responses or chat.use_responses_api)
        if may_try_responses and faults.refuses_feature(error, _NEEDS_RESPONSES):
            tried = replace(self, has_tried_responses=True)
            return tried._setting(use_responses_api=True, store=False)
        newer = "max_completion_tokens"
        if chat.max_tokens and chat.limit_parameter != newer and faults.refuses(error, newer):
            return self._setting(limit_parameter=newer)
        if self.has_raised_limit and cause in ("request", "context"):
            return replace(self, has_raised_limit=False)._setting(max_tokens=None)
        sent = extra_field_names(list(messages)) - chat.withheld
        if refused := {name for name in sent if faults.refuses(error, rf"\b{re.escape(name)}\b")}:
            return self._setting(withheld=chat.withheld | refused)
        return None

    def _can_leave_out(self, field: str) -> bool:
        is_required = field == "max_tokens" and "anthropic" in type(self.chat).__name__.lower()
        return getattr(self.chat, field, None) is not None and not is_required

    def _setting(self, **fields: Any) -> Self:
        return replace(self, chat=self.chat.model_copy(update=fields))

    def _noting(self, caveat: str) -> Self:
        return replace(self, caveats=(*self.caveats, caveat))
