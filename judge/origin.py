"""The user's own file behind a task, kept so that a result can go back into it as a patch."""

import base64
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

Format = Literal["folder", "function", "tritonbench", "kernelbench"]


class Origin(BaseModel):
    format: Format
    path: str
    """From the top of its git repository; else from the working folder; else its name alone."""
    encoded: str
    """Its bytes, in base64: a patch has to match their encoding and line ends."""
    tests: str = ""
    """The end of a TritonBench file, from the line of `#` on. It is no part of a kernel."""

    @classmethod
    def of(cls, format: Format, file: Path, tests: str = "") -> Self:
        file = file.resolve()
        tops = [each for each in file.parents if (each / ".git").exists()]
        top = next(each for each in (*tops, Path.cwd(), file.parent) if file.is_relative_to(each))
        encoded = base64.b64encode(file.read_bytes()).decode()
        return cls(format=format, path=str(file.relative_to(top)), encoded=encoded, tests=tests)

    @property
    def data(self) -> bytes:
        return base64.b64decode(self.encoded)
