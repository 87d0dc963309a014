"""What one runner's compiler cache passes on to the next."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import triton
from triton.runtime.cache import FileCacheManager

from flopsmith.worker.referee.entrant import Entrant
from flopsmith.worker.referee.remote import Stage
from flopsmith.worker.triton_api.caches import use_cache

STAGE = Stage(spawner=None, device="cpu", card={}, tf32=False)


def cache_of(entrant):
    use_cache(entrant.folder)
    return FileCacheManager("key")


@pytest.fixture
def seed(tmp_path, monkeypatch):
    (tmp_path / "tâches").mkdir()
    monkeypatch.chdir(tmp_path / "tâches")
    for module in (triton.runtime.cache, triton.runtime.autotuner):
        monkeypatch.setattr(module, "triton_key", None)  # So that it is put back.
    with triton.knobs.cache.scope():
        cache = cache_of(entrant := Entrant(STAGE, "one kernel", 1, seed=None))
        cache.put(b"host code", "launcher.so")
        cache.put("the config that was fastest at some shape", "kernel.autotune.json")
        cache.put_group("kernel.json", {"kernel.cubin": cache.put(b"device code", "kernel.cubin")})
        yield entrant


def test_the_same_program_inherits_copies_of_its_kernels_but_no_autotuned_choice(seed):
    heir = Entrant(STAGE, seed.source, 1, seed)
    shutil.rmtree(seed.folder)
    group = cache_of(heir).get_group("kernel.json")
    assert Path(group["kernel.cubin"]).read_bytes() == b"device code"
    assert not cache_of(heir).has_file("kernel.autotune.json")


@pytest.mark.parametrize(("source", "tf32"), [("another kernel", False), ("one kernel", True)])
def test_any_other_inherits_only_the_launchers(seed, source, tf32):
    heir = Entrant(replace(STAGE, tf32=tf32), source, 1, seed)
    assert [each.name for each in heir.folder.glob("*/*/*")] == ["launcher.so"]


def test_a_link_in_a_cache_is_not_followed(seed, tmp_path):
    (tmp_path / "secret").write_text("only the referee may read this")
    (Path(cache_of(seed).cache_dir) / "linked.cubin").symlink_to(tmp_path / "secret")
    assert not cache_of(Entrant(STAGE, seed.source, 1, seed)).has_file("linked.cubin")
