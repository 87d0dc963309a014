"""Optimizes files of TritonBench-G and KernelBench that a seed draws before anyone reads them.

`draw` and `answer` write FOLDER/prompts/NAME-ROUND.md, and take a model's answer from
FOLDER/replies/NAME-ROUND.md. They need no GPU, but on one the prompts have measured times. Both
leave each task with its kernels in FOLDER/kernels, which is all that unseen_table.py needs.
"""

import argparse
import random
import re
import sys
from contextlib import closing, suppress
from pathlib import Path

from pydantic import BaseModel

from benchmarks.side_by_side import side_by_side
from flopsmith.agents.attempt import Attempt
from flopsmith.agents.edit_format import EditRefused
from flopsmith.agents.edits import apply_reply
from flopsmith.formats.task import TaskSources
from flopsmith.graph import standalone
from flopsmith.graph.context import Run
from flopsmith.graph.judges import Judges
from flopsmith.judge.interface import Judge
from flopsmith.judge.verdict import Verdict
from flopsmith.profiler.roofline import floor_us
from flopsmith.protocol.errors import FlopsmithError, UsageError
from flopsmith.protocol.referee import BenchWorkload
from flopsmith.store import replies
from flopsmith.store.run_folder import ATTEMPTS, RunFolder, load
from flopsmith.store.settings import MANUAL, Given

TRITON, _TRITON_FILES = "triton", 12
_LEVELS, _FILES_A_LEVEL = ("level1", "level2", "level3"), 4
_ROUNDS = 3
_COPIES_OF_TENSORS, _GB_OF_PROCESSES = 14, 3
"""Estimates of what a judge holds on the GPU."""
_SHORTEST_US = 2.0
"""Less work than this is lost in the time of a launch."""


class Drawn(BaseModel):
    group: str
    file: str
    error: str | None = None
    """Why it cannot run. A Triton file is then skipped, and a KernelBench file counts as 1.0x."""

    @property
    def name(self) -> str:
        return f"{self.group}_{Path(self.file).stem}"


class Draw(BaseModel):
    seed: int
    files: list[Drawn] = []
    skipped: list[Drawn] = []


class Entry(BaseModel):
    """A task, and the kernels of its replies that a GPU has still to judge."""

    task: TaskSources
    workloads: list[BenchWorkload]
    kernels: dict[int, str] = {}
    """By round."""

    @property
    def gigabytes(self) -> float:
        tensors = sum(at.work.input_bytes + at.work.output_bytes for at in self.workloads)
        traffic = sum(size for at in self.workloads for size, _ in at.work.steps)
        return _GB_OF_PROCESSES + (_COPIES_OF_TENSORS * tensors + traffic) / 1e9


def entry_of(folder: Path, name: str) -> Entry:
    return Entry.model_validate_json((folder / "kernels" / f"{name}.json").read_bytes())


def filling(judge: Judge) -> list[int]:
    """The timed shapes that fill the card, or else all of them."""
    ceilings, works = judge.setup.ceilings, [at.work for at in judge.setup.workloads]
    memory = [(work.input_bytes + work.output_bytes) / ceilings.bytes_per_s for work in works]
    seconds = map(max, memory, (work.matrix_flops / ceilings.matrix_flops for work in works))
    large = [at for at, least in enumerate(seconds) if 1e6 * least >= _SHORTEST_US]
    return large or list(range(len(works)))


def floor_at(judge: Judge, shapes: list[int]) -> float:
    setup, start = judge.setup, judge.dry_run(judge.setup.start_source)
    floors = (
        floor_us(setup.at(at).work, start.at(at), setup.card, setup.ceilings) for at in shapes
    )
    return sum(floors)


def draw(folder: Path, groups: dict[str, Path], seed: int, given: Given, judges: Judges) -> None:
    """Begins a run for each file, which checks it and writes its first prompt."""
    found = load(folder / "draw.json", Draw) or Draw(seed=seed)
    if found.seed != seed:
        raise SystemExit(f"{folder} holds the draw of seed {found.seed}. Name another folder.")
    for group, checkout in groups.items():
        if not (files := sorted(checkout.glob("*.py"))):
            raise SystemExit(f"{checkout} holds no Python files.")
        random.Random(seed).shuffle(files)
        wanted = _TRITON_FILES if group == TRITON else _FILES_A_LEVEL
        for path in files:
            if sum(one.group == group for one in found.files) == wanted:
                break
            drawn = Drawn(group=group, file=path.name)
            if drawn.name in {one.name for one in (*found.files, *found.skipped)}:
                continue
            try:
                advance(folder, drawn.name, str(path), given, judges)
            except FlopsmithError as error:
                drawn.error = str(error)
                print(f"{drawn.name}: {drawn.error}", flush=True)
            (found.skipped if drawn.error and group == TRITON else found.files).append(drawn)
            text = found.model_dump_json(indent=1, exclude_none=True)
            (folder / "draw.json").write_text(text + "\n")


