"""Counts how many files of a public benchmark flopsmith takes as they are.

    python benchmarks/public_tasks.py RESULTS.jsonl FOLDER_OR_FILE... [--jobs 2]

Each file's own kernel is judged, and then a copy in which every stored value is one too large.
With --alone, a file whose tests did not end well under the judge is run as a script, outside any
sandbox, to see whether it works at all.
Files that RESULTS.jsonl already holds are not judged again.
"""

import argparse
import ast
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from flopsmith.graph.judges import Judges, one_shot_check
from flopsmith.protocol.errors import FlopsmithError
from flopsmith.protocol.referee import DEFAULT_TIMEOUT
from flopsmith.pysource.parsing import parse_python
from flopsmith.sandbox.gpu_lock import FOLDER_VARIABLE
from flopsmith.store.settings import Settings

_STORES = ("store", "atomic_add", "atomic_max", "atomic_min")


def with_wrong_stores(source: str) -> str:
    tree = parse_python(source)
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        if isinstance(call.func, ast.Attribute) and call.func.attr in _STORES:
            call.args[1:2] = map(_plus_one, call.args[1:2])
            for keyword in (given for given in call.keywords if given.arg in ("value", "val")):
                keyword.value = _plus_one(keyword.value)
    return ast.unparse(tree) + "\n"


def _plus_one(value: ast.expr) -> ast.expr:
    return ast.BinOp(value, ast.Add(), ast.Constant(1))


def own_error(path: Path) -> str | None:
    """Why the file fails as a plain script, if it does."""
    with tempfile.TemporaryDirectory() as folder, suppress(subprocess.TimeoutExpired):
        command = [sys.executable, str(path.absolute())]
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=DEFAULT_TIMEOUT)
        if done.returncode:
            return f"exit {done.returncode}: {done.stderr.decode(errors='replace')[-400:]}"
    return None  # A slow file is not a broken one.


def judged(path: Path, target: str | None, alone: bool, wrong_copy: bool) -> dict[str, Any]:
    began, row = time.monotonic(), dict[str, Any](file=f"{path.parent.name}/{path.name}")
    try:
        settings = Settings(target=target)
        with closing(Judges()) as judges, one_shot_check(path, None, settings, judges) as subject:
            verdict = subject.verdict()
            row["outcome"] = {True: "passes", False: "refused", None: "not run"}[verdict.correct]
            row |= {"why": verdict.failure and verdict.failure.message, "codes": verdict.codes}
            if wrong_copy and verdict.correct and not subject.judge.setup.library_calls:
                wrong = subject.judge.check(with_wrong_stores(subject.source))
                row["wrong_copy"] = wrong.failure.kind if wrong.failure else "not refused"
    except FlopsmithError as error:
        row |= {"outcome": f"exit {error.exit_code}", "why": str(error)}
    tests_ended_well = row["outcome"] == "passes" and "example_failed" not in row["codes"]
    if alone and not tests_ended_well and (error_alone := own_error(path)):
        row |= {"outcome": "fails on its own", "alone": error_alone}
    return row | {"seconds": round(time.monotonic() - began)}


def share_the_gpu_freely(folder: str) -> None:
    """Gives this process a lock of its own: a count uses no times, and needs no quiet card."""
    os.environ[FOLDER_VARIABLE] = tempfile.mkdtemp(dir=folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--target")
    parser.add_argument("--alone", action="store_true")
    parser.add_argument("--no-wrong-copy", dest="wrong_copy", action="store_false")
    given = parser.parse_args()
    given.results.touch()
    rows = [json.loads(line) for line in given.results.read_text().splitlines()]
    files = [f for p in given.paths for f in (sorted(p.glob("*.py")) if p.is_dir() else [p])]
    files = [f for f in files if f"{f.parent.name}/{f.name}" not in {row["file"] for row in rows}]
    with (
        tempfile.TemporaryDirectory() as locks,
        ProcessPoolExecutor(given.jobs, initializer=partial(share_the_gpu_freely, locks)) as pool,
        given.results.open("a") as results,
    ):
        jobs = [pool.submit(judged, f, given.target, given.alone, given.wrong_copy) for f in files]
        for job in as_completed(jobs):
            rows.append(job.result())
            print(json.dumps(rows[-1]), file=results, flush=True)
    print(Counter(row["outcome"] for row in rows))
    print("Wrong copies:", Counter(row["wrong_copy"] for row in rows if "wrong_copy" in row))


if __name__ == "__main__":
    main()
