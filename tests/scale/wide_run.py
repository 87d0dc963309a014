"""Judges three kernels side by side, and prints its leases on the card and its speeds as JSON."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.sandbox import connection
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.sandbox.gpu_lock import GpuLock
from tests.support.machine import CASES

leases = []


class NotedLock(GpuLock):
    lease = None

    def grant(self, request):
        asked = time.monotonic()
        granted = super().grant(request)
        if request.wants in ("shared", "alone"):
            times = {"asked": asked, "from": time.monotonic()}
            self.lease = {"card": request.gpu, "mode": request.wants, **times}
        return granted

    def release(self):
        if self.lease:
            leases.append(self.lease | {"to": time.monotonic()})
        self.lease = None
        super().release()


if __name__ == "__main__":
    connection.GpuLock = NotedLock
    task = read_task(CASES / "relu")
    with (
        SandboxedJudge.alone(task, choose_sandbox("local")) as judge,
        ThreadPoolExecutor(3) as threads,
    ):
        print(judge.setup.card.name, flush=True)
        sys.stdin.readline()
        verdicts = [*threads.map(judge.check, (f"{task.start}\n# {n}" for n in range(6)))]
    print(json.dumps({"leases": leases, "verdicts": [one.model_dump() for one in verdicts]}))
