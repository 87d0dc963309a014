"""The meter and the list of descendants, on this process."""

import os
import subprocess

import pytest

from flopsmith.worker.isolation import limits, linux
from flopsmith.worker.isolation.limits import GB, MB, Meter

OURSELVES = [os.getpid()]


def test_a_runner_within_its_limits_passes(tmp_path):
    assert Meter(tmp_path, 1024 * GB).breach(OURSELVES) is None


def test_memory_is_measured(tmp_path):
    assert Meter(tmp_path, MB).breach(OURSELVES) == "used more than 1 MB of memory"


@pytest.mark.parametrize(
    ("limit", "named"),
    [
        ("MAX_PROCESSES", "processes"),
        ("MAX_THREADS", "threads"),
        ("MAX_FILES", "0 files"),
        ("MAX_FILE_BYTES", "GB of files"),
    ],
)
def test_each_limit_is_named(tmp_path, monkeypatch, limit, named):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/file").write_bytes(bytes(8192))
    monkeypatch.setattr(limits, limit, 0)
    assert Meter(tmp_path, 1024 * GB).breach(OURSELVES).endswith(named)


@pytest.mark.parametrize("says_newest", [True, False])
def test_a_new_descendant_is_found_without_listing_proc_each_time(monkeypatch, says_newest):
    descendants = linux.Descendants()
    if not says_newest:
        monkeypatch.setattr(linux, "_newest_pid", lambda: 0)
    before = descendants.recent_pids()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert descendants.recent_pids() - before == {child.pid}
        if says_newest:
            monkeypatch.setattr(linux, "_newest_pid", lambda: descendants._newest)
            monkeypatch.setattr(descendants, "pids", None)
        assert child.pid in descendants.recent_pids()
