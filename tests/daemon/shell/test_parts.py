"""`tokend ask --in-parts`."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from terminal import Shell

from tokend.daemon.cli import _parser
from tokend.daemon.client import Client
from tokend.daemon.protocol.commands import Generate
from tokend.daemon.shell.inputs import Document
from tokend.daemon.shell.parts import condense, split
from tokend.daemon.shell.questions import Question
from tokend.daemon.shell.reconnecting import ReconnectingClient

CONTEXT = 1024
TEXT = "".join(f"Fact {number} is here.\n" for number in range(400))


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("llama", context=CONTEXT)


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    with Shell(tmp_path_factory.mktemp("parts")) as opened:
        (opened.folder / "facts.txt").write_text(TEXT)
        yield opened


@pytest.fixture(scope="module")
def ask(model):
    return ("tokend", "ask", "--model", model, "--threads", 1, "--max-tokens", 12)


def utf8_size(part):
    return 5 + sum(len(piece.text.encode()) + 3 for piece in part)


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(st.lists(st.text("ab \n.日🙂", max_size=300), min_size=1, max_size=6), st.integers(12, 200))
def test_parts_fit_and_lose_nothing(texts, room):
    parts = list(split([Document(text, str(index)) for index, text in enumerate(texts)], utf8_size, room))
    pieces = [piece for part in parts for piece in part]
    assert all(part and utf8_size(part) <= room for part in parts)
    assert [piece.name for piece in pieces] == sorted(piece.name for piece in pieces)
    assert ["".join(piece.text for piece in pieces if piece.name == str(n)) for n in range(len(texts))] == texts


def test_parts_are_nearly_full_and_end_at_the_ends_of_lines():
    parts = list(split([Document(TEXT)], utf8_size, 500))
    assert all(piece.text.endswith("here.\n") for [piece] in parts) and min(map(utf8_size, parts[:-1])) > 450


class Recording(ReconnectingClient):
    def __init__(self, client):
        super().__init__(None, ())
        self._client, self.asked = client, []

    def call(self, command, *rest):
        done = super().call(command, *rest)
        if isinstance(command, Generate):
            self.asked.append((command.messages[-1]["content"], done.content.strip()))
        return done


@pytest.mark.parametrize("byte", [ord("#"), 0xFF], ids=["letters", "answers that grow when read back"])
def test_all_the_text_and_every_answer_is_read_once(model, byte):
    question = Question(_parser().parse_args(["ask", "--logit-bias", f"{byte}=999", "Why?"]))
    with Recording(Client.spawn(model, ["--device=cpu", "--threads=1"])) as client:
        last = condense(client, question, [Document(TEXT, "facts.txt"), Document("The end.")], [])
    prompts = [prompt for prompt, _ in client.asked]
    pieces = [piece for prompt in prompts for piece in re.findall(r'(?s)name="facts.txt">\n(.*?)\n</file>', prompt)]
    assert "".join(pieces) == TEXT and sum("The end." in prompt for prompt in prompts) == 1
    assert all(prompt.endswith("Why?") for prompt in [*prompts, last])
    assert any("From part" in prompt for prompt in prompts), "the answers were too many to combine at once"
    letter = client.asked[0][1][0]
    assert "".join([*prompts, last]).count(letter) == sum(len(answer) for _, answer in client.asked)


def test_a_text_that_fits_is_answered_as_usual(shell, ask):
    assert shell.run(*ask, "--in-parts", "Why?", stdin=b"Short.") == shell.run(*ask, "Why?", stdin=b"Short.")


def test_the_last_answer_has_the_shape_that_was_asked_for(shell, ask):
    assert shell.run(*ask, "-f", "facts.txt", "Why?")[0] == 2
    assert shell.output(*ask, "--in-parts", "-f", "facts.txt", "--choices", "yes,no", "Why?") in ("yes\n", "no\n")
    answer = shell.output(*ask, "--in-parts", "--schema", '{"enum": [[1], [2]]}', stdin=TEXT[:2000].encode())
    assert json.loads(answer) in ([1], [2])


@pytest.mark.parametrize(("question", "named"), [([], "give one"), (["why " * 240], "leaves too little")])
def test_it_needs_a_question_that_leaves_room(shell, ask, question, named):
    status, stdout, stderr = shell.run(*ask, "--in-parts", "-f", "facts.txt", *question)
    assert (status, stdout) == (2, "") and named in stderr
