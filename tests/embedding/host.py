"""A program that uses flopsmith, and reports what that did to its process.

python -m tests.embedding.host cli|parent|library ARGUMENT...

It refuses every address that is not a port in ALLOWED_PORTS on loopback, and writes its report to
the file that HOST_REPORT names. Only `library` uses the real judge.
"""

import asyncio
import json
import logging
import os
import socket
import sys
from functools import partial
from pathlib import Path

PORTS = {int(port) for port in os.environ["ALLOWED_PORTS"].split()}
report = {"reached": [], "refused": []}


def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        if arguments[0].family == socket.AF_UNIX:
            return
        host, port = arguments[1][:2]
    elif event == "socket.getaddrinfo":
        host, port = arguments[:2]
    elif event in ("socket.gethostbyname", "socket.gethostbyaddr"):
        host, port = arguments[0], None
    else:
        return
    if host in ("127.0.0.1", b"127.0.0.1") and int(port or 0) in PORTS:
        report["reached"].append(int(port))
    else:
        report["refused"].append(f"{host}:{port}")
        raise ConnectionRefusedError(f"{host}:{port} is not one of the test's servers")


def quick_judges():
    from tests.embedding.stand_ins import QuickJudge
    from tests.support.toy_judge import ToyJudges

    return ToyJudges(QuickJudge)


def cli(*arguments):
    from flopsmith.cli.app import main

    main(arguments, quick_judges())


def parent(settings, *tasks):
    import flopsmith
    from examples.parent_agent import build_agent
    from tests.support.toy_judge import toy_graph

    flopsmith.build_graph = partial(toy_graph, new_judges=quick_judges)
    asyncio.run(build_agent(**json.loads(settings)).ainvoke({"backlog": list(tasks)}))


def library(settings, cases, out):
    import flopsmith

    report["loaded by import"] = sorted({"langgraph", "pydantic", "torch"} & set(sys.modules))
    settings = json.loads(settings)
    machine = {name: settings[name] for name in ("sandbox", "target")}

    async def inside_a_loop():
        os.chdir(cases)
        report["verdict"] = flopsmith.check("relu", "relu/reject/few_wrong.py", **machine)
        report["result"] = flopsmith.optimize("relu", out=os.path.relpath(out), **settings)

    asyncio.run(inside_a_loop())
    report["loaded"] = sorted({"torch", "triton"} & set(sys.modules))
    report["logging"] = [logging.root.level, len(logging.root.handlers)]
    tasks = Path("/proc/self/task").glob("*/children")
    report["children"] = [child for task in tasks for child in task.read_text().split()]


if __name__ == "__main__":
    sys.addaudithook(guard)
    try:
        {"cli": cli, "parent": parent, "library": library}[sys.argv[1]](*sys.argv[2:])
    finally:
        Path(os.environ["HOST_REPORT"]).write_text(json.dumps(report))
