"""Varies a call's sizes and ranks."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from flopsmith.worker.variations.call import Input, Layout, Path, Size, VariedCall
from flopsmith.worker.variations.describing import places
from flopsmith.worker.variations.variation import (
    MOST_ELEMENTS,
    Alternatives,
    Base,
    Duty,
    Pin,
    Variation,
    name_of,
)

Place = tuple[Path, int | None]

_LARGER = (75, 1100, 17000)
"""Just past the block sizes in common use."""
_LARGEST_CONSTANT = 2**17
_MOST_CONSTANTS = 2
_FEW = 9
_MOST_SPLITS = 14
_LIKELIEST_SPLITS = 4
_PAST_A_BLOCK = 140
_MOST_RATIOS = 24
_EFFORT_FOR_A_BOUND = 10
_ALIGNMENTS = (128, 64, 16)


def apart(base: Base) -> Iterator[Alternatives]:
    """Axes that were equal take different sizes, and one is broadcast over the others."""
    call = base.call
    for label, group in groups(call).items():
        size = call.sizes[label]
        yield from ([variation] for variation in _doubled(call, label, group))
        for path, axis in group if size > 1 else ():
            if axis is not None and any(other != path for other, _ in group):
                yield [
                    Variation(
                        "broadcasts",
                        f"with {_name((path, axis))} at 1, and the others as before",
                        _split(call, [(path, axis)], 1),
                        (Pin(path, "tie", axis),),
                        "optional" if base.is_pytorch else "required",
                        is_structural=True,
                    )
                ]


def small(base: Base) -> Iterator[Alternatives]:
    """Each size at 1 and 0, and next to its own."""
    for position, label in enumerate(groups(base.call)):
        size = base.call.sizes[label]
        yield [_resized(base, label, new) for new in (size + 1, 2 * size)]
        for new in dict.fromkeys([size // 2, 1, 0]):
            if new != size:
                variation = _resized(base, label, new)
                # Empty batches happen. Empty rows are a matter of taste.
                is_rare = new == 0 and (position > 0 or base.is_pytorch)
                yield [replace(variation, duty="optional") if is_rare else variation]


def telling(base: Base) -> Iterator[Alternatives]:
    """The few on which a flag's own path is likeliest to fail: many blocks, unequal axes, and 1."""
    labels = list(groups(base.call))
    yield from (
        _grown(base, label, _PAST_A_BLOCK)
        for label in labels
        if base.call.sizes[label] < _PAST_A_BLOCK
    )
    for label, group in groups(base.call).items():
        yield itertools.islice(_doubled(base.call, label, group), _LIKELIEST_SPLITS)
    yield from ([_resized(base, label, 1)] for label in labels if base.call.sizes[label] > 1)


def _doubled(call: VariedCall, label: str, group: list[Place]) -> Iterator[Variation]:
    for moved in itertools.islice(_subsets(group), _MOST_SPLITS):
        phrase = f"with {' and '.join(map(_name, moved))} doubled"
        split = _split(call, moved, 2 * call.sizes[label])
        yield Variation("axes apart", phrase, split, is_structural=True)


def with_room(call: VariedCall, more: int) -> Iterator[VariedCall]:
    """Some axes longer by `more`, as the keys must be when an offset into them grows."""
    for label, group in groups(call).items():
        size = call.sizes[label] + more
        yield call.with_sizes({label: size})
        for moved in itertools.islice(_subsets(group), _MOST_SPLITS):
            yield _split(call, moved, size)


def ratios(base: Base) -> Iterator[Alternatives]:
    """Where one size divides another, as groups do their heads or columns, in other ratios."""
    sizes, found = base.call.sizes, dict[tuple[str, int], None]()
    for whole, part in itertools.permutations(groups(base.call), 2):
        if sizes[whole] > sizes[part] > 1 and sizes[whole] % sizes[part] == 0:
            found |= {(whole, sizes[part] * ratio): None for ratio in (3, 1)}
            found |= {(part, sizes[part] * factor): None for factor in (2, 4, 8)}
    for label, size in itertools.islice(found, _MOST_RATIOS):
        if size != sizes[label]:
            yield [_resized(base, label, size)]


