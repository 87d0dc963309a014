"""An app: the user's script with `build` and `step`, what it imports, and the weights it names."""

import ast
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from flopsmith.files import expanded, read_text
from flopsmith.formats.imports import Imports, module_path
from flopsmith.formats.task import parsed
from flopsmith.formats.task_folder import BUILT_IN
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.model import AppSources

_BUILT_IN_APPS = BUILT_IN / "models"
_TAKEN_NAMES = {*sys.stdlib_module_names, "torch", "triton", "numpy", "flopsmith"}
_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|gguf|npy|npz|model)|tokenizer\.json")
_CHECKPOINT = re.compile(rf"{_WEIGHTS.pattern}|(\w+_)?config\.json")
_VARIABLE = re.compile(
    r"(?!\w*(KEY|TOKEN(?!S|IZER)|SECRET|PASS|PW|PIN|CRED|AUTH|VISIBLE))"
    r"(?!(USER|HOME|LANG|TMPDIR|PATH|HF_\w+|XDG_\w+|TORCH_HOME)$)[A-Z][A-Z\d_]*"
)
_WORD = re.compile(r"[\w.,+-]{0,12}", re.ASCII)
_MOST_ENTRIES = 2000
"""Of a folder that is searched for a checkpoint."""
_NEEDED = {
    "build": "returns the model, or a tuple that begins with it",
    "step": "takes what build() returned, does one unit of work and returns tensors",
}


def built_in_apps() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN_APPS.glob("*.py"))


def read_app(app: str | Path) -> AppSources:
    """`app` is a script's path, or the name of a built-in one."""
    path = expanded(app)
    if not path.is_file() and str(app) in built_in_apps():
        path = _BUILT_IN_APPS / f"{app}.py"
    elif not path.exists():
        raise UsageError(
            f"There is no app {app}. Name a Python file that defines build() and step(), or one "
            f"of: {', '.join(built_in_apps())}."
        )
    text = read_text(path)
    _require_functions(path, parsed(path, text))
    path = path.resolve()
    place = module_path(path)
    if place.suffix != ".py" or "." in place.stem or str(place.with_suffix("")) in _TAKEN_NAMES:
        place = place.with_name(f"{place.stem.replace('.', '_')}_app.py")
    entry = f"project/{place}"
    files = Imports(path, path).of(path) | {entry: text}
    name = re.sub(r"[^\w.-]", "_", path.stem)
    strings = sorted({string for place, text in files.items() for string in _strings(place, text)})
    variables = _variables(strings)
    shown = map(os.path.relpath, _shown_paths())
    links = _named_paths([*strings, *variables.values(), *shown], entry, path.parent)
    return on_this_machine(AppSources(name, entry, files, links, variables=variables))


def named_links(app: AppSources) -> dict[str, str]:
    """The weights and data that its own code names."""
    is_cached = re.compile(r"\.cache/(huggingface|torch)/hub/[^/]+").fullmatch
    return {place: path for place, path in app.links.items() if not is_cached(place)}


def on_this_machine(app: AppSources) -> AppSources:
    """With the models that are downloaded here, in place of those where it was read."""
    links = named_links(app) | _model_caches()
    readable = {*links.values(), *(real for link in links.values() for real in _linked(link))}
    return replace(app, links=links, readable=tuple(sorted(readable)))


def _require_functions(path: Path, tree: ast.Module) -> None:
    names = {
        getattr(node, field, None) for node in ast.walk(tree) for field in ("name", "asname", "id")
    }
    for name, duty in _NEEDED.items():
        if not names & {name, "*"}:
            raise UsageError(f"{path} has no function {name}(). Add one that {duty}.")


