"""Ends the process once its traces are sent, or once that has taken too long."""

import os
import sys
from typing import NoReturn

_FLUSH_SECONDS = 5


def leave(status: int) -> NoReturn:
    if "langsmith.client" not in sys.modules or _traces_are_sent():
        sys.exit(status)
    sys.stdout.flush()
    print(
        f"warning: LangSmith did not answer in {_FLUSH_SECONDS} s, so the trace is incomplete. "
        "Check LANGSMITH_ENDPOINT and the network.",
        file=sys.stderr,
        flush=True,
    )
    os._exit(status)  # An ordinary exit would wait for the client's threads.


def _traces_are_sent() -> bool:
    from flopsmith.store.events import flush_traces

    return flush_traces(_FLUSH_SECONDS)
