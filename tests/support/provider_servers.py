"""Loopback servers that speak each provider's streamed API, and refuse what that provider refuses.

    with Anthropic([calls(("check", {})), "the final answer"]) as server:
        ...  # server.url, server.requests, server.refusals

Every reply thinks for `THINKING` tokens, and signs its thoughts. A request whose history lacks a
signature, or has an altered one, gets the provider's 400.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

from tests.support.model_server import Reply

KEYS = {
    "OPENAI_API_KEY": "made-up-openai-key",
    "ANTHROPIC_API_KEY": "made-up-anthropic-key",
    "GEMINI_API_KEY": "made-up-gemini-key",
    "DEEPSEEK_API_KEY": "made-up-deepseek-key",
}
THINKING = 40
THOUGHT = ("Let me", " think", " think", ".")
SIGNATURE = "c2lnbmVkIHRob3VnaHQ="


class Refusal(Exception):
    def __init__(self, message, status=400):
        self.message, self.status = message, status


def require(condition, message, status=400):
    if not condition:
        raise Refusal(message, status)


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


class ProviderServer:
    model = key_variable = url_variable = path = ""
    root = "/v1"
    key_header = "Authorization"
    keep_alive = b": keep-alive\n\n"

    def __init__(self, replies):
        self.requests, self.headers, self.refusals = [], [], []
        self.hung_up = threading.Event()
        """Set when a client leaves a reply that drips."""
        self._script, self._answered = replies, 0

    def __enter__(self):
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.owner, self.closing = self, threading.Event()
        self.url = f"http://127.0.0.1:{self._http.server_port}{self.root}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._http.shutdown()
        self._http.server_close()

    def answer(self, path, headers, request):
        """The scripted reply, and its events."""
        self.requests.append(request)
        self.headers.append(dict(headers))
        self.check_path(path, request)
        key = headers.get(self.key_header, headers.get("Authorization", "")).removeprefix("Bearer ")
        require(key == KEYS[self.key_variable], f"Incorrect API key provided: {key}", 401)
        self.check(request)
        reply = self._script[min(self._answered, len(self._script) - 1)]
        reply = Reply(reply) if isinstance(reply, str) else reply
        self._answered += 1
        calls = [
            (f"call_{self._answered}_{index}", name, arguments)
            for index, (name, arguments) in enumerate(reply.tool_calls)
        ]
        return reply, self.events(request, reply, calls)

    def check_path(self, path, request):
        require(path.partition("?")[0] == self.path, f"No route {path}", 404)

    def error(self, refusal):
        return {"error": {"message": refusal.message, "type": "invalid_request_error"}}


DRIP = Reply(delay=float("inf"))
"""A reply that sends a keep-alive comment 50 times a second, and never ends."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server.owner
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            reply, events = server.answer(self.path, self.headers, request)
        except Refusal as refusal:
            server.refusals.append(refusal.message)
            reply = Reply(status=refusal.status, body=server.error(refusal))
        self.send_response(reply.status)
        kind = "text/event-stream" if reply.body is None else "application/json"
        for name, value in {"Content-Type": kind, **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        try:
            if reply.body is not None:
                self.wfile.write(json.dumps(reply.body).encode())
            elif reply is DRIP:
                while not server.closing.wait(0.02):
                    self.wfile.write(server.keep_alive)
            else:
                for event in list(events)[: -3 if reply.hang_up else None]:
                    name = f"event: {event['type']}\n" if "type" in event else ""
                    self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())
        except ConnectionError:
            server.hung_up.set()

    def log_message(self, *_):
        pass


