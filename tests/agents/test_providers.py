"""Each provider's real client, against a server that enforces that provider's rules."""

import json
import shlex
import sys
import time
from contextlib import ExitStack

import pytest
from genai_prices import Usage, calc_price
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import HumanMessage
from langchain_openai import ChatOpenAI

from flopsmith.agents.access import endpoint, providers
from flopsmith.agents.draft import Draft
from flopsmith.agents.models import ModelOptions, default_model_name, open_model
from flopsmith.formats.registry import read_task
from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.store.settings import Settings
from tests.graph.foreign import as_another_user, assert_stops, store
from tests.support import provider_servers as servers
from tests.support.model_server import ModelServer, Reply, calls, cut_off, http_error
from tests.support.provider_servers import ALL, DRIP, KEYS, NATIVE, THINKING
from tests.support.toy_judge import ToyJudges, kernel, rewrite

HELLO = [HumanMessage("hello")]
WITH_TOOLS = [
    calls(("apply_diff", {"diff": rewrite(2)})),
    calls(("check", {}), ("profile", {})),
    "Doubled the speed.",
]
ONE_ROUND = ("--rounds", 1, "--evaluator", "builtin")
REJECTED = http_error(401, "The key has expired.")


@pytest.fixture
def provider(monkeypatch, waits):
    """Starts a provider's server and points its variable there. All providers' keys are set."""
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)
    with ExitStack() as stack:

        def start(kind, *replies, by_variable=True):
            server = stack.enter_context(kind(replies))
            if by_variable:
                monkeypatch.setenv(kind.url_variable, server.url)
            if kind is servers.OpenAI:
                monkeypatch.setattr(endpoint, "_OPENAI_HOST", "127.0.0.1")
            return server

        yield start


def keys_in(text):
    return {name for name, key in KEYS.items() if key in text}


def notices(toy):
    return [event["text"] for event in toy.events("notice")]


@pytest.mark.parametrize("by_variable", [True, False], ids=["variable", "flag"])
@pytest.mark.parametrize("kind", ALL)
def test_a_run_with_tool_calls_is_completed(toy, provider, kind, by_variable):
    server = provider(kind, *WITH_TOOLS, by_variable=by_variable)
    address = [] if by_variable else ["--base-url", server.url]
    ended = toy.start("--model", kind.model, *address, *ONE_ROUND)
    assert (server.refusals, len(server.requests), ended.result["model"]) == ([], 3, kind.model)
    assert all(request["tools"] for request in server.requests)
    assert (toy.read("best.py"), ended.column("summary")) == (kernel(2), ["Doubled the speed."])
    usage = ended.result["usage"]
    assert (usage["input_tokens"], usage["output_tokens"]) == (300, 3 * (10 + THINKING))
    assert (usage["dollars"] is None) == (kind is servers.Router)
    assert keys_in(json.dumps([server.headers, server.requests])) == {kind.key_variable}
    files = [path.read_bytes() for path in toy.out.rglob("*") if path.is_file()]
    assert keys_in(f"{files} {ended.stdout} {ended.stderr}") == set()


@pytest.mark.parametrize("kind", ALL)
def test_signatures_survive_a_resume_in_the_middle_of_an_attempt(toy, provider, kind):
    server = provider(kind, WITH_TOOLS[0], REJECTED, *WITH_TOOLS[1:])
    stopped = toy.start("--model", kind.model, *ONE_ROUND)
    assert stopped.status == 4
    assert f"The key has expired.). Set {kind.key_variable} " in stopped.json["error"]
    assert toy.resume().result["best"]["attempt"] == 1
    assert (server.refusals, len(server.requests)) == ([], 4)


@pytest.mark.parametrize(("first", "second"), [*zip(NATIVE, [*NATIVE[1:], NATIVE[0]], strict=True)])
def test_another_provider_can_take_over_an_attempt(toy, provider, first, second):
    before = provider(first, WITH_TOOLS[0], REJECTED, by_variable=False)
    assert toy.start("--model", first.model, "--base-url", before.url, *ONE_ROUND).status == 4
    after = provider(second, *WITH_TOOLS[1:])
    assert toy.resume("--model", second.model).result["best"]["attempt"] == 1
    assert (len(before.requests), len(after.requests), after.refusals) == (2, 2, [])
    assert "Applied." in json.dumps(after.requests[0])


