"""A judge and chat models that answer at once, and what the tests ask about a run folder."""

import fcntl
import os
from collections.abc import Callable
from itertools import cycle
from typing import Any

from langchain_core.language_models import BaseChatModel, GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from tests.support.machine import CASES
from tests.support.toy_judge import AnyTaskJudge

TASK = {"task": str(CASES / "relu")}
START = (CASES / "relu" / "kernel.py").read_text()
PATIENCE = 60
"""Seconds after which a test gives up waiting for another thread."""


def answer(word="faster"):
    """A model's whole reply. `QuickJudge` knows the words `broken`, `same` and `faster`."""
    return f"Use larger blocks.\n```python\n{START.replace('1024', '4096')}WORD = '{word}'\n```\n"


class QuickJudge(AnyTaskJudge):
    def _speedup(self, source):
        return None if "'broken'" in source else 2.0 if "'faster'" in source else 1.0


def fake_model(*words):
    """LangChain's own fake, which streams and cannot bind tools."""
    return GenericFakeChatModel(messages=cycle([answer(word) for word in words or ["faster"]]))


class CallingModel(BaseChatModel):
    """Replies with whatever `reply` returns."""

    reply: Callable[[], Any]

    @property
    def _llm_type(self):
        return "calling"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **_):
        reply = self.reply()
        message = AIMessage(reply) if isinstance(reply, str) else reply
        return ChatResult(generations=[ChatGeneration(message=message)])


def is_locked(folder):
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False
