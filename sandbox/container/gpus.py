"""What a container needs to reach this machine's GPUs."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from docker.types import DeviceRequest

DEVICE_FOLDER = Path("/dev")
TOPOLOGY_FOLDER = Path("/sys/class/kfd/kfd/topology/nodes")
_MOST_INTEGRATED_SIMDS = 32


def has_amd() -> bool:
    """A Ryzen's integrated graphics bring `kfd` too, and must not displace an NVIDIA card."""
    if not (DEVICE_FOLDER / "kfd").exists():
        return False
    return not has_nvidia() or _most_simds() > _MOST_INTEGRATED_SIMDS


def has_nvidia() -> bool:
    return (DEVICE_FOLDER / "nvidiactl").exists()


def gpu_options() -> dict[str, Any]:
    """Options for creating a container. Empty without a GPU."""
    if has_amd():
        nodes = [DEVICE_FOLDER / "kfd", *sorted(DEVICE_FOLDER.glob("dri/renderD*"))]
        return {
            "devices": [f"{node}:/dev/{node.relative_to(DEVICE_FOLDER)}:rw" for node in nodes],
            # By number: the image may lack `render`, or number it differently.
            "group_add": sorted({str(node.stat().st_gid) for node in nodes}),
        }
    if has_nvidia():
        request = DeviceRequest(count=-1, capabilities=[["gpu", "compute", "utility"]])
        return {"device_requests": [request]}
    return {}


def _most_simds() -> int:
    """The size of the largest AMD GPU."""
    counts: list[str] = []
    for node in TOPOLOGY_FOLDER.glob("*/properties"):
        with suppress(OSError):  # A GPU outside our cgroup cannot be read.
            counts += re.findall(r"^simd_count (\d+)$", node.read_text(), re.MULTILINE)
    return max(map(int, counts), default=0)
