"""The README's example, with the real judges."""

import json
import re
import shlex

import pytest

from tests.support.machine import ROOT, flopsmith, sandbox_kind


@pytest.mark.slow
def test_the_readmes_model_gets_a_module(tmp_path):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    words = shlex.split(re.search(r"^flopsmith (accelerate .*) --out", readme, re.M)[1])
    place = ["--out", tmp_path / "tiny", "--target", "gfx942", "--sandbox", sandbox_kind()]
    done = flopsmith(*words, *place, "--json", cwd=ROOT)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert [(region["name"], region["kept"]) for region in result["regions"]] == [("Block", True)]
    verdict = result["verdict"]
    assert verdict["correct"]
    assert verdict["calls"]["Block"]["winner"] == 3 * verdict["accuracy"]["steps"]
    assert result["speed"]["speedup"] > 1
    assert f"runs/tiny/{result['module']}" in readme
    assert "def apply(model)" in (tmp_path / "tiny" / result["module"]).read_text()
