import pytest

from flopsmith.agents.attempt import AttemptOutcome
from flopsmith.agents.evaluator import review
from flopsmith.agents.models import open_model
from flopsmith.agents.translator import EXAMPLES, TranslationBrief, translate
from flopsmith.prompts.render import quoted_file
from flopsmith.protocol.referee import Work
from tests.support.model_server import ModelServer, block, calls, cut_off, prompt_of
from tests.support.scripted_judge import (
    KERNEL,
    ScriptedJudge,
    failed,
    make_attempt,
    make_setup,
    passed,
)
from tests.translator.builder import TEMPLATE, edited, line_with

DOUBLING = edited("T(factor * float(x[i]))", "T(float(x[i]) + float(x[i]))")
WIDE = quoted_file("translator/squared_difference/translation.py")


def ask(*replies, judge=None, **fields):
    brief = TranslationBrief(**{"triton_source": KERNEL} | fields)
    with ModelServer(replies) as server:
        proposal = translate(open_model("scripted", server.url), judge or ScriptedJudge(), brief)
    return proposal, server.requests


def feedback(verdict, source=DOUBLING, parent=KERNEL, setup=None, **fields):
    outcome = AttemptOutcome(source=source, parent_source=parent, verdict=verdict, **fields)
    return review(None, ScriptedJudge(setup=setup), outcome).feedback


@pytest.mark.parametrize(
    "reply",
    [DOUBLING, f"```python\n{DOUBLING}```", f"```python\n{DOUBLING}```\n```\nimport kernel\n```"],
    ids=["bare", "fenced", "with a usage note"],
)
def test_the_first_reply_is_a_whole_file(reply):
    proposal, [request] = ask(reply)
    assert (proposal.source, proposal.summary) == (DOUBLING, "A translation of the Triton kernel")
    assert KERNEL in prompt_of(request)


@pytest.mark.parametrize(
    "reply",
    ["```cuda\n__global__ void k() {}\n```", "I cannot.", cut_off(f"```python\n{DOUBLING}```")],
)
def test_less_than_a_file_is_a_failed_edit(reply):
    proposal, _ = ask(reply)
    assert (proposal.source, proposal.failure.kind) == (None, "edit")


def test_a_repair_is_a_diff_of_the_translation():
    reply = "Keep the factor.\n" + block(
        "  if (i < n) y[i] = T(float(x[i]) + float(x[i]));",
        "  if (i < n) y[i] = T(factor * float(x[i]));",
    )
    proposal, [request] = ask(reply, source=DOUBLING, feedback="ROOT CAUSE: x", repairing=True)
    assert (proposal.source, proposal.summary) == (TEMPLATE, "Keep the factor.")
    for part in (DOUBLING, "ROOT CAUSE: x", "Repair it"):
        assert part in request["messages"][-1]["content"]


def test_the_tools_work_before_there_is_a_translation():
    judge = ScriptedJudge(lambda _: failed("runtime", "an illegal memory access"))
    using = calls(("apply_diff", {"diff": f"```python\n{DOUBLING}```"}), ("check", {}))
    proposal, requests = ask(using, "Done here.", judge=judge)
    assert (proposal.source, judge.checked) == (DOUBLING, [DOUBLING])
    assert "int64_t" in requests[1]["messages"][-1]["content"]


@pytest.mark.parametrize(("target", "unit"), [("sm_90", "mma.sync"), ("gfx942", "mfma")])
def test_the_prompt_quotes_the_tested_files_and_fits_the_card(target, unit):
    judge = ScriptedJudge(setup=make_setup(target))
    _, [sent] = ask("I cannot.", judge=judge, triton_source="# {{ 1 + 1 }}")
    system, request = (message["content"] for message in sent["messages"])
    examples = [f"{name}/{file}.py" for name in EXAMPLES for file in ("kernel", "translation")]
    for file in ("template.py", *examples):
        assert quoted_file(f"translator/{file}") in system
    assert unit in system
    assert "no `torch.cuda` calls" not in system
    assert "{{ 1 + 1 }}" in request


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_keep_the_template(name):
    def fixed(source):
        before, _, rest = source.partition("\n")[2].partition('KERNELS = r"""')
        return before, rest.partition('"""')[2].partition("class ModelNew")[0]

    assert fixed(quoted_file(f"translator/{name}/translation.py")) == fixed(TEMPLATE)


@pytest.mark.parametrize(
    ("code", "message", "advice"),
    [
        ("compile", 'identifier "flot" is undefined', "first error"),
        ("compile", 'no operator "*" matches; operand types are: __half * __half', "float(x)"),
        ("compile", "use of undeclared identifier '__shfl_xor_sync'", "SHUFFLE_XOR"),
        ("compile", "uses too much shared data (0x10000 bytes, 0xc000 max)", "extern __shared__"),
        ("runtime", "AttributeError: undefined symbol: launch_scale", 'extern "C"'),
        ("runtime", "CUDA error: an illegal memory access was encountered", "Guard every load"),
        ("runtime", "Invalid __global__ read\nAccess at 0x2 is misaligned", "wide path"),
        ("runtime", "Error: Race reported between Write access", "__syncthreads()"),
        ("mismatch", "the error is 900 units", "arrives as `double`"),
        ("outlives_the_call", "`k` ran outside the call", "the launcher's `stream`"),
        ("out_of_bounds", "it wrote past the end of a buffer", "Guard every load"),
        ("library_kernel", "the GPU ran `nvjet_hsh`", "`__global__` kernels of your own"),
    ],
)
def test_a_native_failure_gets_native_advice(code, message, advice):
    text = feedback(failed(code, message))
    cause, fix = text.partition("WHY:")[0].split("SPECIFIC FIX:")
    assert message in cause.partition("ROOT CAUSE:")[2]
    assert advice in fix
    assert "tl." not in text


def test_a_launch_error_points_at_the_launch_and_not_at_the_raise():
    message = "RuntimeError: launch_scale: launch failed: invalid configuration argument"
    text = feedback(failed("runtime", message, line_with("raise RuntimeError", DOUBLING)))
    assert f"Most likely at line {line_with('<<<', DOUBLING)}:" in text


def test_a_slow_translation_is_told_what_its_code_lacks():
    assert "Next technique: vectorisation" in feedback(passed(0.5))
    product = Work(input_bytes=2**26, output_bytes=2**25, matrix_flops=2**37, operators=["mm"])
    assert "technique: matrix units" in feedback(passed(0.1), setup=make_setup(work=product))


def test_advice_moves_on_once_it_is_followed():
    first = feedback(passed(0.9), WIDE, DOUBLING)
    second = feedback(passed(0.9), WIDE, DOUBLING, attempts=[make_attempt(1, passed(0.9))])
    assert "the loads are now wide. Rating: Good" in first
    assert "technique: more loads in flight" in first
    assert "technique: single pass" in second
