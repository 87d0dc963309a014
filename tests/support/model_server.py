"""A scripted OpenAI-compatible server on loopback.

    with ModelServer([calls(("check", {})), "the final answer"]) as server:
        ...  # use server.url as the base URL, then read server.requests

The script is a list of replies, whose last one repeats, or a function from a request's body to a
reply. A reply is a `Reply`, or a string for plain text.
"""

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


@dataclass
class Reply:
    text: Any = None
    tool_calls: Sequence[tuple[str, dict | str]] = ()
    """Names and arguments. Arguments given as a string are sent as they are."""
    finish_reason: str | None = None
    input_tokens: int = 100
    output_tokens: int = 10
    delay: float = 0.0
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    body: dict | str | None = None
    """Sent in place of a completion."""
    hang_up: bool = False


def calls(*tool_calls: tuple[str, dict | str], **fields) -> Reply:
    return Reply(tool_calls=tool_calls, **fields)


def cut_off(text: str) -> Reply:
    return Reply(text, finish_reason="length")


def http_error(status: int, message="scripted error", code=None, param=None, **fields) -> Reply:
    error = {"message": message, "type": "error", "code": code, "param": param}
    return Reply(status=status, body={"error": error}, **fields)


def block(search: str, replace: str) -> str:
    return f"<<<<<<< SEARCH\n{search}\n=======\n{replace}\n>>>>>>> REPLACE\n"


def prompt_of(request: dict) -> str:
    """The text of all the messages in a request."""
    return "\n".join(str(message.get("content") or "") for message in request["messages"])


class ModelServer:
    def __init__(self, replies: Sequence[Reply | str] | Callable[[dict], Reply | str]):
        self.requests: list[dict] = []
        self.keys: list[str] = []
        """The bearer token of each request."""
        self._script = replies
        self._lock = threading.Lock()
        self._closing = threading.Event()

    def __enter__(self) -> "ModelServer":
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_) -> None:
        self._closing.set()
        self._http.shutdown()
        self._http.server_close()

    def _answer(self, request: dict, key: str) -> tuple[int, Reply]:
        with self._lock:
            number = len(self.requests)
            self.requests.append(request)
            self.keys.append(key)
        script = self._script
        reply = script(request) if callable(script) else script[min(number, len(script) - 1)]
        reply = Reply(reply) if isinstance(reply, str) else reply
        self._closing.wait(reply.delay)
        return number, reply


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/chat/completions":
            self._send(Reply(status=404), "text/plain", "Not Found")
            return
        key = self.headers.get("Authorization", "").removeprefix("Bearer ")
        number, reply = self.server.owner._answer(request, key)
        if reply.hang_up:
            return
        if isinstance(reply.body, str):
            self._send(reply, "text/html", reply.body)
        elif reply.body is not None:
            self._send(reply, "application/json", json.dumps(reply.body))
        elif request.get("stream"):
            events = [*map(json.dumps, _chunks(request, number, reply)), "[DONE]"]
            self._send(reply, "text/event-stream", "".join(f"data: {e}\n\n" for e in events))
        else:
            self._send(reply, "application/json", json.dumps(_completion(request, number, reply)))

    def _send(self, reply: Reply, content_type: str, text: str) -> None:
        body = text.encode()
        headers = {"Content-Type": content_type, "Content-Length": len(body), **reply.headers}
        try:
            self.send_response(reply.status)
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)
        except ConnectionError:
            pass  # The client timed out or was killed, as some tests intend.

    def log_message(self, *_) -> None:
        pass


def _completion(request: dict, number: int, reply: Reply) -> dict:
    message = {"role": "assistant", "content": reply.text}
    if reply.tool_calls:
        message["tool_calls"] = [
            {
                "id": f"call_{number}_{index}",
                "type": "function",
                "function": {
                    "name": name,
                    "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments),
                },
            }
            for index, (name, arguments) in enumerate(reply.tool_calls)
        ]
    finish_reason = reply.finish_reason or ("tool_calls" if reply.tool_calls else "stop")
    return {
        "id": f"chatcmpl-{number}",
        "object": "chat.completion",
        "created": 0,
        "model": request.get("model"),
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {
            "prompt_tokens": reply.input_tokens,
            "completion_tokens": reply.output_tokens,
            "total_tokens": reply.input_tokens + reply.output_tokens,
        },
    }


def _chunks(request: dict, number: int, reply: Reply) -> Iterator[dict]:
    whole = _completion(request, number, reply)
    (choice,) = whole["choices"]
    frame = whole | {"object": "chat.completion.chunk", "usage": None}
    text = reply.text or ""
    deltas = [{"role": "assistant", "content": ""}]
    deltas += [{"content": text[start : start + 200]} for start in range(0, len(text), 200)]
    for index, call in enumerate(choice["message"].get("tool_calls", [])):
        deltas.append({"tool_calls": [call | {"index": index}]})
    for delta in deltas:
        yield frame | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield frame | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if request.get("stream_options", {}).get("include_usage"):
        yield frame | {"choices": [], "usage": whole["usage"]}
