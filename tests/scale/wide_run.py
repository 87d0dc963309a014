"""Judges three kernels side by side, and prints its turns on the card and its speeds as JSON."""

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

turns = []


class NotedLock(GpuLock):
    turn = None

    def change(self, card, mode):
        asked = time.monotonic()
        super().change(card, mode)
        if mode != "none":
            self.turn = {"card": card, "mode": mode, "asked": asked, "from": time.monotonic()}

    def release(self):
        if self.turn:
            turns.append(self.turn | {"to": time.monotonic()})
        self.turn = None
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
    print(json.dumps({"turns": turns, "verdicts": [each.model_dump() for each in verdicts]}))
