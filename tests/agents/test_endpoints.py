"""Compatible servers differ in what they take and how they stream. A run adapts, and says so."""

import json
import threading

import pytest
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool

from flopsmith.agents.access.deadline import Caller
from flopsmith.agents.access.deltas import add_delta
from flopsmith.agents.access.history import seems_cut
from flopsmith.agents.models import ModelOptions, open_model
from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.store.replies import StoredReply
from tests.support.model_server import ModelServer, Reply, calls, cut_off, http_error, prompt_of
from tests.support.toy_judge import rewrite

HELLO = [HumanMessage("hello")]
USAGE = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}


@tool
def look() -> str:
    """Look."""
    return "seen"


def notices(toy):
    return [event["text"] for event in toy.events("notice")]


def completion(**message):
    return Reply(body={"choices": [{"message": {"role": "assistant", **message}}], "usage": USAGE})


def stream(*deltas, usage=None):
    chunks = ({"choices": [choice], "usage": usage} for choice in deltas)
    return Reply(body="".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks))


def with_result(message):
    return [*HELLO, message, ToolMessage("seen", tool_call_id=message.tool_calls[0]["id"])]


def test_dropped_tools_are_announced_once_in_the_servers_words(toy):
    refusal = http_error(400, '"auto" tool choice requires --enable-auto-tool-choice')
    toy.run(lambda request: refusal if "tools" in request else rewrite(2), "--rounds", 2)
    (notice,) = (text for text in notices(toy) if "refuses tools" in text)
    assert "--enable-auto-tool-choice" in notice


def test_each_retry_is_announced_before_its_wait(toy, monkeypatch):
    announced = []
    monkeypatch.setattr(
        "flopsmith.agents.access.chat.sleep", lambda _: announced.append(notices(toy))
    )
    ended = toy.run([http_error(500, "overloaded")] * 2 + [rewrite(2)], "--rounds", 1)
    assert [len(texts) for texts in announced] == [1, 2]
    assert all(word in announced[1][1] for word in ("500", "overloaded", "Retry 2 follows in 1."))
    assert "Retry 1 follows" in ended.stderr


def test_a_gateway_without_the_responses_api_that_it_names_goes_without_tools(serve):
    refusal = http_error(400, "Function tools are not supported. Use /v1/responses instead.")
    _, model = serve(lambda request: refusal if "tools" in request else "hi")
    assert (model.ask(HELLO, [look]).text, model.takes_tools) == ("hi", False)


def test_tools_stay_if_dropping_them_did_not_help(serve):
    _, model = serve(http_error(400, "bad tool result"), http_error(400, "bad request"))
    with pytest.raises(EnvironmentFault):
        model.ask(HELLO, [look])
    assert model.takes_tools


def test_a_refused_effort_is_dropped_with_a_notice():
    refusal, said = http_error(400, "Unknown parameter: reasoning_effort"), []
    with ModelServer(lambda request: refusal if "reasoning_effort" in request else "hi") as server:
        model = open_model("m", server.url, ModelOptions(reasoning_effort="high"))
        assert model.ask(HELLO, [look], Caller(notice=said.append)).text == "hi"
    assert ["refuses --reasoning-effort" in text for text in said] == [True]
    assert "tools" in server.requests[-1]


def test_the_limit_goes_under_the_name_that_the_server_wants():
    refusal = http_error(400, "'max_tokens' is not supported. Use 'max_completion_tokens'.")
    with ModelServer(lambda request: refusal if "max_tokens" in request else "hi") as server:
        open_model("m", server.url, ModelOptions(max_output_tokens=99)).ask(HELLO)
    assert server.requests[-1]["max_completion_tokens"] == 99


def test_a_low_default_limit_costs_one_reply(toy):
    def script(request):
        return rewrite(2) if request.get("max_tokens", 4096) > 10_000 else cut_off("I think")

    assert toy.run(script, "--rounds", 2).result["best"]["attempt"] == 2
    assert sum("Later calls ask for up to 32,000" in text for text in notices(toy)) == 1


def test_a_raised_limit_that_the_context_cannot_hold_is_taken_back(serve):
    too_large = http_error(400, "This model's maximum context length is 16384 tokens.")
    server, model = serve(lambda request: too_large if "max_tokens" in request else cut_off("x"))
    assert [model.ask(HELLO).text for _ in range(3)] == ["x"] * 3
    assert ["max_tokens" in request for request in server.requests] == [False, True, False, False]


