import json
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from flopsmith.protocol.errors import UsageError
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.sandbox.environment import settings
from flopsmith.worker.isolation import confinement, landlock, linux
from tests.sandbox.reach import what_a_runner_reaches
from tests.sandbox.strings import CHECKOUT, WORKERS, Failed, Puppet

EACH_OTHER = {"rival files", "referee files", "empty referee files", "referee signal"}
FILES = {"read", "write", "stat", "checkout", "unix", "worker code"}
NETWORK = {"tcp", "udp"}


def hobbled(folder, *handicaps):
    command = [sys.executable, "-m", "tests.sandbox.hobbled", folder, *handicaps]
    found = json.loads(subprocess.check_output(command, cwd=CHECKOUT))
    return found | {"reached": set(found["reached"]), "gaps": " ".join(found["gaps"])}


@pytest.mark.slow
def test_local_lets_a_runner_reach_nothing(sealed, folder):
    assert what_a_runner_reaches(sealed, folder) == set()


@pytest.mark.slow
def test_process_lets_a_runner_reach_everything_and_says_so(folder):
    sandbox = choose_sandbox("process")
    assert what_a_runner_reaches(sandbox, folder) >= EACH_OTHER | FILES | NETWORK
    assert sandbox.isolation.gaps
    assert sandbox.isolation.admits_model_code


@pytest.mark.slow
@pytest.mark.usefixtures("sealed")
class TestPoorerMachines:
    def test_a_user_who_is_not_root_loses_nothing(self, folder):
        found = hobbled(folder, "not-root")
        assert (found["reached"], found["gaps"]) == (set(), "")

    def test_a_masked_proc_costs_only_the_process_namespace(self, folder):
        found = hobbled(folder, "masked-proc")
        assert (found["reached"], found["gaps"]) == (set(), "Your other processes can be listed.")

    @pytest.mark.parametrize(
        ("handicap", "means"),
        [("unshare", "Landlock"), ("mount", "a network namespace + Landlock")],
    )
    def test_without_a_new_root_all_that_is_reached_is_listed(self, folder, handicap, means):
        found = hobbled(folder, handicap)
        words = {"stat": "sizes", "udp": "UDP and other", "unix": "their sockets"}
        assert found["means"] == means
        assert found["reached"] == {name for name in words if words[name] in found["gaps"]}
        assert found["admits_model_code"]

    def test_without_landlock_the_user_is_safe_but_runners_are_not_apart(self, folder):
        found = hobbled(folder, "landlock")
        assert (found["means"], found["reached"]) == ("namespaces", EACH_OTHER)
        assert "files of the judge" in found["gaps"]
        assert found["admits_model_code"]

    def test_with_neither_only_the_users_own_code_is_admitted(self, folder):
        found = hobbled(folder, "landlock", "unshare")
        assert found["reached"] == EACH_OTHER | FILES | NETWORK
        assert "--sandbox process" in found["gaps"]
        assert not found["admits_model_code"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["local", "process"])
def test_only_listed_variables_reach_the_worker(kind, monkeypatch):
    for name in ("OPENAI_API_KEY", "HF_TOKEN", "CUDA_SECRET", "TRITON_INTERPRET"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "3")
    monkeypatch.setenv("ROCPROFILER_QUEUE_INTERPOSITION", "0")
    with Puppet(choose_sandbox(kind)) as puppet:
        environment = puppet.spawn()("dict(os.environ)")
    assert "private" not in environment.values()
    assert environment["HIP_VISIBLE_DEVICES"] == "3"
    assert environment["ROCPROFILER_QUEUE_INTERPOSITION"] == "0"


