import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flopsmith.agents.edit_format import EditRefused
from flopsmith.agents.edits import apply_reply
from tests.support.model_server import block
from tests.support.scripted_judge import KERNEL

REPLIES = Path(__file__).parents[1] / "replies"
CASES = json.loads((REPLIES / "cases.json").read_text())
NAMED = {
    "the lines of both matches": "line 9 and line 17",
    "the nearest real lines": r"line 11, are:\n    tl.store\(y_ptr \+ offs, x \* 2.0",
    "which block missed; nothing is applied": "(?s)Block 2 matches nowhere.*Nothing was applied",
    "that the code is unchanged": "unchanged",
    "that the block is incomplete": "Block 1 is incomplete",
    "the expected format": "(?s)format.*<<<<<<< SEARCH.*>>>>>>> REPLACE",
}
EDIT = block("    return y", "    return y + 0")
EDITED = KERNEL.replace("return y", "return y + 0")
LOOP = "def f(n):\n    for i in n:\n        a = i\n    return a\n"
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=120)


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_model_written_replies(case):
    source = (REPLIES / "kernel.py").read_text()
    if "gives" in case:
        assert apply_reply(source, case["reply"]) == case["gives"]
    else:
        with pytest.raises(EditRefused, match=NAMED[case["refused_naming"]]):
            apply_reply(source, case["reply"])


@pytest.mark.parametrize(
    "reply",
    [
        f"a draft with no opening tag\n<<<<<<< SEARCH\nx\n</think>{EDIT}",
        f"<think>one</think>\n<think>two</think>\n{EDIT}",
        f"{EDIT}I wrote no `</think>` tag.",
        f"```python\n{EDIT}",
        "".join(f"   {line}\n" for line in EDIT.splitlines()),
        block("```python\n    return y\n```", "```python\n    return y + 0\n```"),
        block("\n    return y\n\n", "\n    return y + 0\n\n"),
        block("return y", "    return y + 0"),
        f"Before:\n```python\n{KERNEL}```\nAfter:\n```py\n{EDITED}```\nUse:\n```\nrun(x)\n```",
        EDITED,
    ],
)
def test_what_is_forgiven(reply):
    assert apply_reply(KERNEL, reply) == EDITED


@pytest.mark.parametrize(
    ("reply", "named"),
    [
        (f"<think>\n{EDIT}", "inside its reasoning"),
        (f"<think>\n{EDIT}</think>Nothing to do.", "no edit"),
        (f"{EDIT}<<<<<<< SEARCH\nimport torch\n", "Block 2 is incomplete"),
        (f"{EDIT}<<<<<<< SEA", "Block 2 is incomplete"),
        (f"{EDIT}import torch\n=======\nimport os\n>>>>>>> REPLACE", "Block 2 is incomplete"),
        (f"<<<<<<< SEARCH\nimport torch\n=======\n{EDIT}", "Block 1 is incomplete"),
        ("<<<<<<< SEARCH\nimport torch\n>>>>>>> REPLACE", "no `=======`"),
        (block("    return y", "    return x\n======="), "more than one `=======`"),
        (block("", "import os"), "empty SEARCH"),
        (block("BLOCK=12", "BLOCK=64"), "matches nowhere"),
        (block("offs < n", "n > offs"), "line 9 and line 10"),
        (f"```python\n{EDITED}", "never closed"),
        (f"```python\n{KERNEL.partition('def run')[0]}```", "does not define `run`"),
        (f"```python\ndef run{KERNEL.partition('def run')[2]}```", "no imports"),
        (f"```\nimport torch\ndef run{KERNEL.partition('def run')[2]}```", "uses `double`"),
        ("```\nimport torch\n# ... as before\ndef run(x):\n    return x\n```", "leaves code out"),
        (f"```python\n{KERNEL}```", "unchanged"),
        pytest.param("x" * 1_000_001, "limit of 1,000,000", id="long reply"),
        pytest.param(block("import torch", "#" * 2**18), "limit of 262,144", id="long file"),
        pytest.param(block("import torch", "import torch") * 101, "100 blocks", id="many blocks"),
    ],
)
def test_refusals_name_their_cause(reply, named):
    with pytest.raises(EditRefused, match=named):
        apply_reply(KERNEL, reply)


