"""`local` and `process`: workers on this machine, and how many it has room for.

`local` takes the strongest mix of namespaces and Landlock that works, which it finds by trying.
"""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from flopsmith.files import cache_folder
from flopsmith.protocol.codec import encode
from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.protocol.sandbox import Isolation, LaunchPlan, Namespaces, Probe
from flopsmith.sandbox import environment
from flopsmith.sandbox.connection import start_subprocess_worker
from flopsmith.sandbox.interface import Cards, Place, Sandbox, Worker, WorkerLost, ask_inventory
from flopsmith.worker.isolation import confinement, landlock, limits, linux

_MOST_WITHOUT_GPU = 8
_MEMORY_WITHOUT_GPU = 2 * limits.GB
# With a GPU a worker compiles for many shapes at once, and each of its runners loads the driver.
_MEMORY_WITH_GPU = 8 * limits.GB

_PROCESS = Isolation(
    "process", "no isolation", ("Kernels can reach your files, your processes and the network.",)
)
_NOTHING_WORKS = Isolation(
    "local",
    "no isolation",
    gaps=(
        "Neither namespaces nor Landlock work here, so kernels can reach your files and the "
        "network. Your own kernels and the tuner still run; model-written code needs "
        "--sandbox docker, or --sandbox process to accept the risk.",
    ),
    admits_model_code=False,
)


def local_sandbox(python: Path | None) -> Sandbox:
    interpreter, abi = environment.find_interpreter(python), landlock.abi()
    for namespaces in reversed(Namespaces):
        if namespaces or abi:
            sandbox = HostSandbox(_describe(namespaces, abi), interpreter, namespaces, bool(abi))
            with suppress(WorkerLost):
                ask_inventory(sandbox, Probe())
                return sandbox
    return HostSandbox(_NOTHING_WORKS, interpreter, confines_runners=not abi)


def process_sandbox(python: Path | None) -> Sandbox:
    return HostSandbox(_PROCESS, environment.find_interpreter(python), confines_runners=False)


class OnThisMachine:
    """The methods of a `Sandbox` that has no other machine."""

    def places(self, cards: Cards | None) -> list[Place]:
        return share_out(cards, len(os.sched_getaffinity(0)), limits.machine_memory())

    def avoid(self, worker: Worker) -> bool:
        return False


@dataclass(frozen=True)
class HostSandbox(OnThisMachine):
    """Starts each worker through `worker/isolation/launcher.py`, with the given mechanisms."""

    isolation: Isolation
    python: Path
    namespaces: Namespaces = Namespaces.NONE
    landlock: bool = False
    confines_runners: bool = True

    def start(self, module: str, place: Place | None = None) -> Worker:
        tree = None
        try:
            tree = Path(tempfile.mkdtemp(prefix="flopsmith-")).resolve()
            return self._launch(module, tree, place or Place())
        except OSError as error:
            if tree:
                linux.remove_tree(tree)
            raise EnvironmentFault(
                f"A worker could not be started: {error}. "
                "Check that TMPDIR has free space and the machine has free memory."
            ) from error

    def _launch(self, module: str, tree: Path, place: Place) -> Worker:
        (tree / "scratch").mkdir()
        (tree / "root").mkdir()
        for name, content in environment.worker_files().items():
            file = tree / "code" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        checkout = environment.checkout()
        plan = LaunchPlan(
            module=module,
            tree=str(tree),
            bytecode=str(cache_folder().absolute() / "bytecode"),
            namespaces=self.namespaces,
            landlock=self.landlock,
            hidden=[str(checkout)] if checkout else [],
            personal=[str(Path.cwd()), str(Path.home() / ".local"), str(tree.parent)],
            readable=place.readable,
        )
        variables = environment.worker_environment(str(tree / "scratch"), place)
        variables |= environment.python_environment(self.python, tree / "code")
        if not self.confines_runners:
            variables[confinement.UNCONFINED_VARIABLE] = "1"
        launcher = [str(self.python), "-m", "flopsmith.worker.isolation.launcher"]
        # The launcher removes the tree itself, unless something has killed it.
        return start_subprocess_worker(
            [*launcher, json.dumps(encode(plan))], tree, variables, partial(linux.remove_tree, tree)
        )


def share_out(cards: Cards | None, cores: int, memory: int) -> list[Place]:
    """The places on a machine of this size. Every card gets a worker before any gets a second."""
    if cards is None:
        count = min(cores, memory // _MEMORY_WITHOUT_GPU, _MOST_WITHOUT_GPU)
        return [Place(seat=seat) for seat in range(max(count, 1))]
    places = [
        Place(card, seat, _showing_only(card, cards.are_amd))
        for seat in range(cards.workers_each)
        for card in cards.numbers
    ]
    count = min(max(len(cards.numbers), cores // cards.cores_each), memory // _MEMORY_WITH_GPU)
    return places[: max(count, 1)]


def _showing_only(card: int, is_amd: bool) -> dict[str, str]:
    """The variables that hide all GPUs but `card`, which counts within the user's own choice."""
    # HIP's list counts within ROCR_VISIBLE_DEVICES, which so stays as it is.
    names = ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"] if is_amd else ["CUDA_VISIBLE_DEVICES"]
    chosen = next(filter(None, map(os.environ.get, names)), None)
    return dict.fromkeys(names, chosen.split(",")[card].strip() if chosen else str(card))


def gaps_between_runners(abi: int) -> Iterator[str]:
    """What a runner can do to the rest of its sandbox, under this version of Landlock."""
    if not abi:
        yield "A kernel can change the files of the judge and of other kernels, and signal them."
        return
    if abi < landlock.TRUNCATION_ABI:
        yield "A kernel can empty the files of the judge and of other kernels."
    if abi < landlock.SCOPE_ABI:
        yield "A kernel can send signals to the judge and to other kernels."


def _describe(namespaces: Namespaces, abi: int) -> Isolation:
    means = ["Landlock"] if abi else []
    if namespaces:
        means.insert(0, "namespaces" if namespaces >= Namespaces.FILES else "a network namespace")
    gaps = (*_gaps(namespaces, abi), *gaps_between_runners(abi))
    return Isolation("local", " + ".join(means), gaps)


def _gaps(namespaces: Namespaces, abi: int) -> Iterator[str]:
    if not namespaces:
        if abi < landlock.TCP_ABI:
            yield "The network stays open."
        elif abi < landlock.UDP_ABI:
            yield "TCP is blocked, but UDP and other network protocols stay open."
        else:
            yield "TCP and UDP are blocked, but other network protocols stay open."
    if namespaces < Namespaces.FILES:
        yield from _file_gaps(abi)
    if namespaces < Namespaces.PROCESSES:
        can_signal = " and sent signals" if abi < landlock.SCOPE_ABI else ""
        yield f"Your other processes can be listed{can_signal}."


def _file_gaps(abi: int) -> Iterator[str]:
    if not abi:
        yield "Your files can be read and changed, and local services reached through sockets."
        return
    yield "Your files cannot be read, but their sizes can, and their permissions can be changed."
    if abi < landlock.TRUNCATION_ABI:
        yield "Your files can be emptied."
    if abi < landlock.UNIX_SOCKET_ABI:
        yield "Local services, such as a container engine, can be reached through their sockets."
    if linux.has_gpu_device() and confinement.can_change_kernel_settings():
        yield "Kernel settings under /proc can be changed, because flopsmith runs as root."