@pytest.mark.parametrize("kind", [servers.DeepSeek, servers.GeminiCompatible])
def test_a_model_object_that_drops_reasoning_keeps_its_tools(toy, provider, kind):
    server = provider(kind, *WITH_TOOLS)
    settings = {"api_key": KEYS[kind.key_variable], "streaming": True, "max_retries": 0}
    theirs = ChatOpenAI(model="m", base_url=server.url, **settings)
    draft = Draft(ToyJudges(toy.judge).open(read_task(toy.task), Settings()), kernel(1))
    assert draft.written_by(open_model(theirs), HELLO, kernel(1)).source == kernel(2)
    assert (len(server.refusals), all(request["tools"] for request in server.requests)) == (1, True)


def test_a_gateways_token_stands_in_for_anthropics_key(provider, monkeypatch):
    server = provider(servers.Anthropic, "hi")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", KEYS["ANTHROPIC_API_KEY"])
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    assert open_model(server.model).ask(HELLO).text == "hi"


def test_an_integration_that_ignores_the_base_url_is_refused(monkeypatch):
    deaf = FakeListChatModel(responses=["from the public address"])
    monkeypatch.setattr("langchain.chat_models.init_chat_model", lambda *_, **__: deaf)
    with pytest.raises(UsageError, match="cohere client takes no --base-url"):
        open_model("cohere:any", "http://127.0.0.1:1")


def test_a_base_url_beside_a_compatible_model_gets_no_other_key(toy, provider):
    claude = provider(servers.Anthropic, rewrite(2))
    local = provider(servers.Router, "Looks good.", by_variable=False)
    flags = ("--evaluator", local.model, "--base-url", local.url, "--rounds", 1)
    assert toy.start("--model", claude.model, *flags).status == 0
    assert keys_in(str(claude.headers)) == {"ANTHROPIC_API_KEY"}
    assert keys_in(str(local.headers)) == {"OPENAI_API_KEY"}


@pytest.mark.parametrize("kind", NATIVE)
def test_a_redirect_takes_no_key_along(provider, kind):
    elsewhere = provider(kind, "hi", by_variable=False)
    place = elsewhere.url.removesuffix(kind.root) + kind.path
    provider(kind, Reply(status=307, headers={"Location": place}, body={}))
    with pytest.raises(EnvironmentFault):
        open_model(kind.model).ask(HELLO)
    assert keys_in(str(elsewhere.headers)) == set()


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (servers.OpenAI, ['"reasoning": {"effort": "low"}', '"max_output_tokens": 5000']),
        (servers.Anthropic, ['"output_config": {"effort": "low"}', '"max_tokens": 5000']),
        (servers.Gemini, ['level": "low"', '"maxoutputtokens": 5000']),
        (servers.DeepSeek, ['"reasoning_effort": "low"', '"max_tokens": 5000']),
        (servers.Router, ['"reasoning_effort": "low"', '"max_tokens": 5000']),
    ],
)
def test_effort_and_limit_go_in_the_providers_form(toy, provider, kind, expected):
    server = provider(kind, cut_off("I think"), rewrite(2))
    flags = ("--reasoning-effort", "low", "--max-output-tokens", 5000)
    assert toy.start("--model", kind.model, *flags, *ONE_ROUND).column("route") == ["failed"]
    assert any("was cut off" in text and "--max-output-tokens" in text for text in notices(toy))
    assert toy.resume("--rounds", 2).result["best"]["attempt"] == 2
    for request in server.requests:
        assert all(part in json.dumps(request).lower() for part in expected), request


def test_a_level_that_the_provider_lacks_is_refused_at_once(provider):
    server = provider(servers.Anthropic, "unused")
    with pytest.raises(UsageError, match=r"no --reasoning-effort minimal.*'low'"):
        open_model(server.model, None, ModelOptions(reasoning_effort="minimal"))


def test_a_claude_that_langchain_does_not_know_gets_room_to_think(provider):
    server = provider(servers.Anthropic, "hi")
    open_model("anthropic:claude-of-tomorrow").ask(HELLO)
    assert server.requests[0]["max_tokens"] == 32_000


def test_anthropic_caches_the_system_prompt_and_the_conversation(toy, provider):
    replies = [calls(("check", {}), input_tokens=200), Reply(rewrite(2), input_tokens=200)]
    server = provider(servers.Anthropic, *replies)
    usage = toy.start("--model", server.model, *ONE_ROUND).result["usage"]
    for request in server.requests:
        assert "cache_control" in request["system"][-1]
        assert "cache_control" in request["messages"][-1]["content"][-1]
    counts = {"cache_write_tokens": 100, "cache_read_tokens": 100}
    price = calc_price(Usage(input_tokens=400, output_tokens=100, **counts), "claude-sonnet-5-6")
    assert usage["dollars"] == pytest.approx(float(price.total_price))


