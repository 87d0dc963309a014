"""`ast.parse` for code that runs on several threads."""

import ast
import threading

_ONE_AT_A_TIME = threading.Lock()


def parse_python(source: str) -> ast.Module:
    """Some releases of Python 3.11 and 3.12 raise `SystemError` if two threads parse at once."""
    with _ONE_AT_A_TIME:
        return ast.parse(source)
