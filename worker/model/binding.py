"""Writes `binding.py`: the guard and the glue between a region's real call and a flat `run`."""

import ast
import inspect
import sys
from collections.abc import Iterator

from torch import Tensor

from flopsmith.worker.model import binding_checks
from flopsmith.worker.model.region import Region
from flopsmith.worker.model.region_call import TARGET, Unfit
from flopsmith.worker.model.region_interface import Built, Fact, Item, Place, literal, text_of
from flopsmith.worker.runtime.objects import find, identifier
from flopsmith.worker.tensors import dimension_order

_DOCSTRING = '''"""Puts a kernel in the place of `{name}`. It needs only torch.

Ask `fits(target)` once. Then `call(run, original, ...)` takes the original's arguments. It gives
the tensors to `run` if the call is one that was verified, and else calls `original`.
"""
'''


def binding_source(region: Region) -> str:
    checks = inspect.getsource(binding_checks)
    docstring = ast.parse(checks).body[0]
    body = "".join(checks.splitlines(keepends=True)[docstring.end_lineno :])
    return (
        _DOCSTRING.format(name=region.name)
        + "\n".join([body, "", *_Binding(region).lines()])
        + "\n"
    )


class _Binding:
    def __init__(self, region: Region) -> None:
        self._region, self._call = region, region.call
        self._variables: dict[Place, str] = {}
        self._parameters = self._call.signature.parameters
        self._taken = {TARGET, *self._parameters, *region.names.values(), *dir(binding_checks)}
        self._taken |= {"torch", "sys", "run", "original", "device", "tensors", "outputs", "more"}
        self._axes = {axis.name: self._fresh(axis.name) for axis in region.layouts.axes}

    def lines(self) -> Iterator[str]:
        region, call = self._region, self._call
        module, name = region.pair(region.target)
        callers = [[region.pair(":".join(one)) for one in chain] for chain in region.callers]
        constants = {
            "TARGET": (module, name),
            "IS_MODULE": call.is_module,
            "CALLERS": callers,
            "NAMES": list(region.names.values()),
            "MUTATED": [
                region.names[one.path] for one in region.interface.inputs if one.is_mutated
            ],
            "WEIGHTS": [region.names[path] for path in region.weights],
            "OUTPUTS": len(region.interface.outputs) + len(region.choices),
            "TRAINING": region.is_training,
            "SIZES": {axis.name: (axis.low, axis.high) for axis in region.layouts.axes},
        }
        yield from (f"{key} = {value!r}" for key, value in constants.items())
        yield "_SOURCES = {"
        yield from (f"    {pair!r}: {digest!r}," for pair, digest in region.digests().items())
        yield "}\n\n\ndef fits(target):"
        of = "type(target)" if call.is_module else "target"
        yield f"    return _is_named({of}, *TARGET) and _is_unchanged(target, _SOURCES)"
        yield "\n\ndef weights(self):\n    return {"
        for one in region.interface.inputs:
            if one.path in region.weights:
                yield f"        {region.names[one.path]!r}: {text_of(one.place)},"
        yield "    }"
        guard = list(self._guard())
        yield f"\n\ndef _gather({', '.join(self._signature())}):"
        yield '    """The tensors for `run` and the objects that it changes, or None."""'
        yield from (f"    {line}" for line in guard)
        yield from self._call_lines()

    def _signature(self) -> Iterator[str]:
        """The original's, but that nothing is required and anything is taken."""
        yield from [TARGET if self._call.is_module else "_function", "/"]
        by_kind = {one.kind: name for name, one in self._parameters.items()}
        for kinds, rest in (
            (
                ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"),
                f"*{by_kind.get(inspect.Parameter.VAR_POSITIONAL, '_more')}",
            ),
            (("KEYWORD_ONLY",), f"**{by_kind.get(inspect.Parameter.VAR_KEYWORD, '_others')}"),
        ):
            for name, one in self._parameters.items():
                if one.kind.name in kinds:
                    yield f"{name}={literal(one.default) or '_ABSENT'}"
            yield rest

    def _guard(self) -> Iterator[str]:
        region = self._region
        yield from _unless(self._omitted())
        yield from _unless(
            ["not _has_global_hooks()"] * any(f.kind == "module" for f in region.facts)
        )
        # A subscript may name an argument, which has to be checked first.
        for fact in sorted(region.facts, key=lambda fact: region.is_indexed(fact.place)):
            yield from self._fact(fact)
        yield from self._globals()
        names = [self._text(one.place) for one in region.interface.inputs]
        yield f"tensors = ({', '.join(names)},)"
        yield "device = tensors[0].device"
        yield from self._sizes()
        conditions = ["all(tensor.device == device for tensor in tensors)"]
        conditions += [
            f"_means({self._text(f.place)}, device)" for f in region.facts if f.kind == "device"
        ]
        conditions.append(f"_autocast(device) == {self._call.autocast}")
        inputs = list(zip(region.interface.inputs, names, strict=True))
        if frozen := [name for one, name in inputs if self._is_frozen(one.path)]:
            needed = f"any(tensor.requires_grad for tensor in ({', '.join(frozen)},))"
            conditions.append(f"not (torch.is_grad_enabled() and {needed})")
        tensors = region.layouts.tensors
        offsets = {
            one.path: tensors[one.path].storage_offset() * tensors[one.path].itemsize
            for one, _ in inputs
        }
        aligned = [
            name
            for one, name in inputs
            if offsets[one.path] % 16 == 0 and tensors[one.path].numel() > 1
        ]
        conditions.append(f"not _is_misaligned([{', '.join(aligned)}])")
        for at, (one, name) in enumerate(inputs):
            for other, other_name in inputs[:at]:
                is_alike = tensors[one.path].shape == tensors[other.path].shape
                if is_alike and (one.is_mutated or other.is_mutated):
                    conditions.append(f"{name} is not {other_name}")
        for condition in conditions:
            yield from _unless([condition])
        yield f"return tensors, ({''.join(f'{self._text(place)}, ' for place in self._needed())})"

    def _is_frozen(self, path: str) -> bool:
        is_float = self._region.layouts.tensors[path].is_floating_point()
        return is_float and path not in self._call.need_gradients

    def _omitted(self) -> list[str]:
        """Conditions for the parameters that the call did not give."""
        given, kinds = (
            self._call.parts.skeleton["root"],
            {p.kind.name for p in self._parameters.values()},
        )
        found = ["not _more"] * ("VAR_POSITIONAL" not in kinds)
        found += ["not _others"] * ("VAR_KEYWORD" not in kinds)
        for name, one in self._parameters.items():
            if name not in given:
                is_rest = one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
                found.append(
                    f"not {name}" if is_rest else _equal(name, literal(one.default) or "_ABSENT")
                )
        return found

    def _fact(self, fact: Fact) -> Iterator[str]:
        place, kind, value = fact
        owner, step = self._text(place[:-1]) if len(place) > 1 else "", place[-1]
        match kind:
            case "absent":
                yield from _unless([f"not hasattr({owner}, {step!r})"])
                return
            case "inherited":
                yield from _unless([f"{step!r} not in getattr({owner}, '__dict__', ())"])
                return
            case "has":
                key = self._subscript(place)
                holder = next(f.value for f in self._region.facts if f.place == place[:-1])
                yield from _unless(
                    [f"{key} in {owner}" if holder.endswith("dict") else f"{key} < len({owner})"]
                )
                return
        source = self._text(place)
        if owner and place not in self._variables:
            # A missing attribute fails the test that follows.
            is_there = isinstance(step, Item) or step == "name"  # Dynamo finds no enum's.
            source = source if is_there else f"getattr({owner}, {step!r}, _ABSENT)"
            if kind in ("class", "module", "input"):
                name = self._region.names[value] if kind == "input" else ""
                is_free = name and name not in (*self._parameters, "device", "tensors")
                self._variables[place] = (
                    name if is_free else self._fresh(identifier(text_of(place)))
                )
                yield f"{self._variables[place]} = {source}"
                source = self._variables[place]
        yield from _unless(list(self._conditions(fact, source)))

    def _conditions(self, fact: Fact, source: str) -> Iterator[str]:
        place, kind, value = fact
        match kind:
            case "class" | "module":
                yield self._is(f"type({source})", value)
                yield from [f"_is_plain({source})"] * (kind == "module")
            case "named":
                yield self._is(source, value)
            case "equal" if place in self._region.varying:
                first = next(iter(self._region.varying))
                if place == first:
                    yield f"type({source}) is int and {source} in {self._region.varying[place]}"
                else:
                    pairs = dict(
                        zip(self._region.varying[first], self._region.varying[place], strict=True)
                    )
                    yield _equal(source, f"{pairs}[{self._text(first)}]")
            case "equal":
                yield _equal(source, value)
            case "counter":
                low, high = self._region.counters[place]
                yield f"type({source}) is int and {low} <= {source} <= {high}"
            case "same":
                yield f"{source} is {self._text(value)}"
            case "length":
                yield f"len({source}) == {value}"
            case "keys":
                is_ordered = len(place) > 1
                yield (
                    f"list({source}) == {value}"
                    if is_ordered
                    else f"sorted({source}) == {sorted(value)}"
                )
            case "device":
                yield f"isinstance({source}, torch.device)"
            case "unused":
                yield f"isinstance({source}, torch.Tensor)"
            case "input":
                tensor = self._region.layouts.tensors[value]
                yield f"_is_tensor({source}, {tensor.dtype}, {tensor.dim()})"

    def _is(self, source: str, name: str) -> str:
        module, inside = self._region.pair(name)
        if module == "builtins":
            return f"{source} is {inside}"
        if module.partition(".")[0] == "torch" and "<" not in inside:
            return f"{source} is {module}.{inside}"
        qualified = inside if "<" in inside else find(name).__qualname__
        if not module and self._call.is_module and not self._region.pair(self._region.target)[0]:
            return f"_is_named({source}, type({TARGET}).__module__, {qualified!r})"
        return f"_is_named({source}, {module!r}, {qualified!r})"

    def _globals(self) -> Iterator[str]:
        """The user's flags and constants may change between calls."""
        for (module, name), value in self._region.constants().items():
            yield from _unless([_equal(f"{self._space(module)}.get({name!r})", value)])

    def _space(self, module: str) -> str:
        """The globals of one of the modules that the region comes from."""
        if module:
            return f"sys.modules[{module!r}].__dict__"
        if not self._call.is_module:
            return "_function.__globals__"
        home = vars(sys.modules[self._region.app_name])
        for place, kind, name in self._region.facts:
            forward = getattr(find(name), "forward", None) if kind in ("class", "module") else None
            if getattr(forward, "__globals__", None) is home:
                return f"type({self._text(place)}).forward.__globals__"
        raise Unfit("it uses a global of the app's, which a binding could not find")

    def _sizes(self) -> Iterator[str]:
        layouts = self._region.layouts
        places = {one.path: self._text(one.place) for one in self._region.interface.inputs}
        for axis in layouts.axes:
            (path, at), size = next(one for one in layouts.free.items() if one[1].axis == axis.name)
            name = self._axes[axis.name]
            yield f"{name} = {places[path]}.shape[{at}]" + f" - {size.number}" * bool(size.number)
            conditions = [f"{axis.low} <= {name} <= {axis.high}"]
            yield from _unless(conditions + [f"{name} % {axis.step} == 0"] * (axis.step > 1))
        for path, source in places.items():
            shape = "".join(f"{self._renamed(str(size))}, " for size in layouts.shape(path))
            layout = f"{source}.is_contiguous()"
            if strides := layouts.strides(path):
                layout = f"_is_strided({source}, [{', '.join(map(self._renamed, strides))}])"
            yield from _unless([f"{source}.shape == ({shape.rstrip()})", layout])

    def _renamed(self, source: str) -> str:
        tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                node.id = self._axes[node.id]
        return ast.unparse(tree)

    def _call_lines(self) -> Iterator[str]:
        region, interface = self._region, self._region.interface
        own = f"{TARGET}, " * self._call.is_module
        fallback = f"        return original({own}*args, **kwargs)"
        yield f"\n\ndef call(run, original, {own}/, *args, **kwargs):"
        yield f"    found = _gather({own or 'original, '}*args, **kwargs)"
        yield from ("    if found is None:", fallback, "    tensors, held = found")
        yield "    device = tensors[0].device"
        if self._call.autocast:
            yield "    with torch.autocast(device.type, enabled=False):"
            yield "        outputs = run(*tensors)"
        else:
            yield "    outputs = run(*tensors)"
        yield from ("    if outputs is NotImplemented:", fallback)
        is_single = len(interface.outputs) + len(region.choices) == 1
        for at, tensor in enumerate(interface.output_tensors):
            yield f"    output_{at} = outputs{f'[{at}]' * (not is_single)}{_in_layout_of(tensor)}"
        for place, built in interface.writes:
            owner = f"held[{self._needed().index(place[:-1])}]"
            if isinstance(place[-1], Item):
                index = region.subscripts.get(place)
                key = f"held[{self._needed().index(index)}]" if index else repr(place[-1].key)
                yield f"    {owner}[{key}] = {self._made(built)}"
            else:
                yield f"    {owner}.{place[-1]} = {self._made(built)}"
        yield f"    return {self._made(interface.result)}"

    def _needed(self) -> list[Place]:
        """The objects that are written to, stored or returned."""

        def places(built: Built) -> Iterator[Place]:
            for part in built.parts:
                if isinstance(part, Built):
                    yield from places(part)
                elif isinstance(part, Fact) and part.kind == "same":
                    yield part.place

        region, found = self._region, list(places(self._region.interface.result))
        for place, built in region.interface.writes:
            found += [place[:-1], *places(built), *filter(None, [region.subscripts.get(place)])]
        return list(dict.fromkeys(found))

    def _made(self, built: Built | Fact | int) -> str:
        if isinstance(built, int):
            return f"output_{built}"
        if isinstance(built, Built):
            return built.template.format(*map(self._made, built.parts))
        if built.kind == "same":
            return f"held[{self._needed().index(built.place)}]"
        module, name = self._region.pair(built.value)
        first, dot, rest = name.partition(".")
        is_own = not (module or self._call.is_module)
        home = "original.__globals__" if is_own else f"type({TARGET}).forward.__globals__"
        return f"{self._space(module) if module else home}[{first!r}]{dot}{rest}"

    def _text(self, place: Place) -> str:
        known = next(n for n in range(len(place), 0, -1) if n == 1 or place[:n] in self._variables)
        start = self._variables.get(place[:known], place[0])
        whole = (start, *place[known:])
        return text_of(whole, lambda short: self._subscript((*place[:known], *short[1:])))

    def _subscript(self, place: Place) -> str:
        index = self._region.subscripts.get(place)
        return self._text(index) if index else repr(place[-1].key)

    def _fresh(self, name: str) -> str:
        while name in self._taken or name in vars(sys.modules["builtins"]):
            name += "_"
        self._taken.add(name)
        return name


def _unless(conditions: list[str]) -> Iterator[str]:
    if conditions:
        yield f"if not ({' and '.join(conditions)}):"
        yield "    return None"


def _equal(source: str, value: str) -> str:
    is_unique = value in ("None", "True", "False", "_ABSENT")
    return f"{source} is {value}" if is_unique else f"_equals({source}, {value})"


def _in_layout_of(tensor: Tensor) -> str:
    """Later code may take views of the results. This is free if they are laid out so."""
    order = dimension_order(tensor.shape, tensor.stride())
    if order == sorted(order):
        return ".contiguous()"
    whole = sorted(range(tensor.dim()), key=lambda at: -tensor.stride()[at])
    return f".permute({whole}).contiguous().permute({[*map(whole.index, range(len(whole)))]})"
