"""Finds the container engine."""

from collections.abc import Iterator
from contextlib import contextmanager

import docker
from docker.errors import DockerException

from flopsmith.protocol.errors import EnvironmentFault


@contextmanager
def faults(what: str, remedy: str) -> Iterator[None]:
    """Turn the engine's errors into ours. Those of the connection are `OSError`s."""
    try:
        yield
    except (DockerException, OSError) as error:
        cause = str(getattr(error, "explanation", None) or error).rstrip(". \n")
        raise EnvironmentFault(f"{what}: {cause}. {remedy}") from error


def connect_engine() -> docker.DockerClient:
    with faults(
        "No Docker engine answers",
        "Start one and check that you may use its socket, or set DOCKER_HOST; "
        "--sandbox local needs none.",
    ):
        client = docker.from_env()
        client.ping()
    return client


def engine_version() -> str | None:
    """None when no engine answers."""
    try:
        client = docker.from_env(timeout=5)
        version = str(client.version()["Version"])
    except (DockerException, OSError):
        return None
    client.close()
    return version
