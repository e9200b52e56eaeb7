"""The background daemon's life, and `tokend connect` and `stop`."""

import contextlib
import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import time

import pytest
from terminal import Shell
from wire import PATIENCE, lines, pipe


@pytest.fixture
def shell(tmp_path):
    with Shell(tmp_path) as opened:
        yield opened


@pytest.fixture
def model(tiny_model):
    return tiny_model("llama", context=1 << 17)


def connect(shell, model, *commands, options=()):
    status, stdout, _ = shell.run("tokend", "connect", "--model", model, *options, stdin=lines(*commands))
    return status, [json.loads(line) for line in stdout.split("\n")[:-1]]


def pid(shell, model, *options):
    status, [ready] = connect(shell, model, options=options)
    assert status == 0
    return ready["pid"]


def sockets(shell):
    return list(shell.folder.rglob("*.sock"))


def test_there_is_one_private_daemon_for_each_model(shell, model, tiny_model):
    (shell.folder / "link.gguf").symlink_to(model)
    other = tiny_model("llama", seed=1)
    first, second = pid(shell, model), pid(shell, other)
    assert pid(shell, "link.gguf") == first != second
    folder = shell.folder / "run/tokend"
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700

    assert shell.run("tokend", "stop", "--model", model) == (0, "", "")
    assert len(sockets(shell)) == 1 and pid(shell, other) == second
    assert shell.run("tokend", "stop") == (0, "", "") and not sockets(shell)
    assert shell.run("tokend", "stop") == (0, "", "tokend: no daemon is running\n")


def test_a_replaced_model_file_gets_a_new_daemon(shell, model, tiny_model):
    shutil.copy(model, shell.folder / "m.gguf")
    first = pid(shell, "m.gguf")
    os.replace(shutil.copy(tiny_model("llama", seed=1), shell.folder / "new"), shell.folder / "m.gguf")
    assert pid(shell, "m.gguf") != first


def test_many_at_once_start_one_daemon(shell, model):
    xargs = ["xargs", "-P", 6, "-I", "{}", "tokend", "connect", "--model", model]
    greetings = shell.output(*xargs, stdin=b"x\n" * 6).splitlines()
    assert len(greetings) == 6 and len({json.loads(line)["pid"] for line in greetings}) == 1


def test_a_killed_daemon_is_replaced(shell, model):
    first = pid(shell, model)
    os.kill(first, signal.SIGKILL)
    assert pid(shell, model) != first


def test_asks_get_through_to_daemons_that_keep_leaving(shell, model):
    ask = ["tokend", "ask", "--model", model, "--idle-exit", 0.02, "--choices", "x"]
    assert shell.output("xargs", "-P", 2, "-n", 1, *ask, stdin=b"q\n" * 4) == "x\n" * 4
    deadline = time.monotonic() + PATIENCE
    while sockets(shell):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_an_ask_whose_daemon_leaves_after_greeting_it_starts_another(shell, model):
    _, [ready] = connect(shell, model)
    [path] = sockets(shell)
    shell.output("tokend", "stop")
    with socket.socket(socket.AF_UNIX) as leaving, contextlib.chdir(path.parent):
        leaving.bind(path.name)
        leaving.listen()
        leaving.settimeout(PATIENCE)
        ask = shell.start("tokend", "ask", "--model", model, "--choices", "x", "Why?", stdin=subprocess.DEVNULL)
        with leaving.accept()[0] as client:
            path.unlink()
            client.sendall(lines(ready))
    assert ask.communicate(timeout=PATIENCE) == (b"x\n", b"")


def test_the_disk_cache_serves_the_next_daemon(shell, model):
    prefill = {"op": "prefill", "text": "A long file. " * 100}
    assert connect(shell, model, prefill)[1][-1]["cached"] == 0
    shell.output("tokend", "stop")
    assert connect(shell, model, prefill)[1][-1]["cached"] > 1000


def test_a_long_runtime_path_works(tmp_path, model):
    with Shell(tmp_path, XDG_RUNTIME_DIR=str(tmp_path / ("deep" * 40))) as shell:
        assert pid(shell, model) == pid(shell, model)


def test_with_no_runtime_folder_it_uses_a_private_temporary_one(tmp_path, model):
    with Shell(tmp_path, XDG_RUNTIME_DIR="", TMPDIR=str(tmp_path)) as shell:
        folder = tmp_path / f"tokend-{os.getuid()}"
        folder.mkdir()
        folder.chmod(0o777)
        status, [error] = connect(shell, model)
        assert status == 2 and "mode 700" in error["message"]
        folder.rmdir()
        pid(shell, model)
        assert [path.parent for path in sockets(shell)] == [folder]


@pytest.mark.parametrize(("options", "named"), [(["--model", "bad.gguf"], "bad.gguf"), (["--device", "tpu"], "tpu")])
def test_a_start_up_error_reaches_the_user(shell, model, options, named):
    (shell.folder / "bad.gguf").write_bytes(b"GGUF")
    status, stdout, stderr = shell.run("tokend", "ask", "--model", model, *options, "Why?")
    assert (status, stdout) == (2, "") and named in stderr and stderr.count("\n") == 1
    status, [error] = connect(shell, model, options=options)
    assert status == 2 and named in error["message"]


def test_options_that_come_too_late_are_pointed_out(shell, model):
    pid(shell, model, "--threads", 1)
    assert shell.run("tokend", "connect", "--model", model, "--threads", 1)[2] == ""
    assert "without --ctx=64" in shell.run("tokend", "connect", "--model", model, "--ctx", 64)[2]


def test_connect_is_serve_with_sessions_that_last(shell, model):
    script = [{"op": "prefill", "text": "Hello", "id": 1}, {"op": "decode", "max_tokens": 5, "id": 2}]
    _, expected = pipe(model, script)
    assert connect(shell, model, script[0], {"op": "snapshot", "path": "here.snap"})[0] == 0
    status, events = connect(shell, model, script[1])
    assert status == 0 and events[-1]["state"] == expected[-1]["state"]
    assert (shell.folder / "here.snap").exists()

    status, events = connect(shell, model, {"op": "tokenize", "text": "ab " * 50_000}, {"op": "nope"})
    assert status == 1 and sorted(event["event"] for event in events) == ["done", "error", "ready"]


def test_connect_fails_if_the_daemon_dies_under_it(shell, model):
    with shell.start("tokend", "connect", "--model", model) as process:
        process.stdin.write(lines({"op": "generate", "text": "a", "max_tokens": 1 << 17, "ignore_eos": True}))
        process.stdin.flush()
        ready = json.loads(process.stdout.readline())
        process.stdout.readline()
        os.kill(ready["pid"], signal.SIGKILL)
        process.stdout.read()
        assert process.wait(PATIENCE) == 2 and b"went away" in process.stderr.read()
