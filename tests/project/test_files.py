"""A file as people save it gives the same text as a clean one, and its bytes can be restored."""

import codecs
import string

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from flopsmith.files import MAX_SOURCE_BYTES, decode, read_text
from flopsmith.protocol.errors import UsageError

WINDOWS_LETTERS = bytes(range(0x80, 0x100)).decode("cp1252", errors="ignore")
UNICODE = {
    "utf-8": str.encode,
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16-le": lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
}
SAVED = UNICODE | {"windows-1252": lambda text: text.encode("cp1252")}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=50)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize("text", ["", "\n", "# Für José\nx = 1\nf(encoding=name)\n"])
def test_a_file_reads_the_same_however_it_was_saved(text, save, newline, tmp_path, caplog):
    (tmp_path / "a b.py").write_bytes(save(text.replace("\n", newline)))
    assert read_text(tmp_path / "a b.py") == text
    assert not caplog.records


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_one_letter_is_enough(save):
    texts = [f"# {start}{letter}\n" for start in ("", "Caf") for letter in WINDOWS_LETTERS]
    assert [decode(save(text)).text for text in texts] == texts


@seeded
@given(st.text(string.printable + WINDOWS_LETTERS + "ядро内核→😀"))
def test_any_text_survives_the_unicode_encodings(text):
    assert {decode(save(text)).text for save in UNICODE.values()} == {text}


@seeded
@given(st.sampled_from([b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE]), st.binary())
@example(b"", b"# \x81 is in no table of Windows-1252\n")
def test_any_bytes_can_be_restored(mark, data):
    file = decode(mark + data)
    assert file.byte_order_mark + file.text.encode(file.encoding) == mark + data


@pytest.mark.parametrize("above", ["", "#!/usr/bin/env python\n"])
@pytest.mark.parametrize(
    ("encoding", "word"), [("koi8-r", "ядро"), ("shift_jis", "核"), ("latin-1", "Ã©")]
)
def test_a_declared_encoding_is_honoured_and_then_dropped(above, encoding, word):
    text = f"{above}# -*- coding: {encoding} -*-\n# {word}\n"
    assert decode(text.encode(encoding)).normalized == text.replace(encoding, "utf-8")


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize("declared", ["ascii", "utf-8", "no-such-codec", "hex"])
def test_a_declaration_that_cannot_be_true_is_passed_over(declared, save):
    assert decode(save(f"# coding: {declared}\n# é\n")).normalized == "# coding: utf-8\n# é\n"


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"#" * (MAX_SOURCE_BYTES + 1), "limit is 256 KB"), (b"a\0b", "not a text")],
    ids=["large", "binary"],
)
def test_what_is_no_source_is_refused(data, message, tmp_path):
    (tmp_path / "k.py").write_bytes(data)
    with pytest.raises(UsageError, match=message):
        read_text(tmp_path / "k.py")
