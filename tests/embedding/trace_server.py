"""As much of LangSmith as its client needs, on loopback."""

import json
import threading
from collections import defaultdict
from email.parser import BytesParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import zstandard

LANGSMITH_KEY = "lsv2_pt_made_up_for_tests"


def tracing_to(url):
    return {
        "LANGSMITH_TRACING": "true",
        "LANGSMITH_ENDPOINT": url,
        "LANGSMITH_API_KEY": LANGSMITH_KEY,
        "LANGSMITH_PROJECT": "kernels",
    }


class TraceServer:
    takes_zstd = False
    """The hosted service does, and the client then sends by another path."""

    def __enter__(self):
        self.runs = defaultdict(dict)
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.owner, self._lock = self, threading.Lock()
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def named(self, name):
        return [run for run in self.runs.values() if run["name"] == name]

    def paths(self):
        """Each run's name after those of all above it, such as `flopsmith/judge`."""

        def path(run):
            above = run.get("parent_run_id")
            return f"{path(self.runs[above])}/{run['name']}" if above else run["name"]

        return {path(run) for run in list(self.runs.values())}

    def _take(self, content_type, body):
        form = BytesParser().parsebytes(f"Content-Type: {content_type}\r\n\r\n".encode() + body)
        with self._lock:
            for part in form.get_payload():
                _, run, *field = part.get_param("name", header="content-disposition").split(".")
                value = json.loads(part.get_payload(decode=True))
                self.runs[run] |= {field[0]: value} if field else value


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        flags = {"zstd_compression_enabled": self.server.owner.takes_zstd}
        self._reply(200, json.dumps({"instance_flags": flags}).encode())

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "zstd":
            body = zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True).read()
        self.server.owner._take(self.headers["Content-Type"], body)
        self._reply(202, b"{}")

    def _reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