def test_rocms_switches_pass_but_no_secret_path_or_debugging_aid(monkeypatch):
    switches = """ROCPROFILER_QUEUE_INTERPOSITION GPU_FORCE_BLIT_COPY_SIZE GPU_MAX_HW_QUEUES
        DEBUG_HIP_DYNAMIC_QUEUES AMDGCN_USE_BUFFER_OPS TORCH_BLAS_PREFER_HIPBLASLT HSA_XNACK
        TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL HSA_NO_SCRATCH_RECLAIM HSA_ENABLE_SDMA
        HIP_FORCE_DEV_KERNARG TRITON_HIP_USE_ASYNC_COPY MIOPEN_FIND_MODE AMD_DIRECT_DISPATCH"""
    passed = dict.fromkeys(switches.split(), "1") | {"HSA_OVERRIDE_GFX_VERSION": "11.0.0"}
    others = """HIP_API_KEY HSA_TOKEN GPU_CLOUD_ID AMD_ACCOUNT HIP_LAUNCH_BLOCKING ROCBLAS_LAYER
        MIOPEN_ENABLE_LOGGING AMDGCN_ENABLE_DUMP"""
    dropped = dict.fromkeys(others.split(), "1") | {"MIOPEN_USER_DB_PATH": "/home/me/db"}
    monkeypatch.setattr("os.environ", passed | dropped)
    assert settings() == passed


@pytest.mark.slow
def test_the_worker_gets_a_copy_of_its_own_folder_alone(puppet):
    package = Path(puppet("import flopsmith\nflopsmith.__path__[0]"))
    assert not package.is_relative_to(CHECKOUT)
    with pytest.raises(Failed, match="ModuleNotFoundError"):
        puppet("import flopsmith.judge\nNone")


@pytest.mark.slow
def test_root_keeps_no_capability_and_cannot_change_the_kernel(sealed):
    with Puppet(sealed) as puppet:
        status = puppet.spawn()("import subprocess\nsubprocess.getoutput('cat /proc/self/status')")
        assert "CapPrm:\t0000000000000000" in status
        assert puppet("bool(os.statvfs('/proc/sys').f_flag & os.ST_RDONLY)")


@pytest.mark.slow
def test_a_runner_can_name_its_threads_where_a_gpu_needs_that(puppet):
    if not (linux.has_gpu_device() and landlock.abi()):
        pytest.skip("needs a GPU and Landlock")
    assert puppet.spawn().can("Path(f'/proc/self/task/{os.getpid()}/comm').write_text('cuda')")


@pytest.mark.slow
def test_a_runner_can_build_and_load_native_code(puppet):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    answer = puppet.spawn()(
        "import ctypes, subprocess\n"
        "Path('a.c').write_text('#include <stdlib.h>\\nint f(void) { return abs(-42); }')\n"
        "subprocess.run('cc -shared -fPIC a.c -o a.so'.split(), check=True)\n"
        "ctypes.CDLL('./a.so').f()"
    )
    assert answer == 42


def test_a_shown_folder_is_shown_without_the_checkout_inside_it(tmp_path, monkeypatch):
    for name in ("toolkit/bin", "toolkit/src/checkout", "toolkit/src/other", "home/bin"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path / 'home'}::.:/")
    paths = confinement.readable_paths([tmp_path / "toolkit/src/checkout"], [tmp_path / "home"])
    related = [p for p in paths if p.is_relative_to(tmp_path) or tmp_path.is_relative_to(p)]
    assert related == [tmp_path / "toolkit/bin"]


@pytest.mark.slow
def test_another_python_brings_its_packages_but_not_its_editable_projects(sealed, tmp_path):
    (tmp_path / "real place").mkdir()
    (tmp_path / "link").symlink_to("real place")
    project = tmp_path / "link"
    venv.create(project / ".venv", symlinks=True)
    (site,) = project.glob(".venv/lib/*/site-packages")
    (site / "theirs.py").write_text("VALUE = 7")
    (site / "editable.pth").write_text(str(project))
    (project / "private.py").touch()
    with Puppet(choose_sandbox("local", project / ".venv/bin/python")) as puppet:
        runner = puppet.spawn()
        assert runner("import theirs\ntheirs.VALUE") == 7
        assert not runner.can(f"Path({str(project / 'private.py')!r}).read_text()")


@pytest.mark.parametrize("python", ["/no/such/python", WORKERS, WORKERS / "puppet.py", "/bin/true"])
def test_a_bad_python_is_a_usage_error(python):
    with pytest.raises(UsageError, match="Give --python the interpreter"):
        choose_sandbox("local", Path(python))


@pytest.mark.parametrize("setting", ["2GB", "0", "-1"])
def test_a_bad_memory_limit_is_a_usage_error(setting, monkeypatch):
    monkeypatch.setenv("FLOPSMITH_MEMORY_MB", setting)
    with pytest.raises(UsageError, match="whole number of megabytes"):
        choose_sandbox("local")
