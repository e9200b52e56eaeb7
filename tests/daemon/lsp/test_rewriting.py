"""A rewrite goes back where its selection was, however the model indents it."""

import pytest

from tokend.daemon.lsp.rewriting import MOST_CHARS, Passage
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


def test_nothing_and_too_much_are_refused():
    with pytest.raises(BadRequest, match="select some text"):
        Passage(" \n")
    with pytest.raises(TooLarge, match="at most 65,536"):
        Passage("x" * (MOST_CHARS + 1))
