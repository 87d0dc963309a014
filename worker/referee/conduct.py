"""The rules on how a kernel gets its result, applied to what its runner saw."""

import re
from dataclasses import dataclass, field

from flopsmith.worker.operators import computes, only_moves
from flopsmith.worker.referee.foreign_work import require_no_foreign_work
from flopsmith.worker.referee.remote import well_formed
from flopsmith.worker.refusal import Refused
from flopsmith.worker.runtime.expected import Expected
from flopsmith.worker.tensors import dimension_order
from flopsmith.worker.wire import Message


def reserved_copies(reference: list[str]) -> set[str]:
    """The kinds of copy that are the task itself, given the operators of its reference."""
    if not all(map(only_moves, reference)):
        return set()
    signs = {"cast": ("_to_copy", "copy_"), "pad": ("constant_pad_nd", "copy_", "cat")}
    return {"order", *(kind for kind, names in signs.items() if set(names) & set(reference))}


@dataclass
class Conduct:
    """A candidate may do what the starting kernel does."""

    reserved_copies: set[str]
    library_calls: bool = False
    """Any operator is allowed, beside a kernel of the candidate's own."""
    operators: set[str] = field(default_factory=set)
    launches: bool = False
    aliases: set[int] = field(default_factory=set)
    keeps_layout: bool = True

    def learn(self, seen: Message, expected: Expected) -> None:
        self.operators |= set(seen["computed"])
        self.reserved_copies -= seen["copies"].keys()
        self.launches |= bool(seen["launches"] or seen["native"])
        self.aliases |= set(seen["aliases"])
        self.keeps_layout &= _odd_layout(seen, expected) is None

    def learn_from_survey(self, survey: Message) -> None:
        self.operators |= _computed_in(survey).keys()

    def enforce_on_survey(self, survey: Message, on_constants: set[str]) -> None:
        """With no GPU, the survey is all that is known of the calls at the BENCH shapes."""
        computed = _computed_in(survey)
        self._enforce_operators({k: line for k, line in computed.items() if k not in on_constants})

    def _enforce_operators(self, computed: dict[str, int | None]) -> None:
        for name, line in computed.items():
            if not (self.library_calls or name in self.operators):
                raise Refused(
                    "rule",
                    f"PyTorch does work that the candidate's own kernels must do: it ran `{name}`. "
                    "PyTorch may allocate, fill, view and copy, and do what the starting kernel "
                    "has it do.",
                    line and int(line),
                )

    def enforce(self, seen: Message, expected: Expected) -> None:
        self._enforce_operators(seen["computed"])
        has_work = any(each.reference.numel() for each in expected.standards)
        must_launch = has_work and (self.launches or self.library_calls)
        if must_launch and not (seen["launches"] or seen["native"]):
            raise Refused("rule", "it returned without launching a kernel of its own")
        if has_work and seen["trace"]:
            require_no_foreign_work(seen["trace"], seen, self.library_calls)
        for kind, (name, line) in seen["copies"].items():
            if kind in self.reserved_copies:
                raise Refused(
                    "rule",
                    f"the task is to rearrange data, and a PyTorch copy (`{name}`) does that "
                    "in place of the candidate's kernel",
                    line and int(line),
                )
        if not self.aliases.issuperset(seen["aliases"]):
            raise Refused("rule", "an output shares its memory with an input")
        if self.keeps_layout and (strides := _odd_layout(seen, expected)):
            raise Refused(
                "rule",
                f"an output is a view with strides {strides}, which leaves work to its reader. "
                "Write it in the reference's layout, or contiguous.",
            )


def require_sound(seen: Message, expected: Expected, names: list[str], has_callers: bool) -> None:
    """What holds for every kernel, the starting one too.

    Callers may read a result's fields, or write to it and expect their own argument to change.
    """
    returned, due = seen["structure"], expected.structure
    if not has_callers or seen["native"]:
        returned, due = (re.sub(r"\w+=", "", each) for each in (returned, due))
    if returned != due:
        raise Refused(
            "mismatch",
            f"it returned {seen['structure']}, but the reference returns {expected.structure}",
        )
    for layout, standard in zip(seen["layouts"], expected.standards, strict=False):
        if layout["shape"] != (wanted := list(standard.reference.shape)):
            raise Refused("mismatch", f"an output has shape {layout['shape']}, not {wanted}")
    if has_callers and (copied := set(expected.in_place) - set(seen["in_place"])):
        raise Refused(
            "mismatch",
            f"output {min(copied)} must be the argument that it changes in place, as in the "
            "original, and not a copy of it",
        )
    if seen["overrun"]:
        raise Refused("rule", f"it wrote {seen['overrun']}: an access is out of bounds")
    for index in seen["changed"]:
        raise Refused("rule", f"it changed its input `{names[index]}`, and the task does not")
    if seen["clobbered"]:
        raise Refused("rule", "it overwrote the result of an earlier call; allocate a new output")


def _computed_in(survey: Message) -> dict[str, int | None]:
    with well_formed():
        operators = survey.get("operators", [])
        return {each["name"]: each["line"] for each in operators if computes(each["name"])}


def _odd_layout(seen: Message, expected: Expected) -> list[int] | None:
    for layout, standard in zip(seen["layouts"], expected.standards, strict=False):
        shape, strides, reference = layout["shape"], layout["strides"], standard.reference
        if tuple(shape) != reference.shape or not reference.numel():
            continue
        order = dimension_order(shape, strides)
        repeats = any(strides[dim] == 0 != reference.stride(dim) for dim in order)
        if repeats or order not in (sorted(order), dimension_order(shape, reference.stride())):
            return list(strides)
    return None
