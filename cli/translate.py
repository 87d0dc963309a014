"""`flopsmith translate`."""

from flopsmith.cli.command import Command, Kernel, Replies, Resume, RunTask, command
from flopsmith.cli.run import OF_ANY_RUN, begin_or_resume
from flopsmith.protocol.errors import UsageError


@command(*OF_ANY_RUN)
def translate(
    cli: Command,
    task: RunTask = None,
    kernel: Kernel = None,
    resume: Resume = None,
    reply: Replies = None,
) -> int:
    """Turn a Triton kernel into one file of CUDA that also builds as HIP."""
    if kernel and (resume or task is None):
        raise UsageError("--kernel starts a new translation. Give --task with it, and no --resume.")
    given = cli.given | {"optimize": False, "translate": True, "kernel": kernel}
    return begin_or_resume(cli, given, task, resume, reply or [])
