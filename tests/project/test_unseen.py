"""The scripts for unseen files, from the draw to the table."""

import argparse
from contextlib import closing

import pytest

from benchmarks import unseen, unseen_table
from benchmarks.unseen import Draw, Drawn, Entry
from benchmarks.unseen_table import Row
from flopsmith.graph.judges import Judges
from flopsmith.judge.pool import Pool
from tests.formats.test_originals import answer, problem
from tests.support.simulated import WORKERS, SimulatedGpu


def test_a_failure_counts_as_no_gain_and_a_loss_to_pytorch_as_a_loss():
    speedups = {"triton": [0.5, None, 3], "level1": [0.5, None, 16]}
    files, rows = [], {}
    for group, found in speedups.items():
        for number, speedup in enumerate(found):
            files.append(drawn := Drawn(group=group, file=f"{number}.py"))
            rows[drawn.name] = Row(name=drawn.name, key="", speedup=speedup)
    del rows["triton_1"]
    text = unseen_table.table(Draw(seed=1, files=files), rows, ["triton_1"])
    assert "over their start: median 1.00x" in text
    assert "geomean 2.00x, median 1.00x" in text
    assert "not measured yet" in text


@pytest.mark.slow
def test_replies_reach_the_gpu_judged_or_not(tmp_path, monkeypatch, capsys):
    for name in ("level1", "runs", "prompts", "replies", "kernels"):
        (tmp_path / name).mkdir()
    (tmp_path / "level1/a.py").write_text(problem("2 * x"))
    (tmp_path / "level1/b.py").write_text(problem("missing(x)"))
    with closing(Judges()) as judges:
        given = {"model": "manual", "rounds": 3, "tune": False}
        unseen.draw(tmp_path, {"level1": tmp_path / "level1"}, 1, given, judges)
        for number, result in enumerate(("double(0 * x)", "double(x)", "double(-x)"), start=1):
            assert (tmp_path / f"prompts/level1_a-{number}.md").exists()
            reply = f"```python\n{answer(result)}```\n"
            (tmp_path / f"replies/level1_a-{number}.md").write_text(reply)
            unseen.answer(tmp_path, "", {} if number < 3 else None, judges)
    assert "level1_a-1: refused" in capsys.readouterr().out
    draw = Draw.model_validate_json((tmp_path / "draw.json").read_text())
    assert {one.file: bool(one.error) for one in draw.files} == {"a.py": False, "b.py": True}
    entries = {
        "level1_a": Entry.model_validate_json((tmp_path / "kernels/level1_a.json").read_text())
    }
    assert list(entries["level1_a"].kernels) == [2, 3]

    monkeypatch.setenv("PYTHONPATH", str(WORKERS))
    for name in ("FLOPSMITH_LOCK_DIR", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    flags = argparse.Namespace(rows=tmp_path / "rows.jsonl", jobs=2, timeout=60)
    vars(flags).update(tune=False, full=False, target=None, python=None)
    with Pool(SimulatedGpu(tmp_path)) as pool:
        monkeypatch.setattr(Judges, "pool", lambda *_: pool)
        unseen_table.measure_all(entries, Judges(), flags)
    row = unseen_table.stored_rows(entries, flags)["level1_a"]
    assert (row.round, row.verdict.speed.compiled_with) == (2, "default")
    assert row.rival_us == min(row.verdict.speed.torch_us, row.verdict.speed.compiled_us)
    del entries["level1_a"].kernels[3]
    assert not unseen_table.stored_rows(entries, flags)
