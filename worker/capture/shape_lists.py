"""BENCH and CHECK, as a task.py that flopsmith writes has them."""

import json

from flopsmith.protocol.errors import UsageError
from flopsmith.worker.task import Shape


def timed_shapes(own: list[Shape], wanted: list[Shape]) -> list[Shape]:
    """Each of `wanted` changes the first of the task's `own` shapes that has its names."""

    def completed(shape: Shape) -> Shape:
        for each in own:
            if shape.keys() <= each.keys() and shape.get("call") in (None, each.get("call")):
                return each | shape
        known = "; ".join(",".join(f"{k}={v}" for k, v in each.items()) for each in own)
        raise UsageError(
            f"--shape names {', '.join(shape)}, and no shape of the task has that. "
            f"Its shapes are: {known or 'fixed'}."
        )

    return [completed(each) for each in wanted] or own


def spelled(name: str, shapes: list[Shape]) -> str:
    def entry(key: str, value: object) -> str:
        return f"{json.dumps(key)}: {json.dumps(value) if isinstance(value, str) else repr(value)}"

    rows = (", ".join(entry(*pair) for pair in each.items()) for each in shapes)
    return "\n".join([f"{name} = [", *dict.fromkeys(f"    {{{row}}}," for row in rows), "]"])
