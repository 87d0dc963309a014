"""The smallest worker. If it answers, the isolation around it works on this machine."""

from flopsmith.worker.process import landlock, linux
from flopsmith.worker.process.link import connect


def _answer() -> None:
    line = connect()
    line.receive()
    if version := landlock.abi():  # As a runner will.
        linux.drop_privileges()
        landlock.restrict(read=[], use=[], own=[])
    line.send({"landlock": version})


if __name__ == "__main__":
    _answer()
