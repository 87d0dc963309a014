import socket
import subprocess
import sys
import traceback

import pytest
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from flopsmith.agents.access.reply import Reply as ModelReply
from flopsmith.agents.models import default_model_name, open_model
from flopsmith.protocol.errors import EnvironmentFault, UsageError
from tests.support.model_server import ModelServer, Reply, calls, http_error

HELLO = [HumanMessage("hello")]
KEY = "made-up-key-0123456789"


@tool
def look() -> str:
    """Look."""
    return "seen"


def test_the_default_model_follows_the_environment(monkeypatch):
    assert default_model_name() == "builtin"
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert default_model_name().startswith("gpt-")
    monkeypatch.setenv("FLOPSMITH_MODEL", "mine")
    assert default_model_name() == "mine"


@pytest.mark.slow
def test_naming_a_model_loads_no_langchain():
    code = "import sys, flopsmith.agents.models; sys.exit('langchain_core' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_missing_key_is_named_at_open_time():
    with pytest.raises(EnvironmentFault, match="OPENAI_API_KEY"):
        open_model("any", None)


@pytest.mark.parametrize("url", ["127.0.0.1:8000/v1", "http://", "http://127.0.0.1:port/v1"])
def test_a_bad_base_url_is_bad_usage(url):
    with pytest.raises(UsageError, match="base URL"):
        open_model("any", url)


def test_the_key_and_base_url_come_from_the_environment(monkeypatch):
    with ModelServer([Reply("hi", input_tokens=7, output_tokens=3)]) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
        model = open_model("gpt-6-codex", None)
        reply = model.ask(HELLO, [look])
    assert (model.name, reply.text, server.keys) == ("gpt-6-codex", "hi", [KEY])
    assert reply.usage.model_dump() == {"input_tokens": 7, "output_tokens": 3}


def test_another_server_is_sent_nothing_that_only_openai_knows(serve):
    server, model = serve("hi")
    model.ask(HELLO)
    assert server.requests[0].keys() <= {"model", "messages", "stream", "stream_options"}


@pytest.mark.parametrize(
    "trouble",
    [
        http_error(429),
        http_error(503),
        Reply(hang_up=True),
        Reply(body={"choices": []}),
        Reply(body={"choices": None}),
        Reply(body={"error": {"message": "overloaded"}}),
        Reply(body="<html>a proxy's page</html>"),
    ],
)
def test_passing_trouble_is_retried_with_back_off(serve, waits, trouble):
    _, model = serve(trouble, trouble, "hi")
    assert model.ask(HELLO).text == "hi"
    assert 0 < waits[0] < waits[1]


def test_retry_after_is_honoured_unless_it_is_too_long(serve, waits):
    _, model = serve(*(http_error(429, headers={"Retry-After": s}) for s in ("17", "86400")))
    with pytest.raises(EnvironmentFault, match="rate-limited"):
        model.ask(HELLO)
    assert waits == [17]


def test_a_timeout_is_retried(serve, waits, monkeypatch):
    monkeypatch.setenv("FLOPSMITH_MODEL_TIMEOUT", "0.1")
    _, model = serve(Reply("late", delay=60))
    with pytest.raises(EnvironmentFault, match=r"timed out.*FLOPSMITH_MODEL_TIMEOUT"):
        model.ask(HELLO)
    assert len(waits) == 2


def test_retries_end(serve):
    server, model = serve(http_error(500))
    with pytest.raises(EnvironmentFault, match="HTTP 500"):
        model.ask(HELLO)
    assert len(server.requests) == 6


def test_an_unreachable_endpoint_is_given_up_quickly(waits):
    with socket.socket() as never_listens:
        never_listens.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{never_listens.getsockname()[1]}/v1"
        with pytest.raises(EnvironmentFault, match=f"at http://{address} is unreachable"):
            open_model("any", f"http://user:password@{address}").ask(HELLO)
    assert sum(waits) < 1


@pytest.mark.parametrize(
    ("error", "named"),
    [
        (http_error(401, f"Incorrect key {KEY}"), "rejected the key.*OPENAI_API_KEY"),
        (http_error(429, code="insufficient_quota"), "no quota"),
        (http_error(429, code="credit_balance_exhausted"), "no quota"),
        (http_error(429, code="project_spend_limit_exceeded"), "no quota"),
        (http_error(429, code="organization_usage_limit_exceeded"), "no quota"),
        (http_error(404, "no such thing", code="model_not_found"), "not found.*--model"),
        (http_error(400, "Invalid model name"), "not found.*--model"),
        (http_error(400, "over the maximum context length"), "cannot hold the prompt"),
    ],
)
def test_lasting_faults_stop_at_once_and_never_show_the_key(serve, monkeypatch, error, named):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server, model = serve(error)
    with pytest.raises(EnvironmentFault, match=named) as fault:
        model.ask(HELLO, [look])
    assert len(server.requests) == 1
    assert KEY not in "".join(traceback.format_exception(fault.value))


def test_a_server_that_wants_a_key_says_where_to_put_it(serve):
    with pytest.raises(EnvironmentFault, match=r"needs a key.*OPENAI_API_KEY"):
        serve(http_error(401))[1].ask(HELLO)


@pytest.mark.parametrize("status", [400, 404, 500])
def test_refused_tools_are_not_offered_again(serve, status):
    refusal = http_error(status, "this model does not support tools")
    server, model = serve(lambda request: refusal if "tools" in request else "hi")
    assert [model.ask(HELLO, [look]).text for _ in range(2)] == ["hi", "hi"]
    assert ["tools" in request for request in server.requests] == [True, False, False]


def test_a_refused_sampling_parameter_is_not_sent_again():
    refusal = http_error(400, "Unsupported value", param="temperature")
    with ModelServer(lambda request: refusal if "temperature" in request else "hi") as server:
        theirs = ChatOpenAI(model="m", base_url=server.url, api_key=KEY, temperature=0.0)
        model = open_model(theirs, None)
        assert [model.ask(HELLO, [look]).text for _ in range(2)] == ["hi", "hi"]
    assert ["temperature" in request for request in server.requests] == [True, False, False]
    assert "tools" in server.requests[-1]
    assert theirs.temperature == 0.0


def test_a_chat_model_without_tools_works():
    model = open_model(FakeListChatModel(responses=["hi"]), None)
    assert (model.name, model.ask(HELLO, [look]).text) == ("FakeListChatModel", "hi")


def test_odd_content_is_read_as_text(serve):
    parts = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "hi"}]
    _, model = serve(Reply(None), Reply(parts), calls(("look", "{broken")))
    assert [model.ask(HELLO, [look]).text for _ in range(3)] == ["", "hi", ""]


@pytest.mark.parametrize(
    ("metadata", "cut"),
    [
        ({"finish_reason": "length"}, True),
        ({"stop_reason": "max_tokens"}, True),
        ({"finish_reason": "MAX_TOKENS"}, True),
        ({"status": "incomplete"}, True),
        ({"stop_reason": "end_turn"}, False),
        ({}, False),
    ],
)
def test_each_providers_word_for_cut_off(metadata, cut):
    assert ModelReply.of(AIMessage("x", response_metadata=metadata)).cut_off is cut
