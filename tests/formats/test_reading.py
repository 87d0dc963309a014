"""What is decided from a file's text alone."""

import pytest

from flopsmith.agents.draft import Draft
from flopsmith.agents.edit_format import EditRefused
from flopsmith.agents.edits import apply_reply
from flopsmith.formats.registry import FORMATS, format_of, read_task
from flopsmith.formats.task import Origin
from flopsmith.protocol.errors import UsageError
from flopsmith.pysource.protected import violation
from flopsmith.store.settings import Settings
from flopsmith.worker.capture.registry import IMPORTERS
from tests.formats.samples import KERNEL_ABOVE_TESTS, OPS, PROBLEM, TESTS, edited, write
from tests.problems.samples import gpu_mode, sol
from tests.support.model_server import block

_SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "windows-1252": lambda text: text.encode("cp1252"),
}


@pytest.mark.parametrize("save", _SAVED.values(), ids=_SAVED)
@pytest.mark.parametrize("text", [PROBLEM, KERNEL_ABOVE_TESTS + TESTS])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text, save):
    text = f"# Café\n{text}"
    write(tmp_path, {"a/t.py": text, "b/t.py": save(text)})
    clean, saved = (read_task(tmp_path / folder / "t.py") for folder in "ab")
    assert (saved.start, saved.pending) == (clean.start, clean.pending)
    assert saved.origin.data == save(text)


@pytest.mark.parametrize(
    ("text", "suffix", "message"),
    [
        ("print(1)\n", "", "is not a task"),
        ("def f(:\n", "", "line 1, is not Python"),
        ("def f(x): ...\n", ":f", "Give --example"),
        ("#" * 300_000, "", "too large"),
        (KERNEL_ABOVE_TESTS.replace("BLOCK-END", "") + TESTS, "", "do not pair up"),
    ],
    ids=["no task", "syntax", "no example", "size", "markers"],
)
def test_a_file_that_is_no_task_is_explained(tmp_path, text, suffix, message):
    write(tmp_path, {"t.py": text})
    with pytest.raises(UsageError, match=message):
        read_task(f"{tmp_path}/t.py{suffix}")


def test_each_format_is_detected_and_has_its_traits(tmp_path):
    write(tmp_path, {"k.py": PROBLEM, "t.py": KERNEL_ABOVE_TESTS + TESTS, "ops.py": OPS})
    write(tmp_path, {"f/task.py": "", "f/kernel.py": ""})
    given = [gpu_mode(tmp_path), sol(tmp_path), "f/kernel.py", "ops.py:pick", "k.py", "t.py"]
    found = [format_of(read_task(tmp_path / name)) for name in given]
    assert found == list(FORMATS)
    assert format_of(read_task("softmax")) == found[2]
    assert [format.name for format in found if format.has_callers] == ["function"]
    assert [format.name for format in found[2:] if format.answer_is_added] == ["kernelbench"]
    assert [format.name for format in found if format.submission] == ["gpu_mode", "sol_execbench"]
    jobs = [read_task(tmp_path / name, shapes=[{"n": 1}]).pending for name in given]
    assert {job.importer for job in jobs} == IMPORTERS.keys()


def test_a_stored_task_in_an_unknown_format_is_named():
    task = read_task("softmax")
    task.origin = Origin(format="onnx", path="m.onnx", encoded="")
    with pytest.raises(UsageError, match="format 'onnx'"):
        format_of(task)


def test_the_tests_begin_at_the_last_line_of_hashes_above_them(tmp_path):
    rule = f"{'#' * 146}\n"
    kernel, tests = f"x = 1\n{rule}{KERNEL_ABOVE_TESTS}", f"{TESTS}{rule}def test_more(): ...\n"
    task = read_task(write(tmp_path, {"t.py": kernel + tests}) / "t.py")
    assert (task.start, task.pending.tests) == (kernel, tests)


@pytest.mark.parametrize("shape", ["4096", "rows=", "rows=-1", "rows=[1]"])
def test_a_bad_shape_is_refused(shape):
    with pytest.raises(UsageError, match="--shape"):
        read_task("softmax", None, Settings(shape=shape).shapes)


@pytest.mark.parametrize(
    ("files", "module"),
    [
        ({"src/lib/__init__.py": "", "ex.py": "from lib.ops import f"}, "lib.ops"),
        ({"ex.py": "from src.lib import ops"}, "src.lib.ops"),
        ({"ex.py": "import sys\nsys.path.append('src/lib')\nimport ops"}, "ops"),
    ],
)
def test_the_module_keeps_the_name_that_the_example_imports(tmp_path, files, module):
    write(tmp_path, {"src/lib/ops.py": "def f(x): ...\n", **files})
    assert read_task(f"{tmp_path}/src/lib/ops.py:f", tmp_path / "ex.py").pending.module == module


def test_an_installed_module_is_found_by_name_and_not_copied(tmp_path):
    task = read_task("jinja2.filters:do_upper", write(tmp_path, {"ex.py": ""}) / "ex.py")
    assert (list(task.files), task.pending.module) == (["original.py"], "jinja2.filters")


def test_an_edit_outside_the_markers_is_not_applied():
    draft = Draft(None, KERNEL_ABOVE_TESTS)
    outside = block("def add_into(x, y, out, n):", "def add_into(x, y, out, n, m=0):")
    assert "outside the EVOLVE-BLOCK" in draft.apply_diff(outside)
    with pytest.raises(EditRefused, match="outside the EVOLVE-BLOCK"):
        draft.finished(outside)
    inside = "    tl.store(out_ptr + offs, total, offs < n)"
    assert "mask=" in draft.finished(block(inside, inside.replace("offs < n", "mask=offs < n")))


def test_a_marker_cannot_be_moved_or_dropped():
    source = KERNEL_ABOVE_TESTS
    assert violation(
        source, edited(source, "    # EVOLVE-BLOCK-END\n", "") + "# EVOLVE-BLOCK-END\n"
    )
    assert violation(source, source.replace("EVOLVE", "evolve"))


def test_a_modules_own_tests_cannot_be_edited():
    source = "def f(x):\n    return x\n\n\ndef test_f():\n    assert f(1) == 1\n"
    assert "tests cannot be edited" in violation(source, edited(source, "== 1", "!= 0"))
    assert violation(source, edited(source, "return x", "return +x")) is None


def test_a_whole_file_may_rename_kernels_but_not_lose_a_public_function():
    assert "_norm[" in apply_reply(OPS, f"```python\n{OPS.replace('_rms', '_norm')}```")
    with pytest.raises(EditRefused, match="does not define `pick`"):
        apply_reply(OPS, f"```python\n{edited(OPS, 'def pick', 'def choose')}```")
