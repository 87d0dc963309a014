"""Against a real engine: `export DOCKER_HOST=$(.ci/engine start)`."""

import fcntl
import io
import json
import os
import signal
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import docker
import pytest

from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.sandbox import docker as docker_sandbox
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.sandbox.docker import LABEL, engine_version
from flopsmith.sandbox.interface import Place, WorkerLost
from tests.sandbox.old_landlock import COMPILES_IN_A_SUBPROCESS, cap_landlock
from tests.sandbox.reach import what_a_runner_reaches
from tests.sandbox.strings import CHECKOUT, WORKERS, Failed, Puppet, eventually, processes_with

BORROWED = ["/usr", "/etc/alternatives", sys.base_prefix, sys.prefix, str(WORKERS)]


def empty_root():
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name in ("bin", "lib", "lib64"):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, f"usr/{name}"
            tar.addfile(link)
    return archive.getvalue()


@pytest.fixture
def engine(monkeypatch, marker):
    """A client, and a stand-in base image that borrows this machine's Python and torch."""
    if not os.environ.get("DOCKER_HOST") or not engine_version():
        pytest.skip("needs DOCKER_HOST to name an engine; see .ci/engine")
    client = docker.from_env()
    base = f"flopsmith-stand-in:{marker}"
    settings = [f"ENV PATH={sys.prefix}/bin:/usr/bin", f"ENV PYTHONPATH={WORKERS}"]
    client.api.import_image_from_data(
        empty_root(), base, changes=[*settings, f"LABEL test={marker}"]
    )
    monkeypatch.setenv("FLOPSMITH_BASE_IMAGE", base)
    monkeypatch.setenv("FLOPSMITH_SANDBOX_PATHS", ":".join({*filter(os.path.exists, BORROWED)}))
    client.workers = lambda: client.api.containers(
        all=True, filters={"label": [LABEL, f"test={marker}"]}
    )
    yield client
    assert not client.workers()
    for image in client.api.images(filters={"label": f"test={marker}"}):
        for tag in image["RepoTags"] or ():
            client.images.remove(tag)
    client.close()


@pytest.mark.slow
def test_a_runner_in_a_container_reaches_nothing_outside(engine, folder):
    sandbox = choose_sandbox("docker")
    reached = what_a_runner_reaches(sandbox, folder)
    assert reached <= {"rival files", "referee files", "empty referee files", "referee signal"}
    assert bool(sandbox.isolation.gaps) == ("rival files" in reached)


@pytest.mark.slow
def test_a_container_gets_its_card_and_waits_for_its_lease(engine, folder, monkeypatch):
    monkeypatch.setenv("FLOPSMITH_LOCK_DIR", str(folder))
    worker = choose_sandbox("docker").start("puppet", Place(3, 0, {"CUDA_VISIBLE_DEVICES": "3"}))
    code = (
        "import __main__\nfrom flopsmith.worker.referee.lease import GpuLease\n"
        "lease = GpuLease(__main__.channel)\nlease.use(os.environ['CUDA_VISIBLE_DEVICES'], print)\n"
        "held = lease.held('alone')\nheld.__enter__()"
    )
    try:
        with (folder / "flopsmith-gpu-3.lock").open("w") as lock, ThreadPoolExecutor() as threads:
            fcntl.flock(lock, fcntl.LOCK_EX)
            asking = threads.submit(worker.ask, {"code": code}, 60)
            has_asked = eventually((folder / "flopsmith-gpu-3.next").exists)
            had_to_wait = not wait([asking], 0.2).done
            fcntl.flock(lock, fcntl.LOCK_UN)
            assert (has_asked, had_to_wait, asking.result()) == (True, True, {"value": None})
    finally:
        worker.stop()


@pytest.mark.slow
def test_the_container_is_locked_down_and_limited(engine, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "private")
    monkeypatch.setenv("FLOPSMITH_MEMORY_MB", "100")
    with Puppet(choose_sandbox("docker")) as puppet:
        assert puppet("os.getuid()") != 0
        assert puppet("bool(os.statvfs('/').f_flag & os.ST_RDONLY)")
        assert "private" not in puppet("list(os.environ.values())")
        assert puppet(f"print('noise')\n{'y' * 2**21!r}") == "y" * 2**21
        (container,) = engine.workers()
        settings = engine.api.inspect_container(container)["HostConfig"]
        assert settings["NetworkMode"] == "none"
        assert settings["Memory"] > 0
        assert settings["PidsLimit"] > 0
        runner = puppet.spawn()
        with pytest.raises(Failed):
            runner("import time\nx = b'x' * 200 * 2**20\ntime.sleep(40)")
        assert runner.child("cause_of_death()") == "used more than 100 MB of memory"


