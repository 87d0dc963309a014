"""Enters `torch.compile` in a race."""

from dataclasses import replace

from flopsmith.worker.referee.baseline import Baseline
from flopsmith.worker.referee.entrant import Entrant
from flopsmith.worker.referee.remote import Stage
from flopsmith.worker.refusal import Refused
from flopsmith.worker.runner.peer import peer_source

_COMPILES = 2
"""Its own search varies, so it gets the better of several."""
_SECONDS_A_COMPILE = 300


def compile_peers(stage: Stage, baseline: Baseline, files: dict[str, str]) -> dict[str, Entrant]:
    """Each has its own cache. They tune themselves, and so need the card alone. May raise."""
    trusted, peers = replace(stage, sealed=False, files={}), {}
    try:
        for number in range(_COMPILES):
            peer = Entrant(trusted, peer_source(files), _SECONDS_A_COMPILE, baseline.start.folder)
            peers[f"compiled {number}"] = peer
            for case in baseline.benches:
                trial = baseline.trial(case)
                peer.remote.stage(case.key, trial.arguments)
                peer.remote.ask("take_inputs", key=case.key, mutated=trial.expected.mutated)
                peer.remote.ask("lap", recipe=[])
    except Refused:
        for peer in peers.values():
            peer.discard()
        raise
    return peers
