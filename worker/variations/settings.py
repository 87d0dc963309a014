"""Varies a call's flags, numbers, strings and optional arguments."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any

import torch

from flopsmith.worker.capture.codegen import literal
from flopsmith.worker.runtime.call_objects import is_part_of_an_object, stands_for_an_object
from flopsmith.worker.variations.arguments import FLOATS
from flopsmith.worker.variations.call import Indices, Input, Path, Size, VariedCall
from flopsmith.worker.variations.clues import REQUIRED, Parameter
from flopsmith.worker.variations.describing import SOME_TRUE
from flopsmith.worker.variations.sizes import with_room
from flopsmith.worker.variations.variation import (
    Alternatives,
    Base,
    Pin,
    Variation,
    name_of,
)

_MOST_SETTINGS = 16
_MOST_SIZES = 6
_MOST_GUESSES = 14
_LARGEST = 2**13
"""Of the candidate's constants that an integer argument is taken past."""
_NEUTRAL = (0, 1, -1)
_AN_AXIS = re.compile(r"(^|_)(dim|axis)\d?$")
_A_MASK = re.compile(r"mask|keep|valid")
_OFFSETS = re.compile(r"(^|_)cu_|cum|offsets|indptr|start_loc")
_INTEGERS = re.compile(r"len|ind(ex|ices)|idx|ids?$|pos|offset|label|target|slot|table|perm")
_LIKE_THE_INPUT = re.compile(r"resid|out|dst|skip|mask|gate")


def settings(base: Base) -> Iterator[Alternatives]:
    """Every argument that is no tensor takes other values, also those left at their defaults."""
    yield from _one_by_one(base, every_number=True)
    call = base.call
    optional = [path for path, *given in _chosen(base) if _is_optional_tensor(base, *given)]
    if len(optional) > 1:  # Some go only together, as a running mean and variance do.
        yield [_without(call, *optional)]
    # The patch of a PyTorch module keeps to the mode that was judged.
    if "init" in call.described and base.clues.mentions(r"\.training") and not base.is_pytorch:
        trains = not call.described.get("training")
        changed = call.with_leaves({("training",): trains})
        yield [Variation("modes", f"after `.{'train' if trains else 'eval'}()`", changed)]
    if wrt := call.described.get("wrt"):
        floats = list(dict.fromkeys(path[1] for path, t in call.inputs.items() if t.is_float))
        buffers = call.described["weights"].keys() - {*wrt}
        every = [name for name in floats if name not in buffers]
        for phrase, names in {"no": [], "every": every}.items():
            changed = call.with_leaves({("wrt",): names})
            yield [Variation("gradients", f"with a gradient for {phrase} input", changed)]


def switches(base: Base) -> Iterator[Alternatives]:
    """The part of `settings` that turns a feature on or off, and so is worth trying in pairs."""
    return _one_by_one(base, every_number=False)


def _one_by_one(base: Base, every_number: bool) -> Iterator[Alternatives]:
    call = base.call
    for path, parameter, value in _chosen(base):
        if _is_optional_tensor(base, parameter, value):
            yield [_without(call, path)]
        elif value is None:
            yield from _for_none(base, path, parameter)
        elif not isinstance(value, Input):
            others = _other_values(base, parameter, value)
            for other in others if every_number else _switching(value, others):
                variation = _with_value(base, path, other)
                variation = variation if others[other] else replace(variation, duty="optional")
                old = call.size_of(value) if isinstance(value, Size) else value
                yield [
                    variation,
                    *_with_sizes_to_match(variation, old, other),
                    *_as_an_offset(variation, value, other),
                    *(_with_axes_swapped(variation) if type(other) in (bool, str) else ()),
                ]


def _chosen(base: Base) -> list[tuple[Path, Parameter, Any]]:
    """Flags first: each has one other value, and a number's many could use up the steps."""
    chosen = list(_settings(base))[:_MOST_SETTINGS]
    return sorted(chosen, key=lambda found: type(found[2]) is not bool)


