"""Imports the module that applies winners to a model."""

from types import ModuleType

from flopsmith.worker.modules import import_file
from flopsmith.worker.runner.kernel import KernelFile


def load_module(source: str) -> ModuleType:
    return import_file(KernelFile(source).path)
