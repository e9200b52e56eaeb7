"""`tokend chat`, from a pipe and at a real pseudo-terminal, with a stdio daemon as the oracle."""

import contextlib
import json
import os
import signal
import stat

import pytest
from terminal import Shell
from tiny_models import write_tiny_model
from wire import PATIENCE, Daemon

CONTEXT = 1 << 17
# Only letters can be drawn, so that a reply is one plain line, which ends at --max-tokens.
LETTERS = {str(token): 1000 for token in range(ord("a"), ord("z") + 1)}
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    "<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}"
)
ADVICE = {"general.sampling.temp": 4.0, "general.sampling.top_k": 9}


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("llama", context=CONTEXT)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """It thinks, has a short context, and its file gives advice on sampling."""
    path = tmp_path_factory.mktemp("other") / "other.gguf"
    metadata = {"tokenizer.chat_template": THINKING, "general.name": "thinker", **ADVICE}
    return write_tiny_model(path, "llama", seed=1, context=300, metadata=metadata)


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    with Shell(tmp_path_factory.mktemp("chat")) as opened:
        yield opened


@pytest.fixture(scope="module")
def options(model):
    biases = [f"--logit-bias={token}={bias}" for token, bias in LETTERS.items()]
    return ("--model", model, "--threads", 1, "--max-tokens", 12, *biases)


@pytest.fixture(scope="module")
def chat(options):
    return ("tokend", "chat", *options)


@pytest.fixture(scope="module")
def reply(model):
    """To a conversation, given as its contents."""
    with Daemon(model) as oracle:
        yield lambda *contents, **fields: answer_of(oracle, contents, **fields)


@pytest.fixture
def session(shell, request):
    return Session(shell, str(abs(hash(request.node.name))))


class Session:
    def __init__(self, shell, name):
        self.name, self.path = name, shell.folder / f"state/tokend/conversations/{name}.json"
        self.option = f"--session={name}"

    @property
    def contents(self):
        return [each["content"] for each in json.loads(self.path.read_text())["messages"]] if self.path.exists() else []


def answer_of(oracle, contents, **fields):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]
    return oracle.call("generate", messages=messages, **{"max_tokens": 12, "logit_bias": LETTERS} | fields)["content"]


def daemon_pid(shell, model):
    return json.loads(shell.output("tokend", "connect", "--model", model, "--threads", 1).splitlines()[0])["pid"]


def send(process, line):
    process.stdin.write(line.encode() + b"\n")
    process.stdin.flush()


def turn(process, line):
    send(process, line)
    return process.stdout.readline().decode().removesuffix("\n")


