"""Writes the module whose `apply(model)` puts the winners into a model, and its test file."""

import ast
import hashlib
import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

from flopsmith.export.linker import Linker, with_ieee_dots, with_launches_through, worker_source
from flopsmith.export.module import identifier, render
from flopsmith.export.outcome import INTERPRETER, NoModule, VerifiedMachine
from flopsmith.judge.referees import DEFAULT_TARGET
from flopsmith.profiler.cards import card_for_target
from flopsmith.protocol.model import AppSources, Setting
from flopsmith.protocol.step import RegionWinner
from flopsmith.pysource.statements import File, names_bound

_OWN_NAMES = ("VERIFIED", "REGIONS", "apply", "undo", "call_counts")
_OF_THE_RUNTIME = (
    *("AppliedRegion", "Winner", "apply_regions", "undo_regions", "region_counts"),
    *("traceable", "trust_this_machine", "this_line", "defined_again"),
)
_OF_A_BINDING = (
    *("TARGET", "IS_MODULE", "CALLERS", "NAMES", "MUTATED", "OUTPUTS", "TRAINING"),
    *("fits", "call"),
)
_OF_THE_TEST = (
    *("App", "References", "RunSteps", "Setting", "SketchedSteps", "WARM_STEPS"),
    *("Card", "as_a_script", "pretend_gpu", "steps"),
)
_NOT_IN_THE_TEST = ("mark_compiled_kernels", "watch_torch_compile")
_TEST_IMPORTS = (
    "import dataclasses, gc, importlib.util, random, sys, time, pytest\n"
    "from pathlib import Path\nfrom unittest.mock import patch\n"
)
_KEEPS_STATE = re.compile(
    r"^\s+global |^@.*cache|\b(has|set)attr\(|^\w+[^=\n]*= *(\{\}|\[\]|[\w.]*(dict|Dict\w*)\()",
    re.MULTILINE,
)
"""Such as a workspace that it allocates once."""
_ALLOWS_TF32 = re.compile(r"^TF32 *= *True\b", re.MULTILINE)


@dataclass(frozen=True)
class ModelExport:
    name: str
    """Of the module's file."""
    files: dict[str, str]
    """For one folder: the module, its test file, and the app that the test runs."""

    @property
    def module(self) -> str:
        return self.files[self.name]


def export_model(
    app: AppSources,
    winners: Sequence[RegionWinner],
    machine: VerifiedMachine,
    setting: Setting | None = None,
) -> ModelExport:
    """The same arguments give the same text. The test file tries `setting`. Raises `NoModule`."""
    name = identifier(app.name)
    files = {
        f"{name}_kernels.py": _module(f"{name}_kernels", app, winners, machine),
        f"test_{name}_kernels.py": _test(name, app, winners, setting or Setting()),
        **{f"{name}_app/{place}": text for place, text in app.files.items()},
    }
    return ModelExport(f"{name}_kernels.py", files)


def _module(
    name: str, app: AppSources, winners: Sequence[RegionWinner], machine: VerifiedMachine
) -> str:
    linker = Linker(_OWN_NAMES, "import torch")
    source = worker_source("model.runtime.applying", without=("VERIFIED",))
    runtime = linker.add(source, _OF_THE_RUNTIME, "_")
    regions = [_region(linker, winner, runtime.names["traceable"]) for winner in winners]
    place = "{device}, torch {torch}, Triton {triton}".format(**machine.model_dump())
    about = [
        f"Triton kernels for the model of {app.name}. Model-written, and checked by flopsmith.",
        f"`{name}.apply(model)` puts them into a loaded model, `undo(model)` takes them out, and "
        "`call_counts()` says how often they ran. It needs only torch and Triton.",
        f"Regions: {', '.join(winner.name for winner in winners) or 'none'}. A call that is unlike "
        "the verified ones runs the original.",
        f"Verified on {place}{', and never timed' * (machine.device == INTERPRETER)}. Anywhere "
        f"else, run test_{name}.py and then call `trust_this_machine()`.",
    ]
    return render(
        "model",
        about=about,
        imports=linker.imports,
        runtime=runtime,
        machine=machine.model_dump(exclude={"by"}),
        regions=regions,
    )


def _region(linker: Linker, winner: RegionWinner, wrapper: str) -> dict[str, Any]:
    """What the template needs to know of one region."""
    stem, binding = identifier(winner.name), winner.files["binding.py"]
    defined = {statement.name: statement.node for statement in File.of(winner.source).body}
    if "run" not in names_bound(File.of(winner.source).body):
        raise NoModule("not_an_op", f"the winner of {winner.name} defines no function `run`")
    run = defined.get("run")
    parameters = ast.walk(run.args) if isinstance(run, ast.FunctionDef) else ()
    prepares = "prepare" in defined and any(getattr(p, "arg", "") == "prepared" for p in parameters)
    is_tf32 = _ALLOWS_TF32.search(winner.files["task.py"])
    source = winner.source if is_tf32 else with_ieee_dots(winner.source)
    kernel = linker.add(source, ["run", *["prepare"] * prepares], f"_{stem}")
    lines = (ast.unparse(statement.tree) for statement in File.of(kernel.text).body)
    allocator = next((line for line in lines if re.match(r"\w+\.set_allocator\(", line)), None)
    # The compiler's caches know an op by its name, so other code must have another.
    digest = hashlib.sha256(repr((source, binding)).encode()).hexdigest()[:8]
    return {
        "name": winner.name,
        "title": stem,
        "op": f"{stem.lower()}_{digest}",
        "kernel": {"text": with_launches_through(kernel.text, wrapper), "names": kernel.names},
        "lines": _KEEPS_STATE.search(kernel.text) and linker.new_name(f"LINES_{stem}"),
        "run": linker.new_name(f"run_{stem}_anywhere") if allocator else kernel.names["run"],
        "allocator": allocator,
        "prepares": prepares,
        "binding": linker.add(binding, _OF_A_BINDING, f"_{stem}", marks_all=True),
    }


def _test(name: str, app: AppSources, winners: Sequence[RegionWinner], setting: Setting) -> str:
    linker = Linker([], _TEST_IMPORTS)
    source = worker_source("model.trajectory", _NOT_IN_THE_TEST, with_protocol=True)
    checks = linker.add(source, _OF_THE_TEST, "_")
    return render(
        "model_test",
        name=name,
        entry=app.entry,
        imports=linker.imports.replace("import torch\n", "").replace("import os\n", ""),
        checks=checks.text,
        setting=astuple(setting),
        card=astuple(card_for_target(DEFAULT_TARGET)),
        has_bfloat16=any("bfloat16" in winner.files["binding.py"] for winner in winners),
    )
