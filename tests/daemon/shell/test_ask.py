"""`tokend ask` against a background daemon, with a stdio daemon as the oracle."""

import json
import os
import pty
import random
import re
import signal
import socket
import stat
import subprocess

import pytest
from terminal import Shell
from tiny_models import write_tiny_model
from wire import PATIENCE, TOKEND, Daemon

from tokend.daemon.cli import _parser
from tokend.daemon.protocol.events import Done, Token
from tokend.daemon.shell.advice import reworded
from tokend.daemon.shell.answers import Printer
from tokend.kernels.errors import OutOfMemory

CONTEXT = 4096
FLAGS = _parser().parse_args(["ask"]).flags


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("llama", context=CONTEXT)


@pytest.fixture(scope="module")
def shell(tmp_path_factory, model):
    with Shell(tmp_path_factory.mktemp("ask")) as opened:
        opened.output("tokend", "connect", "--model", model, "--threads", 1)
        yield opened


@pytest.fixture(scope="module")
def ask(model):
    return ("tokend", "ask", "--model", model, "--max-tokens", 12)


@pytest.fixture(scope="module")
def answer(model):
    with Daemon(model) as oracle:
        yield lambda *messages, **fields: oracle.call("generate", messages=messages, max_tokens=12, **fields)["text"]


def user(content):
    return {"role": "user", "content": content}


def printed(text):
    return text.removesuffix("\n") + "\n"


def one_line(text):
    return re.sub(r"\s*[\n-\r\x1c-\x1e\x85\u2028\u2029]\s*", " ", text.strip()) + "\n"


def test_the_text_goes_before_the_question(shell, ask, answer):
    system = {"role": "system", "content": "Be brief."}
    assert shell.output(*ask, "Why?") == printed(answer(user("Why?")))
    assert shell.output(*ask, stdin=b"Why?\n") == printed(answer(user("Why?")))
    got = shell.output(*ask, "--system", "Be brief.", "Why", "not?", stdin=b"one\ntwo\n")
    assert got == printed(answer(system, user("one\ntwo\n\nWhy not?")))


def test_sampling_options_reach_the_daemon(shell, ask, answer):
    expected = answer(user("Why?"), temperature=1.5, seed=7)
    assert shell.output(*ask, "--temperature", 1.5, "--seed", 7, "Why?") == printed(expected)


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": 3},
        {"top_p": 0.2},
        {"min_p": 0.9},
        {"repeat_penalty": 0.01, "penalty_window": 3},
        {"presence_penalty": -9},
        {"frequency_penalty": -9},
    ],
    ids="+".join,
)
def test_each_sampling_field_has_an_option(shell, ask, answer, fields):
    base = {"temperature": 5, "seed": 7}
    options = [f"--{name.replace('_', '-')}={value}" for name, value in (base | fields).items()]
    expected = answer(user("Why?"), **base, **fields)
    assert expected != answer(user("Why?"), **base) and shell.output(*ask, *options, "Why?") == printed(expected)


def test_stops_and_biases_may_be_repeated(shell, ask):
    abc = [f"--logit-bias={ord(letter)}={bias}" for letter, bias in zip("abc", (900, 800, 700), strict=True)]
    options = [*abc, "--presence-penalty", 300, "--penalty-window", 2, "Why?"]
    assert shell.output(*ask, *options) == "abc" * 4 + "\n"
    assert shell.run(*ask, "--stop", "zz", "--stop", "ca", *options) == (0, "ab\n", "")


def test_a_filter_with_no_temperature_is_pointed_out(shell, ask):
    assert "without --temperature" in shell.run(*ask, "--top-k", 3, "Why?")[2]


