"""Images in `ask` and `chat`, with a stdio daemon as the oracle."""

import json
import shutil
from pathlib import Path

import pytest
from fake_hub import serving_hub
from image_rig import image_part, pixels, png, saved, turn
from terminal import Shell
from wire import TOKEND, Daemon, lines

from tokend.daemon.protocol.limits import IMAGE_BYTES

A, B = png(0), saved(pixels(1), "JPEG")
LETTERS = {str(token): 1000 for token in range(ord("a"), ord("z") + 1)}  # so that a reply is one plain line
OPTIONS = ["--max-tokens", 12, *(f"--logit-bias={token}={bias}" for token, bias in LETTERS.items())]


@pytest.fixture(scope="module")
def model(seeing_model):
    return seeing_model("qwen3vl")


@pytest.fixture(scope="module")
def shell(tmp_path_factory, model):
    with Shell(tmp_path_factory.mktemp("images"), TOKEND_MODEL=str(model)) as opened:
        opened.output("tokend", "connect", "--threads", 1)
        for name, data in {"a.png": A, "b": B, "notes.txt": b"Notes.\n", "cut.png": A[:-40]}.items():
            (opened.folder / name).write_bytes(data)
        yield opened


@pytest.fixture(scope="module")
def answer(model):
    with Daemon(model) as oracle:
        yield lambda *messages: oracle.call("generate", messages=messages, max_tokens=12, logit_bias=LETTERS)["text"]


def ask(shell, *words, stdin=b""):
    return shell.output("tokend", "ask", *OPTIONS, *words, stdin=stdin).removesuffix("\n")


def session_file(shell, name):
    return shell.folder / f"state/tokend/conversations/{name}.json"


def test_an_image_comes_from_a_file_or_from_stdin(shell, answer):
    assert ask(shell, "-f", "a.png", "What?") == ask(shell, "What?", stdin=A) == answer(turn(A, "What?"))
    assert ask(shell, "-f", "b", "What?") == answer(turn(B, "What?")) != answer(turn(A, "What?"))
    assert ask(shell, "-f", "a.png") == answer(turn(A))


def test_among_other_files_it_has_its_name_and_its_place(shell, answer):
    between = '\n</file>\n\n<file name="notes.txt">\nNotes.\n</file>\n\n'
    expected = answer(turn('<file name="b">\n', B, between, A, "\n\nWhich?"))
    assert ask(shell, "-f", "b", "-f", "notes.txt", "Which?", stdin=A) == expected


def test_each_line_is_asked_about_it(shell, answer):
    expected = [answer(turn('<file name="a.png">\n', A, f"\n</file>\n\n{line}")) for line in ("One?", "Two?")]
    assert ask(shell, "--lines", "-f", "a.png", stdin=b"One?\nTwo?\n").splitlines() == expected


def test_a_session_keeps_the_image_when_its_file_is_gone(shell, answer):
    (shell.folder / "brief.png").write_bytes(A)
    ask(shell, "--session", "plain", "Hello")
    first = ask(shell, "--session", "kept", "-f", "brief.png", "What?")
    (shell.folder / "brief.png").unlink()
    history = [turn(A, "What?"), turn(first, role="assistant"), turn(B, "And?")]
    script = b"/file b\nAnd?\n/undo\n/file b\nAnd?\n"
    replies = shell.output("tokend", "chat", *OPTIONS, "--session", "kept", stdin=script)
    assert replies.split() == [answer(*history)] * 2
    assert [json.loads(session_file(shell, name).read_text())["format"] for name in ("plain", "kept")] == [1, 2]
    assert "[brief.png] What?" in shell.output("tokend", "sessions")


def test_format_2_opens_for_good(shell, answer):
    (path := session_file(shell, "old")).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(Path(__file__).with_name("format2.json").read_bytes())
    expected = answer(turn(png(0, (4, 3)), "What?"), turn("Dots.", role="assistant"), turn("Why?"))
    assert ask(shell, "--session", "old", "Why?") == expected


def test_connect_takes_a_relative_path_from_its_own_folder(shell):
    forms = (
        A,
        image_part("a.png"),
        {"type": "input_image", "image_url": "./a.png"},
        image_part(f"file:{shell.folder}/a.png"),
    )
    script = lines(*({"op": "tokenize", "messages": [turn(form, "Long. " * 20_000)]} for form in forms))
    _, *answers = map(json.loads, shell.output("tokend", "connect", stdin=script).splitlines())
    assert [answer["tokens"] for answer in answers] == [answers[0]["tokens"]] * len(forms)


def test_the_first_image_shows_the_encoders_download(model, answer, tmp_path):
    with serving_hub(tmp_path) as hub, Shell(tmp_path / "home", **hub.variables) as shell:
        shutil.copytree(model.parent, hub.root / "a/b")
        words = "tokend", "ask", "-m", "a/b", "--threads", 1, *OPTIONS, "What?"
        shell.output(*words)
        assert hub.fetched == {model.name}
        status, stdout, stderr = shell.run(*words, stdin=A)
        assert (status, stdout) == (0, answer(turn(A, "What?")) + "\n") and "downloading" in stderr
        assert "downloading" not in shell.run(*words, stdin=A)[2]


def test_a_terminal_shows_a_bar_and_then_only_the_answer(shell):
    script = "from tokend.daemon import cli; from tokend.daemon.shell import reconnecting as r; "
    script += "r.BAR_DELAY_SECONDS = 0; cli.main()"
    (shell.folder / "new.png").write_bytes(png(2, (4, 3)))
    with shell.terminal(*TOKEND[:2], "-c", script, "ask", "-f", "new.png", "--choices", "fine", "Why?") as terminal:
        assert terminal.wait() == 0 and b"reading" in terminal.raw and terminal.lines == ["fine"]


def test_faults_name_the_file(shell, tiny_model):
    (shell.folder / "old.bmp").write_bytes(saved(pixels(0), "BMP"))
    with (shell.folder / "huge.png").open("wb") as file:
        file.write(A)
        file.truncate(IMAGE_BYTES + 1)
    for words, cause in [
        (["-f", "a.png", "-f", "cut.png"], "cut.png: The image is a damaged PNG"),
        (["-f", "cut.png", "--lines"], "cut.png: The image is a damaged PNG"),
        (["-f", "old.bmp"], "old.bmp is an image in a format that is not read"),
        (["-f", "huge.png"], "huge.png is an image of over 32 MiB"),
        (["-f", "a.png", "--raw"], "--raw continues a text"),
        (["-f", "a.png", "--in-parts"], "--in-parts cuts up a text"),
        (["-f", "a.png", "-m", tiny_model()], "use a model that reads images"),
    ]:
        status, stdout, stderr = shell.run("tokend", "ask", *words, "What?", stdin=b"A line.\n")
        assert (status, stdout) == (2, "") and cause in stderr, stderr


def test_a_chat_goes_on_after_a_bad_image(shell, answer):
    script = b"/file cut.png\nWhat?\n/undo\n/undo\nHello\n"
    status, stdout, stderr = shell.run("tokend", "chat", *OPTIONS, stdin=script)
    assert status == 1 and "cut.png: The image is a damaged" in stderr and stdout.split() == [answer(turn("Hello"))]
