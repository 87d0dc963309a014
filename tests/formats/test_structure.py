"""Fresh floats keep an order or a range only where the original relies on it."""

from contextlib import contextmanager

import pytest
import torch

from flopsmith.worker.capture import structure
from flopsmith.worker.capture.codegen import signatures_of, task_files
from flopsmith.worker.capture.probing import Probe, drafted
from tests.formats.test_call_specs import log_of

RISING = torch.linspace(-2, 2, 9)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def domain_of(body, **args):
    source = f"import torch\n\ndef f({', '.join(args)}):\n    {body}\n"
    [signature] = signatures_of(log_of(args).calls)

    def task_of(signature):
        shapes = dict.fromkeys(("BENCH", "CHECK"), signature.shapes)
        files = task_files([signature], {}, {"LIBRARY_CALLS": True}, shapes)
        return drafted(files | {"original.py": source})

    @contextmanager
    def probe_of(signature):
        with task_of(signature) as task:
            yield Probe(task, "cpu", 60, None)

    structure.settle_structure(signature, source, probe_of)
    with task_of(signature) as task:
        return task.domains


@pytest.mark.parametrize(
    "body", ["return torch.bucketize(x, b)", "assert (b.diff() >= 0).all(); return x[:, None] > b"]
)
@pytest.mark.parametrize("x", [torch.arange(40.0), torch.arange(40.0).sin()])
def test_a_table_stays_sorted_whatever_its_name(body, x):
    assert domain_of(body, x=x, b=RISING) == {"b": "fixed"}


@pytest.mark.parametrize("body", ["return x[:, None] * table", '"Sorted."; return table.sort()[0]'])
def test_data_that_merely_ascends_is_drawn_in_any_order(body):
    assert domain_of(body, x=torch.arange(40.0).sin(), table=RISING) == {}


def test_probabilities_need_both_the_originals_word_and_rows_that_sum_to_one():
    rows, says = torch.arange(80.0).view(2, 40).sin().softmax(-1), '"Of probabilities."; '
    assert domain_of(f"{says}return p * 2", p=rows) == {"p": (0, 1)}
    assert domain_of(f"{says}return p * 2", p=rows * 3) == {}
    assert domain_of("return p * 2", p=rows) == {}