class TestPipe:
    def test_each_line_is_a_turn_and_only_replies_reach_stdout(self, shell, chat, reply):
        first = reply("One")
        stdout = shell.output(*chat, stdin=b"One\r\n\n/help\n/model\nTwo\n/exit\nThree\n")
        assert stdout == f"{first}\n{reply('One', first, 'Two')}\n"

    @pytest.mark.parametrize("seed", [[], ["--seed", 1]], ids=["drawn", "given"])
    def test_a_retry_gives_another_reply_in_place_of_the_last(self, shell, chat, session, seed):
        stdout = shell.output(*chat, *seed, "--max-tokens", 60, session.option, stdin=b"One\n/retry\n/retry\n")
        assert len(set(stdout.split())) == 3 and session.contents == ["One", stdout.split()[-1]]

    def test_a_bad_option_is_refused_before_anything_is_typed(self, shell, chat):
        status, _, stderr = shell.run(*chat, "--top-p", 2)
        assert status == 2 and "--top-p: " in stderr and "<= 1" in stderr

    def test_undo_takes_back_a_file_that_is_unsent_and_then_a_turn(self, shell, chat, reply, session):
        (shell.folder / "undone.txt").write_text("x")
        script = b"/undo\nOne\nTwo\n/file undone.txt\n/undo\n/undo\nThree\n"
        status, _, stderr = shell.run(*chat, session.option, stdin=script)
        assert status == 1 and "nothing to undo" in stderr
        assert session.contents == ["One", reply("One"), "Three", reply("One", reply("One"), "Three")]

    def test_files_go_with_the_next_message_alone(self, shell, chat, session):
        for name in ("a b.md", "c1.py", "c2.py"):
            (shell.folder / name).write_text(name.upper())
        script = b"/file a b.md\n/file c[2].py 'a b.md'\nOne c1.py\nTwo c2.py\n"
        status, _, stderr = shell.run(*chat, session.option, "-f", "c1.py", stdin=script)
        files = [f'<file name="{name}">\n{name.upper()}\n</file>' for name in ("c1.py", "a b.md", "c2.py", "a b.md")]
        assert status == 0 and session.contents[::2] == ["\n\n".join([*files, "One c1.py"]), "Two c2.py"]
        assert "only the name" not in stderr and "/file c1.py" in shell.run(*chat, stdin=b"Read c1.py\n")[2]

    def test_lines_that_begin_with_a_slash(self, shell, chat, session):
        script = b"//undo\n/etc/hosts is what?\n// a comment\n/nut\n/undo that\n/file\n/file bin\n"
        status, _, stderr = shell.run(*chat, session.option, stdin=script)
        assert status == 1 and session.contents[::2] == ["/undo", "/etc/hosts is what?", "// a comment"]
        assert all(part in stderr for part in ("//nut sends it", "as: /undo", "as: /file PATH", "bin is a folder"))

    def test_the_model_changes_and_brings_its_own_sampling(self, shell, chat, reply, other):
        script = f"One\n/model gone.gguf\n/model {other}\nTwo\n".encode()
        status, stdout, stderr = shell.run(*chat, "--seed", 3, "--reasoning-budget", 0, "--top-k", 5, stdin=script)
        contents, fields = ["One", reply("One"), "Two"], {"seed": 3, "template_args": {"enable_thinking": False}}
        with Daemon(other) as oracle:
            advised, greedy = (answer_of(oracle, contents, temperature=t, top_k=5, **fields) for t in (4, 0))
        assert advised != greedy and stdout.split() == [reply("One"), advised]
        assert status == 1 and "gone.gguf" in stderr and "the model is thinker" in stderr

    def test_a_full_context_loses_nothing(self, shell, chat, model, other, session):
        script = f"One\n{'q' * 400}\n/retry\n/model {model}\n/retry\n".encode()
        status, stdout, stderr = shell.run(
            *chat, "--model", other, "--reasoning-budget=0", session.option, stdin=script
        )
        assert status == 1 and stderr.count("context holds 300; nothing is lost") == 2 and "--ctx" not in stderr
        assert session.contents == ["One", stdout.split()[0], "q" * 400, stdout.split()[1]]

    def test_a_daemon_that_dies_between_turns_or_within_one_loses_nothing(self, shell, chat, model, reply):
        fields = {"max_tokens": 600, "temperature": 1, "seed": 5}
        first = reply("One", **fields)
        with shell.start(*chat, "--max-tokens", 600, "--temperature", 1, "--seed", 5) as process:
            send(process, "One")
            pid, begun = daemon_pid(shell, model), process.stdout.read(1)
            os.kill(pid, signal.SIGKILL)
            assert (begun + process.stdout.readline()).decode() == first + "\n"
            os.kill(daemon_pid(shell, model), signal.SIGKILL)
            assert turn(process, "Two") == reply("One", first, "Two", **fields)
            process.stdin.close()
            assert process.wait(PATIENCE) == 0

    def test_a_session_is_shared_with_an_ask_that_runs_meanwhile(self, shell, chat, options, reply, session):
        session.path.parent.mkdir(parents=True, exist_ok=True)
        old = [{"role": "user", "content": "Old"}, {"role": "assistant", "content": "Yes"}]
        session.path.write_text(json.dumps({"format": 1, "messages": old}))
        with shell.start(*chat, session.option) as process:
            contents = ["Old", "Yes", "One", turn(process, "One"), "Two"]
            contents += [shell.output("tokend", "ask", *options, session.option, "Two").strip(), "Three"]
            contents += [turn(process, "Three"), "Four"]
            contents += [shell.output("tokend", "ask", *options, session.option, "Four").strip()]
            stderr = process.communicate(b"/undo\n", timeout=PATIENCE)[1].decode()
        assert session.contents == contents and contents[7] == reply(*contents[:7]) and "nothing was done" in stderr

    def test_a_conversation_is_saved_and_listed_and_a_new_one_leaves_it(self, shell, chat, reply, session):
        script = f"/system Be brief.\nOne\x1b[2J\n/save {session.name}\nTwo\n/new\nThree\n/save {session.name}\n"
        status, stdout, stderr = shell.run(*chat, stdin=script.encode())
        assert session.contents == ["Be brief.", "One\x1b[2J", stdout.split()[0], "Two", stdout.split()[1]]
        assert status == 1 and f"a session {session.name} already" in stderr
        session.path.with_name("torn.json").write_text("{")
        listed = {each["name"]: each for each in json.loads(shell.output("tokend", "sessions", "--json"))}
        assert (listed[session.name]["turns"], listed[session.name]["path"]) == (2, str(session.path))
        [row] = [line for line in shell.output("tokend", "sessions").splitlines() if line.startswith(session.name)]
        assert row.endswith("One^[[2J") and "damaged" in listed["torn"]["error"]


def at_prompt(terminal):
    terminal.until(lambda: terminal.is_raw and terminal.lines[-1] == ">>>")


def enter(terminal, keys):
    """Types something, and waits for the next prompt."""
    before = terminal.lines
    terminal.type(keys)
    terminal.until(lambda: len(terminal.lines) > len(before))
    at_prompt(terminal)


