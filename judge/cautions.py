"""Warnings about how a verdict carries over to the user's own program."""

import ast

from flopsmith.judge.evidence import Survey
from flopsmith.judge.parsing import parse_python
from flopsmith.judge.setup import Setup

_SHORTEST_TIMED_US = 2.0
"""Less work than this is lost in the time of a launch."""


def precision_warnings(setup: Setup, source: str, survey: Survey) -> list[str]:
    has_fp32_dot = any(dot.precision == "f32" for each in survey.launches for dot in each.dots)
    if setup.tf32 or not has_fp32_dot or _names_a_precision(source):
        return []
    return [
        "Its fp32 `tl.dot` was judged in full precision, as the task asks, but Triton's own "
        'default is TF32. Pass input_precision="ieee" to get this result elsewhere.'
    ]


def _names_a_precision(source: str) -> bool:
    without_comments = ast.unparse(parse_python(source))
    return "ieee" in without_comments or "allow_tf32" in without_comments


def size_warnings(setup: Setup) -> list[str]:
    work, ceilings = setup.work, setup.ceilings
    size = work.input_bytes + work.output_bytes
    seconds = max(size / ceilings.bytes_per_s, work.matrix_flops / ceilings.matrix_flops)
    if 1e6 * seconds / len(setup.bench) >= _SHORTEST_TIMED_US:
        return []
    sizes = ",".join(f"{k}={v}" for k, v in setup.bench[0].items() if type(v) is int)
    remedy = f"with --shape, in place of `--shape {sizes}`" if sizes else "in the example"
    return [
        f"The timed shapes are too small to time: they hold {size / 1e6:.2g} MB, so a launch "
        f"outweighs the work and a speedup means little. Give larger ones {remedy}."
    ]
