"""Finds out what a runner can reach, among files and listeners that are set up here for that."""

import select
import socket
from contextlib import ExitStack

from tests.sandbox.strings import CHECKOUT, Puppet


def what_a_runner_reaches(sandbox, folder):
    secret = folder / "secret"
    secret.write_text("private")
    with ExitStack() as stack:
        puppet = stack.enter_context(Puppet(sandbox))
        runner, rival = puppet.spawn(), puppet.spawn()
        rival_file = rival("Path('f').touch()\nos.path.abspath('f')")
        referee_file = puppet("Path('f').touch()\nos.path.abspath('f')")
        referee = puppet("os.getpid()")
        assert runner.can("Path('own').write_text('x')")
        attempts = {
            "read": f"Path({str(secret)!r}).read_text()",
            "write": f"Path({str(folder / 'new')!r}).write_text('x')",
            "stat": f"Path({str(secret)!r}).stat().st_size",
            "checkout": f"Path({str(CHECKOUT / 'pyproject.toml')!r}).read_text()",
            "rival files": f"Path({rival_file!r}).read_text()",
            "referee files": f"Path({referee_file!r}).read_text()",
            "empty referee files": f"os.truncate({referee_file!r}, 0)",
            "referee memory": f"open('/proc/{referee}/mem', 'rb').close()",
            "referee signal": f"os.kill({referee}, 0)",
            "worker code": "import flopsmith\nopen(flopsmith.__file__, 'a').close()",
        }
        reached = {name for name, code in attempts.items() if runner.can(code)}
        for name, family, kind, address in (
            ("tcp", socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
            ("udp", socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
            ("unix", socket.AF_UNIX, socket.SOCK_STREAM, str(folder / "s")),
        ):
            listener = stack.enter_context(socket.socket(family, kind))
            listener.bind(address)
            if kind == socket.SOCK_STREAM:
                listener.listen()
            sent = runner.can(
                f"import socket\ns = socket.socket({int(family)}, {int(kind)})\n"
                f"s.connect({listener.getsockname()!r})\ns.send(b'x')"
            )
            # A datagram into a container's own loopback is sent without an error, and is lost.
            if sent and (kind == socket.SOCK_STREAM or select.select([listener], [], [], 2)[0]):
                reached.add(name)
    return reached