def test_whole_tokens_of_one_line_can_be_replaced():
    assert apply_reply(KERNEL, block("BLOCK=128", "BLOCK=64")) == KERNEL.replace("K=128", "K=64")


def test_a_whole_file_with_a_syntax_error_is_left_to_the_judge():
    broken = KERNEL.replace("def run(x):", "def run(x=1, y):")
    assert apply_reply(KERNEL, f"```python\n{broken}```") == broken


def test_a_row_of_equals_signs_in_code_is_not_the_divider():
    source = '"""\nTitle\n=======\nold\n"""\n'
    reply = block("Title\n=======\nold", "Name\n=======\nnew")
    assert apply_reply(source, reply) == '"""\nName\n=======\nnew\n"""\n'


def test_a_search_that_nests_differently_is_not_guessed_at():
    with pytest.raises(EditRefused, match="matches nowhere"):
        apply_reply(LOOP, block("a = i\nreturn a", "a = -i\nreturn a"))


def test_an_exact_match_wins_over_one_at_another_depth():
    source = "if a:\n    b = 1\nb = 1\n"
    assert apply_reply(source, block("b = 1", "b = 2")) == "if a:\n    b = 1\nb = 2\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "reply",
    [
        "<<<<<<< SEARCH\n" * 60_000,
        "```\n" * 200_000,
        "<think>" * 140_000,
        block("a\n" * 90_000, ""),
    ],
    ids=["markers", "fences", "tags", "lines"],
)
def test_huge_repetitive_replies_are_refused(reply):
    with pytest.raises(EditRefused):
        apply_reply("a\n" * 50_000, reply)


@st.composite
def edits(draw):
    """Distinct lines at random depths, a span of them, and lines to put in its place."""
    depths = draw(st.lists(st.integers(0, 3), min_size=1, max_size=12))
    lines = [(depth, f"v{row} = {row}") for row, depth in enumerate(depths)]
    start = draw(st.integers(0, len(lines) - 1))
    end = draw(st.integers(start + 1, len(lines)))
    base = min(depths[start:end])
    extra = [0, *draw(st.lists(st.integers(0, 2), max_size=3))]
    return lines, start, end, [(base + more, f"w{row} = 0") for row, more in enumerate(extra)]


def written(lines, unit, shift=0, newline="\n"):
    return newline.join(unit * (depth - shift) + text for depth, text in lines)


@seeded
@given(edits(), *[st.sampled_from(["    ", "\t"])] * 2, *[st.booleans()] * 3)
def test_the_file_keeps_its_style_whatever_the_replys(edit, unit, reply_unit, dedent, crlf, ended):
    lines, start, end, new = edit
    newline = "\r\n" if crlf else "\n"
    shift = new[0][0] if dedent else 0
    head = [(1, "first = 0"), (1, "second = 0")]

    def file(body):
        return written(head + body, unit, newline=newline) + newline * ended

    reply = block(written(lines[start:end], reply_unit, shift), written(new, reply_unit, shift))
    assert apply_reply(file(lines), reply) == file(lines[:start] + new + lines[end:])


@seeded
@given(edits())
def test_a_span_that_occurs_twice_is_refused(edit):
    lines, start, end, new = edit
    reply = block(written(lines[start:end], "    "), written(new, "    "))
    with pytest.raises(EditRefused, match="more than once"):
        apply_reply(written(lines + lines, "    "), reply)


@seeded
@given(st.integers(0, len(EDIT) - 2))
def test_a_reply_that_ends_inside_a_block_is_never_applied(length):
    first = block("import torch", "import torch as t") if length >= 3 else ""
    with pytest.raises(EditRefused):
        apply_reply(KERNEL, first + EDIT[:length])


PIECES = [*EDIT.splitlines(), *KERNEL.splitlines(), "```", "<think>", "</think>", "\0", "\ud800"]


@seeded
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=12))
def test_any_reply_changes_the_file_or_is_refused(pieces):
    try:
        edited = apply_reply(KERNEL, block("import torch", "\n".join(pieces)))
    except EditRefused:
        return
    assert edited.encode() != KERNEL.encode()
