"""Turns the recorded calls of a region into the files of a task folder."""

import inspect
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from types import ModuleType
from typing import Any, NamedTuple

import torch

from flopsmith.protocol.model import RegionMark
from flopsmith.worker.model import region_support
from flopsmith.worker.model.binding import binding_source
from flopsmith.worker.model.region import Region
from flopsmith.worker.model.region_call import TARGET, RegionCall, Unfit
from flopsmith.worker.model.region_draws import Draw, draw_of
from flopsmith.worker.model.region_interface import RESULT, Item, Place, text_of
from flopsmith.worker.model.region_probe import positions_and_keywords
from flopsmith.worker.model.region_source import names_in, needed_part
from flopsmith.worker.modules import PROJECT
from flopsmith.worker.runtime import objects
from flopsmith.worker.tensors import describe

_MOST_FILE_BYTES = 256 * 1024
_MOST_CHECKED_BYTES = 2**28
_MOST_TIMED_BYTES = 2 * 10**9
"""Of inputs, outputs and gradients, weights apart. The judge holds an estimated 20 times that."""
_MOST_INPUTS = 200
_WIDTH = 100


class RegionTask(NamedTuple):
    files: dict[str, str]
    """`task.py`, `kernel.py`, `binding.py`, and what the first two import, under `project/`."""
    served: list[int]
    """The calls that the binding's guard admits. The first is always among them."""


def write(
    calls: Sequence[RegionCall],
    app: ModuleType | None = None,
    project: Mapping[str, str] | None = None,
    cuda_graphs: bool = False,
) -> RegionTask:
    """`project` has the user's files that `app` imports, as `project/NAME.py`. Raises `Unfit`."""
    with ExitStack() as stack:  # With no GPU, a mode would hide where tensors really are.
        for _ in range(torch._C._len_torch_function_stack()):
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        return _written(calls, app, dict(project or {}), cuda_graphs)


def _written(
    calls: Sequence[RegionCall], app: ModuleType | None, project: dict[str, str], cuda_graphs: bool
) -> RegionTask:
    app_name = app.__name__ if app else ""
    own = {name.removeprefix(f"{PROJECT}/").removesuffix(".py") for name in project}
    own = {app_name, *(name.removesuffix("/__init__").replace("/", ".") for name in own)}
    region = Region(calls, app_name, own)
    if len(region.names) > _MOST_INPUTS:
        raise Unfit(f"it has {len(region.names)} tensors, and the limit is {_MOST_INPUTS}")
    draws = {
        path: draw_of(
            path, path in region.call.parameters, region.layouts, region.probe, region.at_usual
        )
        for path in region.names
    }
    skeleton = _needed_skeleton(region)
    named = [name.partition(":") for name in names_in(skeleton)]
    files = project if own & {module for module, _, _ in named} else {}
    if app and (files or any(module == app_name for module, _, _ in named)):
        wanted = [inside.partition(".")[0] for module, _, inside in named if module == app_name]
        files[f"{PROJECT}/{app_name.replace('.', '/')}.py"] = needed_part(app, wanted)
    files |= {
        "task.py": "\n".join(_task(region, draws, cuda_graphs)) + "\n",
        "kernel.py": f"from region_original import original\n\n\n{_forwarding('run', region)}\n",
        "binding.py": binding_source(region),
        f"{PROJECT}/region_original.py": "\n".join(_original(region, skeleton, draws)) + "\n",
        f"{PROJECT}/region_objects.py": inspect.getsource(objects),
        f"{PROJECT}/region_support.py": inspect.getsource(region_support),
    }
    for name, text in files.items():
        if len(text.encode()) > _MOST_FILE_BYTES:
            limit = _MOST_FILE_BYTES >> 10
            raise Unfit(f"its {name} would have {len(text) >> 10} KB, and the limit is {limit}")
    return RegionTask(files, region.served)