class OpenAI(ProviderServer):
    """The Responses API, with nothing stored. Its chat completions refuse tools."""

    model, key_variable, url_variable = "openai:gpt-6.2-sol", "OPENAI_API_KEY", "OPENAI_BASE_URL"
    path = "/v1/responses"

    def check_path(self, path, request):
        require(
            not path.endswith("/chat/completions"),
            "Function tools with reasoning_effort are not supported for this model in "
            "/v1/chat/completions. Please use /v1/responses instead.",
        )
        super().check_path(path, request)

    def check(self, request):
        require(request["store"] is False and request["stream"], "store or stream is wrong")
        for name in {"max_tokens", "reasoning_effort", "stream_options"} & set(request):
            raise Refusal(f"Unknown parameter: '{name}'.")
        items = request["input"]
        for before, item in pairwise(items):
            if item.get("type") == "function_call" and before.get("type") != "function_call":
                sealed = before.get("encrypted_content")
                require(sealed == SIGNATURE, "Item was provided without its 'reasoning' item.")
        made, answered = (
            [item["call_id"] for item in items if item.get("type") == kind]
            for kind in ("function_call", "function_call_output")
        )
        require(made == answered, "No output found for a call.")

    def events(self, request, reply, calls):
        response = {"id": "resp_1", "object": "response", "created_at": 0, "output": []}
        response |= {"model": request["model"], "status": "in_progress"}
        yield {"type": "response.created", "response": response}
        items = [{"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": SIGNATURE}]
        for id_, name, arguments in calls:
            call = {"id": f"fc_{id_}", "call_id": id_, "name": name}
            items.append(call | {"type": "function_call", "arguments": json.dumps(arguments)})
        if reply.text:
            content = [{"type": "output_text", "text": reply.text, "annotations": []}]
            items.append(
                {"type": "message", "id": "msg_1", "role": "assistant", "content": content}
            )
        for index, item in enumerate(items):
            place = {"output_index": index, "item_id": item["id"], "content_index": 0}
            blanks = {"arguments": "", "content": [], "encrypted_content": None}
            begun = {name: blanks.get(name, value) for name, value in item.items()}
            yield place | {"type": "response.output_item.added", "item": begun}
            kind = "function_call_arguments" if "arguments" in item else "output_text"
            for piece in halves(item.get("arguments") or reply.text) if index else ():
                yield place | {"type": f"response.{kind}.delta", "delta": piece}
            yield place | {"type": "response.output_item.done", "item": item}
        output = reply.output_tokens + THINKING
        usage = {"input_tokens": reply.input_tokens, "output_tokens": output}
        usage |= {"total_tokens": reply.input_tokens + output}
        response = response | {"status": "completed", "output": items, "usage": usage}
        if reply.finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            response |= {"status": "incomplete", "incomplete_details": details}
        yield {"type": f"response.{response['status']}", "response": response}


class Anthropic(ProviderServer):
    model, key_variable = "anthropic:claude-sonnet-5-6", "ANTHROPIC_API_KEY"
    url_variable, root, path, key_header = "ANTHROPIC_BASE_URL", "", "/v1/messages", "x-api-key"
    keep_alive = b'event: ping\ndata: {"type": "ping"}\n\n'

    def error(self, refusal):
        return {"type": "error", **super().error(refusal)}

    def check(self, request):
        require(request.get("max_tokens"), "max_tokens: Field required")
        require(request["max_tokens"] <= 128_000, "max_tokens: too large, the maximum is 128000")
        require(request.get("stream"), "Streaming is required for long requests.")
        require(json.dumps(request).count('"cache_control"') <= 4, "Over 4 cache_control blocks.")
        for turn, following in pairwise(request["messages"]):
            require(turn["role"] != following["role"], "messages: roles must alternate")
            if turn["role"] == "assistant":
                thought = {"type": "thinking", "thinking": "".join(THOUGHT), "signature": SIGNATURE}
                require(turn["content"][0] == thought, "Invalid `signature` in `thinking` block")
                used = [block["id"] for block in turn["content"] if block["type"] == "tool_use"]
                answered = [block.get("tool_use_id") for block in following["content"]]
                require(used == answered, "`tool_use` ids were found without `tool_result` blocks")
                for block in following["content"]:
                    require("cache_control" not in json.dumps(block["content"]), "Extra inputs")

    def events(self, request, reply, calls):
        # The first request that marks its system prompt writes half of its input to the cache.
        cached = reply.input_tokens // 2 * ("cache_control" in json.dumps(request.get("system")))
        written = cached * (self._answered == 1)
        usage = {
            "input_tokens": reply.input_tokens - cached,
            "cache_read_input_tokens": cached - written,
            "cache_creation_input_tokens": written,
            "cache_creation": {
                "ephemeral_5m_input_tokens": written,
                "ephemeral_1h_input_tokens": 0,
            },
            "output_tokens": 1,
        }
        message = {"id": "msg_1", "type": "message", "role": "assistant", "content": []}
        message |= {"model": request["model"], "usage": usage}
        yield {"type": "message_start", "message": message}
        thoughts = [{"type": "thinking_delta", "thinking": piece} for piece in THOUGHT]
        thoughts.append({"type": "signature_delta", "signature": SIGNATURE})
        blocks = [({"type": "thinking", "thinking": "", "signature": ""}, thoughts)]
        if reply.text:
            pieces = [{"type": "text_delta", "text": piece} for piece in halves(reply.text)]
            blocks.append(({"type": "text", "text": ""}, pieces))
        for id_, name, arguments in calls:
            texts = halves(json.dumps(arguments)) if arguments else [""]
            pieces = [{"type": "input_json_delta", "partial_json": text} for text in texts]
            blocks.append(({"type": "tool_use", "id": id_, "name": name, "input": {}}, pieces))
        for index, (block, deltas) in enumerate(blocks):
            yield {"type": "content_block_start", "index": index, "content_block": block}
            for delta in deltas:
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        reason = "max_tokens" if reply.finish_reason else "tool_use" if calls else "end_turn"
        usage = usage | {"output_tokens": reply.output_tokens + THINKING}
        yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
        yield {"type": "message_stop"}


