import os
import signal
from pathlib import Path

import pytest

from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.sandbox.interface import WorkerLost
from tests.sandbox.strings import Puppet, daemon, eventually, processes_with

pytestmark = pytest.mark.slow


def test_printing_and_reading_stdin_leave_the_channel_alone(puppet):
    assert puppet("import sys\nprint('x' * 2**20)\nsys.stdin.read()") == ""
    assert puppet(f"len({'y' * 2**21!r})") == 2**21


@pytest.mark.parametrize("kind", ["local", "process"])
def test_stop_leaves_no_process_and_no_file(kind, marker, tmp_path):
    (tmp_path / "kept").touch()
    puppet = Puppet(choose_sandbox(kind))
    puppet(daemon(marker))
    puppet(f"os.makedirs('a/b')\nos.symlink({str(tmp_path)!r}, 'a/out')\nos.chmod('a', 0)")
    tree = Path(puppet("os.getcwd()")).parent
    puppet.worker.stop()
    puppet.worker.stop()
    assert not processes_with(marker)
    assert not tree.exists()
    assert (tmp_path / "kept").exists()
    with pytest.raises(WorkerLost):
        puppet("1")


def test_a_crash_is_reported_with_the_last_output(puppet):
    with pytest.raises(WorkerLost, match=r"ended by SIGABRT\.\nlast words$"):
        puppet("print('last words')\nos.abort()")


def test_a_worker_that_is_too_slow_is_stopped(puppet):
    scratch = Path(puppet("os.getcwd()"))
    with pytest.raises(WorkerLost, match=r"no answer in 0\.1 s"):
        puppet.worker.ask({"code": "import time\ntime.sleep(50)"}, 0.1)
    assert not scratch.exists()


@pytest.mark.parametrize("kind", ["local", "process"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_nothing_outlives_the_orchestrator(start_busy_orchestrator, marker, kind, number):
    orchestrator, scratch = start_busy_orchestrator(kind)
    os.killpg(orchestrator.pid, number)
    assert orchestrator.wait() == -number
    assert eventually(lambda: not processes_with(marker) and not scratch.parent.exists())


def test_the_worker_is_out_of_the_terminals_reach():
    with Puppet(choose_sandbox("process")) as puppet:
        assert puppet("os.getsid(0)") != os.getsid(0)
