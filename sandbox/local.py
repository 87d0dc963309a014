"""`local`: the strongest mix of namespaces and Landlock that works here, found by trying."""

from collections.abc import Iterator
from pathlib import Path

from flopsmith.sandbox.host import HostSandbox
from flopsmith.sandbox.interface import Isolation, Sandbox, WorkerLost
from flopsmith.worker.isolation import confinement, landlock, visible
from flopsmith.worker.isolation.plan import Namespaces

# Long enough for the launcher to compile torch's bytecode, which it may do once.
_PROBE_SECONDS = 300.0

RUNNERS_UNCONFINED = (
    "A kernel can change the files of the judge and of other kernels, and signal them."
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


def local_sandbox(python: Path) -> Sandbox:
    abi = landlock.abi()
    for namespaces in reversed(Namespaces):
        if namespaces or abi:
            sandbox = HostSandbox(_describe(namespaces, abi), python, namespaces, bool(abi))
            if _works(sandbox):
                return sandbox
    return HostSandbox(_NOTHING_WORKS, python, confines_runners=not abi)


def _works(sandbox: Sandbox) -> bool:
    worker = sandbox.start("flopsmith.worker.isolation.probe")
    try:
        worker.ask({}, _PROBE_SECONDS)
    except WorkerLost:
        return False
    finally:
        worker.stop()
    return True


def _describe(namespaces: Namespaces, abi: int) -> Isolation:
    means = ["Landlock"] if abi else []
    if namespaces:
        means.insert(0, "namespaces" if namespaces >= Namespaces.FILES else "a network namespace")
    return Isolation("local", " + ".join(means), tuple(_gaps(namespaces, abi)))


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
    if not abi:
        yield RUNNERS_UNCONFINED
    elif abi < landlock.SCOPE_ABI:
        yield "A kernel can send signals to the judge and to other kernels."


def _file_gaps(abi: int) -> Iterator[str]:
    if not abi:
        yield "Your files can be read and changed, and local services reached through sockets."
        return
    yield "Your files cannot be read, but their sizes can, and their permissions can be changed."
    if abi < landlock.TRUNCATION_ABI:
        yield "Your files can be emptied."
    if abi < landlock.UNIX_SOCKET_ABI:
        yield "Local services, such as a container engine, can be reached through their sockets."
    if visible.has_gpu_device() and confinement.can_change_kernel_settings():
        yield "Kernel settings under /proc can be changed, because flopsmith runs as root."