@pytest.mark.parametrize(("context", "is_cut"), [(2048, True), (10**6, False)])
def test_a_prompt_that_the_server_cut_is_pointed_out(toy, context, is_cut):
    def script(request):
        return Reply(rewrite(2), input_tokens=min(len(prompt_of(request)) // 4, context))

    toy.run(script, "--rounds", 1)
    assert any("cut prompt" in text for text in notices(toy)) is is_cut


@pytest.mark.parametrize(("tokens", "is_cut"), [(4096, True), (4500, False), (2500, True)])
def test_a_prompt_is_cut_if_it_just_fills_a_context_or_far_exceeds_its_count(tokens, is_cut):
    assert seems_cut([HumanMessage("word " * 3600)], tokens) is is_cut


def test_a_server_that_ignores_the_wish_for_a_stream_is_read_all_the_same(serve):
    call = {"type": "function", "function": {"name": "look", "arguments": "{}"}, "sign": "s"}
    server, model = serve(completion(tool_calls=[call], thought="hm", refusal=None), "hi")
    first = model.ask(HELLO, [look])
    assert first.usage.output_tokens == 3
    model.ask(with_result(first.message), [look])
    _, echoed, result = server.requests[1]["messages"]
    assert echoed["thought"] == "hm"
    assert echoed["tool_calls"] == [call | {"id": result["tool_call_id"]}]


def test_a_field_that_the_server_sends_and_refuses_is_kept_back(serve):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    refusal = http_error(400, "property 'channel' is unsupported")
    server, model = serve(completion(tool_calls=[call], reasoning="hm", channel="a"), refusal, "hi")
    assert model.ask(with_result(model.ask(HELLO, [look]).message), [look]).text == "hi"
    assert server.requests[2]["messages"][1].keys() == {
        "role",
        "content",
        "tool_calls",
        "reasoning",
    }


@pytest.mark.parametrize(
    "trouble",
    [
        http_error(400, "Your organization must be verified to stream this model."),
        http_error(500, "Cannot use tools with stream"),
        stream({"delta": {"content": "no finish reason"}}),
    ],
)
def test_a_server_that_cannot_stream_is_asked_for_whole_replies(serve, trouble):
    server, model = serve(lambda request: trouble if request["stream"] else "hi")
    assert model.ask(HELLO, [look]).text == "hi"
    count = len(server.requests)
    assert (model.ask(HELLO, [look]).text, len(server.requests)) == ("hi", count + 1)
    assert model.takes_tools


def test_a_server_whose_streams_count_no_tokens_is_asked_for_whole_replies(serve):
    uncounted = stream({"delta": {"content": "hi"}, "finish_reason": "stop"})
    _, model = serve(lambda request: uncounted if request["stream"] else "hi")
    assert [model.ask(HELLO).usage.input_tokens for _ in range(2)] == [0, 100]


def test_a_running_total_is_counted_once(serve):
    pieces = [{"delta": {"content": "h"}}, {"delta": {"content": "i"}, "finish_reason": "stop"}]
    reply = serve(stream(*pieces, usage=USAGE))[1].ask(HELLO)
    assert (reply.text, reply.usage.input_tokens, reply.usage.output_tokens) == ("hi", 7, 3)


def test_an_error_within_a_stream_has_its_cause_and_text(serve):
    error = {"code": 402, "message": "Provider returned error", "metadata": {"raw": "No credit"}}
    _, model = serve(Reply(body=f"data: {json.dumps({'error': error})}\n\n"))
    with pytest.raises(EnvironmentFault, match=r"no quota.*Provider returned error: No credit"):
        model.ask(HELLO)


def test_no_part_of_broken_arguments_is_used(serve):
    _, model = serve(calls(("look", '{"diff": "half a kern')))
    assert model.ask(HELLO, [look]).message.tool_calls[0]["args"] == {}


def piece(name=None, arguments="", **labels):
    return {"function": {"name": name, "arguments": arguments}, **labels}


@pytest.mark.parametrize(
    "pieces",
    [
        [
            piece("a", "{", id="1", index=0),
            piece("b", "{}", id="2", index=1),
            piece(None, "}", index=0),
        ],
        [piece("a", "{", id="1"), piece(None, "}"), piece("b", "{}", id="2")],
        [piece("a", "{}", id="1", index=0), piece("b", "{}", id="2", index=0)],
        [piece("a", "{}"), piece("b", "{}")],
        [
            piece("a", "{", id="1", index=0),
            piece("a", "}", id="1", index=0),
            piece("b", "{}", index=1),
        ],
        [
            piece("a", "{", id="1", index=0),
            piece("", "}", id="x", index=0),
            piece("b", "{}", index=1),
        ],
    ],
    ids=["interleaved", "no index", "one index", "no labels", "repeated names", "changing ids"],
)
def test_calls_are_told_apart_however_they_are_streamed(pieces):
    whole = {}
    for part in pieces:
        add_delta(whole, {"tool_calls": [part]})
    functions = [call["function"] for call in whole["tool_calls"]]
    assert functions == [{"name": "a", "arguments": "{}"}, {"name": "b", "arguments": "{}"}]


def test_a_model_object_that_never_answers_is_timed_out(monkeypatch, waits):
    released = threading.Event()

    class Stuck(FakeListChatModel):
        def _call(self, *_, **__):
            released.wait()
            return "late"

    monkeypatch.setenv("FLOPSMITH_MODEL_TIMEOUT", "0.05")
    try:
        with pytest.raises(EnvironmentFault, match=r"timed out \(no whole reply in 0.05 s\)"):
            open_model(Stuck(responses=[])).ask(HELLO)
    finally:
        released.set()


def test_a_local_model_is_not_priced_as_the_hosted_one():
    counts = {"input_tokens": 1000, "output_tokens": 0, "total_tokens": 1000}
    message = AIMessage("", usage_metadata=counts)
    names = ["deepseek-r1", "deepseek-r1:32b", "ollama:deepseek-r1"]
    prices = [StoredReply(model=name, message=message).spend.dollars for name in names]
    assert [price is None for price in prices] == [False, True, True]
