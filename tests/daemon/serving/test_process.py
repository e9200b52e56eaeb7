"""The daemon as a process on pipes: its stream, its exit statuses, and its manners."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from wire import ENDLESS, PATIENCE, TOKEND, Daemon, lines, pipe, serve_command

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
SHORT = {"op": "generate", "text": "x", "max_tokens": 3, "ignore_eos": True}
LONG_PREFILL = {"op": "prefill", "tokens": list(range(200)) * 900, "progress": True}


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model(context=200_000)


@contextlib.contextmanager
def started(command, **popen):
    with subprocess.Popen(command, **PIPES | popen) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_script_is_finished_after_its_input_ends(model):
    run, finals = pipe(model, lines(SHORT | {"id": "a"}) + b"\n" + lines(SHORT).rstrip())
    assert (run.returncode, run.stderr) == (0, b"")
    assert sorted((str(final["id"]), final.get("line")) for final in finals) == [("None", 3), ("a", None)]
    anonymous = [event for event in map(json.loads, run.stdout.splitlines()[1:]) if event["id"] is None]
    assert [(event["event"], event["line"]) for event in anonymous] == [("token", 3)] * 3 + [("done", 3)]


def test_each_error_gets_one_line_of_stderr_and_status_1(model):
    script = b"nonsense\n" + lines({"op": "restore", "id": "a\nb", "name": "no\npe"}, SHORT)
    run, finals = pipe(model, script)
    assert run.returncode == 1 and [final.get("code") for final in finals] == ["bad_json", "not_found", None]
    first, second = run.stderr.decode().splitlines()
    assert "line 1: bad_json" in first and "line 2" in second and "not_found" in second


def test_an_id_is_refused_while_in_use_and_free_afterwards(model):
    with Daemon(model) as daemon:
        daemon.send("generate", id=7, **ENDLESS)
        daemon.send("stats", id=7.0)
        assert daemon.call("stats", id="7")["id"] == "7"
        [refusal] = daemon.sent_for("error", 7)
        assert (refusal["code"], refusal["line"]) == ("bad_request", 2) and "in use" in refusal["message"]
        assert daemon.call("cancel", id="c", target=7)["found"] and daemon.wait(7)["finish"] == "cancelled"
        assert not daemon.call("cancel", id="d", target=7)["found"]
        daemon.send("stats", id=7)
        with pytest.raises(AssertionError, match=r"a second final event.*'done'"):
            daemon.next_event()


def test_shutdown_finishes_what_came_before_and_admits_nothing_more(model):
    with Daemon(model) as daemon:
        running = daemon.send("generate", **ENDLESS)
        queued, shutdown = daemon.send(**SHORT), daemon.send("shutdown")
        assert daemon.refusal(**SHORT)["code"] == "shutting_down"
        assert daemon.wait(queued)["finish"] == "length" and not daemon.sent_for("done", shutdown)
        daemon.call("cancel", target=running)
        assert daemon.wait(shutdown) == daemon.events[-1] == {"event": "done", "id": shutdown}
        assert daemon.sent_for("done", running) and daemon.process.wait(PATIENCE) == 1


def test_shutdown_needs_no_end_of_input(model):
    with Daemon(model) as daemon:
        daemon.call("shutdown")
        assert daemon.process.wait(PATIENCE) == 0


@pytest.mark.parametrize("bad", [{"op": "prefill", "txt": "y"}, {"op": "prefill", "text": "y " * 99}])
def test_fail_fast_runs_nothing_behind_an_error(model, tmp_path, bad):
    script = [{"op": "prefill", "text": "x"}, bad, {"op": "decode"}, {"op": "snapshot", "path": str(tmp_path / "s")}]
    with Daemon(model, "--ctx", 64, "--fail-fast") as daemon:
        daemon.write(lines(*(command | {"id": id} for id, command in enumerate(script))))
        first, failed, *behind = (daemon.wait(id) for id in range(4))
        assert daemon.process.wait(PATIENCE) == 1
    assert first["event"] == "done" and failed["code"] in ("bad_request", "context_overflow")
    assert [final["code"] for final in behind] == ["shutting_down"] * 2
    assert not daemon.sent_for("token", 2) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--threads", "0"], "--threads"),
        (["--ctx", "many"], "--ctx"),
        (["--cache-bytes", "-5"], "--cache-bytes"),
        (["--split", "1,nan"], "--split"),
        (["--idle-exit", "5"], "--listen"),
        (["--colour"], "--colour"),
        (["--device", "tpu"], "tpu"),
        (["--model", "/nowhere/\udcff.gguf"], "/nowhere/"),
        (["--trace", "/nowhere/trace.json"], "trace.json"),
    ],
)
def test_a_failed_start_gives_one_error_event_and_status_2(model, flags, named):
    run, _ = pipe(model, [SHORT], *flags)
    [error] = map(json.loads, run.stdout.splitlines())
    assert (run.returncode, error["event"], error["id"]) == (2, "error", None)
    assert named in error["message"] and error["code"] != "internal" and len(run.stderr.splitlines()) == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_a_prefill_quietly(model, number):
    with Daemon(model, stderr=subprocess.PIPE) as daemon, daemon.process.stderr as stderr:
        daemon.wait_for("progress", daemon.send(**LONG_PREFILL))
        daemon.process.send_signal(number)
        assert (daemon.process.wait(10), stderr.read()) == (128 + number, b"")


@pytest.mark.parametrize("script", [[], [LONG_PREFILL | {"progress": False}]], ids=["idle", "prefill"])
def test_it_leaves_when_its_reader_does_with_nothing_to_write(model, script):
    with started(serve_command(model)) as process:
        process.stdout.readline()
        process.stdin.write(lines(*script))
        process.stdin.flush()
        process.stdout.close()
        assert (process.wait(10), process.stderr.read()) == (141, b"")


@pytest.mark.parametrize("how", ["signal", "reader"])
def test_it_leaves_during_a_load_that_never_ends(model, how):
    hang = "import os, time, tokend.models.fetch as f; f.resolve_model = lambda _: (os.write(2, b'.'), time.sleep(999))"
    with started(_main_after(hang, model)) as process:
        assert process.stderr.read(1) == b"."
        process.terminate() if how == "signal" else process.stdout.close()
        assert (process.wait(10), process.stderr.read()) == (143 if how == "signal" else 141, b"")


def test_stray_writes_to_descriptor_1_go_to_stderr(model):
    chatter = (
        "import ctypes, tokend.models.fetch as f; resolve = f.resolve_model;"
        "f.resolve_model = lambda m: (ctypes.CDLL(None).write(1, b'native ', 7), print('python'), resolve(m))[-1]"
    )
    run = subprocess.run(_main_after(chatter, model), input=b"", capture_output=True, timeout=PATIENCE)
    assert json.loads(run.stdout)["event"] == "ready" and run.stderr == b"native python\n"


def _main_after(statements, model):
    arguments = serve_command(model)[len(TOKEND) :]
    return [sys.executable, "-P", "-c", f"{statements}; from tokend.daemon.cli import main; main()", *arguments]


def test_a_text_prompt_imports_nothing_heavy(model):
    command = serve_command(model)
    command.insert(1, "-Ximporttime")
    run = subprocess.run(command, input=lines(SHORT), capture_output=True, timeout=PATIENCE, check=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.decode().splitlines()}
    heavy = {"torch", "gguf", "huggingface_hub", "jinja2", "llguidance", "safetensors", "asyncio"}
    assert "numpy" in imported and not imported & heavy


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="reads Linux's counters")
def test_an_idle_daemon_never_wakes(model):
    with Daemon(model, "--threads", 2) as daemon:
        daemon.call(**SHORT)

        def activity():
            tasks = sorted(Path(f"/proc/{daemon.process.pid}/task").iterdir())
            switches = [(task / "status").read_text().partition("voluntary_ctxt")[2] for task in tasks]
            return switches, [(task / "stat").read_text().split()[13:15] for task in tasks]

        for _ in range(10):  # workers spin a little before they sleep
            before = activity()
            time.sleep(1.1)
            if activity() == before:
                return
        pytest.fail("a thread keeps running")


def test_a_terminal_gets_a_hint_whose_example_works(model):
    keyboard, terminal = pty.openpty()
    with started(serve_command(model), stdin=terminal) as process:
        assert b"terminal" in process.stderr.readline()
        os.write(keyboard, process.stderr.readline() + b"\x04")
        out, _ = process.communicate(timeout=PATIENCE)
    os.close(keyboard), os.close(terminal)
    assert process.returncode == 0 and json.loads(out.splitlines()[-1])["event"] == "done"


def test_a_stdin_that_cannot_be_read_is_named(model):
    with open(os.devnull, "wb") as write_only, started(serve_command(model), stdin=write_only) as process:
        assert process.wait(PATIENCE) == 1 and b"cannot read commands" in process.stderr.read()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_under_stdout_is_named(model):
    with open("/dev/full", "wb") as full, started(serve_command(model), stdout=full) as process:
        assert process.wait(PATIENCE) != 0 and b"cannot write to stdout" in process.stderr.read()
