"""The README's example, with the real judges."""

import json
import re
import shlex

import pytest

from tests.support.machine import ROOT, flopsmith, sandbox_kind

README = (ROOT / "README.md").read_text(encoding="utf-8")


def accelerated(out, *flags):
    words = shlex.split(re.search(r"^flopsmith (accelerate .*) --out", README, re.M)[1])
    done = flopsmith(*words, *flags, "--out", out, "--sandbox", sandbox_kind(), "--json", cwd=ROOT)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert [(region["name"], region["kept"]) for region in result["regions"]] == [("Block", True)]
    return result


@pytest.mark.gpu
@pytest.mark.slow
def test_on_a_gpu_the_regions_are_timed_again_with_the_winner_in(tmp_path):
    result = accelerated(tmp_path / "tiny", "--setting", "compiled", "--no-tune")
    block = next(times for times in result["times"] if times["name"] == "Block")
    assert block["after_basis"] == "measured", result["notes"]
    assert 0 < block["after_us"] < block["before_us"]


@pytest.mark.slow
def test_the_readmes_model_gets_a_module(tmp_path):
    result = accelerated(tmp_path / "tiny", "--target", "gfx942")
    verdict = result["verdict"]
    assert verdict["correct"]
    assert verdict["calls"]["Block"]["winner"] == 3 * verdict["accuracy"]["steps"]
    assert result["speed"]["speedup"] > 1
    assert f"runs/tiny/{result['module']}" in README
    assert "def apply(model)" in (tmp_path / "tiny" / result["module"]).read_text()
