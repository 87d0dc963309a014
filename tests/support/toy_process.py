"""The command line with the toy judge, in a process of its own that starts quickly."""

import multiprocessing
import os
import resource
import time
from pathlib import Path

_SLOW_IMPORTS = [
    "flopsmith.graph.standalone",
    "flopsmith.agents.access.endpoint",
    "flopsmith.cli.app",
    "openai.resources.chat",
    "pytest",
]
_JUDGE_SECONDS = 0.03


def start(notes: Path, *arguments, file_size_limit=None) -> multiprocessing.Process:
    """Its output goes to `notes`/output, and the judge's work to `notes`/work, a line each.

    With no limit it is there to be killed, and waits for that even if it has finished.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_SLOW_IMPORTS)
    process = context.Process(target=_main, args=(notes, [*map(str, arguments)], file_size_limit))
    process.start()
    return process


def _main(notes, arguments, file_size_limit):
    from flopsmith.cli.app import main
    from tests.support.toy_judge import ToyJudge, ToyJudges

    class SlowJudge(ToyJudge):
        def note(self, work, source):
            with (notes / "work").open("a") as log:
                print(work, repr(source), file=log)
            time.sleep(_JUDGE_SECONDS)

    output = os.open(notes / "output", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (1, 2):
        os.dup2(output, stream)
    if file_size_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, file_size_limit))
    try:
        main(arguments, ToyJudges(ToyJudge if file_size_limit else SlowJudge))
    except SystemExit as end:
        if not (end.code or file_size_limit):
            time.sleep(60)
        raise
