"""What the model is shown of a document, and when that stays the same."""

import inspect
import random
import shlex
from itertools import pairwise

import pytest
from msgspec.structs import replace

from tokend.daemon.lsp.window import Limits, Window
from tokend.daemon.protocol.commands import InfillFile

LINES = inspect.getsource(shlex).splitlines(keepends=True)


def around(row, lines=LINES):
    """The text on either side of a new line at `row`."""
    return "".join(lines[:row]), "\n" + "".join(lines[row:])


def anchor(infill):
    return replace(infill, typed="")


def test_the_line_so_far_is_typed_and_the_limits_are_in_lines():
    before, after = around(250)
    infill = Window(Limits(lines_before=40, lines_after=10)).prompt(before + "    x = ", after, "shlex.py")
    assert (infill.typed, infill.name) == ("    x = ", "shlex.py")
    assert before.endswith("\n" + infill.prefix) and 20 <= infill.prefix.count("\n") <= 40
    assert infill.suffix == "\n" + "".join(LINES[250:260])


def test_typing_backspace_closers_and_enter_keep_the_anchor():
    window, (before, after) = Window(Limits()), around(250)
    first = window.prompt(before + "    total", after)
    for typed, closers in [
        ("    tot", ""),
        ("", ""),
        ("    f(", ")"),
        ('    f(["a', '"])'),
        ("    f({\n        ", "\n    })"),
        ("    f({})\n    more = 1\n    ", ""),
    ]:
        assert window.prompt(before + typed, closers + after) == replace(first, typed=typed)


def test_text_after_the_cursor_is_in_the_suffix_and_closers_before_it_are_not():
    window, (before, after) = Window(Limits()), around(250)
    first = window.prompt(before + "x = ", " + 1" + after)
    assert first.suffix.startswith(" + 1\n")
    assert window.prompt(before + "x = f(", ") + 1" + after) == replace(first, typed="x = f(")
    assert window.prompt(before + "x = f() + 1", after).suffix.startswith("\n")


def test_edits_elsewhere_and_visits_to_other_places_keep_the_anchor():
    window, lines = Window(Limits()), list(LINES)
    first = window.prompt(*around(250))
    for row in (0, 7, 300, 60):
        window.prompt(*around(row, lines))
        lines.insert(row, "import this\n")
    assert window.prompt(*around(253, lines)) == first


def test_a_new_window_starts_at_the_same_text_whatever_its_row():
    for shift in (1, 2, 37):
        moved = ["# more\n"] * shift + LINES
        assert Window(Limits()).prompt(*around(250 + shift, moved)) == Window(Limits()).prompt(*around(250))


def test_an_edit_inside_the_window_is_seen():
    window = Window(Limits())
    window.prompt(*around(250))
    assert "okapi" in window.prompt(*around(251, [*LINES[:245], "okapi = 1\n", *LINES[245:]])).prefix
    assert "okapi" in window.prompt(*around(250, [*LINES[:255], "okapi = 1\n", *LINES[255:]])).suffix


def test_an_anchor_from_a_short_document_does_not_hide_a_long_one():
    window = Window(Limits())
    window.prompt("x = 1\n", "")
    assert len(window.prompt("".join(LINES[:100]) + "x = 1\n", "").prefix) > 1000
    assert len(window.prompt("x = 1\n", "\n" + "".join(LINES)).suffix) > 500


def test_walking_down_a_file_seldom_moves_the_start():
    window = Window(Limits())
    prefixes = [window.prompt(*around(row)).prefix for row in range(300)]
    assert sum(not later.startswith(prefix) for prefix, later in pairwise(prefixes)) <= 12


def test_a_worn_anchor_is_replaced_only_once_the_next_is_kept():
    window, (before, after) = Window(Limits(lines_before=32)), around(250)
    first = window.prompt(before, after)
    assert window.next_prompt(before, after) == first
    before += "x = 1\n" * (30 - first.prefix.count("\n"))
    renewed = window.next_prompt(before, after)
    assert renewed.typed == "" and anchor(window.prompt(before, after)) == first
    window.keep(renewed)
    assert window.prompt(before, after) == renewed


def test_a_line_added_above_the_top_is_shown_once_there_is_time():
    window, (before, after) = Window(Limits()), around(50)
    first = window.prompt(before, after)
    assert window.prompt("import okapi\n" + before, after) == first
    assert window.next_prompt("import okapi\n" + before, after).prefix == "import okapi\n" + before


def test_a_line_of_megabytes_gets_a_small_window_that_typing_keeps():
    rng, window = random.Random(0), Window(Limits())
    line = "".join(f"f({rng.random()}); " for _ in range(100_000))
    first = window.prompt(line, line)
    assert len(first.prefix + first.suffix) < 15_000 and len(first.typed) <= 160
    assert window.prompt(line + "g", line) == replace(first, typed=first.typed + "g")


def test_files_share_the_room_that_is_left_in_their_order():
    files = [InfillFile("long.py", "x = 1\n" * 10_000), InfillFile("short.py", "y = 2")]
    long, short = Window(Limits(context=1024)).prompt(*around(250), files=files).files
    assert short == files[1] and long.text.endswith("\n") and 500 < len(long.text) < 1024


@pytest.mark.parametrize("seed", range(8))
def test_any_prompt_is_the_documents_own_text_within_the_limits(seed):
    rng = random.Random(seed)
    limits = Limits(
        lines_before=rng.choice([0, 1, 5, 128]), lines_after=rng.choice([0, 3, 32]), context=rng.choice([128, 8192])
    )
    window, text, cursor = Window(limits), "".join(LINES), 0
    for _ in range(300):
        cursor = rng.randrange(len(text)) if rng.random() < 0.2 else cursor
        added = rng.choice(["a", "\n", " ", "(", "x" * 300, ""])
        text, cursor = text[:cursor] + added + rng.choice(["", ")"]) + text[cursor:], cursor + len(added)
        infill = rng.choice([window.prompt, window.next_prompt])(text[:cursor], text[cursor:])
        shown = infill.prefix + infill.typed
        assert text[:cursor].endswith(shown) and shown.count("\n") <= limits.lines_before
        left_out, found, _ = text[cursor:].partition(infill.suffix)
        assert found and not left_out.strip(" \n)]}>\"'`;,:") and infill.suffix.count("\n") <= limits.lines_after + 1
        assert len(shown + infill.suffix) <= 3 * limits.context


def test_shrinking_halves_the_window_and_comes_to_an_end():
    window, sizes = Window(Limits(context=1024)), []
    while window.shrink():
        infill = window.prompt(*around(250))
        sizes.append(len(infill.prefix + infill.typed + infill.suffix))
    assert sizes[0] < 1536 and sizes[-1] < 32 and len(sizes) < 10
