"""The user's own modules that are built from objects, take them, or keep state."""

import subprocess
import sys
from collections import namedtuple
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from flopsmith.export.bundle import Judged
from flopsmith.formats.registry import read_task
from flopsmith.graph import exporting
from flopsmith.graph.judges import Judges
from flopsmith.judge.client import SandboxedJudge
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.worker.capture.recorder import Recorder
from flopsmith.worker.runtime.call_objects import OWN_FILE, STATE
from flopsmith.worker.runtime.calls import Caller, flatten
from flopsmith.worker.tensors import structure
from tests.export.finished_runs import finished_run, python
from tests.support.machine import ROOT, sandbox_kind

OWN = ROOT / "tests" / "formats" / "objects"
Pair = namedtuple("Pair", "left right")


class Head(nn.Module):
    def __init__(self, embedding, config):
        super().__init__()
        self.out = nn.Linear(config.width, 9, bias=False)
        self.out.weight, self.embedding = embedding.weight, embedding
        self.history, self.gain = [], 1.0
        self.register_buffer("past", torch.zeros(0, config.width))

    def forward(self, ids, pair, act):
        self.past = torch.cat([self.past, self.embedding(ids)])
        self.history.append(pair.left * self.gain)
        return SimpleNamespace(logits=act(self.out(self.past)) + pair.right, pair=pair)


def recorded(monkeypatch, use):
    """The last call of `Head` that `use` makes, as a task would describe it."""
    recorder, calls = Recorder(False, 60, True, Path()), []
    recorder.places = {__name__: OWN_FILE}

    def add(site, name, call, before, seen):
        given = {k: v for k, v in call.items() if k != "init"}
        earlier = torch.utils._pytree.tree_map(lambda v: before.get(id(v), v), given)
        calls.append((flatten({"function": name, "init": call["init"], **earlier}), seen.result))

    monkeypatch.setattr(recorder.log, "add", add)
    with monkeypatch.context() as changes, torch.no_grad():
        for method in ("__init__", "forward"):
            changes.setattr(Head, method, getattr(Head, method))
        recorder.wrappers(sys.modules[__name__], "Head")
        use(Head(nn.Embedding(9, 4), SimpleNamespace(width=4)))
    return calls, recorder.log


def test_a_call_is_made_again_from_its_record_with_the_modules_state(monkeypatch):
    def use(head):
        head.gain = 3.0
        for _ in range(2):
            head(torch.tensor([1, 2]), Pair(torch.ones(2), 0.5), act=torch.tanh)

    (_, (arguments, result)), _ = recorded(monkeypatch, use)
    assert arguments[-1]["weights"] == ["out.weight"]
    caller = Caller(sys.modules[__name__])
    for _ in range(2):  # The first leaves nothing behind.
        again = caller(*arguments)
        assert torch.equal(again["a result"]["object.logits"], result["object.logits"])
        assert structure(again[STATE]) == "{self.history.1: Tensor, self.past: Tensor}"
        assert again[STATE]["self.past"].shape == (4, 4)
        assert again[STATE]["self.history.1"].tolist() == [3, 3]


def test_what_cannot_be_rebuilt_is_named(monkeypatch):
    def use(head):
        head(torch.tensor([1]), Pair(torch.ones(2), 0.5), act=lambda x: x)

    calls, log = recorded(monkeypatch, use)
    assert not calls
    assert "`act` needs" in log.undescribed
    assert "not defined at the top of a file" in log.undescribed


WRONG = {
    "a cache that stops growing": ("cache.length += 1", "cache.length = min(cache.length + 1, 2)"),
    "a copy of the cache": (
        "cache.keys[cache",
        "cache.keys = cache.keys + 0\n        cache.keys[cache",
    ),
    "a buffer left as it was": ("self.total += cache.last", "pass"),
    "a tie that is cut": ("self.head(", "nn.Linear(*self.embed.weight.shape, False).to(x)("),
    "a field of the result": (", self.steps)", ", self.steps - 1)"),
}
USER = """
import types, torch, layers, original
def run(module, act, tied):
    torch.manual_seed(0)
    model = module.Step(types.SimpleNamespace(width=40, act=act, scale=0.25))
    model.head.weight = model.embed.weight if tied else model.head.weight
    cache = module.Cache(torch.zeros(9, 3, 40))
    with torch.no_grad():
        logits = [model(torch.randn(3, 40), cache=cache).logits for _ in range(4)]
    return logits, cache.keys, model.total
launches = []
layers.scaled.add_pre_run_hook(lambda *_, **__: launches.append(1))
for act, tied, wanted in (("relu", True, 4), ("tanh", True, 0), ("relu", False, 0)):
    launches.clear()
    torch.testing.assert_close(run(layers, act, tied), run(original, act, tied))
    assert len(launches) == wanted, (act, tied, launches)
"""


@pytest.mark.slow
def test_an_honest_rewrite_is_patched_in_and_one_with_wrong_state_is_refused(tmp_path, monkeypatch):
    honest, original = ((OWN / name).read_text() for name in ("rewritten.py", "layers.py"))
    for name in ("layers.py", "original.py"):
        (tmp_path / name).write_text(original)
    (tmp_path / "try_it.py").write_text((OWN / "try_it.py").read_text())
    task = read_task(f"{tmp_path}/layers.py:Step", tmp_path / "try_it.py", [{"x_0": 64}])
    with SandboxedJudge.alone(task, choose_sandbox(sandbox_kind())) as judge:
        verdict = judge.check(honest)
        assert verdict.correct, verdict.failure
        for fault, (right, wrong) in WRONG.items():
            assert judge.check(honest.replace(right, wrong)).failure.kind == "mismatch", fault
    monkeypatch.setattr(exporting, "judge_again", lambda *_: Judged(verdict.domain))
    run = finished_run(tmp_path / "run", judge.task, honest)
    with closing(Judges()) as judges:
        export = exporting.export_run(run, None, {"sandbox": sandbox_kind()}, print, judges)
    assert "objects or state" in export.no_module
    subprocess.run(["git", "apply", Path(export.folder, export.patch)], cwd=tmp_path, check=True)
    python("-c", USER, cwd=tmp_path, TRITON_INTERPRET="1")