def coinciding(base: Base) -> Iterator[Alternatives]:
    """Two sizes that are equal by chance, which misleads code that tells axes apart by size."""
    sizes = base.call.sizes
    labels = sorted(
        (label for label in groups(base.call) if sizes[label] > 1), key=sizes.__getitem__
    )
    for less, more in itertools.islice(itertools.combinations(labels, 2), _FEW):
        ways = ((more, sizes[less]), (less, sizes[more]))
        yield [replace(_resized(base, label, size), pins=()) for label, size in ways]


def round_and_timed(base: Base) -> Iterator[Alternatives]:
    """The sizes for which a kernel is likely to have a fast path."""
    call, labels = base.call, list(groups(base.call))
    inner = {label: base.timed_sizes.get(label, call.sizes[label]) for label in labels[1:]}
    yield [
        _with_sizes(call, "at the timed sizes", base.timed_sizes),
        _with_sizes(call, "at the timed sizes, but for the first", inner),
    ]
    large = [label for label in labels if base.timed_sizes.get(label, 0) >= _ALIGNMENTS[-1]]
    yield (
        _with_sizes(call, "at round sizes", dict.fromkeys(chosen, size))
        for chosen in (large, large[1:])
        for size in _ALIGNMENTS
    )


def large(base: Base) -> Iterator[Alternatives]:
    """Each size well past the example, and on both sides of the constants in the source."""
    call = base.call
    labels = list(groups(call))
    for size in _LARGER:
        for label in labels:
            if size > call.sizes[label]:
                yield _grown(base, label, size)
    chosen = [_largest(found) for found in (base.new_bounds, base.clues.bounds, base.new_integers)]
    for constant in dict.fromkeys(constant for constants in chosen for constant in constants):
        effort = _EFFORT_FOR_A_BOUND if constant in chosen[0][-1:] else 1
        for label in labels:
            yield [_resized(base, label, constant)]
            grown = list(_grown(base, label, constant + 3))
            if effort > 1:  # The other counts of programs go to 1, to make it affordable.
                few = {other: 1 for other, size in call.sizes.items() if size <= _FEW}
                narrow = grown[0].call.with_sizes(few | {label: constant + 3})
                grown.insert(0, replace(grown[0], call=narrow))
                if narrow.elements > MOST_ELEMENTS:
                    rest = {other: 2 for other in labels if other != label and other not in few}
                    grown[0] = replace(grown[0], call=narrow.with_sizes(rest))
            yield (replace(variation, effort=effort) for variation in grown)


def _largest(constants: set[int]) -> list[int]:
    sizes = sorted(n for n in constants if _ALIGNMENTS[-1] <= n <= _LARGEST_CONSTANT)
    return sizes[-_MOST_CONSTANTS:]


def ranks(base: Base) -> Iterator[Alternatives]:
    """One more axis and one fewer, in the tensors that share the first one's leading axis."""
    call = base.call
    inputs = {p: t for p, t in call.inputs.items() if t.axes and p[0] in ("args", "kwargs")}
    if not inputs:
        return
    first = next(iter(inputs))
    batched = [path for path, tensor in inputs.items() if tensor.axes[0] == inputs[first].axes[0]]
    extra = Size(f"extra {len(call.sizes)}")
    ways = {
        "one more leading axis": {path: (extra, *inputs[path].axes) for path in batched},
        "no leading axis": {path: inputs[path].axes[1:] for path in batched},
        "one more trailing axis": {path: (*inputs[path].axes, extra) for path in batched},
    }
    for phrase, axes in ways.items():
        yield [
            Variation(
                "ranks",
                f"with {phrase} in {', '.join(map(name_of, paths))}",
                replace(call, sizes={**call.sizes, extra.label: 2}).with_leaves(
                    {
                        path: replace(inputs[path], axes=axes[path], layout=Layout())
                        for path in paths
                    }
                ),
                tuple(Pin(path, "rank") for path in paths),
                "optional" if base.is_pytorch else "required",
                is_structural=True,
            )
            for paths in (batched, [first])
        ]
    yield from _as_wide_as_a_result(base, inputs)


