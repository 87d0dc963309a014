"""Varies the values in a call's tensors."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from flopsmith.worker.capture.codegen import literal
from flopsmith.worker.variations.arguments import FLOATS, in_dtype
from flopsmith.worker.variations.call import Indices, Input, Path, VariedCall
from flopsmith.worker.variations.describing import SOME_TRUE
from flopsmith.worker.variations.variation import Alternatives, Base, Twin, Variation, name_of

_MOST_FLOAT_TENSORS = 4
_EFFORT_FOR_LONG_COUNTS = 2
_LONG_COUNTS = (1100, 270)
"""Past the block sizes in common use. The second is for when the first is too slow."""
_MOST_SENTINELS = 3
"""From each end of the values that the original tests for."""
_A_PAGE = 16
_MANY = 8
"""Integers that lie beyond every axis are data, and no indices, if there are this many."""
_MEANS = {"float16": 100, "bfloat16": 30}
"""As large as leaves the spread a few bits."""
_LARGE = {"float16": (300, 1e4)}
_MILDER = 10
_TINY = {"float16": (1e-3,)}
_BEYOND_SQUARES = (1e20, 1e-25)
"""Their squares leave the range of fp32."""
_NAN, _MINUS_INF = literal(math.nan), literal(-math.inf)
_SELECTS = r"arg(max|min)|sort|top_?k|median|kthvalue|== tl\.(max|min)\("
_MAXIMA = r"relu|clamp|clip|hard(tanh|swish|sigmoid)|(\b|_)a?(max|min)(imum|_?pool\w*)?\("
_FIRST_ROW = "{x}.view(-1, {x}.shape[-1])[0]"
_FIRST_HALF = "{x}[..., : {x}.shape[-1] // 2]"


def integers(base: Base) -> Iterator[Alternatives]:
    """Indices, lengths, offsets and masks."""
    for at, (path, tensor) in enumerate(base.call.inputs.items()):
        is_binary = isinstance(tensor.fill, Indices) and set(tensor.fill.values) <= {0, 1}
        is_named = re.search("mask|keep|valid", str(path[1])) and "where" not in str(tensor.fill)
        if tensor.axes and (tensor.dtype == "bool" or is_binary or is_named):
            yield from _masks(base, path, tensor)
        elif isinstance(tensor.fill, Indices) and tensor.fill.are_offsets:
            yield from _offsets(base, path)
        elif isinstance(tensor.fill, Indices):
            tested = sorted(value for where, value in base.execution.tested if where == at)
            sentinels = dict.fromkeys(tested[:_MOST_SENTINELS] + tested[-_MOST_SENTINELS:])
            yield from _indices(base, path, tensor.fill, list(sentinels))
        elif tensor.itemsize == 1 and not tensor.is_float:
            least, most = (-128, 127) if tensor.dtype == "int8" else (0, 255)
            edits = f"{{x}}.view(-1)[::3] = {least}", f"{{x}}.view(-1)[1::3] = {most}"
            yield [_edited(base, path, "extremes", "at both ends of its dtype", *edits)]
        if isinstance(tensor.fill, Indices) and tensor.itemsize >= 4 and not is_binary:
            yield from _longer(base, path, tensor.fill)


def _longer(base: Base, path: Path, fill: Indices) -> Iterator[Alternatives]:
    """Counts and offsets that no axis bounds, as when they give the size of the result."""
    lengths = [b - a for a, b in pairwise(fill.values)] if fill.are_sorted else fill.values
    if fill.bound is None and (longest := max(lengths)) > 0:
        factors = [factor for size in _LONG_COUNTS if (factor := -(-size // longest)) > 1]
        topic = "indices and lengths"
        longer = (
            _edited(base, path, topic, f"{n} times as large", f"{{x}} *= {n}") for n in factors
        )
        yield [replace(variation, effort=_EFFORT_FOR_LONG_COUNTS) for variation in longer]


def floats(base: Base) -> Iterator[Alternatives]:
    for path, tensor in _floats(base)[:_MOST_FLOAT_TENSORS]:
        if tensor.axes:
            for variation in (*_patterns(base, path), *_non_finite(base, path)):
                yield [variation]
        yield from _magnitudes(base, path)


def non_finite(base: Base) -> Iterator[Alternatives]:
    """The part of `floats` that is worth repeating on long rows, where whole blocks are masked."""
    for path, tensor in _floats(base)[:_MOST_FLOAT_TENSORS]:
        yield from ([variation] for variation in _non_finite(base, path) if tensor.axes)


def some_nan(base: Base) -> Iterator[Alternatives]:
    """A NaN tells of a run that diverged. It may spread otherwise, but it must not vanish."""
    clues = base.clues
    if clues.mentions(rf"\bfinite\b|{_SELECTS}"):
        return
    # PyTorch's hand a NaN on, and `tl.maximum`, as every kernel spells them, does not.
    is_idiom = base.is_pytorch and clues.mentions(_MAXIMA) and not clues.mentions(r"\bnans?\b")
    # A running maximum may keep a NaN that it starts from, and drop those that it meets.
    places = {"partly NaN": ".view(-1)[::3]", "partly NaN, but for each row's start": "[..., 1::3]"}
    for (path, _), (phrase, place) in itertools.product(_floats(base)[:2], places.items()):
        variation = _edited(base, path, "NaN", phrase, f"{{x}}{place} = {_NAN}")
        yield [replace(variation, non_finite="shown", duty="optional" if is_idiom else "required")]


def floats_together(base: Base) -> Iterator[Alternatives]:
    """Some faults take two tensors, as when both terms of a sum underflow."""
    given = [(path, t) for path, t in _floats(base) if t.axes and path[0] != "weights"]
    if len(given) < 2:
        return
    changes = {"scaled by 100": "{x} *= 100", "scaled by 0.001": "{x} *= 0.001"}
    if _takes_ties(base):
        changes["zero in the first half of each row"] = f"{_FIRST_HALF} = 0"
    if _takes_minus_inf(base):
        changes["-inf in the first half of each row"] = f"{_FIRST_HALF} = {_MINUS_INF}"
    alike = [[(path, t) for path, t in given if t.axes == like.axes] for _, like in given]
    for group in dict.fromkeys(tuple(group) for group in [given, *alike] if len(group) > 1):
        (first, _), *others = group
        for phrase, edit in changes.items():
            call = base.call.with_leaves({path: tensor.edited(edit) for path, tensor in others})
            phrase = f"and {', '.join(name_of(path) for path, _ in others)} {phrase}"
            together = _extreme(replace(base, call=call), first, "", phrase, edit)
            how: Any = "overflow" if "*=" in edit else "absorbed"
            yield [replace(together, non_finite=how)]
    first = given[0][0]
    for path, tensor in given[1:_MOST_FLOAT_TENSORS]:
        if tensor.axes == given[0][1].axes and _takes_ties(base):
            copy = f"{{x}} = {base.call.variable(first)}.clone()"
            yield [_extreme(base, path, "ties", f"equal to {name_of(first)}", copy)]


def floats_in_other_dtypes(base: Base) -> Iterator[Alternatives]:
    """Half precision overflows on values that are ordinary in fp32, which holds a larger mean."""
    chosen = _floats(base)
    alike = [path for path, tensor in chosen if tensor.dtype == chosen[0][1].dtype]
    for dtype in FLOATS if chosen else ():
        if dtype != chosen[0][1].dtype:
            other = in_dtype(base.call, alike, dtype)
            for alternatives in list(_magnitudes(replace(base, call=other.call), alike[0]))[:3]:
                yield [
                    replace(
                        variation,
                        phrase=f"{other.phrase}, and {variation.phrase}",
                        pins=other.pins,
                        duty="may raise" if base.is_pytorch else "required",
                    )
                    for variation in alternatives
                ]


def unread(base: Base) -> Iterator[Alternatives]:
    """NaN where the original does not look, as in padding or the unused part of a cache."""
    call, changes = base.call, dict[Path, Input]()
    paths = list(call.inputs)
    for at, start, end in base.execution.unread:
        if (tensor := changes.get(paths[at], call.inputs[paths[at]])).is_float:
            changes[paths[at]] = tensor.edited(f"{{x}}.view(-1)[{start}:{end}] = {_NAN}")
    if changes:
        phrase = f"with NaN in the parts of {', '.join(map(name_of, changes))} that are not used"
        yield [Variation("NaN", phrase, call.with_leaves(changes), twin=Twin(call))]
    masks = {path: mask for path, mask in call.inputs.items() if mask.dtype == "bool"}
    for mask_path, mask in masks.items():
        for path, tensor in _floats(base)[:_MOST_FLOAT_TENSORS]:
            if tensor.axes[: len(mask.axes)] == mask.axes:
                for sign in ("~", ""):
                    edit = f"{{x}}[{sign}{call.variable(mask_path)}] = {_NAN}"
                    variation = _edited(base, path, "NaN", "NaN where it is masked", edit)
                    yield [replace(variation, twin=Twin(call), non_finite="absorbed")]


def _floats(base: Base) -> list[tuple[Path, Input]]:
    return [
        (path, tensor)
        for path, tensor in base.call.inputs.items()
        if tensor.dtype in (*FLOATS, "float64") and path[1] not in base.unaltered
    ]


def _edited(base: Base, path: Path, topic: str, phrase: str, *edits: str) -> Variation:
    call = base.call.with_leaves({path: base.call.inputs[path].edited(*edits)})
    return Variation(topic, f"with {name_of(path)} {phrase}", call)


def _extreme(base: Base, path: Path, topic: str, phrase: str, *edits: str) -> Variation:
    """In half precision it counts only if the original gives the same in fp32."""
    variation = replace(_edited(base, path, topic, phrase, *edits), is_extreme=True)
    inputs = variation.call.inputs.items()
    wide = {at: replace(t, dtype="float32") for at, t in inputs if t.dtype in FLOATS[1:]}
    rounded = {
        at: tensor.edited(f"{{x}} = {{x}}.to(torch.{variation.call.inputs[at].dtype})")
        for at, tensor in wide.items()
    }
    twin = Twin(variation.call.with_leaves(rounded), may_be_refused=True)
    return replace(variation, twin=twin if wide else None)


def _takes_ties(base: Base) -> bool:
    """PyTorch leaves the order of equal keys open, which indices and gradients show."""
    shows = base.call.described.get("wrt") or base.clues.uses_an_open_order
    return not (base.is_pytorch and base.clues.mentions_an_unstable_selection and shows)


def _takes_minus_inf(base: Base) -> bool:
    """It masks a score, so code that takes exponentials gets it, unless it asks for finite data."""
    clues = base.clues
    is_softmax = clues.mentions(r"\binf\b") and clues.mentions(r"\bexp2?\b")
    takes_scores = is_softmax or clues.mentions("softmax|logsumexp|cross_entropy")
    return takes_scores and not clues.mentions(r"\bfinite\b")


def _patterns(base: Base, path: Path) -> Iterator[Variation]:
    rank = len(base.call.inputs[path].axes)
    zeros = ["{x}[..., ::3] = 0", *[f"{_FIRST_ROW} = 0"] * (rank > 1)]
    if _takes_ties(base):
        yield _extreme(base, path, "zeros", "partly zero", *zeros)
        yield _extreme(base, path, "zeros", "all zero", "{x}.zero_()")
        levels = "{x} = {x}.flatten()[torch.randint(min(3, {x}.numel()), {x}.shape)]"
        constant = [f"{_FIRST_ROW} = {{x}}.max().item()"] * (rank > 1)
        yield _extreme(base, path, "ties", "full of ties", levels, *constant)
    if not base.is_pytorch and base.clues.mentions(_SELECTS):
        # Other ties part when inputs move by a rounding, which then passes as the original's error.
        signs = "{x} = {x}.sign() * ({x}.abs() > {x}.abs().median())"
        yield _extreme(base, path, "ties", "made of zeros and ones", signs)
    scalars = [leaf for leaf in base.call.leaves.values() if type(leaf) is float]
    limits = sorted(v for v in {*base.clues.limits, *scalars} if type(v) is float and abs(v) > 1e-3)
    if limits := [limit for limit in limits if abs(limit) < 1e4][:_MOST_SENTINELS]:
        edits = [f"{{x}}.view(-1)[{at}::7] = {limit}" for at, limit in enumerate(limits)]
        yield _extreme(base, path, "ties", f"partly equal to {', '.join(map(str, limits))}", *edits)


def _non_finite(base: Base, path: Path) -> Iterator[Variation]:
    clues = base.clues
    tests_inf = clues.mentions(
        r"isinf|isfinite|nan_to_num|[=!<>]=? *-?\s*(float\(.-?inf|\w*\.?inf)"
    )
    if tests_inf or _takes_minus_inf(base):
        how: Any = "compared" if tests_inf else "absorbed"
        parts = {
            "in the first half of each row": _FIRST_HALF,
            # So that a loop's first block has nothing else, however wide it is.
            "in all but the end of each row": "{x}[..., :-2]",
            "in a whole row": _FIRST_ROW,
        }
        for phrase, part in parts.items():
            variation = _edited(base, path, "-inf", f"-inf {phrase}", f"{part} = {_MINUS_INF}")
            yield replace(variation, non_finite=how if part == _FIRST_ROW else "absorbed")
    if clues.tests_for_nan:
        for value in (_NAN, literal(math.inf))[: 1 + tests_inf]:
            edits = f"{{x}}.view(-1)[{{x}}.numel() // 2] = {value}", f"{{x}}.view(-1)[0] = {value}"
            variation = _edited(base, path, "NaN", f"partly {value}", *edits)
            yield replace(variation, non_finite="compared")


def _magnitudes(base: Base, path: Path) -> Iterator[Alternatives]:
    """Where the original itself overflows, a milder change takes that one's place."""

    def moved(sign: str, where: str, times: float) -> Variation:
        edit = f"{{x}} {sign}= {times:g} * {{x}}.abs().mean().item()"
        phrase = f"far {where} zero, at {times:g} times its size"
        return replace(_extreme(base, path, "a large mean", phrase, edit), non_finite="overflow")

    def scaled(factor: float) -> Variation:
        topic = "very large and very small values"
        variation = _extreme(base, path, topic, f"scaled by {factor:g}", f"{{x}} *= {factor:g}")
        return replace(variation, may_tie=True, non_finite="overflow")

    dtype = base.call.inputs[path].dtype
    mean = _MEANS.get(dtype, 3000)
    yield [moved("+", "from", times) for times in (mean, mean / _MILDER)]
    for factor in _LARGE.get(dtype, (1e5,)):
        yield [scaled(factor), scaled(factor / _MILDER)]
    yield from ([scaled(factor)] for factor in _TINY.get(dtype, (1e-4, 1e-8)))
    yield [moved("-", "below", times) for times in (10 * mean, 10 * mean / _MILDER)]
    for factor in _BEYOND_SQUARES if dtype != "float16" and path == _floats(base)[0][0] else ():
        # Only an original that takes care of such values has a result that scales with them.
        yield [replace(scaled(factor), topic="", twin=Twin(base.call, (1.0, factor)))]