def answer(folder: Path, pattern: str, given: Given | None, judges: Judges, jobs: int = 1) -> None:
    """Stores the replies that have appeared, and with `given` judges those that are not yet."""

    def work(name: str) -> None:
        try:
            if store_reply(folder, name) and given is not None:
                advance(folder, name, "", given, judges)
        except UsageError as error:
            print(f"{name}: {error}", flush=True)

    names = (path.stem for path in (folder / "kernels").glob("*.json"))
    chosen = {name: entry_of(folder, name).gigabytes for name in names if re.search(pattern, name)}
    side_by_side(work, chosen, jobs)


def store_reply(folder: Path, name: str) -> bool:
    """Whether the run then has a reply with no verdict."""
    with closing(RunFolder.open(folder / "runs" / name)) as run:
        for prompt in replies.unanswered_prompts(run.path):
            if (file := folder / "replies" / f"{name}-{int(Path(prompt).stem)}.md").exists():
                replies.store_manual_replies(run, [replies.read_manual_reply(file, run.path)])
                print(f"{file.stem}: stored", flush=True)
        pack(run, entry_of(folder, name).workloads, folder / "kernels" / f"{name}.json")
        return len(list(replies.all_answered(run.path))) > len(run.load_all(ATTEMPTS, Attempt))


def advance(folder: Path, name: str, task: str, given: Given, judges: Judges) -> None:
    """Takes a run as far as its replies go, and copies the prompt that it then waits on."""
    with standalone.begin_or_resume(
        folder / "runs" / name, lambda: task, given, judges, lambda _: None, [], False
    ) as run:
        for prompt in standalone.drive(run).waiting_for:
            copy = folder / "prompts" / f"{name}-{int(Path(prompt).stem)}.md"
            copy.write_text(run.folder.read(prompt))
        pack(run.folder, run.judge.setup.workloads, folder / "kernels" / f"{name}.json")
        print(f"{name}-{len(run.attempts())}: {status(run)}", flush=True)


def status(run: Run) -> str:
    """Of the last attempt, or else of the start."""
    verdict = run.attempts()[-1].verdict if run.attempts() else run.start().verdict
    if verdict.failure:
        return f"refused ({verdict.failure.code}): {' '.join(verdict.failure.message.split()):.160}"
    shapes, speed = filling(run.judge), verdict.speed
    words = ["correct" if verdict.correct else "compiles, but was not run"]
    if speed:
        own = sum(speed.workloads[at].time_us for at in shapes)
        start = sum(speed.workloads[at].start_us for at in shapes)
        words.append(f"{speed.basis} {own:,.1f} µs, {start / own:.2f}x over the start")
        if (start_speed := run.judge.compiled_so_far()) and start_speed.compiled_us:
            words.append(f"torch.compile {start_speed.compiled_us:,.1f} µs")
    words.append(f"floor {floor_at(run.judge, shapes):,.1f} µs")
    return "; ".join(words + [code for code in verdict.codes if code == "too_small_to_time"])


def pack(run: RunFolder, workloads: list[BenchWorkload], file: Path) -> None:
    entry = Entry(task=run.manifest.task, workloads=workloads)
    attempts = {attempt.id: attempt for attempt in run.load_all(ATTEMPTS, Attempt)}
    for assignment in replies.all_answered(run.path):
        if attempt := attempts.get(assignment.id):
            if attempt.file and _may_pass(attempt.verdict):
                entry.kernels[attempt.round] = run.read(attempt.file)
        elif stored := run.load(
            replies.transcript_name(assignment.id, "author"), replies.Transcript
        ):
            with suppress(EditRefused):
                text = stored.replies[-1].message.text
                entry.kernels[assignment.round] = apply_reply(assignment.source, text)
    file.write_text(entry.model_dump_json())


def _may_pass(verdict: Verdict) -> bool:
    """What is too slow for the interpreter need not be for a GPU."""
    return verdict.failure is None or verdict.failure.kind == "timeout"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    drawing, answering = commands.add_parser("draw"), commands.add_parser("answer")
    for name in ("folder", "tritonbench", "kernelbench"):
        drawing.add_argument(name, type=Path)
    drawing.add_argument("--seed", type=int, required=True)
    drawing.add_argument("--target", default="sm_90")
    for command in (drawing, answering):
        command.add_argument("--python", type=Path, default=Path(sys.executable))
    answering.add_argument("folder", type=Path)
    answering.add_argument("--only", default="", help="The names that match this pattern.")
    answering.add_argument("--jobs", type=int, default=1)
    answering.add_argument("--tune", action="store_true", help="With --effort quick.")
    answering.add_argument("--unjudged", action="store_true", help="Only store the replies.")
    flags = parser.parse_args()
    with closing(Judges()) as judges:
        if flags.command == "answer":
            asked = {"tune": flags.tune, "effort": "quick", "python": flags.python}
            judged = None if flags.unjudged else asked
            return answer(flags.folder, flags.only, judged, judges, flags.jobs)
        for name in ("runs", "prompts", "replies", "kernels"):
            (flags.folder / name).mkdir(parents=True, exist_ok=True)
        groups = {TRITON: flags.tritonbench} | {one: flags.kernelbench / one for one in _LEVELS}
        given = {"model": MANUAL, "rounds": _ROUNDS, "tune": False}
        given |= {"target": flags.target, "python": flags.python}
        return draw(flags.folder, groups, flags.seed, given, judges)


if __name__ == "__main__":
    main()
