"""What to try when a profile names no cause: for feedback, and to keep a wide round varied."""

from flopsmith.profiler.roofline import Limit, Setup
from flopsmith.prompts.platform import Platform

_IDEAS: dict[Limit, dict[str, str]] = {
    "memory": {
        "more in flight": "Have every unit busy from start to end, with wide loads issued well "
        "before they are used, and little arithmetic for each byte.",
        "cache policy": "Have the tuner time eviction hints on the data that is touched once, "
        "and let programs that read the same data run next to each other.",
        "another split of the work": "Divide the data among programs in another way: another "
        "axis, longer contiguous runs, or a few persistent programs.",
        "tiling": "Give each program a larger tile, so that shared inputs are loaded once.",
    },
    "compute": {
        "a leaner inner loop": "Move masks, address arithmetic and scaling out of the inner "
        "loop, make slow functions cheaper, and skip tiles that add nothing.",
        "overlap": "Let the matrix units work during the vector steps: fit more programs on a "
        "unit, or start the next product before the last one's vector work.",
        "a persistent kernel": "Launch about one program a unit, and loop over the tiles in it.",
        "tile order": "Walk the tiles in bands, so that neighbouring programs share operands "
        "in the cache.",
        "tensor descriptors": "Load the operand tiles through descriptors where the strides "
        "are multiples of 16 bytes.",
    },
    "launch": {
        "a lean host": "Cut the allocations, copies and Python that `run` does for each call.",
        "fusion": "Do all the work in one launch, with no buffer to zero first.",
    },
}


def ideas_for(bound: Limit, setup: Setup) -> list[tuple[str, str]]:
    """Each technique with its action, the likeliest to pay first."""
    return [
        (technique, action)
        for technique, action in _IDEAS[bound].items()
        if technique != "tensor descriptors" or Platform.of(setup).descriptors
    ]


def all_ideas(setup: Setup) -> list[tuple[str, str]]:
    return [idea for bound in _IDEAS for idea in ideas_for(bound, setup)]
