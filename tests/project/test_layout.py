"""The rules of docs/architecture.md that a tool can check."""

import ast
import re
import subprocess
import sys

import pytest

import flopsmith
from tests.support.machine import ROOT

LAYERS = ["cli", "graph", "store", "export", "report", "agents", "tuner", "prompts", "judge"]
LAYERS += ["profiler", "formats", "pysource", "sandbox", "worker", "protocol"]
ENTRY_POINTS = {ROOT / "graph/run.py"}


def imports(layer):
    for path in sorted(set((ROOT / layer).rglob("*.py")) - ENTRY_POINTS):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


def test_the_drawing_has_the_edges_of_the_graph():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    rows = page.partition("```mermaid\ngraph TD\n")[2].partition("```")[0].splitlines()
    edge = re.compile(r" *(\w+)\S* (-->|-\.->)(?:\|(.+)\|)? (\w+)\S*")
    real = [
        (drawn.source, "-.->" if drawn.conditional else "-->", drawn.data or "", drawn.target)
        for drawn in flopsmith.build_graph("builtin").get_graph().edges
    ]
    assert sorted(edge.fullmatch(row).groups("") for row in rows) == sorted(real)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    allowed = [*LAYERS[LAYERS.index(layer) :], "files", "version"]
    ours = [(path, name) for path, name in imports(layer) if name.startswith("flopsmith.")]
    assert [found for found in ours if found[1].split(".")[1] not in allowed] == []


def test_the_worker_needs_only_what_a_stock_image_has():
    for_the_users_tests = (ROOT / "worker/capture/example.py", "pytest")
    needed = set(imports("worker")) - {for_the_users_tests}
    packages = {name.split(".")[0] for _, name in needed}
    assert packages - sys.stdlib_module_names == {"flopsmith", "numpy", "torch", "triton"}


def test_the_protocol_needs_only_the_standard_library():
    packages = {name.split(".")[0] for _, name in imports("protocol")}
    assert packages - sys.stdlib_module_names <= {"flopsmith"}


def test_tritons_private_api_is_used_in_one_place():
    private = re.compile(r"triton\.(runtime|compiler|knobs|backends)\b")
    sources = (path for layer in LAYERS for path in (ROOT / layer).rglob("*.py"))
    users = {path.parent for path in sources if private.search(path.read_text(encoding="utf-8"))}
    assert users == {ROOT / "worker/triton_api", ROOT / "worker/export/runtime"}


@pytest.mark.slow
def test_the_orchestrator_never_loads_torch():
    code = (
        "import sys, flopsmith.cli.app, flopsmith.cli.mcp_server, flopsmith.judge.doctor\n"
        "from flopsmith.graph import bench, embedded, exporting, standalone\n"
        "print(sorted({'torch', 'triton'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "[]\n"
