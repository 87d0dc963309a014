"""What a container needs to reach this machine's GPUs."""

from pathlib import Path
from typing import Any

from docker.types import DeviceRequest

DEVICE_FOLDER = Path("/dev")


def has_amd() -> bool:
    return (DEVICE_FOLDER / "kfd").exists()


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