@contextlib.contextmanager
def chatting(shell, *command, **popen):
    with shell.terminal(*command, **popen) as terminal:
        at_prompt(terminal)
        yield terminal
        terminal.type("\x04")
        assert terminal.wait() == 0 and not terminal.is_raw and "Traceback" not in terminal.text


class TestTerminal:
    def test_lines_are_edited_and_kept_in_a_private_history(self, shell, chat, reply, session):
        with chatting(shell, *chat) as terminal:
            enter(terminal, "dropped\x03")
            enter(terminal, "wrld\x1b[D\x1b[D\x1b[Do\x01Hello \r")
            assert f">>> Hello world\n{reply('Hello world')}\n" in terminal.text
            enter(terminal, "newer\r")
        with chatting(shell, *chat, session.option) as terminal:
            terminal.type("\x1b[A\x1b[A")
            terminal.expect(">>> Hello world")
            enter(terminal, "!\r")
        assert session.contents[0] == "Hello world!"
        assert stat.S_IMODE((shell.folder / "state/tokend/chat-history").stat().st_mode) == 0o600

    def test_a_message_may_have_several_lines(self, shell, chat, session):
        with chatting(shell, *chat, session.option) as terminal:
            enter(terminal, "one\x1b\rtwo\r")
            enter(terminal, '"""\r/undo\r\r  three\r"""\r')
            enter(terminal, "\x1b[200~def f():\r\tpass\r\r// x\x1b[201~ Why?\r")
        assert session.contents[::2] == ["one\ntwo", "/undo\n\n  three", "def f():\n\tpass\n\n// x Why?"]

    def test_ctrl_c_stops_a_reply_and_not_the_chat(self, shell, chat, model, session):
        with chatting(shell, *chat, session.option, "--max-tokens", CONTEXT, "--logit-bias=120=9999") as terminal:
            terminal.type("Go\r")
            terminal.expect("xxxx")
            terminal.type("\x03")
            terminal.expect("stopped")
            at_prompt(terminal)
            asked, kept = session.contents
            assert asked == "Go" and set(kept) == {"x"} and len(kept) < CONTEXT - 100
            stats = ["tokend", "connect", "--model", model]
            terminal.until(lambda: '"running":0' in shell.output(*stats, stdin=b'{"op":"stats"}'))
            enter(terminal, "/undo\r")
            enter(terminal, "\x03")
            assert session.contents == [] and "Ctrl-D or /exit leaves" in terminal.text

    def test_reasoning_is_set_apart_and_stays_out_of_the_answer(self, shell, chat, other, session):
        words = [*chat, "--model", other, "--reasoning-budget", 5, "--max-tokens", 30, "--logit-bias=120=9999"]
        with chatting(shell, *words, session.option) as terminal:
            enter(terminal, "Go\r")
        assert f"[thinking]\nxxxxx\n[done thinking]\n\n{session.contents[1]}\n" in terminal.text
        assert b"\x1b[2mx\x1b[0m" in terminal.raw and set(session.contents[1]) == {"x"}
        assert shell.output(*words, stdin=b"Go\n") == session.contents[1] + "\n"
        assert shell.output("tokend", "ask", *words[2:], "Go") == session.contents[1] + "\n"

    def test_neither_a_reply_nor_a_file_drives_the_terminal(self, shell, chat, session):
        (shell.folder / "t\x1b]0;name\x07.log").write_text("\x1b]0;text\x07")
        with chatting(shell, *chat, session.option, "--logit-bias=27=9999") as terminal:
            enter(terminal, "/file t*.log\r")
            enter(terminal, "Go\r")
        assert "^[" * 12 in terminal.lines and "t^[]0;name^G.log" in terminal.text and b"\x1b]" not in terminal.raw
        with chatting(shell, *chat, session.option) as terminal:
            assert "^[]0;text^G" in terminal.lines and b"\x1b]" not in terminal.raw

    def test_a_dumb_terminal_gets_a_plain_prompt(self, shell, chat, reply):
        with chatting(shell, "env", "TERM=dumb", *chat) as terminal:
            enter(terminal, "One\n")
        assert reply("One") in terminal.lines and b"\x1b" not in terminal.raw.partition(b"leaves.")[2]

    def test_commands_complete_and_replies_can_go_to_a_file(self, shell, chat, reply, tmp_path):
        with open(tmp_path / "replies", "wb") as file, chatting(shell, *chat, stdout=file) as terminal:
            terminal.type("/he\t")
            terminal.expect(">>> /help")
            enter(terminal, "\r")
            assert all(name in terminal.text for name in ("/retry", "/undo", "/file", "/model", "Alt-Enter"))
            enter(terminal, "One\r")
        assert (tmp_path / "replies").read_text() == reply("One") + "\n"
