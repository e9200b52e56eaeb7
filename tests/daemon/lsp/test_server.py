"""The server with real daemons: their starts and ends, their sessions, and trained models' answers."""

import ast
import json
import os
import random
import re
import shlex
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from fake_hub import serving_hub
from lsp_rig import INLINE, Editor, eventually, span
from lsprotocol import types
from pytest_lsp import ClientServerConfig, client_capabilities
from terminal import Shell
from wire import PATIENCE, TOKEND, serve_command

ONE_THREAD = ("--device", "cpu", "--threads", "1")
PROGRESS = {**INLINE, "window": {"workDoneProgress": True}}
CODE = "".join(f"value_{row} = {row}\n" for row in range(300))


@pytest.fixture
def shell():
    with tempfile.TemporaryDirectory() as folder, Shell(Path(folder)) as shell:
        yield shell


def start(shell, *flags, capabilities=INLINE, **settings):
    settings = {"warm": False, "max_tokens": 4, **settings}
    return Editor(*flags, capabilities=capabilities, settings=settings, environment=shell.environment)


def stats(shell, model):
    events = shell.output("tokend", "connect", "--model", model, stdin=b'{"op":"stats"}\n')
    return json.loads(events.splitlines()[-1])


def pid(editor):
    return editor.call("tokend/status")["ready"]["pid"]


def test_editors_share_a_daemon_and_leave_nothing_in_it(shell, tiny_model):
    model = tiny_model()
    with start(shell, "-m", model, *ONE_THREAD) as one, start(shell, "-m", model, *ONE_THREAD) as other:
        for editor, name in [(one, "a.py"), (one, "b.py"), (other, "b.py")]:
            editor.open(CODE, name)
            editor.result(editor.ask(5, 0))
        assert pid(one) == pid(other) and len(stats(shell, model)["sessions"]) == 3
        one.close()
        eventually(lambda: len(stats(shell, model)["sessions"]) == 2)
        one.call("shutdown")
        assert len(stats(shell, model)["sessions"]) == 1
        one.notify("exit")
        other.process.terminate()
        assert (one.process.wait(PATIENCE), other.process.wait(PATIENCE)) == (0, 1)
        assert stats(shell, model)["sessions"] == {}
    shell.run("tokend", "stop")
    assert not any(path.stat().st_size > 4096 for path in (shell.folder / "cache/prompts").rglob("*") if path.is_file())


def test_a_keystroke_computes_only_itself_even_after_an_edit_elsewhere(shell, tiny_model):
    model = tiny_model()
    with start(shell, "-m", model, *ONE_THREAD, lines_before=32) as editor:
        editor.open(CODE)
        editor.result(editor.ask(200, 15))
        arriving = stats(shell, model)["counters"]["computed_tokens"]
        editor.insert(0, 0, "import os\n")
        editor.insert(201, 15, " + f()")
        editor.result(editor.ask(201, 20))
        assert arriving > 300 and 0 < stats(shell, model)["counters"]["computed_tokens"] - arriving <= len(" + f(") + 1


def test_a_daemon_that_died_or_was_stopped_is_replaced_at_the_next_request(shell, tiny_model):
    shell.environment["TOKEND_MODEL"] = str(tiny_model())
    with start(shell, *ONE_THREAD, "--ctx", 256) as editor:  # too little for the first window, as bytes are tokens
        editor.open(CODE)
        editor.result(editor.ask(100, 0))
        first = pid(editor)
        os.kill(first, signal.SIGKILL)
        editor.result(editor.ask(101, 0))
        assert pid(editor) != first
        shell.output("tokend", "stop")
        eventually(lambda: editor.call("tokend/status")["state"] == "stopped")
        editor.result(editor.ask(102, 0))
        assert stats(shell, tiny_model())["counters"]["decoded_tokens"] > 0 and editor.warnings() == []


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-m", "./missing.gguf"], "missing.gguf"),
        (["--daemon", "./no-such-program"], "cannot run ./no-such-program"),
        (["--daemon", *serve_command("./missing.gguf")], "missing.gguf"),
    ],
)
def test_a_daemon_that_cannot_start_is_reported_once(shell, flags, cause):
    with start(shell, *flags, warm=True) as editor:
        editor.open(CODE)
        assert [editor.suggestion(editor.ask(row, 0)) for row in range(3)] == [""] * 3
        [warning], status = editor.warnings(), editor.call("tokend/status")
        assert cause in warning and cause in status["error"] and status["state"] == "failed"


def test_keystrokes_do_not_retry_a_failed_start_and_a_rewrite_does(shell):
    tries = shell.folder / "tries"
    with start(shell, "--daemon", "sh", "-c", f"echo >> {tries}; echo 'tokend: no luck' >&2") as editor:
        editor.open(CODE)
        for row in range(3):
            editor.result(editor.ask(row, 0))
        assert tries.read_text() == "\n" and editor.warnings()[0].endswith("ended as it started: no luck")
        asked = editor.send("tokend/rewrite", textDocument=editor.document, range=span(0, 0, 1, 0), instruction="x")
        assert "no luck" in editor.response(asked)["error"]["message"] and tries.read_text() == "\n\n"


def test_a_daemon_that_keeps_dying_is_left_alone(shell):
    model = {"name": "m", "family": "llama", "vocab": 1, "context": 512}
    ready = {"event": "ready", "protocol": 1, "version": "0", "device": "cpu", "pid": 1, "features": [], "model": model}
    tries = shell.folder / "tries"
    with start(shell, "--daemon", "sh", "-c", f"echo >> {tries}; echo {shlex.quote(json.dumps(ready))}") as editor:
        editor.open(CODE)
        assert [editor.suggestion(editor.ask(row, 0)) for row in range(1, 9)] == [""] * 8
        assert tries.read_text() == "\n" * 5 and "5 times in a minute" in editor.warnings()[-1]


