import codecs
import gzip
import os
import random
import unicodedata
from pathlib import Path

import pytest

from examples.mingpt.corpus import MAX_MIB, builtin_text, read_text
from examples.mingpt.errors import BadInput

CLEAN = "Naïve café, 東京 🙂\n\n\tsecond line \n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_marks_and_line_ends_give_the_clean_text(tmp_path: Path, codec: str, newline: str) -> None:
    file = tmp_path / "text"
    file.write_bytes(("\ufeff" + CLEAN.replace("\n", newline)).encode(codec))
    assert read_text(file) == CLEAN


@pytest.mark.parametrize("codec", ["utf-8", "cp1252", "utf-16-le"])
def test_a_named_encoding_reads_a_file_with_no_mark(tmp_path: Path, codec: str) -> None:
    file = tmp_path / "text"
    file.write_bytes("café €5\n".encode(codec))
    assert read_text(file, codec) == "café €5\n"


@pytest.mark.parametrize("codec", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_mark_overrules_the_named_encoding(tmp_path: Path, codec: str) -> None:
    (tmp_path / "text").write_text(CLEAN, encoding=codec)
    assert read_text(tmp_path / "text", "cp1252") == CLEAN


def test_nothing_is_guessed_without_a_mark(tmp_path: Path) -> None:
    text = "\u4e00\u4e8c\u4e09"  # its first byte is zero, as in big-endian ASCII
    (tmp_path / "text").write_text(text, encoding="utf-16-le")
    assert read_text(tmp_path / "text", "utf-16-le") == text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(b"", "is empty", id="empty"),
        pytest.param(codecs.BOM_UTF8 + b" \r\n", "is empty", id="blank"),
        pytest.param(random.Random(0).randbytes(4096), "is binary", id="random"),
        pytest.param(gzip.compress(CLEAN.encode()), "is binary", id="gzip"),
        pytest.param(bytes(range(1, 128)) * 9, "is binary", id="control characters"),
        pytest.param(b"text\n" * 4000 + b"\0", "line 4001 has a NUL", id="a stray NUL"),
        pytest.param(CLEAN.encode("utf-16-le"), "data.encoding=utf-16-le", id="utf-16 with no mark"),
        pytest.param(b"one\ncaf\xe9\n", "not valid utf-8: byte 0xe9 in line 2.*data.encoding", id="cp1252"),
        pytest.param(codecs.BOM_UTF8 + b"one\n\xe9a", "byte 0xe9 in line 2", id="damaged after a mark"),
        pytest.param(CLEAN.encode("utf-16")[:-1], "not valid utf-16", id="cut short"),
    ],
)
def test_bad_content_is_refused(tmp_path: Path, content: bytes, message: str) -> None:
    file = tmp_path / "text"
    file.write_bytes(content)
    with pytest.raises(BadInput, match=message):
        read_text(file)


def test_decomposed_accents_give_the_clean_text(tmp_path: Path) -> None:
    (tmp_path / "text").write_text(unicodedata.normalize("NFD", CLEAN), encoding="utf-8")
    assert read_text(tmp_path / "text") == CLEAN


def test_what_is_not_a_file_is_refused(tmp_path: Path) -> None:
    os.mkfifo(tmp_path / "fifo")
    for name, message in [("absent", "does not exist"), (".", "is a folder"), ("fifo", "is a pipe")]:
        with pytest.raises(BadInput, match=message):
            read_text(tmp_path / name)


def test_a_large_file_is_refused_unread(tmp_path: Path) -> None:
    file = tmp_path / "sparse"
    file.touch()
    os.truncate(file, MAX_MIB * 2**20 + 1)
    with pytest.raises(BadInput, match=f"too large.*{MAX_MIB} MiB"):
        read_text(file)


def test_an_unknown_encoding_is_refused() -> None:
    with pytest.raises(BadInput, match="not a text encoding"):
        read_text(__file__, "utf-9")


def test_the_builtin_text_is_long_enough_to_learn_from() -> None:
    assert len(builtin_text()) > 300_000
