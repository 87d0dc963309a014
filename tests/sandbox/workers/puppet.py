"""A worker that evaluates what a test sends, in itself or in its runners."""

import os
import traceback
from pathlib import Path

from flopsmith.protocol.channel import ChannelClosed
from flopsmith.worker.isolation.linux import connect
from flopsmith.worker.isolation.spawner import Spawner


def obey(channel, names):
    while True:
        *statements, expression = channel.receive()["code"].strip().split("\n")
        try:
            exec("\n".join(statements), names)
            reply = {"value": eval(expression, names)}
        except ChannelClosed:
            reply = {"error": "ChannelClosed"}
        except Exception as error:
            reply = {"error": type(error).__name__, "trace": traceback.format_exc()}
        channel.send(reply)


def serve(channel, arena):
    obey(channel, {"channel": channel, "arena": arena, "os": os, "Path": Path})


if __name__ == "__main__":
    channel = connect()
    obey(channel, {"spawner": Spawner(serve), "os": os, "Path": Path})
