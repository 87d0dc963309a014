from pathlib import Path

import pytest

from flopsmith.sandbox.choose import choose_sandbox
from tests.sandbox.strings import Failed, Puppet, daemon, eventually, processes_with

pytestmark = pytest.mark.slow

HOLD = "\nimport time\ntime.sleep(40)"


@pytest.fixture
def small(local, monkeypatch):
    monkeypatch.setenv("FLOPSMITH_MEMORY_MB", "100")
    with Puppet(local) as puppet:
        yield puppet


def states(marker):
    return {Path(f"/proc/{p}/stat").read_text().split(") ")[1][0] for p in processes_with(marker)}


def test_a_runner_holds_only_its_own_descriptors_and_folder(puppet):
    puppet.spawn()
    runner = puppet.spawn("mine")
    held = runner("[n for n in range(3, 256) if os.path.exists(f'/proc/self/fd/{n}')]")
    assert held == runner("sorted([channel.fileno(), arena])")
    places = runner("import tempfile\n[os.getcwd(), str(Path.home()), tempfile.gettempdir()]")
    assert set(places) == {puppet("os.path.abspath('mine')")}


def test_a_runner_is_the_first_choice_of_the_oom_killer(sealed):
    with Puppet(sealed) as puppet:
        assert puppet.spawn()("int(Path('/proc/self/oom_score_adj').read_text())") == 1000


def test_a_runner_inherits_nothing_that_the_referee_learned(puppet):
    puppet("os.secret = 1\nNone")
    assert not puppet.spawn()("hasattr(os, 'secret')")


def test_the_arena_is_shared_and_can_only_grow(puppet):
    runner = puppet.spawn()
    puppet(f"os.pwrite({runner.name}.arena_fd, b'ab', 0)")
    runner("os.pwrite(arena, b'c', 2)")
    assert puppet(f"os.pread({runner.name}.arena_fd, 9, 0).decode()") == "abc"
    assert not runner.can("os.ftruncate(arena, 1)")
    add_seals, seal_grow = 1033, 4
    assert not runner.can(f"import fcntl\nfcntl.fcntl(arena, {add_seals}, {seal_grow})")


def test_a_runner_starts_in_a_python_that_lacks_memory_files_as_condas_does(puppet):
    puppet(
        "import fcntl\n"
        "for module in (os, fcntl):\n"
        "    for name in dir(module):\n"
        "        if name.lower().startswith(('memfd', 'mfd')) or 'SEAL' in name:\n"
        "            delattr(module, name)\n"
        "None"
    )
    assert puppet.spawn()("os.pwrite(arena, b'ab', 0)") == 2


def test_runners_spawned_from_many_threads_each_get_their_own_channel(puppet):
    answers = puppet(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "def echo(number):\n"
        "    child = spawner.spawn(Path('shared'))\n"
        "    child.channel.send({'code': str(number)})\n"
        "    return child.channel.receive(50)['value'], child.stop()\n"
        "[value for value, _ in ThreadPoolExecutor(8).map(echo, range(16))]"
    )
    assert answers == list(range(16))


def test_the_end_of_a_long_output_is_kept_even_after_stop(puppet):
    runner = puppet.spawn()
    runner("print('x' * 2**20)\nos.write(2, b'last \\xff')")
    runner.child("stop()")
    output = runner.child("output()")
    assert output.endswith("x\nlast \ufffd")
    assert len(output) == 8192


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import ctypes\nctypes.string_at(8)", "crashed with SIGSEGV"),
        ("os._exit(0)", "exited with status 0"),
        ("import sys\nsys.exit(3)", "exited with status 3"),
        ("if os.fork(): os._exit(5)" + HOLD, "exited with status 5"),
        ("print('x' * 9 * 2**20)" + HOLD, "printed more than 8 MB"),
        ("x = b'x' * 200 * 2**20" + HOLD, "used more than 100 MB of memory"),
        ("os.fork(); os.fork(); x = b'x' * 40 * 2**20" + HOLD, "used more than 100 MB of memory"),
        (
            "import mmap\nm = mmap.mmap(-1, 2**27)\nfor _ in range(128): m.write(bytes(2**20))"
            + HOLD,
            "used more than 100 MB of memory",
        ),
        ("os.posix_fallocate(arena, 0, 200 * 2**20)" + HOLD, "used more than 100 MB of memory"),
        (
            "import subprocess\nx = [subprocess.Popen(['sleep', '40']) for _ in range(70)]" + HOLD,
            "started more than 64 processes",
        ),
        (
            "Path('f').write_bytes(bytes(2**24))\nfor n in range(130): os.link('f', str(n))" + HOLD,
            "wrote more than 2 GB of files",
        ),
    ],
)
def test_a_death_is_explained_and_costs_one_runner(small, code, cause):
    runner = small.spawn()
    with pytest.raises(Failed, match="ChannelClosed"):
        runner(code)
    assert runner.child("cause_of_death()") == cause
    assert small.spawn()("1 + 1") == 2


