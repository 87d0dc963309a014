"""The rules on how a kernel gets its result, applied to its runner's report and its GPU trace."""

import re
from collections import Counter
from dataclasses import dataclass, field

from flopsmith.protocol.failures import Refused
from flopsmith.protocol.launches import WHOLE_NUMBERS, DryRun, NarrowProduct, holds
from flopsmith.protocol.measurements import TimedCall, Trace
from flopsmith.protocol.runner import CallReport, CopyKind
from flopsmith.worker.operators import computes, only_moves
from flopsmith.worker.runtime.expected import Expected
from flopsmith.worker.tensors import dimension_order

_KERNELS_AN_OPERATOR = 4
_NO_LAUNCH = "it returned without launching a kernel of its own"
_FILL = re.compile(r"Memset|FillBuffer|fillBuffer")
_FILL_OR_COPY = re.compile(r"Memcpy|FillFunctor|arange|[Cc]opy")
_TO_THE_HOST = re.compile(r"DtoH|DeviceToHost")


def reserved_copies(reference: list[str]) -> set[CopyKind]:
    """The kinds of copy that are the task itself, given the operators of its reference."""
    if not all(map(only_moves, reference)):
        return set()
    signs: dict[CopyKind, tuple[str, ...]] = {
        "cast": ("_to_copy", "copy_"),
        "pad": ("constant_pad_nd", "copy_", "cat"),
    }
    return {"order", *(kind for kind, names in signs.items() if set(names) & set(reference))}


@dataclass
class Rules:
    """A candidate may do what the starting kernel does."""

    reserved_copies: set[CopyKind]
    library_calls: bool = False
    """Any operator is allowed, beside a kernel of the candidate's own."""
    operators: set[str] = field(default_factory=set)
    launches: bool = False
    aliases: set[int] = field(default_factory=set)
    keeps_layout: bool = True
    may_stay_in_pytorch: bool = False
    """The call is not timed, and may take the path of an original that launches nothing."""
    narrow_products: list[NarrowProduct] | None = None
    """None if not all of the starting kernel's are known."""
    overwrites_upstream: bool = False

    def learn(self, report: CallReport, expected: Expected) -> None:
        self.operators |= set(report.computed)
        self.reserved_copies -= report.copies.keys()
        self.launches |= bool(report.launches or report.native)
        self.aliases |= set(report.aliases)
        self.overwrites_upstream |= report.overwrites_upstream
        self.keeps_layout &= _odd_layout(report, expected) is None

    def learn_from_dry_run(self, dry_run: DryRun) -> None:
        self.operators |= _computed_in(dry_run).keys()
        if not (dry_run.gap or dry_run.failure):
            self.narrow_products = dry_run.narrow_products

    def enforce_precision(self, dry_run: DryRun) -> None:
        """Values cannot show this: fp16 has TF32's digits, and a long sum hides bf16's error."""
        if self.narrow_products is None:
            return
        for product in dry_run.narrow_products:
            allowed = [known.type for known in self.narrow_products if known.shape == product.shape]
            if product.type != WHOLE_NUMBERS and not any(holds(product.type, t) for t in allowed):
                raise Refused(
                    "narrow_product",
                    f"it casts an operand of a matrix product down to {product.type}, which loses "
                    "range or digits that the original keeps. Multiply in the operands' own dtype.",
                    product.line,
                )

    def enforce_on_dry_run(self, dry_run: DryRun, on_constants: set[str]) -> None:
        """With no GPU, the dry run is all that is known of the calls at the BENCH shapes."""
        computed = _computed_in(dry_run)
        self._enforce_operators({k: line for k, line in computed.items() if k not in on_constants})

    def _enforce_operators(self, computed: dict[str, int | None]) -> None:
        for name, line in computed.items():
            if not (self.library_calls or name in self.operators):
                raise Refused(
                    "pytorch_operator",
                    f"PyTorch does work that the candidate's own kernels must do: it ran `{name}`. "
                    "PyTorch may allocate, fill, view and copy, and do what the starting kernel "
                    "has it do.",
                    line,
                )

    def enforce(self, report: CallReport, expected: Expected) -> None:
        self._enforce_operators(report.computed)
        has_work = any(standard.reference.numel() for standard in expected.standards)
        must_launch = has_work and (self.launches or self.library_calls)
        if must_launch and not (report.launches or report.native or self.may_stay_in_pytorch):
            raise Refused("no_launch", _NO_LAUNCH)
        if has_work and report.trace and report.trace.source == "trace":
            for call in report.trace.calls:
                require_own_kernels(report.trace, call, report, self.library_calls)
        for kind, (name, line) in report.copies.items():
            if kind in self.reserved_copies:
                raise Refused(
                    "pytorch_copy",
                    f"the task is to rearrange data, and a PyTorch copy (`{name}`) does that "
                    "in place of the candidate's kernel",
                    line,
                )
        if report.overwrites_upstream and not self.overwrites_upstream:
            raise Refused(
                "changed_input",
                "its backward pass changed its upstream gradient, which another branch of the "
                "graph may still need. Write the gradients to new tensors",
            )
        if not self.aliases.issuperset(report.aliases):
            raise Refused("output_aliases_input", "an output shares its memory with an input")
        if self.keeps_layout and (strides := _odd_layout(report, expected)):
            raise Refused(
                "output_layout",
                f"an output is a view with strides {strides}, which leaves work to its reader. "
                "Write it in the reference's layout, or contiguous.",
            )