def _as_wide_as_a_result(base: Base, inputs: dict[Path, Input]) -> Iterator[Alternatives]:
    """A tensor that may have been broadcast, such as a bias, with the result's leading axes."""
    call = base.call
    for path, tensor in inputs.items():
        own, rank = list(call.shape_of(tensor)), len(tensor.axes)
        longer = (whole for whole in base.result_axes if len(whole) > rank)
        wider = (whole for whole in longer if list(map(call.size_of, whole[-rank:])) == own)
        if tensor.is_float and (whole := next(wider, None)):
            axes = (*whole[:-rank], *tensor.axes)
            yield [
                Variation(
                    "broadcasts",
                    f"with {name_of(path)} in the shape of the result",
                    call.with_leaves({path: replace(tensor, axes=axes, layout=Layout())}),
                    (Pin(path, "rank"),),
                    "optional" if base.is_pytorch else "required",
                    is_structural=True,
                )
            ]


def groups(call: VariedCall) -> dict[str, list[Place]]:
    """The places of each label."""
    found: dict[str, list[Place]] = {}
    for place, size in places(call).items():
        found.setdefault(size.label, []).append(place)
    return found


def _grown(base: Base, label: str, size: int) -> Iterator[Variation]:
    """That size, or else the old one times a power of two, alone or with its multiples."""
    sizes, old = base.call.sizes, max(base.call.sizes[label], 1)
    duty: Duty = "may raise" if base.is_pytorch else "required"
    yield (alone := replace(_resized(base, label, size), duty=duty))
    factor = 1 << (size // old).bit_length()
    yield replace(
        alone, call=base.call.with_sizes({label: old * factor}), phrase="with a long axis"
    )
    related = {other: n * factor for other, n in sizes.items() if old > 1 and n % old == 0}
    if len(related) > 1:
        yield replace(alone, call=base.call.with_sizes(related), phrase="with long axes")


def _resized(base: Base, label: str, size: int) -> Variation:
    group = groups(base.call)[label]
    pins = tuple(Pin(path, "size", axis) for path, axis in group if axis is not None)
    if size == 0:
        pins = tuple(Pin(pin.path, "nonempty") for pin in pins)
    call = base.call.with_sizes({label: size})
    phrase = f"with {_name(group[0])} at {size}"
    return Variation("sizes", phrase, call, pins[:1], is_structural=True)


def _with_sizes(call: VariedCall, phrase: str, sizes: dict[str, int]) -> Variation:
    return Variation("sizes", phrase, call.with_sizes(sizes), is_structural=True)


def _name(place: Place) -> str:
    path, axis = place
    return name_of(path) if axis is None else f"axis {axis} of {name_of(path)}"


def _subsets(group: list[Place]) -> Iterator[Sequence[Place]]:
    """The likeliest first: one place, all but one, the places at one axis, and then any."""
    at_an_axis = [[place for place in group if place[1] == axis] for _, axis in group]
    alone = [[place] for place in group]
    but_one = [[place for place in group if place != left] for left in group]
    pairs = itertools.islice(itertools.combinations(group, 2), _MOST_SPLITS)
    found = map(tuple, [*at_an_axis, *alone, *but_one, *pairs])
    return (subset for subset in dict.fromkeys(found) if 0 < len(subset) < len(group))


def _split(call: VariedCall, moved: Sequence[Place], size: int) -> VariedCall:
    label, leaves = f"apart {len(call.sizes)}", call.leaves
    for path, axis in moved:
        if isinstance(leaf := leaves[path], Input):
            axes = (replace(s, label=label) if at == axis else s for at, s in enumerate(leaf.axes))
            leaves[path] = replace(leaf, axes=tuple(axes))
        else:
            leaves[path] = Size(label)
    changed = call.with_leaves({path: leaves[path] for path, _ in moved})
    return changed.with_sizes({label: size})
