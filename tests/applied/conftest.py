import sys

import pytest

from flopsmith.export.outcome import INTERPRETER, VerifiedMachine
from tests.applied import toy_regions


@pytest.fixture(scope="package")
def winners(tmp_path_factory):
    yield {
        name: winner
        for trains in (False, True)
        for name, winner in toy_regions.winners(tmp_path_factory.mktemp("app"), trains).items()
    }
    del sys.modules["toy_app"]


@pytest.fixture(scope="package")
def machine():
    import torch
    import triton

    return VerifiedMachine.of(INTERPRETER, torch.__version__, triton.__version__, "run")