def test_deepseeks_cache_hits_are_counted(provider):
    reply = open_model(provider(servers.DeepSeek, "hi").model).ask(HELLO)
    assert reply.message.usage_metadata["input_token_details"] == {"cache_read": 50}


@pytest.mark.parametrize("kind", ALL)
def test_a_stream_that_breaks_off_is_asked_for_again(provider, kind):
    server = provider(kind, Reply("half a kernel", hang_up=True), "whole")
    assert (open_model(kind.model).ask(HELLO).text, len(server.requests)) == ("whole", 2)


@pytest.mark.parametrize("kind", ALL)
def test_the_servers_own_words_are_shown_without_a_key(provider, kind):
    words = f"Your region is not served, {KEYS[kind.key_variable]}"
    provider(kind, Reply(status=400, body=kind([]).error(servers.Refusal(words))))
    with pytest.raises(EnvironmentFault, match=r"\(HTTP 400: Your region is not served, \[key\]\)"):
        open_model(kind.model).ask(HELLO)


@pytest.mark.parametrize("kind", [servers.Gemini, servers.GeminiCompatible])
def test_geminis_quota_for_a_minute_is_waited_out_and_that_for_a_day_is_not(provider, waits, kind):
    def exceeded(quota):
        details = [{"violations": [{"quotaId": quota}]}, {"retryDelay": "23s"}]
        error = {"code": 429, "message": "You exceeded your current quota.", "details": details}
        return Reply(status=429, body=[{"error": error}])

    provider(kind, exceeded("RequestsPerMinute"), "hi", exceeded("RequestsPerDay"))
    model = open_model(kind.model)
    assert (model.ask(HELLO).text, waits) == ("hi", [23])
    with pytest.raises(EnvironmentFault, match="no quota"):
        model.ask(HELLO)


@pytest.mark.parametrize("kind", NATIVE)
def test_a_server_that_drips_is_timed_out_and_hung_up_on(provider, monkeypatch, kind):
    server = provider(kind, "warm", DRIP, "hi")
    open_model(kind.model).ask(HELLO)
    monkeypatch.setenv("FLOPSMITH_MODEL_TIMEOUT", "0.5")
    assert open_model(kind.model).ask(HELLO).text == "hi"
    assert server.hung_up.wait(10)


@pytest.mark.parametrize(("replies", "attempts"), [([DRIP], 0), ([WITH_TOOLS[0], DRIP], 1)])
def test_a_server_that_drips_does_not_outlast_the_budget(toy, provider, replies, attempts):
    server = provider(servers.Router, *replies, *WITH_TOOLS[len(replies) - 1 :])
    began = time.monotonic()
    result = toy.start("--model", server.model, "--max-minutes", 0.03).result
    assert time.monotonic() - began < 60
    assert result["stopped"] == "the budget of 0.03 minutes is spent"
    assert len(result["attempts"]) == result["best"]["attempt"] == attempts
    assert server.hung_up.wait(10)
    assert toy.resume("--max-minutes", 5, *ONE_ROUND).result["best"]["attempt"] == 1


def test_a_gateway_that_wants_the_responses_api_gets_it(toy, provider, monkeypatch):
    server = provider(servers.OpenAI, *WITH_TOOLS)
    monkeypatch.setattr(endpoint, "_OPENAI_HOST", "api.openai.com")
    assert toy.start("--model", "gpt-6.2-sol", *ONE_ROUND).result["best"]["attempt"] == 1
    assert (len(server.refusals), len(server.requests), notices(toy)) == (1, 4, [])


def test_the_default_model_is_for_the_key_that_is_set(monkeypatch):
    names = []
    for name, key in reversed(KEYS.items()):
        monkeypatch.setenv(name, key)
        names.append(default_model_name())
        # With a URL alone, the user means a compatible server, and no other key may go there.
        assert default_model_name("http://127.0.0.1:1/v1") in ("builtin", "gpt-6.2-sol")
    assert names == [*(kind.model for kind in reversed(NATIVE[1:])), "gpt-6.2-sol"]