def test_memory_shared_by_forks_and_a_mapped_arena_count_once(small):
    runner = small.spawn()
    runner(
        "import mmap, time\nos.ftruncate(arena, 40 * 2**20)\nm = mmap.mmap(arena, 0)\n"
        "for _ in range(40): m.write(bytes(2**20))\nx = b'x' * 30 * 2**20\n"
        "for _ in range(4): os.fork() or time.sleep(40)\ntime.sleep(0.6)"
    )
    assert runner("len(x)") == 30 * 2**20


def test_freeze_thaw_and_stop_reach_an_orphan_in_its_own_session(puppet, marker):
    runner = puppet.spawn()
    runner(daemon(marker))
    assert eventually(lambda: len(processes_with(marker)) == 1 and states(marker) == {"S"})
    runner.child("freeze()")
    assert eventually(lambda: states(marker) == {"T"})
    runner.child("channel.send({'code': '1'})")
    with pytest.raises(Failed, match="TimeoutError"):
        runner.child("channel.receive(0.1)")
    runner.child("thaw()")
    assert runner.child("channel.receive(50)") == {"value": 1}
    assert eventually(lambda: states(marker) == {"S"})
    runner.child("freeze()")
    runner.child("stop()")
    assert not processes_with(marker)
    runner.child("stop()")


def test_a_pause_lets_a_compile_go_on_until_it_wants_the_gpu(puppet):
    runner = puppet.spawn()
    runner("from flopsmith.worker.isolation import pausing\npausing.set_compiling(True)")

    def stalls(code):
        runner.child(f"channel.send({{'code': {code!r}}})")
        with pytest.raises(Failed, match="TimeoutError"):
            runner.child("channel.receive(0.1)")
        runner.child("thaw()")
        return "value" in runner.child("channel.receive(50)")

    runner.child("pause()")
    assert runner("1 + 1") == 2
    runner.child("freeze()")
    assert stalls("1")
    runner.child("pause()")
    assert stalls("pausing.set_compiling(False)")
    runner.child("pause()")
    assert stalls("1")


@pytest.mark.parametrize("signal", ["SIGKILL", "SIGSTOP"])
def test_losing_the_supervisor_does_not_set_a_runner_free(marker, signal):
    with Puppet(choose_sandbox("process")) as puppet:
        bystander, runner = puppet.spawn(), puppet.spawn()
        runner(daemon(marker))
        with pytest.raises(Failed, match="ChannelClosed"):
            runner(f"import signal\nos.kill(os.getppid(), signal.{signal})" + HOLD)
        assert "watched over it" in runner.child("cause_of_death()")
        assert eventually(lambda: not processes_with(marker))
        assert bystander("1") == 1


def test_a_freeze_reaches_a_process_that_was_started_since_the_last(puppet, marker):
    runner = puppet.spawn()
    start = f"subprocess.Popen([{marker!r}, '99'], executable='sleep', start_new_session=True).pid"
    for count in (1, 2, 3):
        runner(f"import subprocess\n{start}")
        runner.child("freeze()")
        assert eventually(lambda: states(marker) == {"T"})
        assert len(processes_with(marker)) == count
        runner.child("thaw()")


def test_a_runner_that_is_awake_only_for_moments_is_still_measured(small):
    runner = small.spawn()
    with pytest.raises(Failed, match="ChannelClosed"):  # noqa: PT012
        for _ in range(100):
            runner(
                "import time\nx = [*globals().get('x', []), b'x' * 3 * 2**20]\ntime.sleep(0.005)"
            )
            runner.child("freeze()")
            runner.child("thaw()")
    assert runner.child("cause_of_death()") == "used more than 100 MB of memory"
