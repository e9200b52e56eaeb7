"""A rewrite goes back where its selection was, however the model indents it."""

import re

import pytest

from tokend.daemon.lsp.rewriting import MOST_CHARS, Passage, split_comment
from tokend.kernels.errors import BadRequest, TooLarge

METHOD = "    def f(self):\n        return 1\n"
STRING = '    text = """\nfirst\n"""\n    use(text)\n'


def test_the_model_sees_the_text_without_its_margin():
    assert Passage("\n" + METHOD + "\n").text == Passage(METHOD[4:], "    ").text == "def f(self):\n    return 1"


@pytest.mark.parametrize(
    ("selected", "line_before", "answer", "text"),
    [
        (METHOD, "", "\ndef g(self):\n\n    return 2", "    def g(self):\n\n        return 2\n"),
        (METHOD, "", "        def g(self):\n            return 2\n\n", "    def g(self):\n        return 2\n"),
        (METHOD, "", "def g(self):\r\n\treturn 2", "    def g(self):\n        return 2\n"),
        (METHOD[4:-1], "    ", "def g(self):\n    return 2", "def g(self):\n        return 2"),
        (METHOD[2:], "  ", "@cache\ndef f(self):\n    return 1", "  @cache\n    def f(self):\n        return 1\n"),
        ("\tif a {\n\t\tb()\n\t}\n", "", "if c {\n    if d {\n        b()", "\tif c {\n\t\tif d {\n\t\t\tb()\n"),
        ("\tb()\n", "", "if c {\n  b()\n}", "\tif c {\n\t\tb()\n\t}\n"),
        ("\n\n" + METHOD + "\n", "", "pass", "\n\n    pass\n\n"),
        ("a + b", "    x = ", "(\n    a + b\n)", "(\n        a + b\n    )"),
        (" a + b ", "    x =", "b + a", " b + a "),
        (STRING, "", STRING.replace("text", "words"), STRING.replace("text", "words")),
        (STRING, "", 'words = """\nfirst\n"""\nuse(words)', STRING.replace("text", "words")),
        ("        a()\n    b()\n", "", "    c()\nd()", "        c()\n    d()\n"),
        ("        a()\n    b()\n", "", "c()\nb()", "        c()\n    b()\n"),
    ],
)
def test_the_answer_takes_the_selections_indentation_and_surrounding_space(selected, line_before, answer, text):
    assert Passage(selected, line_before).restore(answer) == text


@pytest.mark.parametrize(
    "selected", [METHOD, STRING, "        a()\n    b()\nc()", "\tif a:\n\t    b\n", "  a\n  \n  b\n"]
)
def test_an_answer_that_changes_nothing_gives_the_selection_back(selected):
    passage = Passage(selected)
    assert passage.restore(passage.text) == selected


@pytest.mark.parametrize(
    ("document", "answer", "text"),
    [
        ("«def f(x)»\n    a()\n\n    b()\n", "def f(x):\n    a()\n    b()", "def f(x):"),
        ("def f():\n    a = 1\n«    retrun a\n»", "def f():\n    a = 1\n\n    return a", "    return a\n"),
        ("{\n«  b()\n»}\n", "if (a) {\n  b()\n}", "  if (a) {\n    b()\n  }\n"),
        ("«a()\nb()\n»b()\n", "c()\nb()", "c()\nb()\n"),
        ("    x = f(«a + a», 2)\n", "x = f(2 * a, 2)", "2 * a"),
        ("«print 1\n»if x = 1:\n  return\n", "print(1)\nif x == 1:\n  return\nmore()", "print(1)\n"),
        ("«self.x = x\n»self.z = z\n", "self.x = x\nself.y = y", "self.x = x\nself.y = y\n"),
        ("«import os\n»import sys\n", "import sys", ""),
        ("import os\n«import sys\n»\nmain()\n", "import os\n\nmain()", ""),
        ("    x = f(«a + a»)\n", "double(a)", "double(a)"),
        ("if a:\n\tb()\n«c()\n»", "if d:\n    c()", "if d:\n\tc()\n"),
    ],
)
def test_surroundings_that_the_model_copies_out_are_not_doubled(document, answer, text):
    before, selected, after = re.split("[«»]", document)
    assert Passage(selected, before, after).restore(answer) == text


def test_a_short_selection_is_shown_among_whole_lines():
    lines = "some = text\n" * 200
    assert re.fullmatch(r"(some = text\n){49}x = 1(\nsome = text){50}", Passage("x = 1\n", lines, lines).context)
    assert Passage(lines, lines, lines).context is None


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("a()\n  // FIXME - use b\n  c() // no\n", ("use b", "a()\n  c() // no\n")),
        ("/* be quick */\nf();", ("be quick", "f();")),
        ("#include <a.h>\n--i; // no\n", None),
    ],
)
def test_a_comment_is_taken_out_of_its_text(text, parts):
    assert split_comment(text) == parts


def test_nothing_and_too_much_are_refused():
    with pytest.raises(BadRequest, match="select some text"):
        Passage(" \n")
    with pytest.raises(TooLarge, match="at most 65,536"):
        Passage("x" * (MOST_CHARS + 1))
