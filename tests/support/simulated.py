"""A sandbox whose workers have a simulated GPU, so that the judge's GPU path runs anywhere."""

from dataclasses import replace
from pathlib import Path

from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.sandbox.interface import Place

WORKERS = Path(__file__).parent / "workers"


class SimulatedGpu:
    """Needs WORKERS in PYTHONPATH."""

    def __init__(self, folder, seats=1):
        self.seats = seats
        self.folder, self._sandbox = folder, choose_sandbox("process")
        self.isolation, self.started = self._sandbox.isolation, 0

    def start(self, module, place=None):
        self.started += 1
        variables = {"SIMULATED_GPU": str(self.folder), "CUDA_VISIBLE_DEVICES": ""}
        return self._sandbox.start("simulated_gpu", replace(place or Place(), variables=variables))

    def places(self, cards):
        return [Place(seat=seat) for seat in range(self.seats)]

    def avoid(self, worker):
        return False
