"""Corrects a candidate's own statement, to show in feedback. None means "cannot tell"."""

import re
from collections.abc import Callable

DTYPE_CALL = r"\b(?:tl|triton\.language)\.(?:b?float|u?int)\d\w*\("
MATH_CALL = r"\btl\.(?:math\.)?(?:exp2?|log2?|r?sqrt|sigmoid|erf|sin|cos)\("

_LITERAL = re.compile(r"""-?(\d[\d_.]*(e[-+]?\d+)?|\.\d+|float\(["']-?inf["']\))""")


def without_dtype_call(code: str) -> str | None:
    def corrected(dtype: str, value: str) -> str:
        return value if _LITERAL.fullmatch(value) else f"tl.cast({value}, {dtype})"

    return _with_call_rewritten(code, DTYPE_CALL, corrected)


def widened_argument(code: str) -> str | None:
    def corrected(function: str, value: str) -> str:
        return f"{function}({value if value.isidentifier() else f'({value})'}.to(tl.float32))"

    return _with_call_rewritten(code, MATH_CALL, corrected)


def rounded_arange(code: str) -> str | None:
    line = _first_line(code)
    found = re.search(r"tl\.arange\(0, ?(\d{1,9})\)", line)
    if found is None:
        return None
    return line.replace(found[0], f"tl.arange(0, {1 << (int(found[1]) - 1).bit_length()})")


def multiplied_out(code: str) -> str | None:
    power = r"(?<![\w.)\]])([A-Za-z_]\w*|\([^()]*\)) ?\*\* ?([234])(?:\.0)?(?![\w.])"
    line, count = re.subn(power, lambda m: f"({' * '.join([m[1]] * int(m[2]))})", _first_line(code))
    return line if count else None


def defaults_last(code: str) -> str | None:
    code = re.sub(r"#.*", "", code)
    found = re.match(r"\s*(def \w+)\(", code)
    listed = _arguments(code, found.end()) if found else None
    if found is None or listed is None:
        return None
    parameters = [" ".join(parameter.split()) for parameter in listed[0] if parameter]
    if any(parameter.startswith(("*", "/")) for parameter in parameters):
        return None
    return f"{found[1]}({', '.join(sorted(parameters, key=lambda text: '=' in text))}):"


def _with_call_rewritten(code: str, call: str, corrected: Callable[[str, str], str]) -> str | None:
    line = _first_line(code)
    found = re.search(call, line)
    listed = _arguments(line, found.end()) if found else None
    if found is None or listed is None or len(listed[0]) != 1:
        return None
    (value,), end = listed
    return line[: found.start()] + corrected(found[0][:-1], value) + line[end:]


def _arguments(code: str, start: int) -> tuple[list[str], int] | None:
    """The items of the bracket that opens just before `start`, and where it ends."""
    items: list[str] = []
    depth = 0
    for at, character in enumerate(code[start:], start):
        if depth == 0 and character in ",)":
            items.append(code[start:at].strip())
            start = at + 1
            if character == ")":
                return items, start
        depth += (character in "([{") - (character in ")]}")
    return None


def _first_line(code: str) -> str:
    return code.partition("\n")[0].strip()[:400]
