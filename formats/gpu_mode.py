"""A GPU MODE problem: a folder with task.yml and reference.py."""

import ast
import json
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, Field

from flopsmith.files import read_text
from flopsmith.formats.problem import (
    MAX_WORKLOADS,
    docstring,
    require_no_example,
    validated,
    with_entry_point,
)
from flopsmith.formats.task import (
    ORIGINAL,
    Format,
    Origin,
    Shape,
    TaskLocation,
    TaskSources,
    parsed,
)
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.recording import ImportJob, Problem
from flopsmith.pysource.renaming import rename_globals
from flopsmith.pysource.statements import File, names_bound, reached, text_of

_INDEX, _REFERENCE, _SUBMISSION = "task.yml", "reference.py", "submission.py"
_ENTRY_POINT = "custom_kernel"
_MAX_FILES = 32

_HEAD = """{docstring}

import random

import reference as problem

reference = "original.py"
SUBMISSION = "gpu_mode"
LIBRARY_CALLS = True
"""
_MAKE_INPUTS = """
def make_inputs(**spec):
{preparations}    data = problem.generate_input(**spec)
    if not isinstance(data, tuple | list):
        return {{"function": "custom_kernel", "args": {{"data": data}}}}
    names = {names}
    names += [f"input_{{at}}" for at in range(len(names), len(data))]
    args = dict(zip(names, data))
    return {{"function": "custom_kernel", "args": args, "packed": True, "buffers": BUFFERS}}
"""
_NEW_SEED = '    spec["seed"] = random.randrange(2**17)\n'
_AS_LIST = '    spec[{0!r}] = [int(size) for size in spec[{0!r}].split("/")]\n'
_ACCEPT = '''

def accept(shape, args, outputs, expected):
    """The problem's own check. Returns why it fails, or nothing."""
    result = outputs[0] if len(outputs) == 1 else tuple(outputs)
    answer = problem.check_implementation(*args, result)
    return answer if isinstance(answer, str) else "" if answer[0] else answer[1] or "it is wrong"
'''

_Spec = dict[str, bool | int | float | str | list[int]]


class _File(BaseModel):
    name: str
    source: str


class _Config(BaseModel):
    main: str = "eval.py"


class _Index(BaseModel):
    """task.yml."""

    lang: Literal["py"] = "py"
    files: list[_File] = Field(default=[], max_length=_MAX_FILES)
    config: _Config = _Config()
    description: str | None = None
    multi_gpu: bool = False
    tests: list[_Spec] = Field(default=[], max_length=MAX_WORKLOADS)
    benchmarks: list[_Spec] = Field(min_length=1, max_length=MAX_WORKLOADS)


def _detect(given: TaskLocation) -> bool:
    """The folder or its task.yml, or any file of the problem unless a function is named."""
    path = given.path
    if path.is_dir():
        return (path / _INDEX).is_file() and not _is_task_folder(path)
    is_part = path.name in (_REFERENCE, _SUBMISSION, "task.py") and not _is_task_folder(path.parent)
    is_part &= path.with_name(_INDEX).is_file() and not (given.function or given.example)
    return path.name == _INDEX or is_part


def _is_task_folder(folder: Path) -> bool:
    """A problem has a task.py too, and its user may well keep a kernel.py beside it."""
    task = folder / "task.py"
    return task.is_file() and "make_inputs" in read_text(task)


