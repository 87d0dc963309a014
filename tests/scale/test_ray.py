import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec

import pytest

from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.sandbox.choose import choose_sandbox
from tests.support.machine import ROOT

# Left alone, Ray looks for its address on the way to the internet, and for a cloud's metadata.
APART = ["unshare", "-Urnpf", "--mount-proc", "--kill-child"]
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(EnvironmentFault, match=r"flopsmith\[ray\]"):
        choose_sandbox("ray")


@pytest.fixture
def seen():
    if find_spec("ray") is None:
        pytest.skip("needs the ray extra")
    if subprocess.run([*APART, "true"], check=False).returncode:
        pytest.skip("needs namespaces, to keep Ray off the network")
    with tempfile.TemporaryDirectory() as folder:  # Short enough for Ray's sockets.
        story = subprocess.run(
            [*APART, sys.executable, "-m", "tests.scale.ray_story", folder],
            env=os.environ | QUIET | {"RAY_TMPDIR": folder, "HOME": folder},
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=400,
            check=False,
        )
    assert story.returncode == 0, story.stderr
    return json.loads(story.stdout)  # So nothing else was printed there.


@pytest.mark.slow
def test_a_real_cluster_judges_like_local_and_survives_losing_a_node(seen):
    assert all("No Ray cluster answers" in refusal for refusal in seen["refusals"])
    assert "refused" in seen["refusals"][-1]
    assert not seen["imported ray"]
    assert "it lacks torch, triton, numpy" in seen["bare python"]

    means, gaps = seen["local isolation"]
    assert seen["isolation"] == [f"ray (2 nodes; {means})", gaps]
    assert seen["holders of the key"] == []
    assert not seen["sees the checkout"]

    assert seen["ray"] == seen["local"]
    assert [correct for correct, _, _ in seen["ray"]] == [True, False, False]
    assert len(seen["nodes at width 1"]) == 1
    assert seen["nodes at width 2"] == ["one", "two"]

    assert seen["was under way"]
    assert seen["after the loss"] == [True, True]
    assert seen["lost node"].startswith("PlaceLost")
    assert seen["leftovers"] == []

    assert (seen["places"], seen["cards"]) == (2, [["0", "0"], ["1", "1"]])
    assert seen["namespace"] == "the caller's"
