"""Sends a call to the winner if it is one that was verified, and else to the original.

A module's `forward` goes the same way, as a function of its weights.
"""

import inspect
from collections.abc import Callable, Iterable
from itertools import combinations
from typing import Any

import torch

from flopsmith.worker.export.runtime.op_arguments import from_op_outputs, inputs_match, op_inputs
from flopsmith.worker.export.runtime.op_launches import (
    INTERPRETING,
    VERIFIED,
    verified_shapes,
    with_direct_launches,
)
from flopsmith.worker.export.runtime.op_ranges import sizes_in
from flopsmith.worker.export.runtime.op_registration import (
    NO_BACKWARD,
    ExportedFunction,
    ExportedOp,
)
from flopsmith.worker.export.runtime.op_routes import plain_call_key
from flopsmith.worker.export.runtime.op_training import (
    autocast_changes_dtypes,
    has_static_sizes,
    needs_only,
    under_autograd,
)
from flopsmith.worker.export.runtime.unrecorded_calls import overlap
from flopsmith.worker.runtime.calls import weights_of
from flopsmith.worker.tensors import tensors_in

_MOST_ROUTES = 16384


def dispatch(
    function: ExportedFunction,
    arguments: dict[str, Any],
    original: Callable[[], Any],
    in_domain: bool = True,
) -> Any:
    """Makes a call through the winner's op, through the original's, or by calling `original`.

    A plain eager call needs no op, and calls the winner or the original itself.
    """
    key = None if torch.compiler.is_compiling() else plain_call_key(arguments)
    if key is None:
        return _through_an_op(function, arguments, original, in_domain)
    if function.machines != VERIFIED["machines"]:
        function.routes.clear()
        function.machines = [dict(machine) for machine in VERIFIED["machines"]]
    op = function.routes.get(key, function)
    if op is function:
        if len(function.routes) >= _MOST_ROUTES:
            function.routes.clear()
        found, _, winner_op = _op_for(function, arguments, tensors_in(list(arguments.values())))
        op = function.routes[key] = found if winner_op else None
    if isinstance(op, ExportedOp) and in_domain:
        if op.is_random or (op.mutates and not _may_change_in_place(op, arguments)):
            return _through_an_op(function, arguments, original, in_domain)
        function.counts["winner"] += 1
        return with_direct_launches(function.winner, arguments)
    function.counts["original"] += 1
    return original()


def counts_of(functions: dict[str, ExportedFunction], reset: bool) -> dict[str, int]:
    counts = {"winner": 0, "original": 0}
    for function in functions.values():
        for version, count in function.counts.items():
            counts[version] += count
            function.counts[version] = 0 if reset else count
    return counts


def compile_all(functions: dict[str, ExportedFunction], device: str | torch.device | None) -> None:
    has_card = torch.cuda.is_available() and not INTERPRETING
    place = torch.empty(0, device=device or ("cuda" if has_card else "cpu")).device
    if verified_shapes(place) and not INTERPRETING:  # The interpreter compiles nothing.
        with torch.no_grad(), torch.random.fork_rng([place] if place.type == "cuda" else []):
            for op in (op for function in functions.values() for op in function.ops):
                op.compile_ahead(place)


def _through_an_op(
    function: ExportedFunction,
    arguments: dict[str, Any],
    original: Callable[[], Any],
    in_domain: bool,
) -> Any:
    tensors, compiling = tensors_in(list(arguments.values())), torch.compiler.is_compiling()
    learns = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    op, inputs, winner_op = _op_for(function, arguments, tensors)
    if op is not None and op.mutates and _repeats_a_tensor(tensors):
        op = None
    is_verified = winner_op is not None and in_domain
    if learns and is_verified and op is not None and op.trains and needs_only(op.trains, inputs):
        if not compiling:
            function.counts["winner"] += 1
            return under_autograd(function.winner, arguments)
        # The step's ops are made for one shape, and a graph with dynamic sizes serves a range.
        is_static = winner_op is op.winner_op or has_static_sizes(inputs)
        if is_static and not (op.mutates or op.is_random):
            return from_op_outputs(op.returns, op.step_op(*inputs), inputs)
    nearest = op or function.ops[0]
    gradients = nearest.gradients
    # The op's backward runs the forward again, and that must give the same.
    cannot_rerun = nearest.mutates or (nearest.is_random and gradients != "none")
    if op is not None and not (learns and cannot_rerun):
        # The original's backward needs the original's forward, so the winner would only add time.
        is_needless = learns and gradients == "original" and not compiling
        if not is_needless and (is_verified or (op.can_fall_back and (compiling or learns))):
            call = winner_op if is_verified else op.original_op
            if not (compiling or op.is_opaque) and call is op.winner_op:  # The others count.
                function.counts["winner"] += 1
            return from_op_outputs(op.returns, call(*inputs), inputs)
    if learns and gradients == "none" and nearest.mutates:  # Autograd would miss the change.
        raise RuntimeError(NO_BACKWARD)
    if not compiling:
        function.counts["original"] += 1
    if learns and function.reference is not None:
        return function.reference(**arguments)
    return original()


