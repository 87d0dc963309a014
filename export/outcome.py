"""What an export has done: `export.json`, the words for it, and the folder that it goes into."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError
from rich.console import Console

from flopsmith.files import write_atomically
from flopsmith.formats.registry import format_of
from flopsmith.formats.task import TaskSources
from flopsmith.judge.coverage import coverage
from flopsmith.judge.verdict import Speed
from flopsmith.protocol.domain import Domain
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.export import CheckResult, OpGradients, PatchGradients, Shapes
from flopsmith.protocol.failures import ExportCode, NoteCode
from flopsmith.report.result import Result
from flopsmith.report.terminal import say
from flopsmith.report.text import ratio_text

INTERPRETER = "Triton's interpreter (no card)"
"""As the exported module calls it, in `worker/export/runtime/op_launches.py`."""
_INDEX = "export.json"
_BUILT_IN_FILE = "kernel.py"
_CHECKS = {
    "values": "values",
    "opcheck": "opcheck",
    "compiles": "torch.compile(fullgraph=True)",
    "gradients": "gradients",
    "training": "the winner's backward pass (interleaved, checkpointed and compiled)",
    "fallback": "the fallback",
    "fast_path": "the eager fast path",
    "range": "each range, also under torch.compile(dynamic=True)",
    "cuda_graph": "a CUDA graph",
    "trace": "tracing through wrap_triton",
    "double_backward": "double backward (right, or raises)",
    "winner": "that the winner runs",
    "outside": "that other calls run the original",
}
_PATCH_GRADIENTS = {
    "original": "A call that autograd records runs your original code. Other calls run the winner.",
    "winner": "The winner gives those that were checked, and your original code any others.",
    "none": "There are none, because the original has none.",
}
_OP_GRADIENTS = {
    "winner": "They come from the winner's own backward pass, which has no second derivative.",
    "reference": "They come from differentiating the PyTorch reference, which runs again for that.",
    "original": "It keeps the original's backward, so only the patch makes training faster.",
    "none": "There are none, because the original has none. Asking for one raises.",
}


class NoModule(Exception):
    """Says why no module is written."""

    def __init__(self, code: ExportCode, reason: str) -> None:
        super().__init__(reason)
        self.code: ExportCode = code


class VerifiedMachine(BaseModel):
    """A machine on which the exported module runs the winner."""

    device: str
    torch: str
    triton: str
    shapes: tuple[Shapes, ...]
    by: list[Literal["run", "export"]]

    @classmethod
    def of(cls, device: str, torch: str, triton: str, by: Literal["run", "export"]) -> Self:
        torch, triton = torch.partition("+")[0], triton.partition("+")[0]
        shapes: tuple[Shapes, ...] = ("CHECK",) if device == INTERPRETER else ("CHECK", "BENCH")
        return cls(device=device, torch=torch, triton=triton, shapes=shapes, by=[by])

    def __str__(self) -> str:
        shapes = " and ".join(self.shapes)
        return f"{self.device}, torch {self.torch}, Triton {self.triton}, at the {shapes} shapes"


class Export(BaseModel):
    """`export.json`, whose fields docs/export.md describes."""

    format: Literal[1] = 1
    folder: str = ""
    """The paths below are relative to it."""
    task: str
    improved: bool
    speed: Speed | None
    """As the run found it, without the op's own time on the host."""
    domain: Domain | None = None
    patch: str | None = None
    patched_file: str
    patch_gradients: dict[str, PatchGradients] = {}
    patch_checks: list[CheckResult] = []
    patch_unchecked: str | None = None
    """Why the patched file was not run."""
    submission: str | None = None
    """For a leaderboard's problem, in place of a patch and a module."""
    module: str | None = None
    no_module: str | None = None
    test: str | None = None
    functions: list[str] = []
    ops: list[str] = []
    gradients: dict[str, OpGradients] = {}
    verified: list[VerifiedMachine] = []
    ranges: list[dict[str, tuple[int, int]]] = []
    """The sizes throughout which the module runs the winner."""
    checks: list[CheckResult] = []
    notes: list[str] = []
    codes: list[NoteCode] = []
    """Of the export's own notes, and of `no_module`."""
    files: dict[str, str] = {}
    """The SHA-256 of each, by which a later export knows what it may replace."""

    @classmethod
    def of(
        cls,
        task: TaskSources,
        result: Result,
        winner: str,
        was_judged: bool,
        not_judged: str | None,
    ) -> Self:
        """With no files yet. `was_judged` is false if the winner has been edited since the run."""
        speed = result.best.verdict.speed if was_judged else None
        # A run also reports the start with its autotuner pinned, which may be no faster.
        improved = winner != task.start and (speed is None or speed.standing == "faster")
        export = cls(
            task=task.name, improved=improved, speed=speed, patched_file=patched_file(task)
        )
        if not_judged:
            text = f"The winner could not be judged again here: {not_judged.rstrip('.')}."
            export.note("not_judged_again", text)
        if not was_judged:
            text = f"{result.best.file} has been edited, so the run's speed is not its own."
            export.note("edited_winner", text)
        return export

    def note(self, code: NoteCode, text: str) -> None:
        self.codes.append(code)
        self.notes.append(text)

    @property
    def gain(self) -> str:
        if not self.improved:
            return "Nothing beat the start, so this is no faster than the original."
        if self.speed is None:
            return "Its speed is not known."
        peer = self.speed.over_compiled
        over_peer = f" and {ratio_text(peer)} over torch.compile" if peer else ""
        return f"{ratio_text(self.speed)} over the start{over_peer}, {self.speed.basis}."

    @property
    def patch_faults(self) -> list[CheckResult]:
        return [check for check in self.patch_checks if check.is_fault]

    def about_the_patch(self) -> Iterator[tuple[str, str]]:
        """Labelled lines for the terminal."""
        for whose, text in _PATCH_GRADIENTS.items():
            if names := [name for name, found in self.patch_gradients.items() if found == whose]:
                yield f"Gradients of the patched {', '.join(names)}", text
        yield from _results(self.patch_checks, "the patched file")
        has_gradients = any(whose != "none" for whose in self.patch_gradients.values())
        if self.patch_unchecked:
            yield "Unchecked", f"The patched file was not run, because {self.patch_unchecked}."
        elif has_gradients and all(check.check != "gradients" for check in self.patch_checks):
            yield "Unchecked", "The patched file's gradients: the original gave none to compare."

    def about_the_module(self) -> Iterator[tuple[str, str]]:
        """Labelled lines for the terminal and the module's docstring."""
        yield "Verified on", "; ".join(map(str, self.verified)) + ". Elsewhere the original runs."
        ends = (", ".join(f"{n}={a}..{b}" for n, (a, b) in sizes.items()) for sizes in self.ranges)
        if ranges := "; ".join(dict.fromkeys(ends)):
            yield "Ranges", f"{ranges}. compile_ahead() compiles all of that before the first call."
        if all(machine.device == INTERPRETER for machine in self.verified):
            yield (
                "No card",
                "It has not run on a GPU, and uses the original there. Export again on one.",
            )
        for name, kind in self.gradients.items():
            yield f"Gradients of the exported {name}", _OP_GRADIENTS[kind]
        # Where there are none, the check is only that asking raises.
        has_none = all(kind == "none" for kind in self.gradients.values())
        shown = [c for c in self.checks if c.problem or not (has_none and c.check == "gradients")]
        yield from _results(shown, "the op")