def _read(given: TaskLocation) -> TaskSources:
    """The start is `ref_kernel`, under the name that a submission has."""
    require_no_example(given, "a GPU MODE problem")
    folder = given.path if given.path.is_dir() else given.path.parent
    index = _read_index(folder / _INDEX)
    if index.multi_gpu:
        raise UsageError(f"{folder} is a problem for several GPUs, and flopsmith judges on one.")
    files = _listed_files(folder, index)
    tree = parsed(folder / _REFERENCE, files[_REFERENCE])
    body = File.of(files[_REFERENCE]).body
    if missing := {"generate_input", "ref_kernel"} - names_bound(body):
        raise UsageError(
            f"{folder / _REFERENCE} defines no `{min(missing)}`, so only its own harness can "
            "call it. Give its function with --task FILE.py:FUNCTION --example SCRIPT."
        )
    future = [statement for statement in body if statement.is_future_import]
    needed = [statement for statement in reached(body, ["ref_kernel"]) if statement not in future]
    start = rename_globals(text_of([*future, *needed]).lstrip("\n"), {"ref_kernel": _ENTRY_POINT})
    specs = [*index.tests, *index.benchmarks]
    lists = {name for spec in specs for name, value in spec.items() if isinstance(value, list)}
    preparations = _NEW_SEED * any("seed" in spec for spec in specs)
    preparations += "".join(map(_AS_LIST.format, sorted(lists)))
    check = reached(body, ["check_implementation"])
    problem = Problem(
        head=_HEAD.format(docstring=docstring("A GPU MODE problem.", index.description)),
        body=_MAKE_INPUTS.format(preparations=preparations, names=json.dumps(_input_names(tree)))
        + _ACCEPT * bool(check),
        tests=list(map(_shape, index.tests)),
        benchmarks=list(map(_shape, index.benchmarks)),
        has_buffers=True,
        checks_properties=bool(check) and "ref_kernel" not in names_bound(check),
    )
    name = folder.resolve().name
    return TaskSources(
        name=name,
        files={ORIGINAL: start, **{f"project/{file}": text for file, text in files.items()}},
        start=start,
        origin=Origin.of(FORMAT.name, folder / _INDEX),
        pending=ImportJob("problem", name, problem=problem),
    )


def _read_index(path: Path) -> _Index:
    try:
        data: Any = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not YAML: {' '.join(str(error).split())[:400]}") from error
    return validated(_Index, data, str(path))


def _listed_files(folder: Path, index: _Index) -> dict[str, str]:
    """The Python files that a submission finds beside it, without the problem's harness."""
    sources = {_REFERENCE: _REFERENCE} | {file.name: file.source for file in index.files}
    files = {}
    for name, source in sources.items():
        if name in (index.config.main, _SUBMISSION) or not name.endswith(".py"):
            continue
        # They are stored with the run, so a task.yml must not be able to name just any file.
        path = (folder / source).resolve()
        is_near = path.is_relative_to(folder.resolve().parent.parent) and path.suffix == ".py"
        if not (is_near and name.removesuffix(".py").isidentifier()):
            raise UsageError(
                f"{folder / _INDEX} lists {source!r} as {name!r}. A problem's files are modules "
                "that lie at most two folders above it."
            )
        files[name] = read_text(folder / source)
    return files


def _input_names(reference: ast.Module) -> list[str]:
    """As `ref_kernel` unpacks its tuple."""
    kernels = (
        n for n in reference.body if isinstance(n, ast.FunctionDef) and n.name == "ref_kernel"
    )
    for kernel in kernels:
        parameters = [parameter.arg for parameter in kernel.args.args]
        for node in ast.walk(kernel):
            match node:
                case ast.Assign([ast.Tuple(parts)], ast.Name(name)) if [name] == parameters:
                    names = list(map(ast.unparse, parts))
                    return [
                        name
                        if name.isidentifier() and name != "_" and names.count(name) == 1
                        else f"input_{at}"
                        for at, name in enumerate(names)
                    ]
    return []


def _shape(spec: _Spec) -> Shape:
    """Without the seed, which the judge draws. A list of sizes becomes text such as 96/128."""
    return {
        name: "/".join(map(str, value)) if isinstance(value, list) else value
        for name, value in spec.items()
        if name != "seed"
    }


def _submission(task: TaskSources, winner: str, about: str) -> tuple[str, str]:
    return _SUBMISSION, with_entry_point(winner, _ENTRY_POINT)


FORMAT = Format("gpu_mode", _detect, _read, answer_is_added=True, submission=_submission)