class Gemini(ProviderServer):
    model, key_variable = "google_genai:gemini-4-neon", "GEMINI_API_KEY"
    url_variable, root, key_header = "GOOGLE_GEMINI_BASE_URL", "", "x-goog-api-key"
    path = "/v1beta/models/gemini-4-neon:streamGenerateContent"
    keep_alive = b"\n"

    def error(self, refusal):
        error = {"code": refusal.status, "message": refusal.message, "status": "INVALID_ARGUMENT"}
        return {"error": error}

    def check(self, request):
        for tool in request.get("tools", []):
            for function in tool["functionDeclarations"]:
                schema = function.get("parameters")
                require(
                    schema is None or schema.get("properties"), "should be non-empty for OBJECT"
                )
        for turn, following in pairwise(request["contents"]):
            if calls := [part for part in turn["parts"] if "functionCall" in part]:
                signed = calls[0].get("thoughtSignature") == SIGNATURE
                require(signed, "Function call is missing a thought_signature.")
                answers = [part for part in following["parts"] if "functionResponse" in part]
                require(
                    len(answers) == len(calls), "The number of function response parts differs."
                )

    def events(self, request, reply, calls):
        parts = [{"text": piece} for piece in halves(reply.text)] if reply.text else []
        for index, (id_, name, arguments) in enumerate(calls):
            signature = {} if index else {"thoughtSignature": SIGNATURE}
            parts.append({"functionCall": {"id": id_, "name": name, "args": arguments}} | signature)
        usage = {"promptTokenCount": reply.input_tokens, "totalTokenCount": reply.input_tokens}
        for part in [*parts, {"text": ""}, {"text": ""}]:
            candidate = {"content": {"role": "model", "parts": [part]}, "index": 0}
            yield {"candidates": [candidate], "usageMetadata": usage}
        usage = usage | {
            "candidatesTokenCount": reply.output_tokens,
            "thoughtsTokenCount": THINKING,
            "totalTokenCount": reply.input_tokens + reply.output_tokens + THINKING,
        }
        ending = {"finishReason": "MAX_TOKENS" if reply.finish_reason else "STOP"}
        yield {"candidates": [candidate | ending], "usageMetadata": usage}


