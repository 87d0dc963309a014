"""Lives through the life of a small Ray cluster, and prints what it saw as JSON.

`test_ray.py` runs it where loopback is the only network.
"""

import fcntl
import json
import os
import socket
import struct
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.sandbox.choose import choose_sandbox
from tests.sandbox.strings import PUPPET_ENVIRONMENT, Puppet, eventually
from tests.support.machine import CASES

KERNELS = ["accept/noisy_stdout.py", "reject/few_wrong.py", "reject/writes_past_end.py"]
RELU = read_task(CASES / "relu")
KEY = "sk-for-the-orchestrator-alone"
_SET_FLAGS, _UP = 0x8914, 1


def switch_on_loopback():
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def fault_of(action):
    try:
        action()
    except EnvironmentFault as fault:
        return f"{type(fault).__name__}: {fault}"
    return None


class Nodes:
    """Each has a TMPDIR of its own, which shows where a worker is, and no usable flopsmith."""

    def __init__(self, folder):
        from ray.cluster_utils import Cluster

        self._folder, self._cluster, self._nodes = folder, Cluster(), {}
        self.gate = folder / "decoy/gate"
        (folder / "decoy/flopsmith").mkdir(parents=True)
        (folder / "decoy/flopsmith/__init__.py").write_text("raise ImportError('not shipped')")
        self.add("head", num_cpus=0, include_dashboard=False, temp_dir=str(folder / "ray"))
        self.address = self._cluster.address

    def add(self, name, **options):
        (self._folder / name).mkdir()
        before = dict(os.environ)
        os.environ.pop("OPENAI_API_KEY", None)
        os.environ.update(PUPPET_ENVIRONMENT, TMPDIR=str(self._folder / name))
        for variable in PUPPET_ENVIRONMENT:
            os.environ[variable] += f":{self._folder / 'decoy'}"
        self._nodes[name] = self._cluster.add_node(
            node_ip_address="127.0.0.1", object_store_memory=80 * 2**20, **options
        )
        os.environ.clear()
        os.environ.update(before)

    def kill(self, name):
        self._cluster.remove_node(self._nodes.pop(name), allow_graceful=False)

    def holding(self, text):
        """The live nodes where a runner has loaded a kernel with `text` in it."""
        found = set()
        for name in self._nodes:
            with suppress(OSError):
                for file in (self._folder / name).glob("flopsmith-*/scratch/runner-*/kernel_*.py"):
                    if text in file.read_text():
                        found.add(name)
        return sorted(found)

    def leftovers(self):
        return [str(tree) for name in self._nodes for tree in (self._folder / name).glob("flops*")]


def gist(verdict):
    failure, speed = verdict.failure, verdict.speed
    return [verdict.correct, failure and failure.kind, speed and round(speed.speedup, 6)]


def verdicts(judge):
    return [gist(judge.check((CASES / "relu" / name).read_text())) for name in KERNELS]


def held_up(name, gate):
    """A correct kernel whose verdict goes on until the file `gate` exists."""
    waiting = f"while not os.path.exists({str(gate)!r}):\n    time.sleep(0.1)"
    return f"{RELU.start}\nimport os, time\n{waiting}  # {name}\n"


def holders_of_the_key():
    commands = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if KEY.encode() in (process / "environ").read_bytes():
                commands.append((process / "cmdline").read_text())
    return commands


def judge_on_two_nodes(nodes, seen):
    sandbox = choose_sandbox("ray")
    seen["isolation"] = [str(sandbox.isolation), sandbox.isolation.gaps]
    with SandboxedJudge.alone(RELU, sandbox, "gfx942") as judge, ThreadPoolExecutor() as threads:
        seen["ray"] = verdicts(judge)
        seen["nodes at width 1"] = nodes.holding("relu")
        doomed = threads.submit(judge.check, held_up("the first", nodes.gate))
        [victim] = eventually(lambda: nodes.holding("the first"))
        other = threads.submit(judge.check, held_up("the second", nodes.gate))
        others = eventually(lambda: nodes.holding("the second"))
        seen["nodes at width 2"] = sorted({victim, *others})
        seen["holders of the key"] = holders_of_the_key()
        seen["was under way"] = not doomed.done()
        nodes.kill(victim)
        nodes.gate.touch()
        seen["after the loss"] = [doomed.result().correct, other.result().correct]
    seen["leftovers"] = nodes.leftovers()


def share_out_gpus(nodes, seen):
    """Ray takes a node's word for its GPUs. Meanwhile the caller uses Ray itself."""
    import ray

    os.environ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
    nodes.add("cards", num_cpus=0, num_gpus=2)
    ray.init(os.environ.pop("RAY_ADDRESS"), namespace="the caller's", log_to_driver=False)
    sandbox = choose_sandbox("ray")
    seen["places"] = len(sandbox.places(None))
    with Puppet(sandbox) as one, Puppet(sandbox) as two:
        shown = "[os.environ[f'{api}_VISIBLE_DEVICES'] for api in ('CUDA', 'HIP')]"
        seen["cards"] = sorted(worker(shown) for worker in (one, two))
        seen["sees the checkout"] = one(f"os.access({__file__!r}, os.R_OK)")
        seen["namespace"] = ray.get_runtime_context().namespace
        ray.shutdown()
        nodes.kill("cards")
        seen["lost node"] = fault_of(lambda: one("__import__('time').sleep(50)"))


def main(folder):
    switch_on_loopback()
    seen = {"refusals": []}
    for address in ("auto", "127.0.0.1:9", "local"):
        os.environ["RAY_ADDRESS"] = address
        seen["refusals"].append(fault_of(lambda: choose_sandbox("ray")))
    del os.environ["RAY_ADDRESS"]
    (folder / "ray").mkdir()
    (stale := folder / "ray/ray_current_cluster").write_text("127.0.0.1:9")
    seen["refusals"].append(fault_of(lambda: choose_sandbox("ray")))
    stale.unlink()
    seen["imported ray"] = "ray" in sys.modules
    local = choose_sandbox("local")
    seen["local isolation"] = [local.isolation.means, local.isolation.gaps]
    with SandboxedJudge.alone(RELU, local, "gfx942") as judge:
        seen["local"] = verdicts(judge)
    nodes = Nodes(folder)
    nodes.add("one", num_cpus=1)
    nodes.add("two", num_cpus=1)
    os.environ.update(RAY_ADDRESS=nodes.address, OPENAI_API_KEY=KEY)
    venv.create(folder / "bare", symlinks=True)
    seen["bare python"] = fault_of(lambda: choose_sandbox("ray", folder / "bare/bin/python"))
    judge_on_two_nodes(nodes, seen)
    with os.fdopen(os.dup(1), "w") as stdout:
        os.dup2(2, 1)  # From here on this process has a Ray session of its own, which prints.
        share_out_gpus(nodes, seen)
        json.dump(seen, stdout)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    os._exit(0)  # The cluster ends with its process namespace.