@pytest.mark.slow
def test_no_container_is_left_after_a_timeout_or_a_crash(engine):
    sandbox = choose_sandbox("docker")
    with pytest.raises(WorkerLost, match="no answer"):
        sandbox.start("puppet").ask({"code": "import time\ntime.sleep(50)"}, 0.5)
    with pytest.raises(WorkerLost, match="last words"):
        Puppet(sandbox)("print('last words')\nos.abort()")
    assert not engine.workers()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_no_container_outlives_the_orchestrator(engine, start_busy_orchestrator, marker, number):
    orchestrator, _ = start_busy_orchestrator("docker")
    assert engine.workers()
    os.killpg(orchestrator.pid, number)
    assert orchestrator.wait() == -number
    assert eventually(lambda: not engine.workers() and not processes_with(f": {marker}"))


@pytest.mark.slow
def test_amd_devices_are_passed_in_with_their_group(engine, monkeypatch, tmp_path):
    (tmp_path / "dri").mkdir()
    for name in ("kfd", "dri/renderD128"):
        (tmp_path / name).symlink_to("/dev/null")
    monkeypatch.setattr(docker_sandbox, "DEVICE_FOLDER", tmp_path)
    with Puppet(choose_sandbox("docker")) as puppet:
        runner = puppet.spawn()
        assert runner.can(
            "[open(f'/dev/{n}', 'r+b', 0).close() for n in ('kfd', 'dri/renderD128')]"
        )
        assert Path("/dev/null").stat().st_gid in runner("os.getgroups()")
        assert runner.can("Path(f'/proc/self/task/{os.getpid()}/comm').write_text('driver')")


@pytest.mark.parametrize(
    ("nodes", "simds", "option"),
    [
        (["kfd"], [0, 4], "devices"),
        (["nvidiactl"], [], "device_requests"),
        (["kfd", "nvidiactl"], [0, 4], "device_requests"),
        (["kfd", "nvidiactl"], [0, 4, 1216], "devices"),
    ],
    ids=["integrated", "nvidia", "integrated and nvidia", "instinct and nvidia"],
)
def test_a_card_goes_before_integrated_graphics(monkeypatch, tmp_path, nodes, simds, option):
    for name in nodes:
        (tmp_path / name).touch()
    for number, count in enumerate(simds):
        (tmp_path / str(number)).mkdir()
        (tmp_path / f"{number}/properties").write_text(f"cpu_cores_count 0\nsimd_count {count}\n")
    monkeypatch.setattr(docker_sandbox, "DEVICE_FOLDER", tmp_path)
    monkeypatch.setattr(docker_sandbox, "TOPOLOGY_FOLDER", tmp_path)
    assert option in docker_sandbox.gpu_options()


@pytest.mark.slow
def test_a_ready_image_is_used_as_it_is(engine, monkeypatch):
    monkeypatch.setenv("FLOPSMITH_IMAGE", os.environ["FLOPSMITH_BASE_IMAGE"])
    with Puppet(choose_sandbox("docker")) as puppet:
        assert puppet("os.getuid()") != 0
        assert engine.workers()[0]["ImageID"] == engine.images.get(os.environ["FLOPSMITH_IMAGE"]).id
    monkeypatch.setenv("FLOPSMITH_IMAGE", "flopsmith-absent")
    with pytest.raises(EnvironmentFault, match="Pull or build it"):
        choose_sandbox("docker")


@pytest.mark.slow
def test_an_image_without_python_is_a_fault_with_a_remedy(engine, monkeypatch):
    monkeypatch.delenv("FLOPSMITH_SANDBOX_PATHS")
    with pytest.raises(EnvironmentFault, match="needs python3"):
        choose_sandbox("docker")


@pytest.mark.slow
@pytest.mark.usefixtures("engine")
def test_a_verdict_comes_back_through_a_container():
    flags = ["--task", "tests/cases/relu", "--sandbox", "docker", "--json"]
    command = ["-m", "flopsmith", "check", *flags]
    verdict = json.loads(subprocess.check_output([sys.executable, *command], cwd=CHECKOUT))
    assert verdict["correct"] is True


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_a_container_compiles_under_an_old_landlock(engine, monkeypatch, version):
    cap_landlock(monkeypatch, version)
    sandbox = choose_sandbox("docker")
    if "Landlock" not in sandbox.isolation.means:
        pytest.skip("needs an engine that allows Landlock")
    with Puppet(sandbox) as puppet:
        runner = puppet.spawn()
        assert runner.can("import posix\nos.makedirs('a/b')\nposix.rename('a/b', 'b')") == (
            version > 1
        )
        assert runner(COMPILES_IN_A_SUBPROCESS) == "compiled"


def test_no_engine_is_a_fault_with_a_remedy(monkeypatch, folder):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/absent.sock")
    with pytest.raises(EnvironmentFault, match=r"No Docker engine answers.*--sandbox local"):
        choose_sandbox("docker")


def test_another_python_does_not_go_with_docker():
    with pytest.raises(UsageError, match="FLOPSMITH_BASE_IMAGE"):
        choose_sandbox("docker", Path(sys.executable))
