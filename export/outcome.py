"""What an export has done: `export.json`, and the words for it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel
from rich.console import Console

from flopsmith.export.facts import Finding, Shapes
from flopsmith.export.guards import Whose
from flopsmith.judge.verdict import Speed
from flopsmith.report.terminal import say
from flopsmith.report.text import ratio_text

INTERPRETER = "Triton's interpreter (no card)"
"""As the exported module calls it, in `worker/export/carried/machines.py`."""
_CHECKS = {
    "values": "values",
    "opcheck": "opcheck",
    "compiles": "torch.compile(fullgraph=True)",
    "gradients": "gradients",
    "fallback": "the fallback",
    "cuda_graph": "a CUDA graph",
    "trace": "tracing through wrap_triton",
    "double_backward": "double backward (right, or raises)",
    "winner": "that the winner runs",
}
_PATCH_GRADIENTS = {
    "original": "A call that autograd records runs your original code. Other calls run the winner.",
    "winner": "The winner gives those that were checked, and your original code any others.",
    "none": "There are none, because the original has none.",
}
_GRADIENTS = {
    "reference": "They come from differentiating the PyTorch reference, which runs again for that.",
    "original": "It keeps the original's backward, so only the patch makes training faster.",
    "none": "There are none, because the original has none. Asking for one raises.",
}


class Machine(BaseModel):
    device: str
    torch: str
    triton: str
    shapes: tuple[Shapes, ...]
    by: list[Literal["run", "export"]]

    def __str__(self) -> str:
        shapes = " and ".join(self.shapes)
        return f"{self.device}, torch {self.torch}, Triton {self.triton}, at the {shapes} shapes"


class Export(BaseModel):
    format: Literal[1] = 1
    folder: str = ""
    """The paths below are relative to it."""
    task: str
    improved: bool
    speed: Speed | None
    """As the run found it, without the op's own time on the host."""
    patch: str | None = None
    patched_file: str
    """The file that the patch changes."""
    patch_gradients: dict[str, Whose] = {}
    """By function, whose gradients the patched file has."""
    patch_checks: list[Finding] = []
    """Made on the patched file itself."""
    patch_unchecked: str | None = None
    """Why there are none."""
    module: str | None = None
    no_module: str | None = None
    test: str | None = None
    functions: list[str] = []
    ops: list[str] = []
    gradients: dict[str, Literal["reference", "original", "none"]] = {}
    verified: list[Machine] = []
    checks: list[Finding] = []
    notes: list[str] = []
    files: dict[str, str] = {}
    """The SHA-256 of each, by which a later export knows what it may replace."""

    @property
    def gain(self) -> str:
        if not self.improved:
            return "Nothing beat the start, so the op is no faster than the original."
        if self.speed is None:
            return "Its speed is not known."
        return f"{ratio_text(self.speed)} over the start, {self.speed.basis}."

    @property
    def patch_faults(self) -> list[Finding]:
        return [check for check in self.patch_checks if check.problem and not check.is_the_winners]

    def about_the_patch(self) -> Iterator[tuple[str, str]]:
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
        yield "Verified on", "; ".join(map(str, self.verified)) + ". Elsewhere the original runs."
        if all(each.device == INTERPRETER for each in self.verified):
            yield (
                "No card",
                "It has not run on a GPU, and uses the original there. Export again on one.",
            )
        for name, kind in self.gradients.items():
            yield f"Gradients of the exported {name}", _GRADIENTS[kind]
        # Where there are none, the check is only that asking raises.
        has_none = all(kind == "none" for kind in self.gradients.values())
        shown = [c for c in self.checks if c.problem or not (has_none and c.check == "gradients")]
        yield from _results(shown, "the op")


def _results(checks: list[Finding], subject: str) -> Iterator[tuple[str, str]]:
    failed = {check.check: check.problem for check in checks if check.problem}
    ran = {check.check for check in checks}
    if passed := [text for name, text in _CHECKS.items() if name in ran - failed.keys()]:
        yield "Passed", f"{', '.join(passed)}, on {subject}."
    for name, problem in failed.items():
        yield "Failed", f"{_CHECKS[name]}, on {subject}: {problem}"


def show_export(export: Export, console: Console) -> None:
    folder = Path(export.folder)
    folder = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    lines = [("Winner", export.gain)]
    if export.patch:
        lines.append(("Patch", f"{folder / export.patch}, for git apply on {export.patched_file}"))
        lines += export.about_the_patch()
    else:
        lines.append(("No patch", f"{export.patched_file} stays as it is."))
        lines += _results(export.patch_faults, "the patched file")
    if export.module:
        lines.append(("Module", f"{folder / export.module}, with {', '.join(export.functions)}"))
        lines += [*export.about_the_module(), ("Test", str(folder / str(export.test)))]
    else:
        lines.append(("No module", f"{export.no_module}."))
    for label, text in (*lines, *(("Note", each) for each in export.notes)):
        is_caveat = label in ("No card", "Failed", "Unchecked", "No module", "Note")
        say([text], label, "yellow" if is_caveat else "bold", console)
