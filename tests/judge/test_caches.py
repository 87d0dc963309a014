"""What one runner's compiler cache passes on to the next."""

from dataclasses import replace
from pathlib import Path

import pytest
import triton
from triton.runtime.cache import FileCacheManager

from flopsmith.worker.referee.runners import Kernel, RunnerSetup
from flopsmith.worker.triton_api.startup import use_cache

SETUP = RunnerSetup(spawner=None, lease=None, device="cpu", card={}, tf32=False)


def cache_of(kernel):
    use_cache(kernel.folder)
    return FileCacheManager("key")


@pytest.fixture
def seed(tmp_path, monkeypatch):
    (tmp_path / "tâches").mkdir()
    monkeypatch.chdir(tmp_path / "tâches")
    for module in (triton.runtime.cache, triton.runtime.autotuner):
        monkeypatch.setattr(module, "triton_key", None)  # So that it is put back.
    with triton.knobs.cache.scope():
        cache = cache_of(kernel := Kernel(SETUP, "one kernel", 1))
        cache.put(b"host code", "launcher.so")
        cache.put("the config that was fastest at some shape", "kernel.autotune.json")
        cache.put_group("kernel.json", {"kernel.cubin": cache.put(b"device code", "kernel.cubin")})
        kernel.save_cache()
        yield kernel


def test_the_same_program_inherits_copies_of_its_kernels_but_no_autotuned_choice(seed):
    seed.discard()
    heir = Kernel(SETUP, seed.source, 1)
    group = cache_of(heir).get_group("kernel.json")
    assert Path(group["kernel.cubin"]).read_bytes() == b"device code"
    assert not cache_of(heir).has_file("kernel.autotune.json")


@pytest.mark.parametrize(("source", "tf32"), [("another kernel", False), ("one kernel", True)])
def test_any_other_inherits_only_the_launchers(seed, source, tf32):
    heir = Kernel(replace(SETUP, tf32=tf32), source, 1, seed)
    assert [file.name for file in heir.folder.glob("*/*/*")] == ["launcher.so"]


def test_a_link_in_a_cache_is_not_followed(seed, tmp_path):
    (tmp_path / "secret").write_text("only the referee may read this")
    (Path(cache_of(seed).cache_dir) / "linked.cubin").symlink_to(tmp_path / "secret")
    seed.save_cache()
    assert not cache_of(Kernel(SETUP, seed.source, 1, seed)).has_file("linked.cubin")