@pytest.mark.parametrize("capabilities", [PROGRESS, INLINE])
def test_a_download_is_shown_and_the_server_answers_meanwhile(shell, tiny_model, capabilities):
    with serving_hub(shell.folder) as hub:
        hub.held = "tiny-Q8_0.gguf"
        (hub.root / "owner/tiny").mkdir(parents=True)
        shutil.copy(tiny_model(), hub.root / "owner/tiny" / hub.held)
        shell.environment |= hub.variables
        with start(shell, "-m", "owner/tiny", *ONE_THREAD, capabilities=capabilities) as editor:
            editor.open(CODE)
            asked = editor.ask(1, 0)
            editor.until(lambda message: re.search("(downloading|fetching) .*tiny", str(message)))
            assert editor.call("tokend/status")["state"] == "starting"
            hub.release.set()
            editor.result(asked)
            kinds = " ".join(params["value"]["kind"] for params in editor.heard("$/progress"))
            assert re.fullmatch("begin( report)+ end" if capabilities is PROGRESS else "", kinds)
            assert len(editor.warnings()) == (capabilities is INLINE) and pid(editor)


def test_every_request_is_answered_amid_random_typing_cancels_and_closes(shell, tiny_model, capfd):
    rng, asked = random.Random(0), []
    with start(shell, "--daemon", *serve_command(tiny_model()), warm=True, lines_before=8, lines_after=2) as editor:
        editor.open(CODE)
        editor.result(editor.ask(0, 0))
        for _ in range(100):
            row, column = rng.choice([3, 3, 3, 200]), rng.choice([0, 99, 99])
            editor.insert(row, column, rng.choice(["a", " ", "\n", "()", "😀"]))
            asked.append(editor.ask(row, column, explicit=rng.random() < 0.2))
            match rng.randrange(10):
                case 0 | 1 | 2:
                    editor.notify("$/cancelRequest", id=asked[-1])
                case 3 | 4 | 5:
                    editor.response(asked[-1])
                case 6:
                    editor.close()
                    editor.open(CODE, rng.choice("abc"))
        assert {editor.response(id).get("error", {}).get("code") for id in asked} <= {None, -32800}
        assert editor.warnings() == []
    assert not re.search("Error|internal|Traceback", capfd.readouterr().err)


def test_a_private_daemon_ends_with_the_server(shell, tiny_model):
    with start(shell, "--daemon", *serve_command(tiny_model()), warm=True) as editor:
        editor.open(CODE)
        daemon = eventually(lambda: editor.call("tokend/status").get("ready"))["pid"]
    with pytest.raises(ProcessLookupError):
        os.kill(daemon, 0)


@pytest.mark.parametrize("flags", [["--daemon"], ["-m", "x", "--daemon", "y"], ["--threads", "1", "--daemon", "y"]])
def test_flags_that_a_private_daemon_would_ignore_are_refused(shell, flags):
    status, stdout, stderr = shell.run("tokend", "lsp", *flags)
    assert (status, stdout) == (2, "") and "--daemon" in stderr


@pytest.mark.asyncio
@pytest.mark.parametrize("name", ["neovim", "emacs", "visual-studio-code"])
async def test_real_editors_capabilities_are_respected(tiny_model, name):
    client = await ClientServerConfig([*TOKEND, "lsp", "--daemon", *serve_command(tiny_model())]).start()
    await client.initialize_session(types.InitializeParams(client_capabilities(name)))
    document = types.TextDocumentIdentifier("file:///a.py")
    client.text_document_did_open(types.DidOpenTextDocumentParams(types.TextDocumentItem(document.uri, "c", 0, "ab")))
    whole = types.Range(types.Position(0, 0), types.Position(0, 2))
    asked = types.CodeActionParams(document, whole, types.CodeActionContext([]))
    actions = await client.text_document_code_action_async(asked)
    context = types.InlineCompletionContext(types.InlineCompletionTriggerKind.Automatic)
    await client.text_document_inline_completion_async(types.InlineCompletionParams(context, document, whole.end))
    await client.shutdown_session()
    assert len(actions) == 4 and client.messages == []


def test_a_trained_model_uses_the_text_below_and_other_files_and_rewrites_a_method(shell, hub_model, tiny_model):
    granite = hub_model("ibm-granite/granite-4.0-350m")
    with start(shell, "-m", granite, *ONE_THREAD, max_tokens=8) as editor:
        editor.open("def main():\n    weight = weigh_\n    print(weight)\n\n\ndef weigh_the_okapi():\n    return 250\n")
        assert editor.suggestion(editor.ask(1, 19)).startswith("the_okapi(")
        editor.open("def feed_the_tapir():\n    \n", "zoo.py")
        assert editor.suggestion(editor.ask(1, 4))[:1].strip()  # at the depth that the editor chose
        editor.open("from zoo import feed_\n", "keeper.py")
        assert editor.suggestion(editor.ask(0, 21)).startswith("the_tapir")

    with start(shell, "-m", tiny_model(), "--rewrite-model", granite, *ONE_THREAD) as editor:
        head, method = "class Counter:\n", "    def add(self, a, b):\n        return a + b\n"
        editor.open(head + method, "counter.py")
        place = {"textDocument": editor.document, "range": span(1, 0, 3, 0)}
        text = editor.call("tokend/rewrite", **place, instruction="Rename the method to plus.")["text"]
        assert text.startswith("    def plus(") and ast.parse(head + text).body[0].body
        assert editor.call("tokend/status")["state"] == "stopped"  # the other model was not needed