class _ChatCompletions(ProviderServer):
    key_variable, url_variable, path = "OPENAI_API_KEY", "OPENAI_BASE_URL", "/v1/chat/completions"

    def check(self, request):
        require(request["stream"], "This test server only streams.")
        for turn in request["messages"]:
            if turn["role"] == "assistant":
                self.check_turn(turn)
        made = [call["id"] for turn in request["messages"] for call in turn.get("tool_calls", [])]
        answered = [turn["tool_call_id"] for turn in request["messages"] if turn["role"] == "tool"]
        require(made == answered, "Each 'tool_call_id' needs one message.")

    def events(self, request, reply, calls):
        frame = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "model": request["model"]}
        deltas = [*self.thoughts(), *({"content": piece} for piece in halves(reply.text or ""))]
        deltas += [{"tool_calls": [piece]} for piece in self.call_pieces(calls)]
        for delta in [*deltas, {}]:
            yield frame | {"choices": [{"index": 0, "delta": {"role": "assistant"} | delta}]}
        reason = reply.finish_reason or ("tool_calls" if calls else "stop")
        yield frame | {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}
        if request.get("stream_options", {}).get("include_usage"):
            yield frame | {"choices": [], "usage": self.usage(reply)}

    def call_pieces(self, calls):
        for index, (id_, name, arguments) in enumerate(calls):
            function = {"name": name, "arguments": ""}
            yield {"index": index, "id": id_, "type": "function", "function": function}
            for piece in halves(json.dumps(arguments)):
                yield {"index": index, "function": {"arguments": piece}}

    def usage(self, reply):
        output = reply.output_tokens + THINKING
        counts = {"prompt_tokens": reply.input_tokens, "completion_tokens": output}
        return counts | {"total_tokens": reply.input_tokens + output}


class DeepSeek(_ChatCompletions):
    model, key_variable = "deepseek:deepseek-v4-pro", "DEEPSEEK_API_KEY"
    url_variable = "DEEPSEEK_API_BASE"

    def check_turn(self, turn):
        require(
            turn.get("reasoning_content") == "".join(THOUGHT),
            "The `reasoning_content` in the thinking mode must be passed back to the API.",
        )

    def thoughts(self):
        return [{"content": None, "reasoning_content": piece} for piece in ("", *THOUGHT)]

    def usage(self, reply):
        return super().usage(reply) | {"prompt_cache_hit_tokens": reply.input_tokens // 2}


class GeminiCompatible(_ChatCompletions):
    """Its calls have no index, its errors are lists, and only its total counts the thinking."""

    model = "gemini-4-neon"

    def error(self, refusal):
        return [Gemini.error(self, refusal)]

    def check_turn(self, turn):
        signed = turn["tool_calls"][0].get("extra_content")
        expected = {"google": {"thought_signature": SIGNATURE}}
        require(signed == expected, "Function call is missing a thought_signature.")

    def thoughts(self):
        return []

    def call_pieces(self, calls):
        for index, (id_, name, arguments) in enumerate(calls):
            signed = (
                {} if index else {"extra_content": {"google": {"thought_signature": SIGNATURE}}}
            )
            function = {"name": name, "arguments": json.dumps(arguments)}
            yield {"id": id_, "type": "function", "function": function} | signed

    def usage(self, reply):
        return super().usage(reply) | {"completion_tokens": reply.output_tokens}


class Router(_ChatCompletions):
    """As OpenRouter, it streams a signed block in pieces. It also has a field of its own."""

    model = "qwen3:30b"
    _BLOCK = (("type", "reasoning.text"), ("format", "anthropic-claude-v1"), ("index", 0))
    _SEALED = (("type", "reasoning.encrypted"), ("data", "sealed"), ("index", 0))

    def check_turn(self, turn):
        block = dict(self._BLOCK, text="".join(THOUGHT), signature=SIGNATURE)
        is_whole = turn.get("reasoning_details") == [block, dict(self._SEALED)]
        require(is_whole, "Invalid `signature` in `thinking` block")
        require(turn.get("x_session") == {"node": "a", "turn": 7}, "The session is lost.")

    def thoughts(self):
        blocks = [dict(self._BLOCK, text=piece) for piece in THOUGHT]
        blocks += [dict(self._BLOCK, signature=SIGNATURE), dict(self._SEALED)]
        session = {"node": "a", "turn": 7}
        return [{"reasoning_details": [block], "x_session": session} for block in blocks]


NATIVE = [OpenAI, Anthropic, Gemini, DeepSeek]
ALL = [*NATIVE, GeminiCompatible, Router]
