"""Linux 5.13 to 6.1, whose Landlock is of version 1 or 2. This kernel is made to behave so."""

import shutil
import subprocess
import sys

import pytest

from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.prompts.render import quoted_file
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.worker.isolation import landlock
from tests.sandbox.old_landlock import COMPILES_IN_A_SUBPROCESS, cap_landlock
from tests.sandbox.reach import what_a_runner_reaches
from tests.sandbox.strings import Failed, Puppet
from tests.support.machine import CASES, ROOT, has_gpu
from tests.translator.builder import lack

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not landlock.abi(), reason="needs Landlock")]


@pytest.fixture
def version_1(monkeypatch):
    cap_landlock(monkeypatch, 1)
    return choose_sandbox("local")


@pytest.fixture
def runner(version_1):
    with Puppet(version_1) as puppet:
        yield puppet.spawn()


def test_the_kernel_refuses_what_python_then_does_by_a_copy(runner):
    runner("os.makedirs('a/inner')\nos.mkdir('b')\nPath('a/inner/f').write_text('1')")
    with pytest.raises(Failed, match="Invalid cross-device link"):
        runner("import posix\nposix.rename('a/inner/f', 'b/f')")
    runner("os.link('a/inner/f', 'b/linked')\nos.chmod('a/inner/f', 0o750)")
    with pytest.raises(Failed, match="FileExistsError"):
        runner("os.link('a/inner/f', 'b/linked')")
    runner("os.symlink('f', 'a/inner/link')\nos.rename('a/inner', b'b/moved')")
    runner("Path('a/new').write_text('2')\nPath('a/new').replace('b/linked').name")
    runner(
        "os.rename('moved/link', 'link', src_dir_fd=os.open('b', 0), dst_dir_fd=os.open('a', 0))"
    )
    left = runner("sorted(str(path) for path in Path().glob('[ab]/**/*'))")
    assert left == ["a/link", "b/linked", "b/moved", "b/moved/f"]
    assert runner("[Path(name).read_text() for name in ('b/linked', 'b/moved/f')]") == ["2", "1"]
    assert runner("[os.readlink('a/link'), os.stat('b/moved/f').st_mode & 0o777]") == ["f", 0o750]


def test_a_python_that_a_runner_starts_compiles_too(runner):
    assert runner(COMPILES_IN_A_SUBPROCESS) == "compiled"


@pytest.mark.parametrize("version", [1, 2])
def test_a_kernel_is_compiled_and_judged(monkeypatch, version):
    cap_landlock(monkeypatch, version)
    task = read_task(CASES / "relu")
    with SandboxedJudge.alone(task, choose_sandbox("local")) as judge:
        verdict = judge.check(f"{task.start}\n# Not the start.\n")
    assert (verdict.correct, verdict.failure) == (True, None)
    assert verdict.speed.speedup == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("version", [1, 2])
def test_runners_stay_apart_but_for_what_is_listed(sealed, monkeypatch, folder, version):
    cap_landlock(monkeypatch, version)
    sandbox = choose_sandbox("local")
    assert what_a_runner_reaches(sandbox, folder) == {"referee signal", "empty referee files"}
    assert ["empty" in gap or "signal" in gap for gap in sandbox.isolation.gaps] == [True, True]


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_native_code_compiles(version_1, target):
    if reason := "the card would run it" if has_gpu() else lack(target):
        pytest.skip(reason)
    task = read_task(ROOT / "prompts/translator/squared_difference")
    with SandboxedJudge.alone(task, version_1, target) as judge:
        verdict = judge.check(quoted_file("translator/squared_difference/translation.py"))
    assert (verdict.correct, verdict.failure) == (None, None)


def test_ninja_builds_an_extension_with_nvcc_and_links_it(runner):
    if reason := lack("sm_90", on_gpu=True):
        pytest.skip(reason)
    rules = (
        "rule nvcc\n  command = $nvcc -Xcompiler -fPIC -MD -MF $out.d -c $in -o $out\n"
        "  depfile = $out.d\n  deps = gcc\nrule link\n  command = c++ -shared $in -o $out\n"
        "build objects/k.o: nvcc k.cu\nbuild out/k.so: link objects/k.o\n"
    )
    runner(
        "import subprocess\nfrom flopsmith.worker.native.compilers import cuda_homes, search_path\n"
        "nvcc = next(home / 'bin/nvcc' for home in cuda_homes() if (home / 'bin/nvcc').exists())\n"
        f"Path('build.ninja').write_text(f'nvcc = {{nvcc}}\\n' + {rules!r})\n"
        "Path('k.cu').write_text('__global__ void k(float* x) { *x = 1; }')\n"
        "subprocess.check_call('ninja && ninja -t recompact', shell=True, "
        "env=os.environ | {'PATH': search_path()})"
    )
    assert runner("Path('out/k.so').exists()")


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_inductor_compiles(runner):
    code = "import torch\ntorch.compile(lambda x: x.relu() + 1)(torch.ones(4)).tolist()"
    assert runner(code, seconds=240) == [2] * 4


def test_the_environments_own_sitecustomize_still_runs(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    (site,) = tmp_path.glob("lib/*/site-packages")
    (site / "sitecustomize.py").write_text("import os\nos.theirs = True")
    with Puppet(choose_sandbox("local", tmp_path)) as puppet:
        assert puppet("[os.theirs, hasattr(os.rename, '__wrapped__')]") == [True, True]
