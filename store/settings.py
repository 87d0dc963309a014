"""The settings of a command. Each is a flag, and a keyword of the Python functions."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from flopsmith.agents.access.providers import OPENAI, Provider, keys_in_environment, split_name
from flopsmith.agents.access.secrets import without_credentials
from flopsmith.agents.models import COMMAND
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.model import COMPILERS, SETTING_SECONDS, Compiler
from flopsmith.protocol.objective import MAX_MEMORY, Goal, Mode
from flopsmith.protocol.referee import DEFAULT_TIMEOUT, size_range
from flopsmith.sandbox.choose import SandboxKind

BUILTIN = "builtin"
MANUAL = "manual"
REPLAY = "replay:"
MAX_ROUNDS = 10_000
MAX_WIDTH = 32
MAX_HINT_CHARS = 8_000

# The groups in which commands offer the settings.
OF_THE_TASK = ("example", "shape", "mode")
OF_THE_MODELS = ("model", "base_url", "evaluator", "reasoning_effort", "max_output_tokens")
OF_THE_BUDGET = ("rounds", "patience", "max_minutes", "max_tokens", "max_dollars")
OF_THE_SEARCH = ("width", "tune", "effort")
OF_THE_SCAN = ("setting", "setting_seconds")
OF_THE_REGIONS = ("max_regions", "region", "rescan")
OF_THE_JUDGE = ("target", "sandbox", "python", "timeout")
OF_A_MODEL = (
    *(*OF_THE_MODELS, *OF_THE_BUDGET, *OF_THE_REGIONS, *OF_THE_SCAN, *OF_THE_SEARCH),
    *(*OF_THE_JUDGE, "hint", "kernel", "mode", "objective", "max_memory"),
    *("translate", "torch_compile", "out"),
)

NEVER_STORED = {"out", "kernel", "max_memory", *OF_THE_TASK}
"""Those that belong to the task are in the run's copy of it."""
DEFAULT_URL = "default_base_url"
"""The name under which a folder keeps a URL that came from the environment."""

