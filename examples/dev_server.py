"""The graph that `langgraph dev` serves. FLOPSMITH_MODEL and OPENAI_BASE_URL choose its model."""

import os
import time
from pathlib import Path

import flopsmith

# Outside the project, because the server restarts whenever a .py file in it changes.
_RUNS = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "flopsmith", "runs")

graph = flopsmith.build_graph(out=_RUNS / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
