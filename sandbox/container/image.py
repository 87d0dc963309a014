"""The image that workers run in: a ready one, or `Dockerfile.rocm` built on first use."""

import hashlib
import io
import logging
import os
from pathlib import Path

import docker
from docker.errors import ImageNotFound
from docker.models.images import Image

from flopsmith.sandbox.container import gpus
from flopsmith.sandbox.container.engine import faults

_DOCKERFILE = Path(__file__).parents[1] / "Dockerfile.rocm"
_NVIDIA_BASE = "pytorch/pytorch:2.10.0-cuda12.8-cudnn9-devel"


def ensure_image(client: docker.DockerClient) -> Image:
    if ready := os.environ.get("FLOPSMITH_IMAGE"):
        with faults(f"FLOPSMITH_IMAGE={ready} cannot be used", "Pull or build it, or unset it."):
            return client.images.get(ready)
    with faults(
        "The sandbox image could not be built",
        "Set FLOPSMITH_BASE_IMAGE to an image with torch and Triton that the engine can get, "
        "or use --sandbox local.",
    ):
        return _built(client, _base())


def _base() -> str | None:
    """None leaves the choice to the Dockerfile."""
    default = _NVIDIA_BASE if gpus.has_nvidia() and not gpus.has_amd() else None
    return os.environ.get("FLOPSMITH_BASE_IMAGE") or default


def _built(client: docker.DockerClient, base: str | None) -> Image:
    transform = _DOCKERFILE.read_bytes()
    tag = "flopsmith:" + hashlib.sha256(transform + str(base).encode()).hexdigest()[:12]
    try:
        return client.images.get(tag)
    except ImageNotFound:
        logging.getLogger(__name__).warning(
            "Building the sandbox image %s, once. Its base may be a download of many GB.", tag
        )
    image, _ = client.images.build(
        fileobj=io.BytesIO(transform),
        tag=tag,
        buildargs={"BASE_IMAGE": base} if base else {},
        rm=True,
        forcerm=True,
    )
    return image
