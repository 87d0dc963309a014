"""An installation without bytecode, whose `torch` is a few small files."""

import fcntl
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.worker.isolation import bytecode
from tests.sandbox.strings import CHECKOUT, Puppet

# Runs the statements, and is the list of the files that Python compiled for them.
COMPILED_BY = (
    "import sys\nseen = []\n"
    "sys.addaudithook(lambda event, args: event == 'compile' and seen.append(str(args[1])))\n"
    "{}\n[name for name in seen if name.endswith('.py')]"
)


@pytest.fixture
def torch(tmp_path, monkeypatch):
    venv.create(tmp_path / "venv", symlinks=True)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "torch/_inductor").mkdir(parents=True)
    for name in ("__init__.py", "nn.py", "_inductor/compile_fx.py"):
        (site / "torch" / name).write_text("VALUE = 1\n")
    (site / "torch/for_python_2.py").write_text("print 1\n")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return site / "torch"


@pytest.fixture
def in_this_process(torch, monkeypatch):
    monkeypatch.setattr(bytecode, "_last_files", lambda: {torch: torch / "_inductor/compile_fx.py"})
    monkeypatch.setattr(bytecode, "_compile_on_all_cores", bytecode._compile)


@pytest.mark.slow
def test_a_worker_compiles_neither_torch_nor_its_own_code(torch, tmp_path):
    with Puppet(choose_sandbox("local", tmp_path / "venv")) as puppet:
        assert puppet(COMPILED_BY.format("import torch.nn, flopsmith.protocol.referee")) == []
        assert puppet("flopsmith.protocol.referee.Work.__module__") == "flopsmith.protocol.referee"
    assert len(list(torch.rglob("*.pyc"))) == 3


@pytest.mark.slow
@pytest.mark.usefixtures("sealed")
def test_an_installation_that_cannot_be_written_gets_a_cache_that_workers_only_read(
    torch, tmp_path
):
    compiled_by = COMPILED_BY.format("import torch.nn")
    program = f"""
from pathlib import Path
from flopsmith.sandbox.choose import choose_sandbox
from tests.sandbox.strings import Puppet
with Puppet(choose_sandbox("local", Path({str(tmp_path / "venv")!r}))) as puppet:
    runner = puppet.spawn()
    assert runner({compiled_by!r}) == []
    file = runner("os.environ['FLOPSMITH_BYTECODE'] + torch.nn.__cached__")
    assert runner.can(f"open({{file!r}}).close()")
    for attempt in ("open(%r, 'a')", "open(%r + 'x', 'w')", "os.unlink(%r)"):
        assert not runner.can(attempt % file)
        assert not puppet.can(attempt % file)
"""
    read_only = 'mount --bind -o ro "$0" "$0" && exec "$@"'
    python = [sys.executable, "-c", program]
    subprocess.run(
        ["unshare", "-Urm", "sh", "-c", read_only, torch, *python], cwd=CHECKOUT, check=True
    )
    assert not list(torch.rglob("*.pyc"))
    assert len(list((tmp_path / "cache").rglob("torch/**/*.pyc"))) == 3


@pytest.mark.usefixtures("in_this_process")
def test_it_is_done_once_under_a_lock_and_again_after_an_upgrade(torch, tmp_path, monkeypatch):
    cache, compiled, real = tmp_path / "bytecode", [], bytecode.py_compile.compile

    def noting(source, *args, **kwargs):
        compiled.append(Path(source).name)
        return real(source, *args, **kwargs)

    monkeypatch.setattr(bytecode.py_compile, "compile", noting)
    cache.mkdir(0o700)
    with ThreadPoolExecutor() as threads, (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        starts = [threads.submit(bytecode.ensure_bytecode, cache) for _ in range(3)]
        assert not wait(starts, 0.05).done
    assert compiled == ["__init__.py", "for_python_2.py", "nn.py", "compile_fx.py"]
    (torch / "_inductor/compile_fx.py").write_text("VALUE = 22\n")
    bytecode.ensure_bytecode(cache)
    assert compiled[4:] == ["for_python_2.py", "compile_fx.py"]


def test_a_cache_that_others_could_write_is_not_used(tmp_path):
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    (tmp_path / "private").mkdir(0o700)
    (tmp_path / "link").symlink_to("private")
    candidates = [tmp_path / name for name in ("open", "link", "new")]
    assert bytecode._private_folder(candidates) == tmp_path / "new"
