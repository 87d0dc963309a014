"""A judge for the tuner's tests, whose times come from a formula.

It runs a file's host code against a stand-in for Triton that only records launches.
"""

import builtins
import inspect
import random
import sys
from types import SimpleNamespace

from flopsmith.judge.verdict import Verdict
from flopsmith.profiler.cards import card_for_target
from flopsmith.protocol.failures import Failure
from flopsmith.protocol.launches import DryRun, Launch
from flopsmith.protocol.referee import QuickTime

OPTIONS = {
    "nvidia": {"num_warps": 4, "num_stages": 3},
    "amd": {
        "num_warps": 4,
        "num_stages": 2,
        "waves_per_eu": 0,
        "matrix_instr_nonkdim": 0,
        "kpack": 1,
    },
}


class SurfaceJudge:
    """`cost` maps a list of launches to a time, or to the reason for having none."""

    def __init__(self, cost, *inputs, target="sm_90", gpu=False, seed=0, correct=None):
        self.setup = SimpleNamespace(card=card_for_target(target), has_gpu=gpu)
        self.parallelism = 14 if gpu else 2
        self.batches, self.checked = [], []
        self._cost, self._inputs, self._random = cost, inputs, random.Random(seed)
        self._correct = correct or (lambda launches: True)

    def dry_run(self, source):
        return DryRun(launches=self.launches(source))

    def dry_run_variants(self, sources, at=None):
        return [self.dry_run(source) for source in sources]

    def time_quickly(self, sources, at=None):
        self.batches.append(list(sources))
        drift = self._noise(0.05)
        costs = [self._cost(self.launches(source)) for source in sources]
        return [
            QuickTime(dropped=cost)
            if isinstance(cost, str)
            else QuickTime(time_us=cost * drift * self._noise(0.015))
            for cost in costs
        ]

    def check(self, source, best=None):
        self.checked.append(source)
        if self._correct(self.launches(source)):
            return Verdict(correct=True)
        return Verdict.refusal(Failure.of("mismatch", "wrong output\nat length"))

    def launches(self, source):
        launches = []
        triton = _recording_triton(OPTIONS[self.setup.card.vendor], launches)

        def import_module(name, *args):
            return triton if name.startswith("triton") else builtins.__import__(name, *args)

        module = {"__builtins__": vars(builtins) | {"__import__": import_module}, "__name__": "k"}
        exec(source, module)
        module["run"](*self._inputs)
        return launches

    def _noise(self, spread):
        return 1 + self._random.uniform(-spread, spread) if self.setup.has_gpu else 1


def settings(launch):
    return launch.constants | launch.options


class _Constexpr(int):
    value = property(int)


def _recording_triton(defaults, launches):
    class Kernel:
        def __init__(self, function):
            self.function, self.config, self.heuristics = function, None, {}

        def __getitem__(self, grid):
            return lambda *args, **named: self.launch(grid, args, named)

        def launch(self, grid, args, named):
            signature = inspect.signature(self.function)
            named = dict(**named, **(self.config.values if self.config else {}))
            for name, rule in self.heuristics.items():
                named[name] = rule(dict(zip(signature.parameters, args, strict=False)) | named)
            options = {name: named.pop(name, default) for name, default in defaults.items()}
            bound = signature.bind(*args, **named)
            bound.apply_defaults()
            grid = grid(bound.arguments) if callable(grid) else grid
            constants = {
                name: value
                for name, value in bound.arguments.items()
                if signature.parameters[name].annotation is _Constexpr
            }
            launches.append(
                Launch(
                    name=self.function.__name__,
                    line=sys._getframe(2).f_lineno,
                    grid=(*grid, 1, 1)[:3],
                    constants=constants,
                    options=options,
                    registers=32,
                    spills=0,
                    shared_bytes=0,
                    has_dot="dot" in self.function.__code__.co_names,
                    stored_bytes=0,
                )
            )

    def decorator(**attributes):
        return lambda kernel: vars(kernel).update(attributes) or kernel

    def config(values, pre_hook=None, **options):
        return SimpleNamespace(values=values | options, kwargs=values)

    return SimpleNamespace(
        jit=Kernel,
        Config=config,
        autotune=lambda configs, **_: decorator(config=configs[0], best_config=configs[0]),
        heuristics=lambda values: decorator(heuristics=values),
        cdiv=lambda length, size: -(-length // size),
        next_power_of_2=lambda n: 1 << (n - 1).bit_length(),
        language=SimpleNamespace(constexpr=_Constexpr),
    )
