"""What is left of the model's text as a suggestion. In each document, `|` is the cursor."""

import pytest

from tokend.daemon.lsp.trimming import trim


def trimmed(document, text, block=True, ended=True, **options):
    return trim(text, *document.split("|"), block=block, ended=ended, **options)


@pytest.mark.parametrize(
    ("document", "text", "kept"),
    [
        ("f(|)", "a, g(b))", "a, g(b)"),
        ("if f(|)", "a):", "a"),
        ("f(|)", "g(b)", "g(b)"),
        ("f(|)", '")", 2)', '")", 2'),
        ("f(x[|])", "i], y)", "i"),
        ('print("|")', r'a \"b\"")', r"a \"b\""),
        ("f(|)", ")", ""),
        ("Vec<|>", "Box<u8>> = x", "Box<u8>"),
        ("if a |> b:", "- 1 ", "- 1 "),
        ("x = |;", "1;", "1"),
        ("for |:", "x in y:", "x in y"),
        ("def f(|):", "a: int) -> int:", "a: int"),
        ("x = | + offset", "width + offset", "width"),
        ("x = |width + 1", "2 * width", "2 * "),
        ("x = wei|ght", "ght", ""),
        ("x = |size", "items", "items"),
        ("f(|)", "a)\nmore()", "a"),
        ("x = |  ", "1\ny = 2", "1\ny = 2"),
    ],
)
def test_the_rest_of_the_line_is_not_repeated(document, text, kept):
    assert trimmed(document + "\n", text).text == kept


@pytest.mark.parametrize(
    ("document", "text", "kept"),
    [
        ("    |\n    return x\n", "x = 1\n    return x\n    y = 2", "x = 1"),
        ("    |\n\n\n    return x\n", "x = 1\n\n    return x", "x = 1"),
        ("    ret|\n    return x\n", "urn x", ""),
        ("|\n    return x\n", "return x", ""),
        ("total = add(|\n    first, second)\n", "first, second)", ""),
        ("  |\n}\n", "if (a) {\n    b();\n  }\n}", "if (a) {\n    b();\n  }"),
        ("|\n}\n", "a();\n}", "a();"),
        ("|\nzero()\nfirst()\nsecond()\n", "new()\nfirst()\nsecond()", "new()"),
        ("    |\n    zero()\n    return None\n", "if a:\n        return None", "if a:\n        return None"),
        ("|\nzero()\nfirst()\nsecond()\n", "first()\nnew()\nsecond()", "first()\nnew()"),
        ("|\n", "again()\nagain()\nagain()", "again()"),
        ("|\n", "    a = 1\n    b = 2\n\ndef other():", "    a = 1\n    b = 2"),
        ("\t|\n", "a()\n\tb()\n}", "a()\n\tb()"),
        ("def f():|\n", "\n    return 1\n\n", "\n    return 1"),
        ("|\n", "  \n\n", ""),
    ],
)
def test_a_block_ends_before_the_text_below_and_with_its_indentation(document, text, kept):
    assert trimmed(document, text).text == kept


def test_a_line_is_final_at_its_newline():
    assert trimmed("x = |\n", "1", block=False, ended=False) == ("1", False)
    assert trimmed("x = |\n", "1\ny", block=False, ended=False) == ("1", True)


def test_a_block_that_was_cut_short_loses_its_unfinished_line():
    assert trimmed("|\n", "a = 1\nb = f(", cut_short=True).text == "a = 1"
    assert trimmed("|\n", "a = f(", cut_short=True).text == "a = f("


def test_no_part_of_a_repetition_is_shown_as_the_text_arrives():
    text = "x = 1\n    return x\n"
    stages = [trimmed("    |\n    return x\n", text[:end], ended=False) for end in range(len(text) + 1)]
    assert all("x = 1".startswith(stage.text) for stage in stages)
    assert [stage.final for stage in stages] == [False] * len(text) + [True]