def _needed_skeleton(region: Region) -> objects.Skeleton:
    """Without the objects that the call never touched, such as the other layers' caches."""
    skeleton, nodes = region.call.parts.skeleton, list[Any]()
    touched = {fact.value for fact in region.facts if fact.kind in ("class", "module")}
    numbers: dict[int, int] = {}

    def kept(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(kept, value)]
        if not isinstance(value, dict):
            return value
        if type(old := value.get("node")) is not int or len(value) > 1:
            return {key: kept(item) for key, item in value.items()}
        node = skeleton["nodes"][old]
        if not (node["class"] in touched or node["class"].startswith("builtins:")):
            return {"opaque": node["class"]}
        if old not in numbers:
            numbers[old] = len(nodes)
            nodes.append(None)
            nodes[numbers[old]] = kept(node)
        return {"node": numbers[old]}

    return {"root": kept(skeleton["root"]), "nodes": nodes}


def _wrapped(opening: str, items: Sequence[str], closing: str, indent: str = "") -> str:
    if len(line := f"{indent}{opening}{', '.join(items)}{closing}") <= _WIDTH:
        return line
    rows = [""]
    for item in items:
        rows += [""] * bool(rows[-1] and len(indent + rows[-1] + item) + 6 > _WIDTH)
        rows[-1] += f"{item}, "
    inner = "".join(f"{indent}    {row.rstrip()}\n" for row in rows)
    return f"{indent}{opening}\n{inner}{indent}{closing}"


def _forwarding(name: str, region: Region) -> str:
    names = list(region.names.values())
    body = _wrapped("return original(", names, ")", "    ")
    return f"{_wrapped(f'def {name}(', names, '):')}\n{body}"


def _original(region: Region, skeleton: objects.Skeleton, draws: dict[str, Draw]) -> Iterator[str]:
    call = region.call
    yield f'"""Calls the real `{region.name}`, rebuilt around the given tensors."""\n'
    yield "import collections\nimport functools\nimport json\n\nimport torch"
    yield "from region_objects import rebuild"
    yield "from region_support import Choices, adapted_to, autocast\n"
    yield f"SKELETON = json.loads({json.dumps(skeleton, separators=(',', ':'))!r})"
    yield f"PATHS = {list(region.names)!r}"
    recorded = {region.names[path]: draw.recorded for path, draw in draws.items() if draw.recorded}
    yield f"RECORDED = {recorded!r}\n\n"
    yield "@torch._disable_dynamo\ndef _rebuilt(tensors):"
    yield "    held = collections.defaultdict(torch.Tensor, zip(PATHS, tensors, strict=True))"
    yield "    return rebuild(SKELETON, held, functools.partial(adapted_to, tensors))\n\n"
    yield "def original(*tensors):\n    given = _rebuilt(tensors)"
    kinds = {name: one.kind for name, one in call.signature.parameters.items()}
    stand_ins: dict[str, Any] = {}
    for name in filter(kinds.__contains__, skeleton["root"]):
        source = f"given[{name!r}]"
        is_rest = kinds[name] is inspect.Parameter.VAR_POSITIONAL
        is_others = kinds[name] is inspect.Parameter.VAR_KEYWORD
        stand_ins[name] = (f"*{source}",) if is_rest else {"**": source} if is_others else source
    args, kwargs = positions_and_keywords(call, inspect.BoundArguments(call.signature, stand_ins))
    passed = [*args, *(f"{key}{'=' * (key != '**')}{source}" for key, source in kwargs.items())]
    contexts = ["Choices() as choices"] * bool(region.choices)
    contexts += [f"autocast(tensors[0], {call.autocast})"] * bool(call.autocast)
    yield from [f"    with {', '.join(contexts)}:"] * bool(contexts)
    function = f"given[{TARGET!r}]{'.forward' * call.is_module}"
    yield _wrapped(f"{RESULT} = {function}(", passed, ")", "    " * (1 + bool(contexts)))
    outputs = [
        text_of(place if place[0] == RESULT else (f"given[{place[0]!r}]", *place[1:]))
        for place in region.interface.outputs
    ]
    outputs += [f"choices.indices[{at}]" for _, _, at in region.choices]
    yield f"    return {', '.join(outputs) or '()'}"


