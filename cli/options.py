"""Flags that several commands share. A default of None leaves the choice to the settings."""

from pathlib import Path
from typing import Annotated

from typer import Option

TASK_HELP = (
    "A built-in task, a task folder, FILE.py:FUNCTION, or a TritonBench, GEAK or KernelBench file."
)

Task = Annotated[str, Option(metavar="NAME_OR_PATH", help=TASK_HELP)]
Kernel = Annotated[
    Path | None, Option(metavar="FILE", help="The kernel to judge. Default: the task's own.")
]
Example = Annotated[
    Path | None,
    Option(metavar="FILE", help="A script or pytest file that calls the task's function."),
]
Shape = Annotated[
    list[str] | None,
    Option(metavar="NAME=VALUE,...", help="A shape to time, in place of the task's. May repeat."),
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

_MODEL_HELP = (
    "A model at an OpenAI-compatible endpoint, or builtin (the tuner alone), manual or "
    "replay:RUN. Default: FLOPSMITH_MODEL; else, with OPENAI_API_KEY, an OpenAI model; "
    "else builtin."
)

RunTask = Annotated[str | None, Option(metavar="NAME_OR_PATH", help=TASK_HELP)]
Model = Annotated[str | None, Option(metavar="NAME", help=_MODEL_HELP)]
BaseUrl = Annotated[str | None, Option(metavar="URL", help="The model's endpoint.")]
Evaluator = Annotated[
    str | None, Option(metavar="NAME", help="Default: --model. builtin is the rules alone.")
]
Rounds = Annotated[int | None, Option(help="A repair is a round. Default: 8.")]
Width = Annotated[int | None, Option(help="Attempts side by side. Default: 1.")]
Tune = Annotated[bool | None, Option(help="Search parameters. Default: yes.")]
Patience = Annotated[int | None, Option(help="Idle rounds that end it. Default: 4.")]
Effort = Annotated[
    str | None,
    Option(metavar="LEVEL", help="Of the parameter search: quick, normal (the default), thorough."),
]
MaxMinutes = Annotated[float | None, Option(help="Time budget. Default: 60.")]
MaxTokens = Annotated[int | None, Option(help="Token budget. Default: 1,000,000.")]
MaxDollars = Annotated[float | None, Option(help="Cost budget. Default: 5.")]
Out = Annotated[
    Path | None, Option(metavar="DIR", help="The run folder. Default: a new one in runs/.")
]
Resume = Annotated[Path | None, Option(metavar="DIR", help="Go on with this run.")]
Reply = Annotated[
    list[Path] | None, Option(metavar="FILE", help="With --resume: a reply for manual.")
]
