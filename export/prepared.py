"""Turns a winner that has `prepare` into one that prepares its weights by itself."""

import ast

from flopsmith.export.linker import Linker, runtime_source
from flopsmith.formats.task import TaskSources
from flopsmith.protocol.errors import UsageError
from flopsmith.pysource.renaming import rename_globals, unused_name
from flopsmith.pysource.statements import File, names_bound

REFRESH = "refresh_weights"
_ENTRY = '''\
{kept} = {kind}({prepare})
{refresh} = {kept}.refresh


def run({parameters}):
    """Prepares the weights when it first sees them, and again after they change."""
    return {kept}.call({inner}, {{{arguments}}})
'''


def prepares(task: TaskSources, winner: str) -> bool:
    """Whether the judge gives this kernel's `run` what its `prepare` makes."""
    has_weights = "WEIGHTS" in names_bound(File.of(task.files["task.py"]).body)
    has_prepare = "prepare" in names_bound(File.of(winner).body)
    return has_weights and has_prepare and "prepared" in _parameters(winner, "run")


def self_preparing(task: TaskSources, winner: str) -> str:
    """The winner with a `run` that takes the task's inputs alone. It needs no flopsmith."""
    if not prepares(task, winner):
        return winner
    names = _parameters(task.files["task.py"], "reference") or _parameters(task.start, "run")
    names = [name for name in names if name != "prepared"]
    if not {*_parameters(winner, "prepare")} <= {*names}:
        raise UsageError(
            "A kernel with `prepare` is exported by the names of the task's inputs. Define "
            "`reference` in task.py with `def`, or give the start's `run` the same parameters."
        )
    linker = Linker({"run", REFRESH, *names}, "import torch")
    inner = unused_name("run_prepared", names_bound(File.of(winner).body))
    own = linker.add(
        source := rename_globals(winner, {"run": inner}),
        names_bound(File.of(source).body),
        "_winner",
    )
    runtime = linker.add(runtime_source("op_prepared"), ["PreparedWeights"], "_")
    entry = _ENTRY.format(
        kept=linker.new_name("prepared_weights"),
        kind=runtime.names["PreparedWeights"],
        prepare=own.names["prepare"],
        refresh=REFRESH,
        inner=own.names[inner],
        parameters=", ".join(names),
        arguments=", ".join(f"{name!r}: {name}" for name in names),
    )
    return "\n\n\n".join([linker.imports, own.text, runtime.text, entry])


def _parameters(source: str, function: str) -> list[str]:
    found = (line.node for line in reversed(File.of(source).body) if line.name == function)
    if not isinstance(node := next(found, None), ast.FunctionDef):
        return []
    return [given.arg for given in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)]