def _task(region: Region, draws: dict[str, Draw], cuda_graphs: bool) -> Iterator[str]:
    layouts, names = region.layouts, region.names
    yield f'"""`{region.name}`, a region of a model, as a function of tensors."""\n'
    yield "import torch\nfrom region_original import RECORDED, original"
    used = {draw.function for draw in draws.values()} | {
        "recorded" for d in draws.values() if d.recorded
    }
    used |= {"spread" for draw in draws.values() if draw.is_spread}
    used |= {"strided" for path in names if layouts.strides(path)}
    yield f"from region_support import {', '.join(sorted(used))}\n"
    real = layouts.values("real")
    # Recorded values, such as a causal mask's, exist only at the real sizes.
    timed = real if any(draw.recorded for draw in draws.values()) else _timed_shape(region)
    yield str(RegionMark(len(region.served), cuda_graphs, _share(timed, real)))
    yield "LIBRARY_CALLS = True"
    yield from ['TIMED_MODE = "training"'] * region.is_training
    yield from ["NEAR_TIES = True"] * bool(region.choices)
    yield from [f"# The model calls it at {real}, which is too large to judge."] * (timed != real)
    yield f"BENCH = {[timed]!r}"
    checks = _checks(region, timed)
    yield _wrapped("CHECK = [", [repr(shape | {"varied": True}) for shape in checks], "]")
    free = (axis for axis in layouts.axes if axis.step == 1 and axis.low < timed[axis.name])
    if ranges := {axis.name: f"{axis.low}..{timed[axis.name]}" for axis in free}:
        yield f"RANGES = {[timed | ranges]!r}"
    yield _wrapped("WEIGHTS = [", [repr(names[path]) for path in region.weights], "]")
    domains = [f"{names[path]!r}: {draw.domain!r}" for path, draw in draws.items() if draw.domain]
    yield _wrapped("DOMAIN = {", domains, "}")
    yield f"\n\ndef make_inputs({', '.join([*real, 'varied=False'])}):"
    if any(draw.recorded for draw in draws.values()):
        tests = ["not varied", *(f"{name} == {size}" for name, size in real.items())]
        yield f"    as_recorded = {' and '.join(tests)}"
    yield "    return ("
    for one in region.interface.inputs:
        draw = draws[one.path]
        is_argument = one.place == (names[one.path],)
        remarks = ["that argument" if is_argument else _shown(region, one.place)]
        remarks += ["changed in place"] * one.is_mutated
        remarks += [f"as recorded, {draw.remark}"] * bool(draw.remark)
        yield f"        # {names[one.path]} is {'; '.join(remarks)}"
        yield f"        {_drawn(region, one.path, draw)},"
    yield f"    )\n\n\n{_forwarding('reference', region)}\n"
    yield from (f"# {line}".rstrip() for line in _explanation(region))


