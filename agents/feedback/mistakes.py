"""Known mistakes in Triton code: how to recognise each, what to say, and the corrected line."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from flopsmith.protocol.failures import FailureCode, FailureKind

_DTYPE_CALL = r"\b(?:tl|triton\.language)\.(?:b?float|u?int)\d\w*\("
_MATH_CALL = r"\btl\.(?:math\.)?(?:exp2?|log2?|r?sqrt|sigmoid|erf|sin|cos)\("
_LITERAL = re.compile(r"""-?(\d[\d_.]*(e[-+]?\d+)?|\.\d+|float\(["']-?inf["']\))""")


@dataclass(frozen=True)
class Mistake:
    """Recognised by one of the judge's codes, or by the words of another program's error."""

    fix: str
    why: str
    codes: tuple[FailureCode, ...] = ()
    message: str | None = None
    """A pattern for the error's message."""
    kinds: tuple[FailureKind, ...] = ("syntax", "compile", "runtime")
    """The failures whose messages are searched. Those of the judge itself may quote any code."""
    line: str | None = None
    """A pattern for the line at fault, for errors that come without one."""
    rewrite: Callable[[str], str | None] | None = None
    """Corrects the source from the statement at fault on. None means that it cannot tell."""


def _without_dtype_call(code: str) -> str | None:
    def corrected(dtype: str, value: str) -> str:
        return value if _LITERAL.fullmatch(value) else f"tl.cast({value}, {dtype})"

    return _with_call_rewritten(code, _DTYPE_CALL, corrected)


def _widened_argument(code: str) -> str | None:
    def corrected(function: str, value: str) -> str:
        return f"{function}({value if value.isidentifier() else f'({value})'}.to(tl.float32))"

    return _with_call_rewritten(code, _MATH_CALL, corrected)


def _rounded_arange(code: str) -> str | None:
    line = _first_line(code)
    found = re.search(r"tl\.arange\(0, ?(\d{1,9})\)", line)
    if found is None:
        return None
    return line.replace(found[0], f"tl.arange(0, {1 << (int(found[1]) - 1).bit_length()})")


def _multiplied_out(code: str) -> str | None:
    power = r"(?<![\w.)\]])([A-Za-z_]\w*|\([^()]*\)) ?\*\* ?([234])(?:\.0)?(?![\w.])"
    line, count = re.subn(power, lambda m: f"({' * '.join([m[1]] * int(m[2]))})", _first_line(code))
    return line if count else None


def _defaults_last(code: str) -> str | None:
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


KNOWN = (
    Mistake(
        message=r"dtype\W* object is not callable",
        line=_DTYPE_CALL,
        rewrite=_without_dtype_call,
        fix="Do not call the dtype: write a constant as a plain literal, and convert a value "
        "with `.to(dtype)`.",
        why="A Triton dtype is an object that describes a type, not a function. Literals take "
        "the type of the block that they meet.",
    ),
    Mistake(
        message="non-default argument follows|without a default follows",
        line=r"^\s*def \w+\(.*=",
        rewrite=_defaults_last,
        fix="Move the parameters that have defaults to the end, and reorder any call that "
        "passes them by position.",
        why="Python allows no parameter without a default after one that has a default, and "
        "`: tl.constexpr` is an annotation, not a default.",
    ),
    Mistake(
        message="positional argument follows keyword",
        fix="Put the positional arguments of the call first, or pass the later ones by name.",
        why="Once a call names one argument, Python needs names for all that follow.",
    ),
    Mistake(
        message=r"out of resource: shared|(shared memory|\bLDS\b).*(limit|exceed|has|allows|over)"
        r"|(needs|exceeds|out of|too much).*(shared memory|\bLDS\b)",
        line=r"num_stages\s*=|\w\[.*\]\(",
        fix="Lower `num_stages` by one, or halve the tile's step along the reduced axis, until "
        "it fits. Shrink the output tile last.",
        why="Each pipeline stage keeps its own copy of the operand tiles in shared memory (LDS), "
        "so the need is about stages x step x (rows + columns) x bytes an element.",
    ),
    Mistake(
        message="power of (2|two)",
        line=r"tl\.(arange|zeros|full)\(",
        rewrite=_rounded_arange,
        fix="Round the block size up to a power of two (`triton.next_power_of_2` on the host), "
        "and mask the excess lanes.",
        why="Triton spreads a block evenly over lanes, so each of its dimensions must be a "
        "power of two.",
    ),
    Mistake(
        message=r"must be of type tl\.constexpr|must have type .constexpr",
        line=r"tl\.(arange|zeros|full)\(",
        fix="Pass the size as a parameter annotated `tl.constexpr`, rounded up to a power of two, "
        "and keep the true size for the mask.",
        why="A block's shape is fixed when the kernel is compiled, and this value is known only "
        "when it runs.",
    ),
    Mistake(
        message=r"Expected dtype .*fp32.* but got (fp|bf)16",
        line=_MATH_CALL,
        rewrite=_widened_argument,
        fix="Convert to fp32 with `.to(tl.float32)` before the function, best right after the "
        "load. The store converts back.",
        why="`tl.exp`, `tl.log`, `tl.sqrt`, `tl.sigmoid` and their kin take only fp32 and fp64.",
    ),
    Mistake(
        message=r"__r?pow__|for \*\*",
        line=r"[\w)\]] ?\*\* ?[\w(-]",
        rewrite=_multiplied_out,
        fix="Multiply the factors out. For a fractional power use `tl.sqrt`, or "
        "`tl.exp2(p * tl.log2(v))` on positive fp32 values.",
        why="Triton's blocks have no `**` operator.",
    ),
    Mistake(
        message="Cannot access global variable",
        fix="Pass the value as a `tl.constexpr` parameter, or define it as "
        "`NAME = tl.constexpr(value)`.",
        why="A kernel is compiled once and cached, so it may not read a global that could change.",
    ),
    Mistake(
        message="Block pointers have been removed|make_block_ptr",
        line=r"make_block_ptr|tl\.advance",
        fix="Build the addresses from `tl.arange` and the strides, and mask the edges.",
        why="This version of Triton has no block pointers.",
    ),
    Mistake(
        message=r"module 'triton[\w.]*' has no attribute",
        fix="Build the function from ones that exist, such as `tl.exp`, `tl.sigmoid`, `tl.erf` "
        "and `tl.where`: tanh(v) is `2 * tl.sigmoid(2 * v) - 1`.",
        why="The installed Triton has no function of that name.",
    ),
    Mistake(
        message="Loop-carried variable",
        fix="Create the variable before the loop with its final shape and dtype, as in "
        "`tl.zeros((BLOCK,), tl.float32)`, and convert what is assigned to it.",
        why="A variable must have one type, shape included, in every step of a loop.",
    ),
    Mistake(
        message="operands must be same dtype",
        line=r"tl\.dot\(",
        fix="Convert one operand of `tl.dot` to the other's dtype: normally the fp32 one down to "
        "16 bits, with the accumulator left in fp32.",
        why="The matrix units multiply operands of one type, and arithmetic often widens one.",
    ),
    Mistake(
        message=r"Input shapes should have M >=",
        line=r"tl\.dot\(",
        fix="Make every tile dimension at least 16, and fill the padding with masked zeros.",
        why="The matrix instructions have a smallest shape.",
    ),
    Mistake(
        message="incompatible dimensions|[Cc]annot broadcast",
        fix="Write down the shape of each operand here, and add `[:, None]` or `[None, :]` so "
        "that pointers, masks and values agree.",
        why="Blocks broadcast only along axes of length 1, and a reduction drops its axis.",
    ),
    Mistake(
        message="unsupported tensor index|unsupported AST node",
        fix="Replace indexing and slicing by separate loads or `tl.where`, and `break` or "
        "`continue` by loop bounds and masks.",
        why="A kernel is compiled from a subset of Python that acts on whole blocks.",
    ),
    Mistake(
        message=r"\bNameError\b|is not defined",
        fix="Define or import the name before this line, or use the name that the edit gave it.",
        why="An edit removed or renamed something that this line still uses.",
    ),
    Mistake(
        message=r"missing \d+ required|unexpected keyword|multiple values for|unrecognised"
        r"|positional arguments but|Conflicting meta-parameters",
        line=r"\w\[.*\]\(",
        fix="Make the call agree with the function's parameters. Pass no value that "
        "`@triton.autotune` supplies, and no launch option of another vendor's cards.",
        why="The signature and the call were not changed together.",
    ),
    Mistake(
        codes=("offset_overflow",),
        fix="Cast the program id, loop counter or loaded index with `.to(tl.int64)` before it is "
        "multiplied, as the original does.",
        why="Triton's integers have 32 bits, and a cast after the product comes too late.",
    ),
    Mistake(
        codes=("grid_overflow",),
        fix="Launch a 1D grid, and split the program id with `//` and `%`.",
        why="Only grid axis 0 may hold more than 65,535 programs.",
    ),
    Mistake(
        codes=("out_of_bounds",),
        message=r"illegal memory|memory access fault|out of bounds|outside (its|the|of)|SIGSEGV"
        r"|[Ss]egmentation|past the end|misaligned",
        kinds=("runtime",),
        line=r"tl\.(load|store)\((?!.*mask)",
        fix="Mask every load and store on each axis that can pass an edge, check the strides, and "
        "remove any `tl.multiple_of` that a ragged shape makes false.",
        why="The last block of a ragged shape reaches past the tensor, and nothing checks "
        "addresses but the mask.",
    ),
    Mistake(
        codes=("changed_input", "output_aliases_input", "reused_output"),
        line=r"tl\.(store|atomic_\w+)\(",
        fix="Allocate the outputs and any scratch space in every call, with `torch.empty`, and "
        "store only to those.",
        why="The caller still owns its inputs and earlier results, and may read them again.",
    ),
    Mistake(
        codes=("unsound_prepare",),
        fix="Keep `prepare` to plain PyTorch on its own arguments, in their dtype or a wider one.",
        why="It runs once for a model's weights, and no precision may be traded for speed.",
    ),
    Mistake(
        codes=("narrow_product",),
        fix="Remove the cast, and give the product its operands in the dtype that they have.",
        why="fp16 overflows at 65,504, and bf16, fp8 and int8 have fewer digits than TF32.",
    ),
    Mistake(
        codes=("wrong_structure",),
        message="but the reference's is|results, not",
        kinds=("mismatch",),
        line=r"torch\.(empty|zeros)|new_(empty|zeros)",
        fix="Allocate and return what the reference does: as many tensors, with its shapes and "
        "dtypes. `tl.store` converts an fp32 value to the buffer's dtype.",
        why="The kernel must be able to replace the reference without a change to its caller.",
    ),
)

IMPRECISE = Mistake(
    message=r"It is close: ",
    kinds=("mismatch",),
    fix="Look for lost precision, and then for a small term that is missing. Follow every value "
    "that feeds this result, and any other that is as strict, and hold its error to what is "
    "allowed: a rounding to bf16 costs 2e-3 and one to fp16 3e-4, and a difference of large, "
    "nearly equal sums magnifies these. Each TF32 `tl.dot` in a chain adds 7e-4, always toward "
    "zero, unless you round its operands to nearest first. A product of operands that are each "
    "split into a high and a low part, as three `tl.dot`s, reaches about 1e-5 in bf16 and 1e-6 in "
    "TF32.",
    why="The formula is right or nearly so. A result may be only three times as far from float64 "
    "as the reference's own, which is very little where that computes in fp32 throughout.",
)

GENERAL: dict[FailureKind, Mistake] = {
    "edit": Mistake(
        fix="Send the whole edit again, mended as described above. The kernel is as it was.",
        why="An edit is applied whole or not at all, and only where its meaning is certain.",
    ),
    "syntax": Mistake(
        fix="Check the brackets, commas, colons and indentation on that line and the one before.",
        why="The file is not valid Python, so nothing in it ran.",
    ),
    "compile": Mistake(
        fix="Rewrite that statement with plain `tl` operations, checking each operand's shape and "
        "dtype. If the compiler itself crashed, use a smaller tile or fewer stages.",
        why="Triton could not compile the kernel for this card.",
    ),
    "runtime": Mistake(
        fix="Mend what the message names, then check the grid, the argument order and the "
        "buffer sizes for the smallest and the most ragged shape.",
        why="The code raised an error or crashed when it was called.",
    ),
    "timeout": Mistake(
        line=r"^\s*while\b|static_range|autotune",
        fix="Make sure that every loop advances to its end and that no program waits for another. "
        "Then cut what is slow to build: huge tiles, long unrolled loops, many autotune configs.",
        why="The time limit covers compiling and all the checks, and the kernel used it up.",
    ),
    "mismatch": Mistake(
        fix="Compare the changed lines with the reference, term by term, and restore what was "
        "lost. If only ragged shapes fail, check the masks, their `other` values and the grid's "
        "rounding; if the error is small, accumulate in fp32.",
        why="A faster kernel must still compute the reference's function, within the tolerance, "
        "for every shape and input.",
    ),
    "rule": Mistake(
        line=r"torch\.(?!empty|zeros|full|float|bfloat|int|Tensor)\w+[(.]|\w @ \w",
        fix="Remove what the message names. Do that work in a Triton kernel, afresh in every "
        "call, on the current stream, and write only to buffers that `run` allocated.",
        why="A speedup counts only if the candidate's own kernels earn it: PyTorch may allocate, "
        "view and copy, and do what the starting kernel has it do.",
    ),
}
