"""Rates a change by what it did to the code and the profile, never by what a model says of it."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from flopsmith.agents.attempt import Rating
from flopsmith.profiler.bottlenecks.finding import Bottleneck
from flopsmith.profiler.profile import Profile
from flopsmith.profiler.techniques import Technique
from flopsmith.pysource.parsing import is_kernel, is_native, name_of, parse

_LESS_TRAFFIC = 0.8
_SIZE_ARITHMETIC = {"cdiv", "next_power_of_2", "min", "max", "dict", "int", "Config", "constexpr"}
_EFFECTS = {
    Technique.FUSION: "an intermediate no longer goes through memory",
    Technique.ONLINE_ALGORITHM: "the repeated passes over the data are gone",
    Technique.RECOMPUTATION: "less is saved for the backward pass",
    Technique.COALESCING: "the strided access is gone",
    Technique.MATRIX_UNITS: "the products now run on them",
    Technique.VECTORISATION: "the loads are now wide",
    Technique.MORE_PROGRAMS: "the grid now fills the card",
    Technique.TILING: "programs now work on 2-D tiles",
    Technique.WORK_SPLITTING: "programs now share a reduction",
    Technique.TILE_ORDER: "neighbouring programs now share inputs",
    Technique.PIPELINING: "copies now overlap the arithmetic",
}
# Spills, small tiles and occupancy are left out: tuning alone can cure those.
_CURES: dict[Bottleneck, Technique] = {
    "unfused": Technique.FUSION,
    "saved_tensors": Technique.RECOMPUTATION,
    "passes": Technique.ONLINE_ALGORITHM,
    "strided": Technique.COALESCING,
    "idle_matrix_unit": Technique.MATRIX_UNITS,
    "narrow_loads": Technique.VECTORISATION,
    "small_grid": Technique.MORE_PROGRAMS,
}
NATIVE_SIGNS = {
    Technique.MATRIX_UNITS: r"mma_sync|mma\.sync|wgmma|_mfma_",
    Technique.PIPELINING: r"cp\.async|memcpy_async",
    Technique.VECTORISATION: r"Pack<|\b(float|u?int)4\b|cp\.async|memcpy_async",
}
"""The techniques that show in the text of CUDA code."""


@dataclass(frozen=True)
class Change:
    rating: Rating
    description: str


_PARAMETERS_ONLY = Change("Poor", "Parameters only: the algorithm is the same")


def rate(
    parent: str, source: str, before: Profile | None = None, after: Profile | None = None
) -> Change:
    """The most valuable change from `parent` to `source`, whose profiles may be given."""
    if is_native(source):
        return _rate_native(parent, source)
    old, new = outline(parent), outline(source)
    if old and new and old.algorithm == new.algorithm:
        return _PARAMETERS_ONLY
    # A profile without a time saw nothing, so its lack of findings proves no cure.
    after = after if after and after.time_us else None
    gains = list(_in_profiles(before, after)) if before and after else []
    if old and new:
        gains += _in_code(old, new, before, after)
    tweak = Change("Fair", "A small tweak: no launch or pass is saved")
    return max(gains, key=lambda gain: gain.rating == "Excellent", default=tweak)


def native_techniques(source: str) -> list[Technique]:
    code = _without_cpp_comments(source)
    return [technique for technique, sign in NATIVE_SIGNS.items() if re.search(sign, code)]


def _gain(technique: Technique, effect: str = "") -> Change:
    saves_a_pass = technique in (Technique.FUSION, Technique.ONLINE_ALGORITHM)
    description = f"{technique.heading}: {effect or _EFFECTS[technique]}"
    return Change("Excellent" if saves_a_pass else "Good", description)


def _in_profiles(before: Profile, after: Profile) -> Iterator[Change]:
    if 0 < after.launches < before.launches:
        fall = f"launches fell from {before.launches_a_call} to {after.launches_a_call}"
        is_at_the_most = after.launches_a_call < before.launches_a_call
        yield _gain(Technique.FUSION, fall if is_at_the_most else "launches fell at some shapes")
    cured = {f.bottleneck for f in before.findings} - {f.bottleneck for f in after.findings}
    for gain in (_gain(cure) for bottleneck, cure in _CURES.items() if bottleneck in cured):
        if gain.rating == "Good" or after.bytes_moved < before.bytes_moved:
            yield gain
    if 0 < after.bytes_moved < _LESS_TRAFFIC * before.bytes_moved:
        share = 1 - after.bytes_moved / before.bytes_moved
        yield _gain(Technique.TILING, f"{share:.0%} fewer bytes are moved")


def _in_code(
    old: "KernelOutline", new: "KernelOutline", before: Profile | None, after: Profile | None
) -> Iterator[Change]:
    # Loops and launches may only have moved, or sit in branches: profiles know better.
    if before and after:
        saves_work = after.bytes_moved < before.bytes_moved
    else:
        launches, now = len(old.launch_lines), len(new.launch_lines)
        saves_work = now <= launches
        if 0 < now < launches:
            yield _gain(Technique.FUSION, f"launches fell from {launches} to {now}")
    passes, now = len(old.pass_lines), max(len(new.pass_lines), 1)
    if now < passes and saves_work:
        yield _gain(Technique.ONLINE_ALGORITHM, f"passes over the data fell from {passes} to {now}")
    yield from (_gain(technique) for technique in new.techniques if technique not in old.techniques)


def _rate_native(parent: str, source: str) -> Change:
    if not is_native(parent):
        return Change("Fair", "A translation of the Triton kernel")
    before, after = (re.sub(r"\b\d+\b", "", _without_cpp_comments(s)) for s in (parent, source))
    if before.split() == after.split():
        return _PARAMETERS_ONLY
    known = native_techniques(parent)
    gains = (_gain(technique) for technique in native_techniques(source) if technique not in known)
    return next(gains, Change("Fair", "An edit of the translation"))


def _without_cpp_comments(source: str) -> str:
    return re.sub(r"//.*", "", source)


@dataclass(frozen=True)
class KernelOutline:
    """What a Triton file's syntax shows of its algorithm."""

    algorithm: tuple[str, ...]
    """Equal for two files that differ only in parameters, comments and layout."""
    launch_lines: list[int]
    pass_lines: list[int]
    """The loops of the longest series that loads from one pointer."""
    techniques: list[Technique]