def _timed_shape(region: Region) -> dict[str, int]:
    """The real sizes, with the batch and then the length halved until the judge's copies fit."""
    layouts, gradients = region.layouts, region.call.need_gradients
    held = sum(tensor.nbytes for tensor in region.interface.output_tensors)
    for path in region.names.keys() - set(region.weights):
        held += layouts.tensors[path].nbytes * (1 + (path in gradients))
    real, timed = layouts.values("real"), layouts.values("real")
    for axis in (axis for axis in layouts.axes if axis.name in ("batch", "length")):
        while held * _share(timed, real) > _MOST_TIMED_BYTES and timed[axis.name] > axis.low:
            timed[axis.name] = max(timed[axis.name] // 2 // axis.step * axis.step, axis.low)
    return timed


def _share(timed: dict[str, int], real: dict[str, int]) -> float:
    return math.prod(timed.values()) / math.prod(real.values())


def _checks(region: Region, timed: dict[str, int]) -> list[dict[str, int]]:
    layouts = region.layouts
    low, real = layouts.values("low"), layouts.values("real")

    def held(shape: dict[str, int]) -> int:
        return sum(
            layouts.tensors[path].itemsize * math.prod(n.at(shape) for n in layouts.shape(path))
            for path in region.names.keys() - set(region.weights)
        )

    grown = {
        axis.name: axis.high for axis in layouts.axes if axis.high > max(axis.real, axis.usual)
    }
    shapes = [low, layouts.values("usual"), low | grown]
    if (size := held(shapes[1])) > _MOST_CHECKED_BYTES:
        raise Unfit(
            f"it takes no smaller sizes, and its {size >> 20} MB of inputs are too many to check"
        )
    if timed.get("batch") != real.get("batch"):  # Or no check would have the model's own.
        whole_batch = low | {"batch": real["batch"]}
        shapes += [whole_batch] * (held(whole_batch) <= _MOST_CHECKED_BYTES)
    return [shape for at, shape in enumerate(shapes) if shape not in shapes[:at]]


def _drawn(region: Region, path: str, draw: Draw) -> str:
    tensor, strides = region.layouts.tensors[path], region.layouts.strides(path)
    sizes = [str(size) for size in region.layouts.shape(path)]
    own = [size if not strides or strides[at] != "0" else "1" for at, size in enumerate(sizes)]
    layout = f"[{', '.join(own)}], {tensor.dtype}"
    source = f"{draw.function}({', '.join([layout, *map(str, draw.arguments)])})"
    if draw.recorded:
        source = (
            f"recorded({layout}, RECORDED[{region.names[path]!r}]) if as_recorded else {source}"
        )
    if draw.is_spread:
        source = f"spread({source}, varied)"
    if strides:
        source = f"strided({source}, [{', '.join(sizes)}], strides=[{', '.join(strides)}])"
    return source + ".requires_grad_()" * (path in region.call.need_gradients)


def _shown(region: Region, place: Place) -> str:
    def subscript(at: Place) -> str:
        index = region.subscripts.get(at)
        return text_of(index) if index else repr(at[-1].key)

    return text_of(place, subscript)


def _explanation(region: Region) -> Iterator[str]:
    interface = region.interface
    outputs = [
        f"{_shown(region, place)}{'' if place[0] == RESULT else ' after the call'}: {describe(t)}"
        for place, t in zip(interface.outputs, interface.output_tensors, strict=True)
    ]
    outputs += [
        f"the indices that `topk` call {at + 1} chooses among {count}: {describe(indices)}"
        for indices, count, at in region.choices
    ]
    form = "one tensor" if len(outputs) == 1 else f"a tuple of {len(outputs)} tensors"
    yield f"`original` returns {form}. In the model, where the code below returns `{RESULT}`:"
    yield from (f"  {line}" for line in outputs)
    by_owner: dict[Place, list[str]] = {}
    for place, kind, value in region.facts:
        if kind in ("class", "module") and not value.startswith("builtins:"):
            by_owner.setdefault(place, []).insert(0, value.partition(":")[2])
        elif kind in ("equal", "named", "same") and len(place) > 1 and place not in region.varying:
            shown = (
                _shown(region, value)
                if kind == "same"
                else value.rpartition(":")[2]
                if kind == "named"
                else value
            )
            name = repr(place[-1].key) if isinstance(place[-1], Item) else place[-1]
            by_owner.setdefault(place[:-1], []).append(f"{name}={shown}")
    for place, value in interface.counters.items():
        by_owner.setdefault(place[:-1], []).append(f"{place[-1]}={value} (not yours to update)")
    yield from ("", "The objects that the code reads, and their values:") if by_owner else ()
    yield from (
        f"  {_shown(region, place)}: {', '.join(parts)}" for place, parts in by_owner.items()
    )
    yield from (
        "",
        "The code that runs, without the branches that are never taken. A comment gives the values",
    )
    yield from ("that its line assigns, the first time that it runs in the model.", "")
    yield from region.listing.text().splitlines()