def _masks(base: Base, path: Path, tensor: Input) -> Iterator[Alternatives]:
    fills = {
        "a random mask": SOME_TRUE,
        "all true": "torch.ones({shape}, dtype=torch.bool)",
        "all false": "torch.zeros({shape}, dtype=torch.bool)",
    }
    calls = {
        phrase: base.call.with_leaves({path: replace(tensor, fill=fill)})
        for phrase, fill in fills.items()
    }
    random = replace(tensor, fill=SOME_TRUE)
    calls["padded on the left"] = base.call.with_leaves(
        {path: replace(tensor, fill=fills["all true"]).edited(f"{_FIRST_HALF} = False")}
    )
    calls["false in a whole row"] = base.call.with_leaves(
        {path: random.edited(f"{_FIRST_ROW} = 0")}
    )
    for phrase, call in calls.items():
        yield [Variation("masks", f"with {name_of(path)} {phrase}", call)]


def _offsets(base: Base, path: Path) -> Iterator[Alternatives]:
    uneven = "{x}[1:-1] = torch.randperm(int({x}[-1]) - 1)[: len({x}) - 2].sort().values + 1"
    for phrase, edit in {
        "giving uneven lengths": uneven,
        "giving an empty segment": "{x}[1:-1][:1] = 0",
        "giving an empty segment inside": "{x}[2:-1][:1] = {x}[1]",
        "giving an empty last segment": "{x}[1:-1][-1:] = {x}[-1]",
        "giving a segment of one": "{x}[1:-1][:1] = 1",
    }.items():
        yield [replace(_edited(base, path, "lengths", phrase, edit), is_structural=True)]


