import importlib
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from flopsmith.worker.model.region_call import record
from flopsmith.worker.model.region_task import write
from flopsmith.worker.modules import write_files

_TASK_MODULES = ("zoo", "region_original", "region_objects", "region_support")


@pytest.fixture
def zoo(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "apps")
    torch.manual_seed(0)
    with torch.no_grad():
        yield importlib.import_module("zoo")
    del sys.modules["zoo"]


@pytest.fixture
def region_of(zoo, tmp_path):
    """From calls, as (target, args, kwargs), to the written task and binding."""

    def region_of(*calls):
        written = write([record(*call) for call in calls], zoo)
        write_files(tmp_path, written.files)
        # The task must get by with its own copy of the app's file.
        held, path = sys.modules.pop("zoo"), list(sys.path)
        sys.path.insert(0, str(tmp_path / "project"))
        try:
            task = SimpleNamespace(**runpy.run_path(str(tmp_path / "task.py")))
            task.reference(*task.make_inputs(**task.CHECK[0]))
            copy = sys.modules["zoo"]
        finally:
            sys.path[:] = path
            for name in _TASK_MODULES:
                sys.modules.pop(name, None)
            sys.modules["zoo"] = held
        binding = {}
        exec(written.files["binding.py"], binding)
        return Bound(written, task, SimpleNamespace(**binding), copy, tmp_path)

    return region_of


class Bound:
    def __init__(self, written, task, binding, app, folder):
        self.served, self.files, self.folder = written.served, written.files, folder
        self.task, self.binding, self.app = task, binding, app
        self.uses = 0

    def __call__(self, target, *args, **kwargs):
        if isinstance(target, torch.nn.Module):
            return self.binding.call(self._run, type(target).forward, target, *args, **kwargs)
        return self.binding.call(self._run, target, *args, **kwargs)

    def takes(self, target, *args, **kwargs):
        """Whether the guard admits the call. It runs nothing."""
        return self.binding._gather(target, *args, **kwargs) is not None

    def _run(self, *tensors):
        self.uses += 1
        return self.task.reference(*tensors)
