"""Enters `torch.compile` in a race."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from flopsmith.worker.process.turn import Turn
from flopsmith.worker.referee.baseline import Baseline
from flopsmith.worker.referee.entrant import Entrant
from flopsmith.worker.referee.remote import Stage
from flopsmith.worker.refusal import Refused
from flopsmith.worker.runner.peer import peer_source

_COMPILES = 2
"""Its own search varies, so it gets the better of several."""
_SECONDS_A_COMPILE = 300
_LEAST_SECONDS_ALONE = 45


def compile_peers(
    stage: Stage, baseline: Baseline, files: dict[str, str], turn: Turn
) -> dict[str, Entrant]:
    """Each has its own cache. May raise `Refused`.

    A compile times its own variants, and so needs the card alone. A rehearsal that is thrown away
    does the slow part first, the imports and Triton's builds, while others may still use the card.
    """
    trusted, source = replace(stage, sealed=False, files={}), peer_source(files)
    peers = [Entrant(trusted, source, _SECONDS_A_COMPILE, baseline.start) for _ in range(_COMPILES)]
    try:
        mutated = {case.key: baseline.trial(case).expected.mutated for case in baseline.benches}
        for peer in peers:
            _stage(peer, baseline)
        began = time.monotonic()
        with ThreadPoolExecutor(_COMPILES) as pool:
            list(pool.map(lambda peer: _compile(peer, mutated), peers))
        # One that hangs holds up every run on the card, so it gets no longer than it can need.
        rehearsal = time.monotonic() - began
        seconds = min(max(2 * rehearsal, _LEAST_SECONDS_ALONE), _SECONDS_A_COMPILE)
        turn.take("alone")
        for peer in peers:
            _compile_again(peer, baseline, mutated, seconds)
    except Refused:
        for peer in peers:
            peer.discard()
        raise
    return {f"compiled {number}": peer for number, peer in enumerate(peers)}


def _stage(peer: Entrant, baseline: Baseline) -> None:
    for case, arguments in baseline.bench_inputs.items():
        peer.prepare().stage(case.key, arguments)


def _compile_again(
    peer: Entrant, baseline: Baseline, mutated: dict[str, list[int]], seconds: float
) -> None:
    """After a time-out, once more in a new runner: a lost peer would flatter the winner."""
    try:
        peer.allow(seconds)
        peer.remote.ask("load", source=peer.source)
        _compile(peer, mutated)
    except Refused as refusal:
        if refusal.kind != "timeout":
            raise
        peer.allow(_SECONDS_A_COMPILE)
        _stage(peer, baseline)
        _compile(peer, mutated)


def _compile(peer: Entrant, mutated: dict[str, list[int]]) -> None:
    """`mutated` has the inputs that the task changes, for each staged shape."""
    for key, indices in mutated.items():
        peer.remote.ask("take_inputs", key=key, mutated=indices)
        peer.remote.ask("lap", recipe=[])
        peer.remote.ask("give_back")
