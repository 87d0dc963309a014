"""Under `ainvoke`, nodes share asyncio's few threads, which would cap the width of a round."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig


class OnOwnThread(Runnable[Any, Any]):
    def __init__(self, node: Callable[[Any], Any]) -> None:
        self._node = node

    def invoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> Any:
        return self._node(input)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> Any:
        thread = ThreadPoolExecutor(1)
        work = thread.submit(copy_context().run, self._node, input)
        thread.shutdown(wait=False)
        return await asyncio.wrap_future(work)
