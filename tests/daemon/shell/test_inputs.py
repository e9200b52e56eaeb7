"""Files as people save them, and questions that name files."""

import gzip
import os
import random

import pytest

from tokend.daemon.shell import inputs
from tokend.daemon.shell.inputs import Document, files_named_in, read_documents
from tokend.kernels.errors import BadRequest, TooLarge

TEXT = "Café;\u00a01,5 e\u0301\n  \n\t日本 \x1b[1m🙂\x1b[0m "


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"])
def test_every_way_of_saving_gives_the_same_text(folder, monkeypatch, encoding, end):
    monkeypatch.setattr(inputs, "_CHUNK_BYTES", 3)  # which cuts through characters and line ends
    (folder / "note.txt").write_bytes(f"{TEXT}\n \t\n\n".replace("\n", end).encode(encoding))
    assert read_documents(["note.txt"]) == [Document(TEXT, "note.txt")]


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "f is an image"),
        (b"\xff\xd8\xff\xe0\0\x10JFIF\0", "f is an image"),
        (b"GIF89a\1\0\1\0", "f is an image"),
        (b"RIFF\x1a\0\0\0WEBPVP8L", "f is an image"),
        (b"\0\0\0\x18ftypheic\0\0\0\0", "f is an image"),
        (b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\n", "f is a PDF"),
        (gzip.compress(b"text", mtime=0), "binary file"),
        (b"\x7fELF\2\1\1\0\0\0", "binary file"),
        (b"\0\0\0\x20ftypisom", "binary file"),
        (b"\0" * 64, "binary file"),
        (random.Random(0).randbytes(4096), "binary file"),
        ("one\nCafé\n".encode("cp1252"), r"line 2 of f is not UTF-8 text \(byte 0xE9\).*iconv"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_text_is_named(folder, data, named):
    (folder / "f").write_bytes(data)
    with pytest.raises(BadRequest, match=named):
        read_documents(["f"])


def test_a_text_may_begin_as_an_image_does(folder):
    (folder / "f").write_text("GIF89a is a format.")
    assert read_documents(["f"])[0].text == "GIF89a is a format."


def test_a_name_that_is_not_utf8_can_be_sent(folder):
    (folder / (name := os.fsdecode(b"caf\xe9"))).write_text("One")
    assert read_documents([name]) == [Document("One", "caf\ufffd")]


def test_an_empty_file_is_pointed_out(folder, capsys):
    (folder / "f").touch()
    assert read_documents(["f"]) == [Document("", "f")] and "f is empty" in capsys.readouterr().err


def test_files_share_one_limit(folder, monkeypatch):
    monkeypatch.setattr(inputs, "LINE_BYTES", 10)
    (folder / "f").write_text("123456")
    for paths, earlier in [(["f", "f"], []), (["f"], read_documents(["f"]))]:
        with pytest.raises(TooLarge, match="with f, the text is over"):
            read_documents(paths, earlier)


@pytest.mark.parametrize(
    ("question", "found"),
    [
        ("Summarize a.txt", ["a.txt"]),
        ("What is in a.txt?", ["a.txt"]),
        ("Is (`a.txt`), or ./a.txt, like src/b.py:12?", ["a.txt", "src/b.py"]),
        ("Explain a.txt's end and @src/b.py.", ["a.txt", "src/b.py"]),
        ('What\'s in "my notes"?', ["my notes"]),
        ("Read ~/a.txt", ["~/a.txt"]),
        ("What is src . / c.txt for? \0 ~\0 " + "x" * 5000, []),
    ],
    ids=range(7),
)
def test_the_files_that_a_question_names(folder, question, found):
    (folder / "src").mkdir()
    for name in ("a.txt", "src/b.py", "my notes"):
        (folder / name).touch()
    assert files_named_in([question], []) == found
    assert files_named_in([question], [str(folder / "a.txt"), "src/b.py", "my notes"]) == []
