"""The referee's runners for an app: their folders, its weights, and the compile caches."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flopsmith.protocol.model import AppSetup, Setting
from flopsmith.worker.isolation.linux import remove_tree
from flopsmith.worker.isolation.spawner import Spawner
from flopsmith.worker.model.app import VARIABLES
from flopsmith.worker.modules import write_files
from flopsmith.worker.referee.lease import GpuLease
from flopsmith.worker.referee.runners import SAVED_CACHE, Runner, RunnerSetup
from flopsmith.worker.triton_api.startup import copy_cache

FREE_SHARE = 0.9
"""Of the memory of a GPU with no other job: our own idle processes hold the rest."""
_DEPTH = "a/b/app"
"""Leaves room for the links of an app that names `../../weights`."""
_INDUCTOR_CACHE = ".inductor"


class AppHost:
    def __init__(self, setup: AppSetup, spawner: Spawner, lease: GpuLease) -> None:
        self.setup, self.lease = setup, lease
        self._runners = RunnerSetup(
            spawner,
            lease,
            "cuda" if setup.on_gpu else "cpu",
            setup.card,
            tf32=True,  # Triton's own default. `App.load` restores PyTorch's.
            sealed=False,
            timed=False,
        )

    @contextmanager
    def runner(self, setting: Setting, seconds: float, trusted: bool = True) -> Iterator[Runner]:
        """A prepared runner with the app in its folder, and all that `setting` has compiled.

        One that will hold a candidate's code is not `trusted`: it gets a copy of the caches, and
        what it writes is thrown away. Hold the lease, as `shared`, while it lives.
        """
        kept = Path(f"{SAVED_CACHE}{setting.compiler}").resolve()
        top = kept if trusted else Path(tempfile.mkdtemp(prefix="runner-", dir=Path.cwd()))
        try:
            self._furnish(top)
            if not trusted:
                _copy_caches(kept / _DEPTH, top / _DEPTH)
            with Runner(self._runners, top / _DEPTH, seconds) as runner:
                runner.prepare()
                yield runner
        finally:
            if not trusted:
                remove_tree(top)

    def _furnish(self, top: Path) -> None:
        app, folder = self.setup.app, top / _DEPTH
        write_files(folder, app.files | {VARIABLES: json.dumps(app.variables)})
        for place, target in sorted(app.links.items()):
            link = Path(os.path.normpath(folder / place))
            if link.is_relative_to(top):
                _link(link, Path(target))


def _link(link: Path, target: Path) -> None:
    with suppress(OSError):  # It is there already, or a linked folder holds it.
        if link.is_dir() and not link.is_symlink():  # The app's code lies beside its weights.
            for inner in target.iterdir():
                _link(link / inner.name, inner)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)


def _copy_caches(source: Path, destination: Path) -> None:
    copy_cache(source, destination)
    if (source / _INDUCTOR_CACHE).is_dir():
        # Whole graphs name their kernels by paths that the other runner cannot read.
        graphs = shutil.ignore_patterns("fxgraph", "aotautograd")
        folders = source / _INDUCTOR_CACHE, destination / _INDUCTOR_CACHE
        shutil.copytree(*folders, symlinks=True, ignore=graphs)
