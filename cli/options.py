"""Flags that several commands share. A default of None leaves the choice to the settings."""

from pathlib import Path
from typing import Annotated

from typer import Option

TASK_HELP = "A built-in task, or a folder with task.py and kernel.py."

Task = Annotated[str, Option(metavar="NAME_OR_PATH", help=TASK_HELP)]
Kernel = Annotated[
    Path | None, Option(metavar="FILE", help="The kernel to judge. Default: the task's own.")
]
Target = Annotated[
    str | None,
    Option(metavar="ARCH", help="gfx942, gfx950, sm_90... Default: the GPU found, else gfx942."),
]
Sandbox = Annotated[
    str | None,
    Option(
        metavar="KIND", help="auto (the default), local, docker, ray, or process (no isolation)."
    ),
]
Python = Annotated[
    Path | None, Option(metavar="PATH", help="Use this interpreter's torch and Triton.")
]
Timeout = Annotated[
    float | None, Option(metavar="SECONDS", help="For one candidate. Default: 120.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON document, and nothing else.")]
