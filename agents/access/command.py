"""A program as a `Model`: it reads the prompt on stdin, and prints its reply."""

import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.tools import BaseTool

from flopsmith.agents.access.deadline import UNHURRIED, Caller, reply_seconds
from flopsmith.agents.access.faults import CallFailed, one_line
from flopsmith.agents.access.history import as_text
from flopsmith.agents.access.providers import KEY_VARIABLES, keys_in_environment
from flopsmith.agents.access.reply import Reply
from flopsmith.agents.access.secrets import redacted
from flopsmith.files import decode, expanded
from flopsmith.protocol.errors import EnvironmentFault, UsageError

_MAX_OUTPUT_BYTES = 4_000_000
_MAX_LOG_BYTES = 100_000_000
_SHOWN_CHARS = 400
_POLL_SECONDS = 0.05
_SHELL_SYNTAX = {"|", "||", "&&", ";", "<", ">", ">>", "2>&1", "2>/dev/null"}
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class CommandModel:
    """Implements `SharedModel`. The program gets the user's rights, but no provider's key."""

    takes_tools = False

    def __init__(self, name: str, command: str) -> None:
        self.name, self._seconds, self._secrets = name, reply_seconds(), keys_in_environment()
        if redacted(command, self._secrets) != command or re.search(r"\bsk-[\w-]{16}", command):
            raise UsageError(
                "The command holds a key, and would be stored in the run folder. Let the program "
                "read its key from a file."
            )
        self._program, *self._arguments = _words_of(command)
        path = shutil.which(self._program)
        if path is None:
            raise UsageError(f"{name} names no program: {self._program} is not an executable file.")
        self._path = Path(path).absolute()

    @property
    def whereabouts(self) -> str:
        return f"{self.name}, which runs {self._path}"

    def ask(
        self,
        messages: Sequence[BaseMessage],
        tools: Sequence[BaseTool] = (),
        caller: Caller = UNHURRIED,
    ) -> Reply:
        # Files and not pipes: a program may read no input, or leave a child that holds its output.
        with TemporaryFile() as prompt, TemporaryFile() as output, TemporaryFile() as log:
            prompt.write(f"{as_text(messages)}\n".encode(errors="replace"))
            prompt.seek(0)
            status = self._run(prompt, output, log, caller)
            output.seek(0)
            text = _COLOURS.sub("", decode(output.read()).text).replace("\r\n", "\n")
            if status or not text.strip():
                ending = f"exited with {status}" if status > 0 else f"died of signal {-status}"
                said = self._last_words(log) or self._last_words(output)
                raise CallFailed(
                    f"The program of {self.name} {ending if status else 'printed no reply'}"
                    f"{f' ({said})' * bool(said)}. Check that it is logged in, reads a prompt "
                    "from stdin, and prints its answer."
                )
        return Reply(AIMessage(redacted(text, self._secrets)))

    def _run(self, prompt: IO[bytes], output: IO[bytes], log: IO[bytes], caller: Caller) -> int:
        end = time.monotonic() + min(self._seconds, caller.seconds_left())
        with self._started(prompt, output, log) as program:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    program.wait(_POLL_SECONDS)
                for file, limit in ((output, _MAX_OUTPUT_BYTES), (log, _MAX_LOG_BYTES)):
                    if os.fstat(file.fileno()).st_size > limit:
                        raise CallFailed(
                            f"The program of {self.name} printed over {limit:,} bytes. Make it "
                            "print only its answer."
                        )
                if program.returncode is not None:
                    return program.returncode
                if time.monotonic() >= end:
                    caller.seconds_left()
                    raise CallFailed(
                        f"The program of {self.name} timed out after {self._seconds:g} s. Raise "
                        "FLOPSMITH_MODEL_TIMEOUT (seconds), and check that it asks no question."
                    )

    @contextmanager
    def _started(
        self, prompt: IO[bytes], output: IO[bytes], log: IO[bytes]
    ) -> Iterator["subprocess.Popen[bytes]"]:
        """The program, in a process group that is killed when we leave or die."""
        environment = {name: os.environ[name] for name in os.environ.keys() - KEY_VARIABLES}
        # The group's leader waits for the end of its input, which even `kill -9` of us brings.
        leader = ["/bin/sh", "-c", "trap '' HUP INT TERM TTIN TTOU; read _; kill -KILL 0"]
        with subprocess.Popen(leader, stdin=subprocess.PIPE, env={}, process_group=0) as group:
            try:
                program = subprocess.Popen(
                    [self._path, *self._arguments],
                    stdin=prompt,
                    stdout=output,
                    stderr=log,
                    env=environment,
                    process_group=group.pid,
                )
            except OSError as error:
                problem = f"{self._path} cannot be started: {error.strerror}"
                raise EnvironmentFault(f"{problem}. A script needs a #! line.") from None
            try:
                yield program
            finally:
                program.kill()
                program.wait()

    def _last_words(self, file: IO[bytes]) -> str:
        # Redacted before it is shortened, or half of a key could stay.
        file.seek(max(os.fstat(file.fileno()).st_size - _MAX_OUTPUT_BYTES, 0))
        text = redacted(_COLOURS.sub("", file.read().decode(errors="replace")), self._secrets)
        return one_line(text.strip()[-_SHOWN_CHARS:], self._secrets)


def _words_of(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UsageError(f"The command after `command:` cannot be read: {error}.") from None
    if not words or "\0" in command:
        raise UsageError("`command:` names no program. Write it like --model 'command:agent -p'.")
    if syntax := _SHELL_SYNTAX.intersection(words):
        raise UsageError(
            f"The command holds {min(syntax)}, but is not run by a shell. Write it like "
            "command:sh -c '...'."
        )
    return [str(expanded(word)) if word.startswith("~/") else word for word in words]