def _indices(base: Base, path: Path, fill: Indices, sentinels: list[int]) -> Iterator[Alternatives]:
    call: VariedCall = base.call
    top = fill.top(call.sizes)
    if fill.bound and max(fill.values) < fill.bound_was:
        last = max(call.sizes[fill.bound] - 1, 0)
    else:
        last = top
    stays_sorted = fill.are_sorted and base.clues.mentions(r"sorted|monoton|ascending")
    sort = ["{x} = {x}.sort().values"] * stays_sorted
    redrawn = f"{{x}} = torch.randint({min(top, 1)}, {top + 1}, {{x}}.shape)"
    ways = {
        "in another order": ["{x} = {x}.flatten()[torch.randperm({x}.numel())].view({x}.shape)"],
        "drawn at random": [redrawn],
        "repeated": [
            "{x}.view(-1)[::2] = {x}.max().item()",
            "{x}.view(-1)[1:2] = {x}.max().item()",
        ],
        "starting with 0": ["{x}[{x} == 0] = {x}.flatten()[0].item()", "{x}.view(-1)[0] = 0"],
    }
    if top >= _A_PAGE:  # Lengths and positions that end exactly with a page or a block.
        power = "2 ** {x}.clamp(min=1).log2().long()"
        ways["at powers of two"] = [f"{{x}} = torch.where({{x}} < {_A_PAGE}, {{x}}, {power})"]
    if fill.are_distinct and fill.bound:
        count = "{x}.numel()"
        ways["distinct but scattered"] = [
            f"{{x}} = torch.randperm(max({last + 1}, {count}))[:{count}].view({{x}}.shape)"
        ]
    for phrase, edits in ways.items():
        yield [_edited(base, path, "indices and lengths", phrase, *edits, *sort)]
    ending = _edited(
        base, path, "indices and lengths", f"ending in {last}", f"{{x}}.view(-1)[-1] = {last}"
    )
    yield [ending]
    are_data = fill.bound is None and len(fill.values) >= _MANY
    if are_data and not re.search("len|count|size", str(path[1])):
        yield [_edited(base, path, "negative integers", "partly negative", f"{{x}} -= {top // 2}")]
        has_floats = any(tensor.is_float for tensor in call.inputs.values())
        if call.inputs[path].dtype == "int64" and not has_floats:
            yield [_edited(base, path, "", "beyond 32 bits", "{x} += 2**33")]
    for value in sentinels:
        for phrase, part in {"partly": "[::2]", "all": "[:]"}.items():
            edit = f"{{x}}.view(-1){part} = {value}"
            yield [_edited(base, path, "sentinels", f"{phrase} {value}", edit, *sort)]
