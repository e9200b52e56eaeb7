"""A document follows an editor's edits, checked against plain strings."""

import random
import re

import pytest

from tokend.daemon.lsp.document import Document, Point, Span
from tokend.daemon.lsp.recent import EXCERPT_CHARS, RecentFiles

PIECES = ["a", "word ", "\n", "\r\n", "\r", "é", "😀", "\f", "\u2028", "\x85", "\t"]
CODECS = {"utf-8": ("utf-8", 1), "utf-16": ("utf-16-le", 2), "utf-32": ("utf-32-le", 4)}


def document(text, name="a.py", **options):
    return Document(f"file:///{name}", name, text, **options)


def lf(text):
    return re.sub("\r\n?", "\n", text)


@pytest.mark.parametrize("encoding", CODECS)
def test_random_edits_keep_it_equal_to_the_editors_text(encoding):
    rng, (codec, unit) = random.Random(encoding), CODECS[encoding]

    def offset():
        at = rng.randint(0, len(text))
        return at - (at > 0 and text[at - 1 : at + 1] == "\r\n")

    def point(at):
        lines = lf(text[:at]).split("\n")
        units = len(lines[-1].encode(codec)) // unit
        found = ours.point(len(lines) - 1, units)
        assert found == (len(lines) - 1, len(lines[-1])) and ours.units(found) == units
        return found

    text, ours = "", document("", encoding=encoding)
    for _ in range(2000):
        start, end = sorted((offset(), offset()))
        end = end if rng.random() < 0.2 else start
        added = "".join(rng.choices(PIECES, k=rng.randrange(5)))
        replaced, changed = Span(point(start), point(end)), text[:start] + added + text[end:]
        assert ours.select(replaced).text == lf(text[start:end])
        ours.edit(replaced, added) if rng.random() < 0.9 else ours.set_text(changed)
        text = changed
        at, chars = offset(), rng.choice([1, 7, 10_000])
        assert ours.before(point(at), chars) == lf(text[:at])[-chars:]
        assert ours.after(point(at), chars) == lf(text[at:])[:chars]


def test_a_position_beyond_the_text_or_inside_a_character_is_moved_back():
    ours = document("a😀b\r\nc")
    assert [ours.point(0, 99), ours.point(9, 0), ours.point(0, 2)] == [(0, 3), (1, 1), (0, 1)]


def test_half_a_surrogate_pair_keeps_its_width():
    assert document("\ud83dx").after(Point(0, 0), 9) == "\ufffdx"


def test_the_cursor_is_put_at_the_end_of_a_change_however_it_was_sent():
    ours = document("one\nf()\nthree\n")
    ours.set_text("one\nf(x)\nthree\n")
    assert ours.cursor == (1, 3)
    ours.edit(Span(Point(1, 0), Point(2, 0)), "f(x)\n    \n")
    assert ours.cursor == (2, 4)


def test_a_selection_is_found_after_edits_around_it_and_not_after_one_inside():
    ours = document("a\nb\nc\nd\n")
    selection = ours.select(Span(Point(1, 0), Point(3, 0)))
    ours.edit(Span(Point(1, 0), Point(1, 0)), "new\n")
    ours.edit(Span(Point(4, 0), Point(4, 1)), "last\nlines")
    ours.set_text("top\na\nnew\nb\nc\nlast\nlines\n")
    assert ours.find(selection) == ((3, 0), (5, 0))
    ours.edit(Span(Point(4, 1), Point(4, 1)), "!")
    assert ours.find(selection) is None


@pytest.mark.parametrize(("text", "ending"), [("a\r\nb", "\r\n"), ("a\rb\r", "\r"), ("a", "\n"), ("a\nb\n", "\n")])
def test_new_text_gets_the_documents_line_ending(text, ending):
    assert document(text).with_line_endings("x\ny", 1) == f"x{ending}y"


def test_recent_files_are_the_latest_in_the_order_of_their_names_and_outlast_closing():
    recent, files = RecentFiles(), [document(f"{name} = 1\n", name) for name in ("old", "z", "b", "current")]
    for file in (*files, document("KEY=1\n", "config/.env"), document("\n", "empty")):
        recent.use(file)
    recent.close(files[1])
    assert [(file.name, file.text) for file in recent.beside(files[3], 2)] == [("b", "b = 1\n"), ("z", "z = 1\n")]


@pytest.mark.parametrize("row", [0, 5000, 9999])
def test_an_excerpt_is_whole_lines_around_the_cursor(row):
    recent, long = RecentFiles(), document("".join(f"line {number}\n" for number in range(10_000)))
    long.cursor = Point(row, 2)
    recent.use(long)
    [excerpt] = recent.beside(document("", "other"), 1)
    assert f"line {row}\n" in excerpt.text and re.fullmatch(r"(line \d+\n)+", excerpt.text)
    assert EXCERPT_CHARS - 30 < len(excerpt.text) <= EXCERPT_CHARS