def test_a_regex_or_a_grammar_shapes_the_answer(shell, ask):
    (shell.folder / "one.gbnf").write_text('root ::= "one"\r\n')
    assert shell.output(*ask, "--grammar", "one.gbnf", "Why?") == "one\n"
    assert re.fullmatch(r"[0-9]{3}\n", shell.output(*ask, "--regex", "[0-9]{3}", "Why?"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le"])
def test_windows_text_gives_the_same_answer(shell, ask, answer, encoding):
    data = "Café\r\n日本 🙂\r\n".encode(encoding)
    assert shell.output(*ask, "Why?", stdin=data) == printed(answer(user("Café\n日本 🙂\n\nWhy?")))


@pytest.mark.parametrize(
    ("arguments", "stdin", "named"),
    [
        (["Why?"], b"fine\ncaf\xe9\n", "line 2 of stdin is not UTF-8 text (byte 0xE9)"),
        (["Why?"], b"PK\3\4\0\1", "(byte 0x00)"),
        (["Why?"], "hello".encode("utf-16")[:-1], "UTF-16"),
        (["Why?"], b"a " * CONTEXT, "context holds 4096; send less text, or add --in-parts"),
        (["caf\udce9"], b"", "UTF-8"),
        ([], b" \n", "nothing to answer"),
        (["Why?", "--max-tokens", -1], b"", "--max-tokens: expected"),
        (["Why?", "--temperature", 1, "--top-p", 2], b"", "--top-p: expected"),
        (["Why?", "--temperature", "nan"], b"", "--temperature is nan"),
        (["Why?", "--seed", 2**64], b"", "--seed must"),
        (["Why?", "--stop", ""], b"", "--stop is empty"),
        (["Why?", "--logit-bias", "a=1"], b"", "--logit-bias takes"),
        (["Why?", "--logit-bias", "99999=1"], b"", "--logit-bias holds"),
        (["Why?", "--schema", '{"type": "nut"}'], b"", "--schema cannot be enforced"),
        (["Why?", "--raw", "--system", ""], b"", "--raw and --system"),
        (["Why?", "--raw", "--reasoning-budget", 0], b"", "--raw and --reasoning-budget"),
        (["Why?", "--lines", "--in-parts"], b"", "--lines and --in-parts"),
        (["Why?", "--special"], b"", "only with --raw"),
        (["Why?", "-f", "gone.txt"], b"", "no file 'gone.txt'"),
        (["Why?", "-f", "bin"], b"", "bin is a folder"),
        (["Why?", "--schema", "{oops"], b"", "--schema is not valid JSON"),
        (["Why?", "--schema", "gone.json"], b"", "gone.json"),
        (["Why?", "--choices", "a,,b"], b"", "empty label"),
        (["Why?", "--session", "../up"], b"", "--session"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_in_one_line(shell, ask, arguments, stdin, named):
    status, stdout, stderr = shell.run(*ask, *arguments, stdin=stdin)
    assert (status, stdout) == (2, "") and named in stderr and stderr.count("\n") == 1
    assert set(re.findall(r"--[a-z][a-z-]+", stderr)) <= set(FLAGS)


def test_advice_names_only_what_the_command_has():
    error = OutOfMemory("9 tokens need more; raise --cache-bytes, or lower --ctx", needed=9)
    assert reworded(error, FLAGS).message == (
        "9 tokens need more; raise `cache-bytes` in the configuration file, or lower --ctx"
    )


def test_an_empty_file_is_pointed_out(shell, ask):
    (shell.folder / "empty.txt").touch()
    assert "file on stdin is empty" in shell.run("sh", "-c", '"$@" < empty.txt', "sh", *ask, "Why?")[2]


def test_only_an_answer_that_was_cut_short_says_so(shell, ask):
    status, _, stderr = shell.run(*ask, "Why?", "--ignore-eos", "--max-tokens", 3)
    assert status == 0 and "cut short at 3 tokens" in stderr
    status, stdout, stderr = shell.run(*ask, "--choices", "yes, no", "Why?")
    assert (status, stderr) == (0, "") and stdout in ("yes\n", "no\n")
    assert shell.output(*ask, "--choices", "a,b", "--choices", "c,d", "Why?") in ("a,b\n", "c,d\n")


@pytest.mark.parametrize(
    "options",
    [
        ["--choices", "a label of many tokens", "--max-tokens", 3],
        ["--schema", '{"const": "a long string"}', "--max-tokens", 3],
        ["--regex", "one two", "--stop", "two"],
    ],
    ids=lambda options: options[0],
)
def test_a_constrained_answer_that_is_cut_short_is_a_failure(shell, ask, options):
    status, _, stderr = shell.run(*ask, "Why?", *options, "--session", "broken")
    assert status == 1 and "cut short" in stderr and not list(shell.folder.rglob("broken.json"))
    status, stdout, stderr = shell.run(*ask, "--lines", *options, stdin=b"a\nb\n")
    assert (status, stdout) == (1, "\n\n") and "line 2: the answer was cut short" in stderr


@pytest.mark.parametrize("label", ["<think>Hm.</think>So.", "<thin", '<tool_call>{"name": "f"}</tool_call>'])
def test_a_label_is_printed_whatever_markers_it_spells(shell, ask, label):
    assert shell.output(*ask, "--choices", label, "--max-tokens", 40, "Why?") == label + "\n"


@pytest.mark.parametrize("pieces", [["", "", "So", "."], ["", "", "S", ""], [None] * 4], ids=["all", "some", "older"])
def test_only_the_answer_is_printed_whichever_pieces_of_it_come(capfd, pieces):
    printer, texts = Printer(whole=False), ["<think>Hm", "</think>", "So", "."]
    for text, content in zip(texts, pieces, strict=True):
        printer.add(Token(id=1, token=0, text=text, content=content))
    streamed = capfd.readouterr().out
    printer.finish(Done(id=1, text="".join(texts), content="So.", reasoning="Hm"))
    assert streamed == "".join(filter(None, pieces)) and streamed + capfd.readouterr().out == "So.\n"


def test_a_schema_comes_inline_or_from_a_file(shell, ask):
    schema = json.dumps({"enum": [[1], [2]]})
    (shell.folder / "schema.json").write_text(schema, encoding="utf-8-sig")
    inline = shell.output(*ask, "Why?", "--schema", schema)
    assert json.loads(inline) in ([1], [2]) and shell.output(*ask, "Why?", "--schema", "schema.json") == inline


def test_text_is_written_as_it_comes(shell, ask):
    """Each write is a packet of its own on this kind of socket."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    with ours, theirs:
        shell.start(*ask, "Why?", stdout=theirs).communicate(timeout=PATIENCE)
        assert shell.output(*ask, "Why?").startswith(ours.recv(100).decode())
        assert ours.recv(100, socket.MSG_DONTWAIT)


def test_a_closed_pipe_is_quiet(shell, ask):
    with shell.start(*ask, "Why?") as process:
        process.stdout.close()
        process.stdin.close()
        assert (process.stderr.read(), process.wait(PATIENCE)) == (b"", 128 + signal.SIGPIPE)


def test_a_warm_ask_imports_nothing_heavy(shell, ask):
    _, _, imports = shell.run("env", "PYTHONPROFILEIMPORTTIME=1", *ask, "Why?")
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "tokend.daemon.shell.ask" in loaded
    assert not loaded & {
        "numpy",
        "inspect",
        "pathlib",
        "logging",
        "subprocess",
        "platformdirs",
        "dataclasses",
        "importlib.metadata",
        "json",
        "shutil",
        "tqdm",
        "prompt_toolkit",
        "tokend.daemon.shell.model_commands",
        "tokend.models.vision.pictures",
    }


def test_a_model_with_no_chat_template_is_asked_raw(shell, tmp_path):
    base = write_tiny_model(tmp_path / "base.gguf", "llama", metadata={"tokenizer.chat_template": None})
    ask, text = ["tokend", "ask", "--model", base, "--threads", 1, "--max-tokens", 9], "Once <|im_start|> upon"
    status, _, stderr = shell.run(*ask, text)
    assert status == 2 and "no chat template. Add --raw" in stderr and "`" not in stderr
    with Daemon(base) as oracle:
        plain, special = (oracle.call("generate", text=text, special=s, max_tokens=9)["text"] for s in (False, True))
    assert plain != special and shell.output(*ask, "--raw", text) == printed(plain)
    assert shell.output(*ask, "--raw", "--special", text) == printed(special)
    assert shell.output(*ask, "--raw", "--lines", stdin=text.encode()) == one_line(plain)
    status, _, stderr = shell.run("tokend", "chat", "--model", base, stdin=b"Hi\n")
    assert status == 2 and "Choose a chat model" in stderr


def test_control_characters_are_shown_on_a_terminal_and_kept_in_a_pipe(shell, ask):
    label = "a\x1b]0;title\x07\x9b2J\rb"
    words = [*ask, "--max-tokens", 40, "--choices", label, "Why?"]
    assert shell.output(*words) == label + "\n"
    with shell.terminal(*words) as terminal:
        assert (terminal.wait(), terminal.raw) == (0, b"a^[]0;title^GM-^[2J^Mb\r\n")


def test_a_long_input_has_a_bar_on_a_terminal_which_is_gone_before_the_answer(shell, ask):
    """With no delay before the bar, since a tiny model reads anything quickly."""
    (shell.folder / "long.txt").write_text("x y " * 500)
    script = (
        "import tokend.daemon.shell.reconnecting as c, tokend.daemon.cli as cli; c.BAR_DELAY_SECONDS = 0; cli.main()"
    )
    with shell.terminal(*TOKEND[:2], "-c", script, *ask[1:], "-f", "long.txt", "--choices", "fine", "Why?") as terminal:
        assert terminal.wait() == 0 and b"reading" in terminal.raw and terminal.lines == ["fine"]


class TestFiles:
    def test_they_are_named_and_go_in_order_before_stdin(self, shell, ask):
        (shell.folder / "a b.txt").write_text("One\n")
        (shell.folder / "c.txt").write_text("Två\r\n", encoding="utf-16")
        a, c = '<file name="a b.txt">\nOne\n</file>', '<file name="c.txt">\nTvå\n</file>'
        shell.output(*ask, "--session", "files", "-f", "a b.txt", "--file", "c.txt", "Why?", stdin=b"Three")
        shell.output(*ask, "--session", "files", "-f", "-", "-f", "c.txt", stdin=b"Three")
        [path] = shell.folder.rglob("files.json")
        asked = [message["content"] for message in json.loads(path.read_text())["messages"][::2]]
        assert asked == [f"{a}\n\n{c}\n\nThree\n\nWhy?", f"Three\n\n{c}"]

    def test_each_line_is_asked_after_them(self, shell, ask, answer):
        (shell.folder / "rules.txt").write_text("Rules\n")
        expected = answer(user('<file name="rules.txt">\nRules\n</file>\n\nline\n\nWhy?'))
        assert shell.output(*ask, "--lines", "-f", "rules.txt", "Why?", stdin=b"line\n") == one_line(expected)

    def test_one_that_is_only_named_gets_a_hint(self, shell, ask):
        (shell.folder / "my notes.txt").write_text("One\n")
        words = [*ask, "--choices", "x", "Summarize", "my notes.txt"]
        status, stdout, stderr = shell.run(*words)
        assert (status, stdout) == (0, "x\n") and stderr.endswith("add: -f 'my notes.txt'\n")
        assert shell.run(*words, "-f", "./my notes.txt")[2] == ""
        assert shell.run("sh", "-c", '"$@" < "my notes.txt"', "sh", *words)[2] == ""


class TestLines:
    def test_each_line_gets_its_own_answer_in_order(self, shell, ask, answer):
        expected = {line: one_line(answer(user(f"{line}\n\nWhy?"))) for line in ("a", "b" * 99, "c c", "d")} | {
            "": "\n"
        }
        assert len(set(expected.values())) > 2
        lines = [*random.Random(0).choices(list(expected), k=300), "a"]  # more than are read ahead
        assert shell.output(*ask, "--lines", "Why?", stdin="\r\n".join(lines).encode("utf-16")) == "".join(
            map(expected.get, lines)
        )

    def test_only_a_line_feed_ends_a_line(self, shell, ask):
        stdin = "a\rb\r\nc\fd\u2028e\x85f\n\r\ng\r".encode()
        assert shell.output(*ask, "--lines", "--choices", "x\ry\u2028z", stdin=stdin) == "x y z\nx y z\n\nx y z\n"

    def test_a_line_that_is_too_long_keeps_its_place(self, shell, ask):
        stdin = b"one\n" + b"a " * CONTEXT + b"\nthree\n"
        status, stdout, stderr = shell.run(*ask, "--lines", "--choices", "x", stdin=stdin)
        assert (status, stdout) == (1, "x\n\nx\n") and "line 2: " in stderr

    def test_lines_before_an_undecodable_one_are_answered(self, shell, ask):
        status, stdout, stderr = shell.run(*ask, "--lines", "--choices", "x", stdin=b"one\ntwo\ncaf\xe9\nfour\n")
        assert (status, stdout) == (2, "x\nx\n") and "line 3 " in stderr

    def test_answers_come_before_the_input_ends_and_ctrl_c_is_quiet(self, shell, ask):
        with shell.start(*ask, "--lines", "--choices", "x") as process:
            process.stdin.write(b"a\n")
            process.stdin.flush()
            assert process.stdout.readline() == b"x\n"
            process.send_signal(signal.SIGINT)
            assert (process.stderr.read(), process.wait(PATIENCE)) == (b"", 128 + signal.SIGINT)

    def test_a_daemon_that_left_before_the_first_line_is_replaced(self, shell, ask):
        with shell.terminal(*ask, "--threads", 1, "--lines", "--choices", "x", stdin=subprocess.PIPE) as terminal:
            terminal.expect("lines answered: 0")
            shell.output("tokend", "stop")
            terminal.process.stdin.write(b"a\nb\n")
            terminal.process.stdin.close()
            terminal.process.stdin = None
            assert (terminal.wait(), terminal.lines) == (0, ["x", "x"])

    def test_a_terminal_sees_progress(self, shell, ask):
        screen, terminal = pty.openpty()
        process = shell.start(*ask, "--lines", "--choices", "x", stderr=terminal)
        assert process.communicate(b"a\nb\n", timeout=PATIENCE)[0] == b"x\nx\n"
        assert b"lines answered: 2" in os.read(screen, 4096)
        os.close(screen)
        os.close(terminal)


class TestSession:
    def path(self, shell, name):
        [folder] = shell.folder.rglob("conversations")
        return folder / f"{name}.json"

    def test_it_outlives_the_daemon(self, ask, answer, tmp_path):
        system = {"role": "system", "content": "Be brief."}
        first = {"role": "assistant", "content": answer(system, user("One"))}
        with Shell(tmp_path) as shell:
            shell.output(*ask, "--session", "talk", "--system", "Be brief.", "One")
            shell.output("tokend", "stop")
            assert shell.output(*ask, "--session", "talk", "Two") == printed(
                answer(system, user("One"), first, user("Two"))
            )
            path = self.path(shell, "talk")
        assert (stat.S_IMODE(path.stat().st_mode), stat.S_IMODE(path.parent.stat().st_mode)) == (0o600, 0o700)

    def test_asks_at_once_lose_no_turn_and_a_failed_one_adds_none(self, shell, ask):
        for process in [shell.start(*ask, "--session", "busy", word, stdin=subprocess.DEVNULL) for word in "abcd"]:
            process.communicate(timeout=PATIENCE)
        assert shell.run(*ask, "--session", "busy", stdin=b"a " * CONTEXT)[0] == 2
        messages = json.loads(self.path(shell, "busy").read_text())["messages"]
        assert [message["role"] for message in messages] == ["user", "assistant"] * 4
        assert sorted(message["content"] for message in messages[::2]) == list("abcd")

    def test_format_1_is_read_and_anything_else_is_left_alone(self, shell, ask, answer):
        shell.output(*ask, "--session", "kept", "One")
        path = self.path(shell, "kept")
        path.write_text('{"format": 1, "messages": [{"role": "user", "content": "A"}]}')
        assert shell.output(*ask, "--session", "kept", "B") == printed(answer(user("A"), user("B")))
        for content, named in [('{"format": 3}', "format 3"), ('{"format": 1, "mess', "damaged")]:
            path.write_text(content)
            status, _, stderr = shell.run(*ask, "--session", "kept", "C")
            assert status == 2 and named in stderr and path.read_text() == content