def patched_file(task: TaskSources) -> str:
    return task.origin.path if task.origin else _BUILT_IN_FILE


def _results(checks: list[CheckResult], subject: str) -> Iterator[tuple[str, str]]:
    failed = {check.check: check.problem for check in checks if check.problem}
    ran = {check.check for check in checks}
    if passed := [text for name, text in _CHECKS.items() if name in ran - failed.keys()]:
        yield "Passed", f"{', '.join(passed)}, on {subject}."
    for name, problem in failed.items():
        yield "Failed", f"{_CHECKS[name]}, on {subject}: {problem}"


def show_export(export: Export, console: Console) -> None:
    folder = Path(export.folder)
    folder = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    lines = [("Winner", export.gain), *coverage(export.domain)]
    if export.submission:
        lines.append(("Submission", str(folder / export.submission)))
    elif export.patch:
        lines.append(("Patch", f"{folder / export.patch}, for git apply on {export.patched_file}"))
        lines += export.about_the_patch()
    else:
        lines.append(("No patch", f"{export.patched_file} stays as it is."))
        lines += _results(export.patch_faults, "the patched file")
    if export.module:
        lines.append(("Module", f"{folder / export.module}, with {', '.join(export.functions)}"))
        lines += [*export.about_the_module(), ("Test", str(folder / str(export.test)))]
    elif not export.submission:
        lines.append(("No module", f"{export.no_module}."))
    for label, text in (*lines, *(("Note", note) for note in export.notes)):
        is_caveat = label in ("No card", "Failed", "Unchecked", "No module", "Note")
        say([text], label, "yellow" if is_caveat else "bold", console)


