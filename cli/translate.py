"""`flopsmith translate`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from flopsmith.cli import options
from flopsmith.cli.driving import drive


def translate(
    task: options.RunTask = None,
    kernel: Annotated[
        Path | None, Option(metavar="FILE", help="The Triton kernel. Default: the task's own.")
    ] = None,
    example: options.Example = None,
    shape: options.Shape = None,
    model: options.Model = None,
    base_url: options.BaseUrl = None,
    evaluator: options.Evaluator = None,
    rounds: options.Rounds = None,
    patience: options.Patience = None,
    max_minutes: options.MaxMinutes = None,
    max_tokens: options.MaxTokens = None,
    max_dollars: options.MaxDollars = None,
    target: options.Target = None,
    sandbox: options.Sandbox = None,
    python: options.Python = None,
    timeout: options.Timeout = None,
    out: options.Out = None,
    resume: options.Resume = None,
    reply: options.Reply = None,
    as_json: options.Json = False,
) -> None:
    """Turn a Triton kernel into one file of CUDA that also builds as HIP."""
    given = {
        **{"example": example, "shape": shape},
        **{"model": model, "base_url": base_url, "evaluator": evaluator},
        **{"rounds": rounds, "patience": patience, "optimize": False, "translate": True},
        **{"max_minutes": max_minutes, "max_tokens": max_tokens, "max_dollars": max_dollars},
        **{"target": target, "sandbox": sandbox, "python": python, "timeout": timeout, "out": out},
    }
    drive(task, kernel, given, resume, reply, as_json)
