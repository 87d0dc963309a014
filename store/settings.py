"""The flags of a run, by name."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from flopsmith.agents.access.secrets import without_credentials
from flopsmith.judge.client import DEFAULT_TIMEOUT
from flopsmith.protocol.errors import UsageError
from flopsmith.sandbox.choose import SandboxKind

BUILTIN = "builtin"
MANUAL = "manual"
REPLAY = "replay:"
MAX_ROUNDS = 10_000
MAX_WIDTH = 32
OF_THE_MACHINE = ("target", "sandbox", "python")
NEVER_STORED = {"out", "example", "shape"}
DEFAULT_URL = "default_base_url"
"""The name under which a folder keeps a URL that came from the environment."""

_Shape = dict[str, int | float | str]
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str | None = None
    evaluator: str | None = None
    base_url: str | None = None
    rounds: int = Field(default=8, ge=0, le=MAX_ROUNDS)
    width: int = Field(default=1, ge=1, le=MAX_WIDTH)
    patience: int = Field(default=4, ge=1)
    max_minutes: _Positive = 60
    max_tokens: int = Field(default=1_000_000, ge=1)
    max_dollars: _Positive = 5
    tune: bool = True
    effort: Literal["quick", "normal", "thorough"] = "normal"
    optimize: bool = True
    """False for `flopsmith translate`, which takes the kernel as it is."""
    translate: bool = False
    target: str | None = None
    sandbox: SandboxKind = "auto"
    python: Path | None = None
    timeout: float = Field(default=DEFAULT_TIMEOUT, gt=0, le=86_400)
    out: Path | None = None
    example: Path | None = None
    shape: str | _Shape | list[str | _Shape] = []
    """Each is a dict, or text such as `rows=4096,cols=1024`."""

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        """A value of None means the default."""
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            flag = str(problem["loc"][0]).replace("_", "-")
            raise UsageError(f"--{flag} is {problem['input']!r}. {problem['msg']}.") from None


def is_stand_in(model: object) -> bool:
    return isinstance(model, str) and (model in (BUILTIN, MANUAL) or model.startswith(REPLAY))


def storable_url(url: str) -> str:
    return without_credentials(url, [os.environ.get("OPENAI_API_KEY", "").strip()])