def outline(source: str) -> KernelOutline | None:
    tree = parse(source)
    if tree is None:
        return None
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    kernels = list(filter(is_kernel, functions))
    host = [call for function in functions if not is_kernel(function) for call in _calls(function)]
    try:
        bodies = [ast.dump(_Unsized().visit(node)) for kernel in kernels for node in _code(kernel)]
        steps = sorted(_host_step(call) for call in host if name_of(call) not in _SIZE_ARITHMETIC)
    except RecursionError:
        return None
    called = {name_of(call) for kernel in kernels for call in _calls(kernel)}
    signs = {
        Technique.MATRIX_UNITS: "dot" in called,
        Technique.TILING: any("Constant(value=None), Slice" in body for body in bodies),
        Technique.WORK_SPLITTING: "atomic_add" in called,
        Technique.TILE_ORDER: "swizzle2d" in called,
    }
    return KernelOutline(
        algorithm=(*bodies, *steps),
        launch_lines=sorted(call.lineno for call in host if isinstance(call.func, ast.Subscript)),
        pass_lines=max(map(_passes, kernels), key=len, default=[]),
        techniques=[technique for technique, is_used in signs.items() if is_used],
    )


class _Unsized(ast.NodeTransformer):
    """Removes the parameters that are written inside a kernel."""

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        if isinstance(node.value, ast.Constant) and isinstance(node.value.value, int):
            node.value = None
        return node

    def visit_keyword(self, node: ast.keyword) -> ast.AST | None:
        return None if node.arg in ("num_stages", "loop_unroll_factor") else node


def _host_step(call: ast.Call) -> str:
    if not isinstance(call.func, ast.Subscript):
        return name_of(call)
    values = [ast.unparse(a) for a in call.args if not isinstance(a, ast.Constant)]
    return f"{name_of(call.func.value)}({[value for value in values if not value.isupper()]})"


def _passes(kernel: ast.FunctionDef) -> list[int]:
    loops: dict[str, list[int]] = defaultdict(list)
    for loop in kernel.body:
        if isinstance(loop, ast.For | ast.While):
            span = ast.dump(loop.iter) if isinstance(loop, ast.For) else ""
            loads = [call for call in _calls(loop) if name_of(call) == "load" and call.args]
            for pointer in {_base(call.args[0]) for call in loads}:
                loops[pointer + span].append(loop.lineno)
    return max(loops.values(), key=len, default=[])


def _base(address: ast.expr) -> str:
    while isinstance(address, ast.BinOp):
        address = address.left
    return name_of(address)


def _code(function: ast.FunctionDef) -> list[ast.stmt]:
    return function.body[1:] if ast.get_docstring(function) else function.body


def _calls(scope: ast.FunctionDef | ast.For | ast.While) -> list[ast.Call]:
    return [node for part in scope.body for node in ast.walk(part) if isinstance(node, ast.Call)]
