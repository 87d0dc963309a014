"""The calls for which a kernel was checked against the user's function.

The export's guards are written from this: a call outside it runs the original.
"""

from dataclasses import dataclass, field, replace
from typing import Literal

Feature = Literal["dtype", "rank", "contiguous", "nonempty", "value", "range"]
Scalar = bool | int | float | str | None


@dataclass(frozen=True)
class Condition:
    """What one argument must be like. None meets every condition but one on its `value`."""

    function: str
    """As the task names it, such as `rms_norm` or `Norm.apply`."""
    argument: int | str
    """Its position in the call, or its keyword."""
    feature: Feature
    allowed: list[Scalar]
    """Dtypes such as "float16", ranks, `[True]` for a trait, values, or a range's two ends."""


@dataclass(frozen=True)
class Factor:
    """A size that an argument has or is."""

    argument: int | str
    """As in `Condition`, or one of a module's weights, such as `self.linear.weight`."""
    kind: Literal["sizes", "span", "value"]
    """The product of `shape[start:stop]`; the elements that a tensor has or that its strides
    reach across, whichever is more; or an integer argument itself. A span stands alone."""
    start: int | None = None
    stop: int | None = None


@dataclass(frozen=True)
class SizeLimit:
    """The most that a product of sizes may be."""

    function: str
    factors: list[Factor]
    most: int

    def __post_init__(self) -> None:
        if not self.factors:
            raise ValueError("a limit needs a size")


@dataclass(frozen=True)
class EqualSizes:
    """Two axes that the original would broadcast over each other, and the winner would not."""

    function: str
    one: Factor
    other: Factor


@dataclass(frozen=True)
class Alike:
    """Two tensors that the original would broadcast or promote, and the winner would not."""

    function: str
    one: int | str
    other: int | str
    """As a `Factor` names them."""
    trait: Literal["shape", "dtype"]


@dataclass(frozen=True)
class State:
    """What a module, or an object among its arguments, must hold."""

    function: str
    argument: str
    """`self`, or a parameter."""
    facts: dict[str, list[Scalar]]
    """By path, the classes and values that may be there. `a is b` stands for a tie."""


@dataclass(frozen=True)
class Domain:
    checked: list[str] = field(default_factory=list)
    """What was varied, as phrases for the user."""
    conditions: list[Condition] = field(default_factory=list)
    limits: list[SizeLimit] = field(default_factory=list)
    parameters: dict[str, list[str]] = field(default_factory=dict)
    """By function, the names of the arguments that the task passes by position."""
    equal_sizes: list[EqualSizes] = field(default_factory=list)
    alike: list[Alike] = field(default_factory=list)
    states: list[State] = field(default_factory=list)

    @property
    def functions(self) -> list[str]:
        """Those of which some calls go to the original."""
        groups = self.conditions, self.limits, self.equal_sizes, self.alike, self.states
        return list(dict.fromkeys(rule.function for rules in groups for rule in rules))

    def of(self, function: str) -> "Domain":
        """The part that is about one function."""
        return replace(
            self,
            conditions=[found for found in self.conditions if found.function == function],
            limits=[found for found in self.limits if found.function == function],
            equal_sizes=[found for found in self.equal_sizes if found.function == function],
            states=[found for found in self.states if found.function == function],
            alike=[found for found in self.alike if found.function == function],
        )

    def name_of(self, function: str, argument: int | str) -> str:
        if isinstance(argument, str):
            return argument
        return dict(enumerate(self.parameters.get(function, []))).get(argument, f"args[{argument}]")