def _is_optional_tensor(base: Base, parameter: Parameter, value: Any) -> bool:
    pattern = rf"\b{re.escape(parameter.name)} is (not )?None"
    return isinstance(value, Input) and (parameter.default is None or base.clues.mentions(pattern))


def _switching(value: Any, others: dict[Any, bool]) -> list[Any]:
    """A number at 0, 1 or -1 may stand for a feature that is off. One other value turns it on."""
    ordinary = [other for other, is_ordinary in others.items() if is_ordinary]
    numbers = [other for other in ordinary if type(other) in (int, float)]
    telling = sorted(numbers, key=lambda number: number in _NEUTRAL or number < 0)
    return [other for other in ordinary if other not in numbers] + telling[: value in _NEUTRAL]


def _with_axes_swapped(variation: Variation) -> Iterator[Variation]:
    """For a setting that says which axis is which, as `head_first` does."""
    inputs = variation.call.inputs
    first = max((tensor.axes for tensor in inputs.values()), key=len, default=())
    for one, other in pairwise(first):
        swap = {one: other, other: one}
        changes = {
            path: replace(tensor, axes=tuple(swap.get(size, size) for size in tensor.axes))
            for path, tensor in inputs.items()
            if swap.keys() <= set(tensor.axes)
        }
        yield replace(variation, call=variation.call.with_leaves(changes), is_structural=True)


def _settings(base: Base) -> Iterator[tuple[Path, Parameter, Any]]:
    """Each argument with its value. The path of one that was left out is that of a keyword."""
    described = base.call.described
    groups: list[tuple[Path, Any, list[Parameter]]] = [((), described, base.clues.parameters())]
    if "init" in described:
        groups.append((("init",), described["init"], base.clues.parameters("__init__")))
    for within, group, parameters in groups:
        args = group["args"]
        keys = list(args) if isinstance(args, dict) else list(range(len(args)))
        for position, parameter in enumerate(parameters):
            is_given = position < len(keys) and not parameter.is_keyword_only
            path = (
                *within,
                *(("args", keys[position]) if is_given else ("kwargs", parameter.name)),
            )
            if (value := base.call.leaves.get(path, REQUIRED)) is not REQUIRED:
                yield path, parameter, value
            elif not (is_given or parameter.name in group["kwargs"]):
                if parameter.default is not REQUIRED:
                    yield path, parameter, parameter.default
            else:
                for inner, item in base.call.leaves.items():
                    if inner[: len(path)] == path and isinstance(item, int | float):
                        yield inner, replace(parameter, default=REQUIRED), item
    for path, value in base.call.leaves.items():
        if is_part_of_an_object(path[-1]) and not isinstance(value, Input):
            yield path, Parameter(path[-1].rpartition(".")[2], REQUIRED, "", True), value