def _op_for(
    function: ExportedFunction, arguments: dict[str, Any], tensors: list[torch.Tensor]
) -> tuple[ExportedOp | None, list[Any], Any]:
    """The op whose schema fits, if any, its inputs, and what to call if the call was verified."""
    fitting = []
    for op in function.ops:
        inputs = op_inputs(op.signature, arguments)
        if inputs and all(any(bool(inputs[at] == n) for n in values) for at, values in op.flags):
            fitting.append((op, inputs))
    if not fitting:
        return None, [], None
    device = tensors[0].device
    # Under autocast, PyTorch's own operators and `custom_fwd` give other dtypes.
    is_autocast = device.type != "meta" and torch.is_autocast_enabled(device.type)
    if is_autocast and _heeds_autocast(*fitting[0], device):
        return None, [], None
    verified = verified_shapes(device)
    for op, inputs in fitting:
        # Ranges come first, because a comparison with each recorded size would pin it.
        for record in op.ranges if verified else ():
            if sizes_in(record, inputs) is not None:
                return op, inputs, op.ranged_op
    for op, inputs in fitting:
        for shapes, recorded in op.calls:
            if shapes in verified and inputs_match(recorded, inputs):
                return op, inputs, op.winner_op
    for op, inputs in fitting[1:]:  # They differ in what they return.
        for _, recorded in op.calls:
            if inputs_match(recorded, inputs):
                return op, inputs, None
    return fitting[0][0], fitting[0][1], None


def _may_change_in_place(op: ExportedOp, arguments: dict[str, Any]) -> bool:
    """If so, tells autograd of the change, as the op would."""
    changed = [arguments.get(name) for name in op.mutates]
    tensors = [value for value in changed if isinstance(value, torch.Tensor)]
    if len(tensors) < len(changed) or _repeats_a_tensor(tensors_in(list(arguments.values()))):
        return False
    torch.autograd.graph.increment_version(tensors)
    return True


def _heeds_autocast(op: ExportedOp, inputs: list[Any], device: torch.device) -> bool:
    """A winner from training mode runs under autocast too, if the original returns the same."""
    if not op.trains:
        return op.function.heeds_autocast
    dtypes = [value.dtype for value in inputs if isinstance(value, torch.Tensor)]
    return bool(
        autocast_changes_dtypes(op.name, device, torch.get_autocast_dtype(device.type), *dtypes)
    )


def _repeats_a_tensor(tensors: list[torch.Tensor]) -> bool:
    if torch.compiler.is_compiling():  # It cannot ask about memory here, so the op does.
        return any(tensor is other for at, tensor in enumerate(tensors) for other in tensors[:at])
    if len({tensor.untyped_storage() for tensor in tensors}) == len(tensors):
        return False
    return any(overlap(*pair) for pair in combinations(tensors, 2))


def settings_of(kind: type, args: Iterable[Any], kwargs: dict[str, Any], training: bool) -> str:
    """Text that is equal for two modules built alike, however the arguments were passed."""
    bound = inspect.signature(kind).bind(*args, **kwargs)
    bound.apply_defaults()
    return repr(dict(bound.arguments)) + ", in training mode" * training


def weights_named(model: torch.nn.Module, names: list[str]) -> dict[str, Any]:
    """Looks the weights up in a way that `torch.compile` can trace."""
    weights = {}
    for name in names:
        found: Any = model
        for part in name.split("."):
            found = getattr(found, part)
        weights[name] = found
    return weights


def functional(kind: type, original: type, inits: list[Any]) -> Callable[..., Any]:
    """`kind`'s forward, as `f(settings, weights, *args, **kwargs)` with the original's weights."""
    models = {}
    for args, kwargs, training in inits:
        model = _empty_module(kind, args, kwargs).train(training)
        places = _places_in(model, _empty_module(original, args, kwargs))
        models[settings_of(original, args, kwargs, training)] = model, places

    def forward(settings: str, weights: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        model, places = models[settings]
        tensors = {place: weights[name] for place, name in places.items()}
        return torch.func.functional_call(model, tensors, args, kwargs)

    return forward


def _empty_module(kind: type, args: Any, kwargs: dict[str, Any]) -> Any:
    with torch.random.fork_rng(devices=[]):
        try:
            with torch.device("meta"):
                return kind(*args, **kwargs)
        except RuntimeError:  # It reads the values that it makes.
            return kind(*args, **kwargs)


def _places_in(model: torch.nn.Module, original: torch.nn.Module) -> dict[str, str]:
    """For each tensor of `model`, the original's of that name, or else the next of its shape."""
    own, theirs = weights_of(model), weights_of(original)
    places = {
        name: name for name in own if name in theirs and own[name].shape == theirs[name].shape
    }
    for name in [name for name in own if name not in places]:
        free = (other for other in theirs if other not in places.values())
        alike = next((other for other in free if theirs[other].shape == own[name].shape), None)
        if alike is None:
            raise TypeError(f"the winner keeps a tensor of its own, {name}, which is no op input")
        places[name] = alike
    return places