def test_a_key_without_its_package_leaves_the_tuner_and_says_what_to_install(toy, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEYS["ANTHROPIC_API_KEY"])
    monkeypatch.setattr(providers, "find_spec", lambda module: None)
    refused = toy.start("--model", "anthropic:claude-sonnet-5-6")
    assert (refused.status, "flopsmith[anthropic]" in refused.json["error"]) == (4, True)
    ended = toy.start()
    assert ended.result["model"] == "builtin"
    assert any("pip install 'flopsmith[anthropic]'" in text for text in notices(toy))


@pytest.mark.parametrize("kind", NATIVE)
def test_a_missing_key_is_named_and_no_other_stands_in(monkeypatch, kind):
    for name in KEYS.keys() - {kind.key_variable}:
        monkeypatch.setenv(name, KEYS[name])
    with pytest.raises(EnvironmentFault, match=f"needs a key.*{kind.key_variable}"):
        open_model(kind.model)


@pytest.mark.parametrize(
    ("name", "sent"),
    [
        ("qwen3:30b", "qwen3:30b"),
        ("deepseek-r1:32b", "deepseek-r1:32b"),
        ("anthropic/claude-sonnet-5-6:thinking", "anthropic/claude-sonnet-5-6:thinking"),
        ("openai:anthropic:claude", "anthropic:claude"),
    ],
)
def test_other_names_go_whole_to_the_base_url(name, sent):
    with ModelServer(["hi"]) as server:
        open_model(name, server.url).ask(HELLO)
    assert server.requests[0]["model"] == sent


def test_the_names_of_providers_are_langchains():
    from langchain.chat_models.base import _BUILTIN_PROVIDERS

    assert providers.PROVIDERS.keys() <= _BUILTIN_PROVIDERS.keys()


def test_any_other_provider_goes_through_its_integration(toy, provider, monkeypatch):
    class Azure(servers.Router):
        root, key_header, url_variable = "", "api-key", "AZURE_OPENAI_ENDPOINT"
        path = "/openai/deployments/gpt-4o/chat/completions"

        def check_turn(self, turn):
            pass

    server = provider(Azure, *WITH_TOOLS)
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEYS["OPENAI_API_KEY"])
    monkeypatch.setenv("OPENAI_API_VERSION", "2025-01-01")
    result = toy.start(
        "--model", "azure_openai:gpt-4o", "--max-output-tokens", 99, *ONE_ROUND
    ).result
    assert (result["best"]["attempt"], server.refusals) == (1, [])
    assert result["usage"]["dollars"] > 0
    assert server.requests[0]["max_completion_tokens"] == 99


def test_a_missing_integration_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "langchain_groq", None)
    with pytest.raises(EnvironmentFault, match="pip install langchain-groq"):
        open_model("groq:any")


@pytest.mark.parametrize("role", ["model", "evaluator"])
def test_a_stored_provider_applies_only_if_this_user_chose_it(toy, provider, tmp_path, role):
    server = provider(servers.Anthropic, rewrite(2))
    with as_another_user(tmp_path):
        assert toy.run([rewrite(1.5), rewrite(3)], "--rounds", 1, "--sandbox", "auto").status == 0
    store(toy.out / "run.json", base_url=None, rounds=2, **{role: server.model})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_BASE_URL", toy.server.url)
        error = assert_stops(toy, toy.resume, f"--{role} {server.model}")
        assert server.requests == []
        assert toy.resume(*shlex.split(error.rpartition("adding: ")[2])).status == 0
        assert (len(server.requests), toy.resume().status) == (1, 0)


@pytest.mark.parametrize("field", ["base_url", "default_base_url"])
def test_a_url_that_was_chosen_for_one_key_gets_no_other(toy, provider, monkeypatch, field):
    assert toy.run([rewrite(2)]).status == 0
    monkeypatch.setenv("FLOPSMITH_MODEL", servers.DeepSeek.model)
    edits = {"model": servers.DeepSeek.model, "rounds": 2, "base_url": None}
    store(toy.out / "run.json", **edits | {field: toy.server.url})
    assert_stops(toy, toy.resume, f"--base-url {toy.server.url}")
    assert keys_in(str(toy.server.keys)) == {"OPENAI_API_KEY"}


def test_a_run_stays_at_its_providers_private_address_in_a_new_shell(toy, provider, monkeypatch):
    server = provider(servers.Anthropic, rewrite(2), rewrite(3))
    assert toy.start("--model", server.model, *ONE_ROUND).status == 0
    monkeypatch.delenv(server.url_variable)
    assert toy.resume("--rounds", 2).result["best"]["attempt"] == 2
