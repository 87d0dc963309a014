import itertools
import time

import pytest
from langchain_core.messages import AIMessage

from flopsmith.graph.budget import RunBudget
from flopsmith.store.replies import StoredReply
from tests.support.model_server import Reply, calls, cut_off, http_error
from tests.support.toy_judge import kernel, rewrite

_PRICED = ("--model", "gpt-4o")  # $2.50 for a million input tokens, and $10 for output.


def ever_faster(**fields):
    speeds = (round(1.1**n, 2) for n in itertools.count(1))
    return lambda _: Reply(rewrite(next(speeds)), **fields)


@pytest.mark.slow
def test_the_default_is_eight_rounds(toy):
    result = toy.run(ever_faster()).result
    assert (len(result["attempts"]), result["stopped"]) == (8, "the budget of 8 rounds is spent")


def test_tokens_count_across_a_resume(toy):
    result = toy.run(ever_faster(), "--max-tokens", 200).result
    assert (len(result["attempts"]), result["stopped"]) == (2, "the budget of 200 tokens is spent")
    result = toy.resume("--max-tokens", 300).result
    assert (len(result["attempts"]), result["usage"]["input_tokens"]) == (3, 300)


@pytest.mark.parametrize(
    ("replies", "tokens"),
    [
        pytest.param([cut_off(rewrite(2))], 100, id="refused edit"),
        pytest.param([rewrite(1.1), "Looks great!"], 200, id="unusable review"),
        pytest.param(
            [rewrite(1.1), calls(("profile", {})), http_error(400)], 200, id="review that fails"
        ),
    ],
)
def test_replies_that_come_to_nothing_are_counted(toy, replies, tokens):
    result = toy.run(replies, "--evaluator", "critic", "--rounds", 1).result
    assert result["usage"]["input_tokens"] == tokens


def test_dollars_are_counted_and_shown_live(toy):
    script = ever_faster(input_tokens=100_000, output_tokens=5_000)
    ended = toy.run(script, *_PRICED, "--max-dollars", 0.5)
    assert ended.result["usage"]["dollars"] == pytest.approx(0.6)
    assert ended.result["stopped"] == "the budget of $0.5 is spent"
    assert "attempt 2: asking gpt-4o [105,000 tokens, about $0.30]" in ended.stderr


def test_cached_tokens_have_their_own_prices():
    def dollars(**details):
        counts = {"input_tokens": 10_000, "output_tokens": 0, "total_tokens": 10_000}
        message = AIMessage("", usage_metadata=counts | {"input_token_details": details})
        return StoredReply(model="claude-sonnet-4-5", message=message).spend.dollars

    assert dollars(flex_cache_read=9000) == dollars(cache_read=9000) < dollars()
    assert dollars() < dollars(cache_creation=9000)


def test_an_unknown_price_is_not_zero(toy):
    ended = toy.run(ever_faster(), "--rounds", 3, "--max-dollars", 1e-9)
    assert (len(ended.result["attempts"]), ended.result["usage"]["dollars"]) == (3, None)
    assert "Spent: 330 tokens, cost unknown" in ended.stderr
    assert ended.stderr.count("--max-dollars cannot be enforced") == 1
    assert "$0" not in ended.stderr


def test_an_unpriced_evaluator_does_not_lift_the_limit_on_the_optimizer(toy):
    script = ever_faster(input_tokens=100_000)
    result = toy.run(script, *_PRICED, "--evaluator", "critic", "--max-dollars", 0.5).result
    assert (len(result["attempts"]), result["usage"]["dollars"]) == (2, None)


def test_a_server_that_counts_no_tokens_is_pointed_out(toy):
    message = {"role": "assistant", "content": rewrite(2)}
    body = {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}
    assert "neither --max-tokens nor" in toy.run([Reply(body=body)], *_PRICED).stderr


def test_a_budget_spent_among_tool_calls_ends_them_and_keeps_the_draft(toy):
    replies = [calls(("apply_diff", {"diff": rewrite(2)})), calls(("profile", {}))]
    result = toy.run(replies, "--max-tokens", 200, "--evaluator", "critic").result
    assert len(toy.server.requests) == 2
    assert toy.read("best.py") == kernel(2)
    assert "TECHNIQUE USED" in result["attempts"][0]["feedback"]


@pytest.mark.slow
def test_a_wide_round_is_narrowed_to_what_is_left(toy):
    ended = toy.run(ever_faster(), "--width", 8, "--max-tokens", 1100)
    assert len(ended.result["attempts"]) == len(toy.server.requests) == 10


def test_time_ends_tool_calls_searches_and_rounds(toy, monkeypatch):
    def late(_):
        monkeypatch.setattr(RunBudget, "seconds", 61)
        return calls(("apply_diff", {"diff": rewrite(2, "likes BLOCK 512")}))

    result = toy.run(late, "--max-minutes", 1, "--tune").result
    assert len(toy.server.requests) == len(toy.events("tuned")) == 1  # That of the start.
    assert (result["best"]["attempt"], result["stopped"]) == (1, "the budget of 1 minute is spent")


def test_time_counts_across_a_resume(toy, monkeypatch):
    clock = time.monotonic

    def slow(_):
        monkeypatch.setattr(time, "monotonic", lambda: clock() + 3600)
        return rewrite(2)

    result = toy.run(slow, "--max-minutes", 30).result
    assert toy.resume().result == result
    assert len(toy.resume("--max-minutes", 300, "--rounds", 2).result["attempts"]) == 2


@pytest.mark.slow
def test_the_prompt_does_not_grow_with_the_rounds(toy):
    toy.run(ever_faster(), "--rounds", 45)
    sizes = [len(prompt) for prompt in toy.prompts]
    assert len(sizes) == 45
    assert max(sizes[20:]) < 1.02 * max(sizes[:20])