def require_launches(dry_run: DryRun, shapes: int, has_launched: bool) -> None:
    """With no GPU: the timed calls are the candidate's own, wherever else it keeps PyTorch's.

    If they cannot be followed, it must have launched in some other call.
    """
    launching = {launch.shape for launch in dry_run.launches}
    if not (dry_run.native or (has_launched if dry_run.gap else len(launching) == shapes)):
        raise Refused("no_launch", _NO_LAUNCH).during("At a BENCH shape")


def require_sound(
    report: CallReport, expected: Expected, names: list[str], has_callers: bool
) -> None:
    """Applies the rules that hold for every kernel, the starting one too.

    Callers may read a result's fields, or write to it and expect their own argument to change.
    """
    returned, due = report.structure, expected.structure
    if not has_callers or report.native:
        returned, due = (re.sub(r"\w+=", "", text) for text in (returned, due))
    counts = [standard.reference.numel() for standard in expected.floats]
    if returned != due or [*map(len, report.floats)] != counts:
        raise Refused(
            "wrong_structure",
            f"it returned {report.structure}, but the reference returns {expected.structure}",
        )
    for layout, standard in zip(report.layouts, expected.standards, strict=False):
        if (shape := list(layout.shape)) != (wanted := list(standard.reference.shape)):
            raise Refused("wrong_structure", f"an output has shape {shape}, not {wanted}")
    if has_callers and (copied := set(expected.in_place) - set(report.in_place)):
        raise Refused(
            "not_in_place",
            f"output {min(copied)} must be the argument that it changes in place, as in the "
            "original, and not a copy of it",
        )
    if report.overrun:
        raise Refused("out_of_bounds", f"it wrote {report.overrun}: an access is out of bounds")
    for index in report.changed:
        name = dict(enumerate(names)).get(index, "prepared")
        raise Refused("changed_input", f"it changed its input `{name}`, and the task does not")
    if report.clobbered:
        raise Refused(
            "reused_output", "it overwrote the result of an earlier call; allocate a new output"
        )


def _computed_in(dry_run: DryRun) -> dict[str, int | None]:
    return {op.name: op.line for op in dry_run.operators if computes(op.name)}


def _odd_layout(report: CallReport, expected: Expected) -> list[int] | None:
    for at, (layout, standard) in enumerate(zip(report.layouts, expected.standards, strict=False)):
        shape, strides, reference = layout.shape, layout.strides, standard.reference
        if shape != reference.shape or not reference.numel():
            continue
        order = dimension_order(shape, strides)
        repeats = any(strides[dim] == 0 != reference.stride(dim) for dim in order)
        usual = [sorted(order), dimension_order(shape, reference.stride())]
        if leaf := expected.leaf_of(at):  # Autograd stores a gradient in its input's layout.
            usual.append(dimension_order(shape, leaf.strides))
        if repeats or order not in usual:
            return list(strides)
    return None


def require_own_kernels(
    trace: Trace,
    call: TimedCall,
    report: CallReport,
    library_calls: bool,
    excused: Counter[str] | None = None,
) -> None:
    """Refuses work in a traced call that `report`, of a watched call at its shape, lacks."""
    foreign = _foreign(trace, call)
    beyond = foreign - excused if excused and not report.native else foreign
    if (name := _first_unexplained(beyond, report, library_calls)) is not None:
        raise Refused(
            "library_kernel",
            f"the GPU ran `{name[:80]}`, which is no kernel of the candidate's, nor a fill or a "
            "copy that it asked PyTorch for. A library may not do the work",
        )
    if len(call.kernels) == foreign.total() and (report.launches or report.native):
        raise Refused("no_launch", "`run` returned without launching a kernel of its own")


def unexplained_work(
    trace: Trace, call: TimedCall, report: CallReport, library_calls: bool
) -> Counter[str]:
    """The call's library kernels, if `require_own_kernels` would refuse any of them."""
    foreign = _foreign(trace, call)
    return foreign if _first_unexplained(foreign, report, library_calls) else Counter()


def _foreign(trace: Trace, call: TimedCall) -> Counter[str]:
    own = set(trace.own)
    return Counter(name for name in trace.names_in(call) if name not in own)


def _first_unexplained(
    foreign: Counter[str], report: CallReport, library_calls: bool
) -> str | None:
    names = [name for name in foreign.elements() if not _FILL.search(name)]
    if not (report.computed or report.on_constants):
        for name in names:
            # Native code is not scrambled, so it must not bring the data to the host at all.
            if not _FILL_OR_COPY.search(name) or (report.native and _TO_THE_HOST.search(name)):
                return name
    # A convolution alone may run a dozen kernels.
    if not library_calls and len(names) > _KERNELS_AN_OPERATOR * report.writes:
        return names[0]
    return None
