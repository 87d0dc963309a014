import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from jinja2 import UndefinedError
from langchain_core.messages import AIMessage

from flopsmith.agents.access.reply import Reply
from flopsmith.agents.optimizer import Brief, propose
from flopsmith.profiler.techniques import Technique
from flopsmith.prompts.render import render
from flopsmith.protocol.referee import Work
from tests.support.scripted_judge import (
    KERNEL,
    TASK,
    ScriptedJudge,
    failed,
    make_attempt,
    make_finding,
    make_profile,
    make_setup,
    passed,
)

ROOT = Path(__file__).parents[2]


def prompt(setup=None, with_tools=True, **fields):
    sent = []

    def ask(messages, tools):
        sent.extend(message.text for message in messages)
        return Reply(AIMessage(""))

    model = SimpleNamespace(takes_tools=with_tools, ask=ask)
    propose(model, ScriptedJudge(setup=setup), Brief(**{"source": KERNEL} | fields))
    return "\n".join(sent)


def test_the_prompt_holds_the_situation():
    text = prompt(
        feedback="mind the tail",
        attempts=[make_attempt(1, passed(1.5)), make_attempt(2, failed("mismatch", "too\nlarge"))],
        profile=make_profile(make_finding("strided")),
        technique="try split-K",
    )
    for part in (KERNEL, TASK, "MI300X", "Triton 3.9.0", "run(float16[", "mind the tail"):
        assert part in text
    assert "#1 idea 1 -> 1.50x over the start (estimated)" in text
    assert "#2 idea 2 -> failed (mismatch): too large" in text
    assert "Line 9 is: x = tl.load(" in text
    assert text.endswith("try split-K")


@pytest.mark.parametrize(
    ("target", "triton", "present", "absent"),
    [
        ("gfx942", "3.9.0", ["waves_per_eu", "kpack", "no block pointers"], ["Descriptor"]),
        ("gfx950", "3.10.0+git1", ["160 KiB", "enable_fp_fusion"], ["kpack", "NVIDIA"]),
        ("sm_90", "3.6.0", ["TensorDescriptor", "TF32"], ["AMD", "LDS", "no block pointers"]),
        ("sm_90", "3.2.0", ["Split-K"], ["TensorDescriptor", "flatten"]),
        ("sm_80", "3.9.0", ["Persistent"], ["TensorDescriptor", "enable_fp_fusion"]),
    ],
)
def test_only_what_the_platform_supports_is_offered(target, triton, present, absent):
    text = prompt(make_setup(target, triton_version=triton))
    assert [word for word in present + absent if word in text] == present


def test_the_guide_names_its_techniques_as_the_catalogue_does():
    guide = prompt(make_setup("sm_90")).partition("# The five techniques")[2].partition("# On ")[0]
    titles = re.findall(r"(?m)^(?:\d\.|-) (.+?)(?: in the inner loop)?\. ", guide)
    assert len(titles) > 5
    assert {title.lower() for title in titles} <= {technique.lower() for technique in Technique}


def test_the_system_prompt_is_the_same_for_every_attempt():
    later = prompt(source="x = 1\n", feedback="f", attempts=[make_attempt(1, passed())])
    assert prompt().partition("# The current kernel")[0] == later.partition("# Tried so far")[0]


def test_tools_are_mentioned_only_where_there_are_some():
    assert "apply_diff" in prompt()
    assert "apply_diff" not in prompt(with_tools=False)


def test_the_prompt_does_not_grow_with_rounds():
    attempts = [make_attempt(n, passed(), promoted=True, summary="x" * 999) for n in range(2000)]
    assert len(prompt(attempts=attempts)) < len(prompt(attempts=attempts[:20])) + 50


def test_text_from_outside_stays_text():
    source = "# {{ 6 * 7 }} {% raw %}\n'''\n```\n'''\n"
    assert f"````python\n{source}````" in prompt(source=source)


def test_a_missing_value_is_an_error():
    with pytest.raises(UndefinedError):
        render("optimizer/request")


def test_no_template_names_a_task():
    templates = " ".join(path.read_text().lower() for path in ROOT.glob("prompts/**/*.j2"))
    names = [path.parent.name for path in ROOT.glob("tasks/*/task.py")]
    assert names
    assert [name for name in names if name in templates.replace("_", " ").split()] == []
    assert [name for name in names if "_" in name and name in templates] == []


@pytest.mark.parametrize(
    ("operators", "sections"),
    [
        (["mm", "relu"], 1),
        (["convolution", "relu"], 2),
        (["convolution", "relu"] * 3, 3),
    ],
)
def test_a_pytorch_task_is_told_only_of_what_it_holds(operators, sections):
    marks = ["# From plain PyTorch", "## Convolutions", "In a network"]
    work = Work(input_bytes=2**25, output_bytes=2**25, operators=operators)
    text = prompt(make_setup(work=work, library_calls=True))
    assert [mark for mark in marks if mark in text] == marks[:sections]
    assert marks[0] not in prompt(make_setup(work=work))


def test_the_rounding_that_a_chain_of_tf32_products_is_told_to_use_is_to_nearest():
    setup = make_setup("sm_90", library_calls=True, tf32=True)
    formula = re.search(r"`(tl\.where\(v == v.*?)`", prompt(setup))[1]
    formula = re.sub(r"\.to\((\S+), bitcast=True\)", r".view(\1)", formula)
    nan = torch.tensor([2**31 - 1], dtype=torch.int32).view(torch.float32)  # As a GPU makes it.
    v = torch.cat([torch.tensor([1 + 2**-12, -1 - 3 * 2**-12, torch.inf]), nan])
    rounded = eval(formula, {"tl": torch, "v": v})
    assert rounded[:3].tolist() == [1, -1 - 2**-10, torch.inf]
    assert rounded[3].isnan()
    assert "0x1000" not in prompt(make_setup("sm_90", library_calls=True))