def _other_values(base: Base, parameter: Parameter, value: Any) -> dict[Any, bool]:
    """Each with whether it is an ordinary one, which the original cannot take by mere luck."""
    name = parameter.name
    known = {*base.clues.compared[name.lower()], parameter.default}
    found: dict[Any, bool] = {}
    match value:
        case bool():
            found = {not value: True}
        case Size():
            size = base.call.size_of(value)
            return {n: True for n in (size - 1, size // 2, size // 4) if n > 0}
        case int() if _AN_AXIS.search(name) and abs(value) < 5:
            rank = max((len(tensor.axes) for tensor in base.call.inputs.values()), default=0)
            found = dict.fromkeys(range(-rank, rank), True)
        case int():
            named = [known_value for known_value in known if type(known_value) is int]
            longest = max(base.call.sizes.values(), default=0)
            near = [value + 1, value - 1, 2 * value, 1, longest + 3]
            near += [value // 2, value // 4] * (value % 4 == 0)
            near += [2 * n for n in sorted(base.new_integers) if value <= n <= _LARGEST][-2:]
            found = {n: n > 0 or value < 0 for n in [*near, 0, -2, *(n + 1 for n in named)]}
            found |= dict.fromkeys(named, True)
        case float():
            others = [0.3 if abs(value) < 0.05 else 0.5 * value, 1.0 if value < 0.5 else 3 * value]
            found = {
                -value: False,
                1.0: False,
                others[0]: True,
                others[1]: value >= 0.5,
                0.0: False,
            }
            found |= {float(v): True for v in known if type(v) in (int, float)}
        case str() if not stands_for_an_object(value):
            found = dict.fromkeys(sorted(base.clues.strings_beside(name, value)), True)
            found |= {parameter.default: True} if isinstance(parameter.default, str) else {}
            found["another"] = False
        case torch.dtype():
            found = {getattr(torch, dtype): True for dtype in FLOATS}
    if parameter.default is None:
        found[None] = True
        if type(value) in (int, float):  # A test by truth takes it for None.
            found[type(value)(0)] = True
    return {other: is_ordinary for other, is_ordinary in found.items() if other != value}


def _with_value(base: Base, path: Path, value: Any) -> Variation:
    call = _passing(base, path, value)
    is_number = type(value) in (int, float)
    name = "optional arguments" if value is None else "flags and other settings"
    return Variation(
        name,
        f"with {name_of(path)} = {literal(value)}",
        call,
        (Pin(path, "range" if is_number else "value"),),
        is_structural=type(value) is int and not base.is_pytorch,
    )


def _with_sizes_to_match(variation: Variation, old: Any, new: Any) -> Iterator[Variation]:
    """For an integer such as a group's size or number, which sizes must be multiples of."""
    if not (type(old) is type(new) is int and old > 0 and new > 1):
        return
    sizes = dict(list(variation.call.sizes.items())[:_MOST_SIZES])
    changes = []
    if old > 1 and max(old, new) % min(old, new) == 0:
        for times, over in ((old, new), (new, old)):
            changes += [{label: -(-size * times // over)} for label, size in sizes.items()]
    multiples = {label: -(-size // new) * new for label, size in sizes.items() if size > 1}
    changes += [*({label: size} for label, size in multiples.items()), multiples]
    for change in changes:
        if min(change.values(), default=0) > 1:
            resized = variation.call.with_sizes(change)
            yield replace(variation, call=resized, pins=(), is_structural=True)


def _as_an_offset(variation: Variation, old: Any, new: Any) -> Iterator[Variation]:
    if type(old) is type(new) is int and new == old + 1 > 0:
        calls = islice(with_room(variation.call, 1), _MOST_GUESSES)
        yield from (replace(variation, call=call, is_structural=True) for call in calls)


def _passing(base: Base, path: Path, value: Any) -> VariedCall:
    call = base.call
    if path[0] == "init":
        return call.with_leaves({path: value, ("other_settings",): True})
    if path in call.leaves or not base.clues.mentions(r"\(\s*ctx\b") or call.described["kwargs"]:
        return call.with_leaves({path: value})
    # `Function.apply` takes no keywords.
    left_out = base.clues.parameters()[len(call.described["args"]) :]
    for parameter in left_out:
        if parameter.is_keyword_only or parameter.default is REQUIRED:
            break
        call = call.with_leaves({("args", parameter.name): parameter.default})
        if parameter.name == path[1]:
            return call.with_leaves({("args", parameter.name): value})
    return base.call.with_leaves({path: value})


def _without(call: VariedCall, *paths: Path) -> Variation:
    gone = {path[1] for path in paths}
    wrt = [name for name in call.described.get("wrt", []) if name not in gone]
    changed = call.with_leaves({**dict.fromkeys(paths), ("wrt",): wrt})
    return Variation(
        "optional arguments", f"with {' = '.join(map(name_of, paths))} = None", changed
    )


def _for_none(base: Base, path: Path, parameter: Parameter) -> Iterator[Alternatives]:
    """What an argument that was None may be is a guess, which the original confirms."""
    name, annotation = parameter.name.lower(), parameter.annotation
    if strings := sorted(base.clues.strings_beside(name, None)):
        yield from ([_with_value(base, path, string)] for string in strings)
        return
    if "dtype" in name + annotation:
        yield from ([_with_value(base, path, getattr(torch, dtype))] for dtype in FLOATS)
        return
    by_type: dict[str, list[Any]] = {"float": [0.7], "int": [3], "bool": [True]}
    scalars = [v for kind, values in by_type.items() if kind in annotation for v in values]
    tensors = [] if scalars or path[0] == "init" else list(_tensors_for(base, name))
    if not (scalars or "Tensor" in annotation):
        scalars = [3, 0.7] if re.search("window|size|top|^k$|^num|^n_|dim", name) else [0.7, 3]
    guesses = [_with_value(base, path, scalar) for scalar in scalars]
    calls = [_passing(base, path, tensor) for tensor in tensors]
    calls = [*_with_offsets(base, path), *calls] if tensors and _OFFSETS.search(name) else calls
    for call in calls[:_MOST_GUESSES]:
        wrt = call.described.get("wrt")
        phrase = f"with a tensor for {name_of(path)}"
        plain = Variation("optional arguments", phrase, call, is_structural=True)
        if wrt and any(at[1] == path[1] and t.is_float for at, t in call.inputs.items()):
            guesses.append(replace(plain, call=call.with_leaves({("wrt",): [*wrt, path[1]]})))
        guesses.append(plain)
    if not re.search("scale|eps|cap|alpha|window|size|top|^k$|dim|min|max|temp|^p$", name):
        guesses = guesses[len(scalars) :] + guesses[: len(scalars)]
    yield [replace(guess, pins=(Pin(path, "value"),), duty="guess") for guess in guesses]


def _with_offsets(base: Base, path: Path) -> Iterator[VariedCall]:
    """Three uneven segments along one of the axes, the longest first."""
    segments = Size(f"segments {len(base.call.sizes)}", plus=1)
    for label, size in sorted(base.call.sizes.items(), key=lambda entry: -entry[1]):
        if size > 2:
            fill = Indices((0, size // 3, size // 2 + 1, size), label, size)
            call = _passing(base, path, Input((segments,), "int32", fill))
            yield replace(call, sizes={**call.sizes, segments.label: 3})


def _tensors_for(base: Base, name: str) -> Iterator[Input]:
    call = base.call
    floats = [tensor for tensor in call.inputs.values() if tensor.is_float]
    wholes = [*base.result_axes, *(tensor.axes for tensor in call.inputs.values())]
    lasts, leads = [axes[-1:] for axes in wholes], [axes[:-1] for axes in wholes]
    singles = [(size,) for size in base.labels.values()]
    # The scores of attention, and a batch's padding.
    others = [(*axes[:-1], axes[-2]) for axes in wholes if len(axes) > 1]
    others += [(axes[0], axes[-2]) for axes in wholes if len(axes) > 2]
    floats_like = floats[0].dtype if floats else "float32"
    kinds = [(floats_like, "torch.randn({shape})")]
    shapes = [*lasts, *wholes, *leads, *singles, *others]
    if _LIKE_THE_INPUT.search(name):
        shapes = [*wholes, *others, *leads, *singles]
    if _A_MASK.search(name):
        kinds.insert(0, ("bool", SOME_TRUE))
    elif _INTEGERS.search(name):
        kinds, shapes = [("int64", "torch.randint(1, 3, {shape})")], [*leads, *singles, *wholes]
    for dtype, fill in kinds:
        yield from (Input(axes, dtype, fill) for axes in dict.fromkeys(shapes) if axes)
