"""Tasks and kernels that have a backward pass."""

from pathlib import Path

from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from tests.formats.judges import pool

CASES = Path(__file__).parent / "cases"
TWO_PASSES = CASES / "two_passes"
TASK, PLAIN, GATED = (
    (CASES / "gated" / name).read_text() for name in ("task.py", "kernel.py", "both_passes.py")
)
TRAINING = 'TIMED_MODE = "training"\n'


def edited(source, *changes):
    """`changes` are pairs of old and new text."""
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in source, old
        source = source.replace(old, new)
    return source


def write_task(folder, task=TASK + TRAINING, kernel=PLAIN):
    folder.mkdir(exist_ok=True)
    (folder / "task.py").write_text(task)
    (folder / "kernel.py").write_text(kernel)
    return folder


def judge_of(task, example=None, shapes=(), mode=None, max_memory=None, on=None):
    return SandboxedJudge.of(read_task(task, example, shapes, mode, max_memory), on or pool())
