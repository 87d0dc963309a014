"""Asks the original whether it relies on what the example's floats show: an order, or a sum of 1.

The data alone cannot tell, since an example's plain input may be an `arange` or a softmax.
"""

import math
from dataclasses import replace

from flopsmith.protocol.calls import CallSpec, TensorSpec, Uniform
from flopsmith.worker.capture.axes import ProbeOf, value_of
from flopsmith.worker.capture.codegen import Signature
from flopsmith.worker.capture.shape_search import ShapeSearch
from flopsmith.worker.variations.clues import Clues

_PROBABILITIES = r"prob(s\b|abilit)|distribution"
_A_SEARCH = (
    r"searchsorted|bucketize|bisect|binary.search|\bsorted\b(?![(=])|ascending|increasing|monoton"
    r"|(bin|bucket).?(edge|bound)|\(\w*(lo|left)\w* \+ \w*(hi|right)\w*( \+ 1)?\) (// 2|>> 1)"
)
_A_SORT = r"sort\(|topk\("


def settle_structure(signature: Signature, source: str, probe_of: ProbeOf) -> None:
    """Draws a table sorted, and keeps probabilities such, where the original needs that."""
    clues = Clues(source, signature.spec.function)
    seen = [tensor for call in signature.calls for tensor in call.spec.inputs]
    unordered = {tensor.name for tensor in seen if not tensor.ascends_between}
    plain = {t.name for t in seen if not (t.is_distribution and clues.mentions(_PROBABILITIES))}
    spec = signature.spec.with_tensors(lambda t: replace(t, is_distribution=t.name not in plain))
    signature.spec, ascending = spec, {tensor.name for tensor in spec.inputs} - unordered

    def takes(names: set[str]) -> bool:
        with probe_of(replace(signature, spec=_with_sorted(spec, names))) as probe:
            small = ShapeSearch(probe, spec.floors).small(signature.shapes[0])
            return small is not None and not probe.found(small).strays

    tables = set[str]()
    if ascending and clues.mentions(_A_SEARCH) and not clues.mentions(_A_SORT):
        # A search seldom checks its table. The values to look up may ascend too, and are more.
        has_queries = any("float" in t.dtype and t.name in unordered for t in spec.inputs)
        tables = ascending if has_queries else ascending - {_largest(signature)}
    if tables != ascending and not takes(tables):
        enough = (tables | {name} for name in sorted(ascending - tables))
        tables = next(filter(takes, (*enough, ascending)), tables)
    signature.spec = _with_sorted(spec, tables)


def _largest(signature: Signature) -> str:
    def elements(tensor: TensorSpec) -> int:
        return math.prod(value_of(size, signature.call.shape) for size in tensor.shape)

    return max(signature.spec.inputs, key=elements).name


def _with_sorted(spec: CallSpec, names: set[str]) -> CallSpec:
    def change(tensor: TensorSpec) -> TensorSpec:
        if tensor.name not in names:
            return tensor
        low, high = tensor.ascends_between
        return replace(tensor, fill=Uniform(low, high, is_sorted=True))

    return spec.with_tensors(change)
