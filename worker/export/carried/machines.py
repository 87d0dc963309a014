"""Finds the machine that a call is made on in the record."""

import functools
import warnings
from typing import Any

import torch
import triton

INTERPRETER = "Triton's interpreter (no card)"
INTERPRETING = bool(triton.knobs.runtime.interpret)
VERIFIED: dict[str, Any] = {"machines": [], "calls": {}}
"""Each export puts its own record in the place of this one."""


@functools.cache
def this_machine(device: torch.device) -> dict[str, str]:
    has_card = device.type == "cuda" and not INTERPRETING
    name = torch.cuda.get_device_name(device) if has_card else device.type
    return {
        "device": INTERPRETER if INTERPRETING else name,
        "torch": torch.__version__.partition("+")[0],
        "triton": triton.__version__.partition("+")[0],
    }


def machine_record(device: torch.device) -> dict[str, Any] | None:
    here = this_machine(device).items()
    return next((each for each in VERIFIED["machines"] if here <= each.items()), None)


def trust_this_machine(device: str | torch.device = "cuda") -> None:
    """Uses the winner on this card and these versions too. Run the test file here first."""
    device = torch.device(device)
    if machine_record(device) is None:
        shapes = ("CHECK",) if INTERPRETING else ("CHECK", "BENCH")
        VERIFIED["machines"].append({**this_machine(device), "shapes": shapes, "configs": {}})


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def verified_shapes(device: torch.device) -> tuple[str, ...]:
    record = machine_record(device)
    if record is None:
        _warn_once(device)
    return tuple(record["shapes"]) if record else ()


@functools.cache
def _warn_once(device: torch.device) -> None:
    here = "{device}, torch {torch}, Triton {triton}".format(**this_machine(device))
    warnings.warn(
        f"{__name__} was not verified on {here}, so it runs the original. Export it again on this "
        "machine, or run its test file here and then call trust_this_machine().",
        stacklevel=1,
    )
