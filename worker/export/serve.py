"""The export's worker: hands each request to a fresh runner, confined as the judge's are.

Run as `python -m flopsmith.worker.export.serve`, inside a sandbox.
"""

import os
import sys
import tempfile
from pathlib import Path

from flopsmith.protocol.channel import ChannelClosed
from flopsmith.protocol.codec import Message
from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.worker.isolation.linux import connect
from flopsmith.worker.isolation.spawner import Spawner
from flopsmith.worker.referee.lease import GpuLease


def main() -> None:
    channel = connect()
    try:
        request = channel.receive()
        try:
            from flopsmith.worker.export import jobs

            jobs.load_before_forking()
        except (ImportError, OSError, EnvironmentFault) as error:
            channel.send({"fault": f"{sys.executable} cannot load torch and Triton: {error}"})
            return
        spawner, lease = Spawner(jobs.serve), GpuLease(channel)
        machine = jobs.find_machine(lease)
        while True:
            with lease.held("shared"):
                reply = (
                    {"answer": machine} if request["do"] == "machine" else _ask(spawner, request)
                )
            channel.send(reply)
            request = channel.receive()
    except ChannelClosed:
        os._exit(0)


def _ask(spawner: Spawner, request: Message) -> Message:
    seconds = request.pop("seconds")
    child = spawner.spawn(Path(tempfile.mkdtemp(prefix="runner-", dir=Path.cwd())))
    try:
        child.channel.send(request, seconds)
        return dict(child.channel.receive(seconds))
    except TimeoutError:
        return {"failed": f"it did not finish within {seconds:g} s"}
    except ChannelClosed:
        return {"failed": f"its process {child.cause_of_death()}"}
    finally:
        child.stop()


if __name__ == "__main__":
    main()