def _model_caches() -> dict[str, str]:
    """Downloaded models, at the places where libraries look in a runner's home. Never a token."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    hub = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    caches = {
        "huggingface": hub or Path(os.environ.get("HF_HOME") or cache / "huggingface", "hub"),
        "torch": Path(os.environ.get("TORCH_HOME") or cache / "torch", "hub"),
    }
    links = {}
    for name, folder in caches.items():
        pattern = "models--*" if name == "huggingface" else "*"
        for model in expanded(folder).absolute().glob(pattern):
            links[f".cache/{name}/hub/{model.name}"] = str(model)
    return links


def _variables(strings: list[str]) -> dict[str, str]:
    """Such as BATCH=8 or MODEL=/data/llama. Without them, another step would be scanned."""

    def is_harmless(value: str) -> bool:
        is_cached = f".cache/huggingface/hub/models--{value.replace('/', '--')}" in _model_caches()
        return bool(_WORD.fullmatch(value) or is_cached or any(_found([value], Path.cwd())))

    named = (name for name in strings if _VARIABLE.fullmatch(name) and name in os.environ)
    return {name: os.environ[name] for name in named if is_harmless(os.environ[name])}


def _named_paths(names: list[str], entry: str, home: Path) -> dict[str, str]:
    """What the app's strings name, from the working folder or from `home`, the script's own."""
    links = {}
    # A script that is run from its own folder names its neighbours in both ways.
    for base, places in ((home, [Path(entry).parent, Path()]), (Path.cwd(), [Path()])):
        for name, path in _found(names, base):
            for place in places:
                link = str(name).replace("~", ".", 1) if name.parts[0] == "~" else place / name
                links[os.path.normpath(link)] = os.path.normpath(path)
    return links


def _strings(place: str, text: str) -> Iterator[str]:
    with suppress(UsageError):  # A file that is not Python may never be imported.
        for node in ast.walk(parsed(Path(place), text)):
            value = node.value if isinstance(node, ast.Constant) else None
            if isinstance(value, str) and re.fullmatch(r"[^\0\n]{1,255}", value):
                yield value


def _found(names: list[str], base: Path) -> Iterator[tuple[Path, Path]]:
    """Files and checkpoint folders. Of any other folder, only those that are named in turn."""
    for name in map(Path, names):
        if not os.path.isdir(base / expanded(name)):  # noqa: PTH112  It never raises.
            parts = [name]
        elif _is_checkpoint(base / expanded(name), base):
            yield name, base / expanded(name)
            continue
        else:
            parts = [name / inner.lstrip("/") for inner in names]
            if not name.parts:  # As in from_pretrained(".").
                parts += [Path(p.name) for p in base.iterdir() if _CHECKPOINT.fullmatch(p.name)]
        for part in parts:
            path = base / expanded(part)
            if part.parts and (_is_data(path, base) or _is_checkpoint(path, base)):
                yield part, path


def _is_data(path: Path, base: Path) -> bool:
    is_fit = _WEIGHTS.fullmatch(path.name) or (
        path.suffix not in ("", ".py") and _is_own(path, base)
    )
    return bool(is_fit) and os.path.isfile(path)  # noqa: PTH113


def _is_checkpoint(folder: Path, base: Path) -> bool:
    if not os.path.isdir(folder):  # noqa: PTH112
        return False
    real = folder.resolve()
    is_broad = any(own.resolve().is_relative_to(real) for own in (base, Path.cwd(), Path.home()))
    sign = _CHECKPOINT if _is_own(folder, base) else _WEIGHTS
    return not is_broad and any(sign.fullmatch(path.name) for path in _entries(folder))


def _is_own(path: Path, base: Path) -> bool:
    """Below `base` and not hidden. Elsewhere only weights are shown: a model's code runs there."""
    ways = (Path(os.path.relpath(path, top)).parts for top in (str(base), *_shown_paths()))
    return any(not any(part.startswith(".") for part in way) for way in ways)


def _shown_paths() -> list[str]:
    return [
        path for path in os.environ.get("FLOPSMITH_SANDBOX_PATHS", "").split(os.pathsep) if path
    ]


def _entries(folder: Path) -> list[Path]:
    with suppress(OSError):
        return list(islice(folder.iterdir(), _MOST_ENTRIES))
    return []


def _linked(path: str) -> list[str]:
    """Where a checkpoint folder's links lead, as those of a cache's snapshot do."""
    entries = (entry for entry in _entries(Path(path)) if entry.is_symlink() and entry.is_file())
    return [str(entry) for entry in entries]
