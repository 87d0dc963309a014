"""`flopsmith run`."""

from typing import Annotated

from typer import Option

from flopsmith.cli import options
from flopsmith.cli.driving import drive


def run(
    task: options.RunTask = None,
    example: options.Example = None,
    shape: options.Shape = None,
    model: options.Model = None,
    base_url: options.BaseUrl = None,
    evaluator: options.Evaluator = None,
    rounds: options.Rounds = None,
    width: options.Width = None,
    patience: options.Patience = None,
    max_minutes: options.MaxMinutes = None,
    max_tokens: options.MaxTokens = None,
    max_dollars: options.MaxDollars = None,
    tune: options.Tune = None,
    effort: options.Effort = None,
    translate: Annotated[
        bool | None, Option(help="Translate the winner to CUDA and HIP. Default: no.")
    ] = None,
    target: options.Target = None,
    sandbox: options.Sandbox = None,
    python: options.Python = None,
    timeout: options.Timeout = None,
    out: options.Out = None,
    resume: options.Resume = None,
    reply: options.Reply = None,
    as_json: options.Json = False,
) -> None:
    """Make a task's kernel faster, and prove it."""
    given = {
        **{"example": example, "shape": shape},
        **{"model": model, "base_url": base_url, "evaluator": evaluator},
        **{"rounds": rounds, "width": width, "patience": patience},
        **{"max_minutes": max_minutes, "max_tokens": max_tokens, "max_dollars": max_dollars},
        **{"target": target, "sandbox": sandbox, "python": python, "timeout": timeout},
        **{"tune": tune, "effort": effort, "translate": translate, "out": out},
    }
    drive(task, None, given, resume, reply, as_json)
