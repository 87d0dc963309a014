"""The smallest worker. If it answers, the isolation around it works on this machine."""

from importlib.util import find_spec

from flopsmith.worker.isolation import landlock, linux, visible
from flopsmith.worker.isolation.linux import connect


def _answer() -> None:
    line = connect()
    line.receive()
    missing = [name for name in visible.PACKAGES if find_spec(name) is None]
    if version := landlock.abi():  # As a runner will.
        linux.drop_privileges()
        landlock.restrict(read=[], use=[], own=[])
    line.send({"landlock": version, "missing": missing})


if __name__ == "__main__":
    _answer()
