"""Headless Chromium, driven over its DevTools pipe. It is given no network."""

import json
import os
import select
import shutil
import subprocess

_SECONDS = 60
_FLAGS = (
    "--headless",
    "--remote-debugging-pipe",
    "--no-sandbox",  # Its own does not start as root, or in most containers.
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-first-run",
    "--hide-scrollbars",
)


def find_browser() -> str | None:
    names = ("chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


class Browser:
    def __init__(self, program, profile):
        # Chromium reads commands from descriptor 3, and answers on 4.
        wired = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null', "sh", program]
        self._process = subprocess.Popen(
            [*wired, *_FLAGS, f"--user-data-dir={profile}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._received, self._asked, self._session, self._events = b"", 0, {}, []
        target = self._ask("Target.createTarget", url="about:blank")
        self._session = self._ask("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Network", "Log"):
            self._ask(f"{domain}.enable")

    def close(self):
        self._process.terminate()
        self._process.communicate(timeout=_SECONDS)

    def open(self, page, width=1200, scheme="light"):
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self._ask("Emulation.setDeviceMetricsOverride", **screen)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self._ask("Emulation.setEmulatedMedia", features=features)
        self._events.clear()
        self._ask("Page.navigate", url=page.as_uri())
        while not self._seen("Page.loadEventFired"):
            self._events.append(self._receive())

    def value(self, expression):
        """DevTools may run scripts where the page itself may not."""
        answer = self._ask("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def values(self, selector, expression):
        """The expression's value for each element `e` that matches."""
        elements = f"document.querySelectorAll({json.dumps(selector)})"
        return self.value(f"[...{elements}].map(e => {expression})")

    def unfold(self):
        self.values("details", "e.open = true")

    @property
    def requests(self):
        return [event["request"]["url"] for event in self._seen("Network.requestWillBeSent")]

    @property
    def complaints(self):
        """What the console would show, such as a breach of the page's policy or a bad shape."""
        return [event["entry"]["text"] for event in self._seen("Log.entryAdded")]

    def _seen(self, method):
        return [event["params"] for event in self._events if event.get("method") == method]

    def _ask(self, method, **params):
        self._asked += 1
        command = {"id": self._asked, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != self._asked:
            self._events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        pipe = self._process.stdout.fileno()
        while b"\0" not in self._received:
            assert select.select([pipe], [], [], _SECONDS)[0], "Chromium does not answer"
            chunk = os.read(pipe, 1 << 20)
            assert chunk, "Chromium has ended"
            self._received += chunk
        message, _, self._received = self._received.partition(b"\0")
        return json.loads(message)
