import libcst as cst
import pytest

from flopsmith.pysource.dataflow import Code

SOURCE = """\
# A header.

A = 1  # One.


@decorated
class B:
\tdef f(self, x=(2, 3)):
\t\treturn x; pass
C = A
# A footer.
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("source", [SOURCE, SOURCE.rstrip(), SOURCE.partition("\n# A footer")[0]])
def test_an_edit_changes_its_node_and_no_other_text(source, newline):
    code = Code(source := source.replace("\n", newline))
    numbers = [node for node in code.nodes if isinstance(node, cst.Integer)]
    edited = [code.edited([(number, lambda _: cst.Integer("9"))]) for number in numbers]
    assert [code.text_of(module) for module in edited] == [source.replace(n, "9") for n in "123"]
    assert code.text_of(code.edited([])) == source


def test_an_edit_copies_no_other_statement():
    code = Code(SOURCE)
    one = next(node for node in code.nodes if isinstance(node, cst.Integer))
    edited = code.edited([(one, lambda _: cst.Integer("9"))])
    kept = [old is new for old, new in zip(code.module.body, edited.body, strict=True)]
    assert kept == [False, True, True]


def test_a_file_is_parsed_once():
    assert Code(SOURCE).module is Code(SOURCE).module
