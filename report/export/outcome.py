"""What an export has done: `export.json`, and the words for it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel
from rich.console import Console

from flopsmith.judge.verdict import Speed
from flopsmith.report.export.facts import Finding, Shapes
from flopsmith.report.text import ratio_text
from flopsmith.report.verdict import say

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

    def about_the_module(self) -> Iterator[tuple[str, str]]:
        yield "Verified on", "; ".join(map(str, self.verified)) + ". Elsewhere the original runs."
        if all(each.device == INTERPRETER for each in self.verified):
            yield (
                "No card",
                "It has not run on a GPU, and uses the original there. Export again on one.",
            )
        for name, kind in self.gradients.items():
            yield (
                f"Gradients of {name}" if len(self.gradients) > 1 else "Gradients",
                _GRADIENTS[kind],
            )
        failed = {each.check: each.problem for each in self.checks if each.problem}
        ran = [name for name in _CHECKS if any(each.check == name for each in self.checks)]
        yield "Passed", ", ".join(_CHECKS[name] for name in ran if name not in failed) + "."
        yield from (("Failed", f"{_CHECKS[name]}: {problem}") for name, problem in failed.items())


def show_export(export: Export, console: Console) -> None:
    folder = Path(export.folder)
    folder = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    lines = [("Winner", export.gain)]
    if export.patch:
        lines.append(("Patch", f"{folder / export.patch}, for git apply on {export.patched_file}"))
    else:
        lines.append(("No patch", f"{export.patched_file} stays as it is."))
    if export.module:
        lines.append(("Module", f"{folder / export.module}, with {', '.join(export.functions)}"))
        lines += [*export.about_the_module(), ("Test", str(folder / str(export.test)))]
    else:
        lines.append(("No module", f"{export.no_module}."))
    for label, text in (*lines, *(("Note", each) for each in export.notes)):
        is_caveat = label in ("No card", "Failed", "No module", "Note")
        say([text], label, "yellow" if is_caveat else "bold", console)
