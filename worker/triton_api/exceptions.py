"""Reads Triton's exceptions: whose fault, what went wrong, and on which line."""

import ast
import re
import textwrap
import traceback
from pathlib import Path

from triton.compiler.errors import CompilationError
from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError

from flopsmith.protocol.failures import Refused
from flopsmith.worker.modules import line_in, placed_summary, summary


def as_refusal(error: BaseException, path: Path) -> Refused:
    """The refusal for an error that the kernel in `path` raised, with its line."""
    chain = _causes(error)
    root = chain[-1]
    line = next((found for cause in reversed(chain) if (found := _line(cause, path))), None)
    if isinstance(error, SyntaxError):
        return Refused("syntax", placed_summary(error, path), line)
    if isinstance(root, CompilationError):
        return Refused("compile", root.error_message or summary(root), line)
    if any(map(_from_compiler, chain)):
        return Refused("compile", summary(root), line)
    if isinstance(error, InterpreterError) and not isinstance(root, AssertionError | MemoryError):
        return Refused("not_runnable", f"Triton's interpreter failed: {summary(root)}", line)
    cause = root if isinstance(error, InterpreterError) else error
    return Refused("runtime", placed_summary(cause, path), line)


def _causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while isinstance(chain[-1], CompilationError | InterpreterError):
        if chain[-1].__cause__ is None:
            break
        chain.append(chain[-1].__cause__)
    return chain


def _from_compiler(error: BaseException) -> bool:
    if isinstance(error, CompilationError | OutOfResources | PTXASError):
        return True
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(name.endswith("compiler.py") and "/triton/" in name for name in files)


def _line(error: BaseException, path: Path) -> int | None:
    if not isinstance(error, CompilationError):
        return line_in(path, error)
    # The compiler counts from the `def` of the function that it was reading.
    header = re.match(r"def (\w+)", error.src or "")
    if header is None or not hasattr(error.node, "lineno"):
        return None
    source = path.read_text(encoding="utf-8")
    lines = source.split("\n")
    offending = textwrap.dedent(error.src.split("\n")[error.node.lineno - 1])
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef) and node.name == header[1]:
            line: int = node.lineno + error.node.lineno - 1
            if line <= len(lines) and lines[line - 1].strip() == offending.strip():
                return line
    return None