def gradient_cautions(task: TaskSources, result: Result) -> list[str]:
    """What a run says to someone who would copy its winner over their own file."""
    may_have_gradients = result.starts_from_eager or "def backward" in task.start
    if result.best.is_start or not task.origin or format_of(task).submission:
        return []
    if (domain := result.best.verdict.domain) and domain.functions:
        return [
            f"{result.best.file} is right only for the calls and gradients that were checked, so "
            f"do not copy it over {task.origin.path}. `flopsmith export` writes a patch that gives "
            "all others to your own code."
        ]
    if not may_have_gradients:
        return []
    return [
        f"{result.best.file} was judged only with the gradients that the task asks for, so a copy "
        f"of it over {task.origin.path} may stop a model from learning. `flopsmith export` writes "
        "a patch that keeps them all."
    ]


# ---- The folder ----


def require_folder(folder: Path) -> None:
    if any(os.path.lexists(path) and not path.is_dir() for path in (folder, *folder.parents)):
        raise UsageError(f"{folder} cannot be a folder: a file is in the way. Give another --out.")


def write_export(folder: Path, export: Export, files: Mapping[str, bytes]) -> Export:
    """Replaces only what an earlier export wrote and nobody has edited, or else writes nothing."""
    earlier = _written_earlier(folder)
    for name, data in files.items():
        path = folder / name
        if not path.resolve().is_relative_to(folder.resolve()):
            raise UsageError(f"{path} would lie outside {folder}. Give another --out.")
        require_folder(path.parent)
        if os.path.lexists(path) and _digest_of(path) not in (earlier.get(name, ""), _digest(data)):
            raise _would_overwrite(path)
    digests = {name: _digest(data) for name, data in files.items()}
    export = export.model_copy(update={"files": digests})
    index = export.model_dump_json(indent=2, exclude={"folder"}, ensure_ascii=True) + "\n"
    for name, data in {**files, _INDEX: index.encode()}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / name, data)
    for path, digest in ((folder / name, earlier[name]) for name in earlier.keys() - files.keys()):
        if path.resolve().is_relative_to(folder.resolve()) and _digest_of(path) == digest:
            path.unlink()
            with suppress(OSError):
                path.parent.rmdir()
    return export.model_copy(update={"folder": str(folder)})


def _written_earlier(folder: Path) -> dict[str, str]:
    if not os.path.lexists(folder / _INDEX):
        return {}
    try:
        return Export.model_validate_json((folder / _INDEX).read_bytes()).files
    except (ValidationError, OSError):
        raise _would_overwrite(folder / _INDEX) from None


def _would_overwrite(path: Path) -> UsageError:
    return UsageError(
        f"The export would overwrite {path}, which is yours or has been edited. Nothing was "
        "written. Move it away, or give another --out."
    )


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _digest_of(path: Path) -> str | None:
    return _digest(path.read_bytes()) if path.is_file() and not path.is_symlink() else None