Given = dict[str, Any]
"""Settings by name, as a command or a caller gave them. None stands for one that was not given."""
_Shape = dict[str, int | float | str]
_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def _flag(default: object, metavar: str | None, help: str, **limits: Any) -> Any:
    return Field(default, title=metavar, description=help, **limits)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str | None = _flag(
        None,
        "NAME",
        "PROVIDER:NAME (openai, anthropic, google_genai, deepseek...), a model at OpenAI or "
        "--base-url, command:CMD (a program), builtin (the tuner alone), manual or replay:RUN. "
        "Default: FLOPSMITH_MODEL; else a model for the key that is set; else builtin.",
    )
    evaluator: str | None = _flag(None, "NAME", "Default: --model. builtin is the rules alone.")
    base_url: str | None = _flag(None, "URL", "The model's endpoint.")
    reasoning_effort: _Effort | None = _flag(
        None, "LEVEL", f"How long models think: {', '.join(get_args(_Effort))}."
    )
    max_output_tokens: int | None = _flag(
        None, None, "For one reply, thinking included. Default: the model's own limit.", ge=1
    )
    hint: str | list[str] = _flag(
        [], "TEXT", "Advice for the model that writes the kernels. May repeat, also on --resume."
    )
    kernel: str | Path | None = _flag(
        None, "FILE", "Judge this as the first attempt, and go on from it if it is the best."
    )
    rounds: int = _flag(8, None, "A repair is a round.", ge=0, le=MAX_ROUNDS)
    width: int = _flag(1, None, "Attempts side by side.", ge=1, le=MAX_WIDTH)
    patience: int = _flag(4, None, "Rounds without a gain that end a run.", ge=1)
    max_minutes: float = _flag(60, None, "Time budget.", gt=0, allow_inf_nan=False)
    max_tokens: int = _flag(1_000_000, None, "Token budget.", ge=1)
    max_dollars: float = _flag(5, None, "Cost budget.", gt=0, allow_inf_nan=False)
    max_regions: int = _flag(3, None, "Regions of a model that get a run.", ge=0, le=64)
    region: list[str] = _flag(
        [], "NAME", "Work on this region, named as by `scan`, and on no others. May repeat."
    )
    rescan: bool = _flag(True, None, "Time the regions again once winners are in the model.")
    tune: bool = _flag(True, None, "Search parameters.")
    effort: Literal["quick", "normal", "thorough"] = _flag(
        "normal", "LEVEL", "Of the parameter search: quick, normal or thorough."
    )
    torch_compile: Literal["auto", "full", "off"] = _flag(
        "auto",
        "HOW",
        "Times the winner against torch.compile. auto takes the settings that have compiled by the "
        "end of the run, full waits for all, and off leaves it out.",
    )
    optimize: bool = True
    """False for `flopsmith translate`, which takes the kernel as it is."""
    translate: bool = _flag(False, None, "Translate the winner to CUDA and HIP.")
    target: str | None = _flag(
        None, "ARCH", "gfx942, gfx950, sm_90... Default: the GPU found, else gfx942."
    )
    sandbox: SandboxKind = _flag(
        "auto", "KIND", "auto, local, docker, ray, or process (no isolation)."
    )
    python: Path | None = _flag(None, "PATH", "Use this interpreter's torch and Triton.")
    timeout: float = _flag(DEFAULT_TIMEOUT, "SECONDS", "For one candidate.", gt=0, le=86_400)
    setting: Compiler | list[Compiler] = _flag(
        [],
        "NAME",
        f"A PyTorch setting to try, with and without CUDA graphs: {', '.join(COMPILERS)}. "
        "Eager is always tried. May repeat. Default: all.",
    )
    setting_seconds: float = _flag(
        SETTING_SECONDS, "SECONDS", "For one PyTorch setting to compile.", gt=0, le=86_400
    )
    out: Path | None = _flag(None, "DIR", "The run folder. Default: a new one in runs/.")
    example: Path | None = _flag(
        None, "FILE", "A script or pytest file that calls the task's function."
    )
    shape: str | _Shape | list[str | _Shape] = _flag(
        [],
        "NAME=VALUE,...",
        "A shape to time, in place of the task's. m=1..4096 is a range. May repeat.",
    )
    mode: Mode | None = _flag(
        None,
        "MODE",
        "What is timed: forward, or training for the backward pass too. Default: the task's, or "
        "training if the example runs a backward pass.",
    )
    objective: Goal | None = _flag(
        None,
        "TIME",
        "What a winner must improve: device (for users of CUDA graphs), wall, or auto: a gain in "
        "one and no loss over 5% in the other. Default: auto.",
    )
    max_memory: float | None = _flag(
        None,
        "RATIO",
        "In training mode, the most peak memory that a winner may need, over the start's. "
        f"Default: {MAX_MEMORY}.",
        ge=1,
        allow_inf_nan=False,
    )

    @classmethod
    def of(cls, given: Given) -> Self:
        """Raises `UsageError`, naming the flag of the first bad value."""
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            flag = str(problem["loc"][0]).replace("_", "-")
            raise UsageError(f"--{flag} is {problem['input']!r}. {problem['msg']}.") from None

    @classmethod
    def without_models(cls, given: Given) -> Self:
        """Leaves out `model` and `evaluator`, which a caller may have given as objects."""
        return cls.of(given | {"model": None, "evaluator": None})

    @field_validator("region", mode="before")
    @classmethod
    def _one_or_several(cls, region: object) -> object:
        return [region] if isinstance(region, str) else region

    @property
    def shapes(self) -> list[_Shape]:
        given = self.shape if isinstance(self.shape, list) else [self.shape]
        return [_parse_shape(shape) if isinstance(shape, str) else shape for shape in given]

    @property
    def timing(self) -> tuple[list[_Shape], Mode | None, float | None, Goal | None]:
        """What `read_task` and `timed_at` take last."""
        return self.shapes, self.mode, self.max_memory, self.objective

    @property
    def compilers(self) -> tuple[Compiler, ...]:
        given = self.setting if isinstance(self.setting, list) else [self.setting]
        return tuple(name for name in COMPILERS if name in given or not given)

    @property
    def hints(self) -> list[str]:
        """The oldest first. An empty one withdraws those before it."""
        hints: list[str] = []
        for hint in map(str.strip, self.hint if isinstance(self.hint, list) else [self.hint]):
            hints = [*(earlier for earlier in hints if earlier != hint), hint] if hint else []
        if (length := sum(map(len, hints))) > MAX_HINT_CHARS:
            raise UsageError(
                f"The hints have {length:,} characters, and may have {MAX_HINT_CHARS:,} in all. "
                'Shorten them. --hint "" withdraws the earlier ones.'
            )
        return hints


def joined_hints(*given: object) -> list[str]:
    """The hints that hold after each of these values of `hint` has been given, in turn."""
    values = (Settings.of({"hint": value}).hint for value in given)
    every = [hint for value in values for hint in (value if isinstance(value, list) else [value])]
    return Settings(hint=every).hints


def opens_no_model(model: object) -> bool:
    """Whether it is `builtin`, `manual` or a replay."""
    return isinstance(model, str) and (model in (BUILTIN, MANUAL) or model.startswith(REPLAY))


def provider_of(model: object) -> Provider | None:
    """None for anything but the name of a model at an endpoint."""
    is_named = isinstance(model, str) and model and not model.startswith(COMMAND)
    return split_name(str(model))[0] if is_named and not opens_no_model(model) else None


def provider_at_base_url(settings: Given) -> Provider | None:
    """The one provider whose key `base_url` gets: a compatible endpoint, else the first one."""
    named = [provider_of(settings.get(role)) for role in ("model", "evaluator")]
    return OPENAI if OPENAI in named else next(filter(None, named), None)


def storable_url(url: str) -> str:
    return without_credentials(url, keys_in_environment())


def _parse_shape(text: str) -> _Shape:
    shape: _Shape = {}
    for pair in text.split(","):
        name, _, value = (part.strip() for part in pair.partition("="))
        if not (name.isidentifier() and value):
            raise UsageError(f"--shape is {text!r}. Write it like rows=4096,cols=1024.")
        parsed: object = value
        with suppress(ValueError):
            parsed = json.loads(value)
        if not isinstance(parsed, int | float | str) or (type(parsed) is int and parsed < 0):
            raise UsageError(f"--shape sets {name} to {value}. Give a size, a float or a word.")
        if ".." in value and not size_range(value):
            raise UsageError(
                f"--shape sets {name} to {value}. Write a range like 1..4096, from 1 or more "
                "up to a larger size."
            )
        shape[name] = parsed
    return shape
