"""Imports kernel files as a runner does, in a process of its own, since the hooks are for good."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from flopsmith.profiler.cards import card_for_target
from flopsmith.prompts.render import quoted_file
from flopsmith.worker.native.compilers import missing_compiler
from tests.support.machine import ROOT

TEMPLATE = quoted_file("translator/template.py")


def edited(old, new, source=TEMPLATE):
    assert source.count(old) == 1
    return source.replace(old, new)


def line_with(text, source):
    return next(n for n, line in enumerate(source.split("\n"), 1) if text in line)


@cache
def lack(target, on_gpu=False):
    return missing_compiler(card_for_target(target), on_gpu)


def build_all(sources, target, folder, on_gpu=False, traced=(), env=None):
    """For each named source: how its import and one call ended, and the traced names owned."""
    job = {"sources": sources, "target": target, "on_gpu": on_gpu, "traced": traced}
    subprocess.run(
        [sys.executable, "-m", "tests.translator.builder", folder],
        input=json.dumps(job),
        text=True,
        cwd=ROOT,
        env=os.environ | (env or {}),
        timeout=300,
        check=True,
    )
    return json.loads((folder / "outcomes.json").read_text())


def _main(sources, target, on_gpu, traced):
    import torch

    from flopsmith.worker.modules import import_file
    from flopsmith.worker.native.build import watch_builds
    from flopsmith.worker.no_gpu import Redirect, pretend_gpu

    os.chdir(sys.argv[1])
    pretend_gpu(card := card_for_target(target))
    outcomes = {}
    for name, source in sources.items():
        builds = watch_builds(card, on_gpu)
        path = Path.cwd() / f"{name}.py"
        path.write_text(source)
        outcome = outcomes[name] = {"imported": False, "raised": None}
        try:
            with Redirect("cpu"):
                model = import_file(path).ModelNew()
                outcome["imported"] = True
                if not on_gpu:
                    model(*[torch.ones(4, 8)] * (model.forward.__code__.co_argcount - 1))
        except BaseException as error:
            outcome["raised"], outcome["message"] = type(error).__name__, str(error)
            outcome |= {key: getattr(error, key, None) for key in ("code", "line")}
        outcome |= {"count": builds.count, "owned": list(filter(builds.owns, traced))}
    Path("outcomes.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    _main(**json.load(sys.stdin))
