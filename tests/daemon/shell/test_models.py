"""`pull`, `models`, `rm`, `ps` and `inspect`, and the first run, against a stand-in for Hugging Face."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
from checkpoints import write_checkpoint
from fake_hub import COMMIT, serving_hub
from rewriting import rewrite
from terminal import Shell
from wire import PATIENCE, lines

from tokend.models.default import DEFAULT_MODEL


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    write_checkpoint(folder, shard_size="300KB")
    return folder


@pytest.fixture
def hub(tmp_path, checkpoint, tiny_model):
    with serving_hub(tmp_path) as server:
        shutil.copytree(checkpoint, server.root / "a/Raw")
        rewrite(tiny_model(), server.root / "a/Ready/m-Q4_0.gguf", split_max_tensors=15)
        rewrite(tiny_model(seed=1), server.root / "a/Ready/m-Q6_K.gguf")
        yield server


@pytest.fixture
def shell(tmp_path, hub):
    with Shell(tmp_path, XDG_CONFIG_HOME=str(tmp_path / "config"), **hub.variables) as opened:
        yield opened


def configure(shell, text):
    (shell.folder / "config/tokend").mkdir(parents=True, exist_ok=True)
    (shell.folder / "config/tokend/config.toml").write_text(text)


def listing(shell):
    return {row["name"]: row for row in json.loads(shell.output("tokend", "models", "--json"))}


def running(shell):
    return json.loads(shell.output("tokend", "ps", "--json"))


def connect(shell, *options, commands=()):
    return json.loads(shell.output("tokend", "connect", *options, stdin=lines(*commands)).splitlines()[0])


def on_disk(shell):
    """The bytes of the models and downloads, counted another way."""
    files = [*shell.folder.glob("hf/hub/*/blobs/*"), *shell.folder.glob("cache/models/**/*.gguf")]
    return sum(file.stat().st_size for file in files)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def test_what_is_pulled_is_listed_inspected_and_removed_to_the_last_byte(shell, hub):
    status, stdout, stderr = shell.run("tokend", "pull", "a/Raw", "a/Raw:f16", "a/Ready", "a/Ready:Q6_K")
    assert status == 0 and "\r" not in stderr and all(line.startswith("tokend: ") for line in stderr.splitlines())
    configure(shell, "model = 'Ready'\naliases.exact = 'Raw:F16'\nmodels.Raw.ctx = 64\nmodels.Rae.ctx = 1")
    requests, rows = hub.requests, listing(shell)
    assert [*rows] == ["a/Raw", "a/Raw:F16", "a/Ready", "a/Ready:Q6_K"]
    assert [row["path"] for row in rows.values()] == stdout.splitlines()
    assert sum(row["bytes"] for row in rows.values()) == on_disk(shell)
    _, table, stderr = shell.run("tokend", "models")
    assert re.search(r"a/Raw:F16 +\S+ kB +alias exact; --ctx=64\na/Ready +\S+ kB +default\n", table) and "Rae" in stderr

    assert json.loads(shell.output("tokend", "inspect", "exact"))["tensors"].keys() == {"F16", "F32"}
    for words in (["inspect", "a/Raw:Q4_0"], ["rm", "Raw", "a/Other"], ["rm", "Raw:Q4_0"], ["rm"]):
        assert shell.run("tokend", *words)[:2] == (2, "")
    assert "left a/Raw:F16\n" in shell.output("tokend", "rm", "Raw", "Ready:q4_0")
    rows = listing(shell)
    assert [*rows] == ["a/Raw:F16", "a/Ready:Q6_K"] and sum(row["bytes"] for row in rows.values()) == on_disk(shell)
    assert "left" not in shell.output("tokend", "rm", "exact", "a/Ready")
    assert not [*shell.folder.glob("cache/models/*"), *shell.folder.glob("hf/hub/models--*")]
    assert hub.requests == requests


def test_what_another_program_downloaded_is_left(shell):
    fetch = "import huggingface_hub as h; h.snapshot_download('a/Raw'); h.hf_hub_download('a/Ready', 'm-Q6_K.gguf')"
    shell.output(sys.executable, "-c", fetch)
    theirs = on_disk(shell)
    assert json.loads(shell.output("tokend", "inspect", "a/Ready"))["runnable"]
    offline = ["env", "HF_HUB_OFFLINE=1", "tokend", "connect", "-m", "a/Ready", "--threads", 1]
    assert "out of reach" in shell.run(*offline)[2] and shell.run(*offline)[::2] == (0, "")
    shell.output("tokend", "pull", "a/Raw", "a/Ready:Q6_K", "a/Ready:Q4_0")
    assert [row["foreign_bytes"] > 0 for row in listing(shell).values()] == [True, False, True]
    report = shell.output("tokend", "rm", "Raw", "Ready:Q6_K", "Ready:Q4_0")
    assert report.count("no record of downloading") == 2 and "a/Ready:Q6_K, which freed 0 B" in report
    assert on_disk(shell) == theirs and not listing(shell)
    assert (shell.folder / f"hf/hub/models--a--Ready/snapshots/{COMMIT}/m-Q6_K.gguf").is_file()


def test_a_users_own_files_are_never_deleted(shell, hub):
    folder, file = hub.root / "a/Raw", hub.root / "a/Ready/m-Q6_K.gguf"
    before = sorted(hub.root.rglob("*"))
    assert json.loads(shell.output("tokend", "inspect", folder))["runnable"]
    assert [*listing(shell)] == [str(folder)]
    [home] = shell.folder.glob("cache/models/*")
    shutil.copy(file, home / "mine.gguf")
    assert f"left {folder}, which is your own" in shell.output("tokend", "rm", "Raw")
    for own in (file, file.parent, home / "mine.gguf"):
        status, _, stderr = shell.run("tokend", "rm", own)
        assert status == 2 and "leaves it alone" in stderr
    assert sorted(hub.root.rglob("*")) == before and [*home.glob("*.gguf")] == [home / "mine.gguf"]


@pytest.mark.parametrize("afterwards", [["rm", "--leftovers"], ["pull", "a/Ready:Q6_K"]])
def test_a_killed_download_is_counted_until_it_is_removed_or_made_again(shell, hub, afterwards):
    hub.held = "m-Q6_K.gguf"
    with shell.start("tokend", "pull", "a/Ready:Q6_K") as pull:
        try:
            until(lambda: any(map(os.path.getsize, shell.folder.glob("cache/models/*/downloads.jsonl"))))
            assert "Another process" in shell.run("tokend", "rm", "a/Ready")[2]
        finally:
            pull.kill()
    hub.release.set()
    [unfinished] = shell.folder.glob("hf/hub/*/blobs/*.incomplete")
    unfinished.write_bytes(b"x" * 1000)  # the library writes in pieces that are larger than this model
    assert listing(shell) == {"leftovers": {"name": "leftovers", "kind": "leftovers", "bytes": 1000, "of": ["a/Ready"]}}
    shell.output("tokend", *afterwards)
    assert not unfinished.exists() and "leftovers" not in listing(shell)


def test_every_name_of_a_model_reaches_one_daemon_which_rm_stops(shell, hub):
    configure(shell, "model = 'tiny'\naliases.tiny = 'a/Ready:Q6_K'\nmodels.Ready = {ctx = 512, threads = 1}")
    ready = connect(shell, commands=[{"op": "prefill", "text": "A long file. " * 20}])
    [daemon] = running(shell)
    assert (daemon["model"], daemon["pid"], daemon["state"], daemon["context"]) == (
        "a/Ready:Q6_K",
        ready["pid"],
        "ready",
        512,
    )
    for name in ("ready", "a/Ready:q6_k", daemon["path"], os.path.dirname(daemon["path"])):
        assert connect(shell, "-m", name)["pid"] == ready["pid"]
    assert re.search(rf"\na/Ready:Q6_K +{ready['pid']} +ready +cpu +512 ", shell.output("tokend", "ps"))
    imports = shell.run("env", "PYTHONPROFILEIMPORTTIME=1", "tokend", "connect")[2]
    assert re.findall(r"\| +(tomllib|pathlib|logging|numpy|tqdm|shutil)$", imports, re.MULTILINE) == ["tomllib"]
    configure(shell, "models.Ready.ctx = 256")
    assert "without --ctx=256" in shell.run("tokend", "connect", "-m", "Ready")[2]

    shell.output("tokend", "rm", "Ready")
    assert running(shell) == [] and not os.path.exists(daemon["socket"])
    (shell.folder / "state/tokend/conversations").mkdir(parents=True)
    (shell.folder / "state/tokend/conversations/talk.json").write_text("12345")
    saved = sum(file.stat().st_size for file in (shell.folder / "cache").rglob("*") if file.is_file())
    assert {name: row["bytes"] for name, row in listing(shell).items()} == {"prompt cache": saved, "conversations": 5}
    shell.output("tokend", "rm", "--prompt-cache")
    assert saved > 10_000 and [*listing(shell)] == ["conversations"]


def test_ps_shows_a_daemon_that_is_loading_or_hung_and_none_that_died(shell, tiny_model):
    hook = shell.folder / "hook/sitecustomize.py"
    hook.parent.mkdir()
    hook.write_text("import os, signal, sys\nif 'serve' in sys.orig_argv: os.kill(os.getpid(), signal.SIGSTOP)")
    start = ["env", f"PYTHONPATH={hook.parent}", "tokend", "connect", "-m", tiny_model(), "--threads", 1]
    with shell.start(*start, stdin=subprocess.DEVNULL) as client:
        [daemon] = until(lambda: [each for each in running(shell) if each["pid"]])
        try:
            assert (daemon["model"], daemon["state"]) == (str(tiny_model()), "loading")
            until(lambda: os.kill(daemon["pid"], signal.SIGCONT) or client.poll() is not None)
            os.kill(daemon["pid"], signal.SIGSTOP)  # a connection to it would now wait for ever
            configure(shell, "not TOML")
            (shell.folder / "run/tokend/old.lock").write_bytes(b"\xff{")
            assert [(each["pid"], each["state"]) for each in running(shell)] == [(daemon["pid"], "ready")]
        finally:
            os.kill(daemon["pid"], signal.SIGKILL)
    until(lambda: running(shell) == [])
    assert os.path.exists(daemon["socket"]) and shell.run("tokend", "ps") == (0, "", "tokend: no daemon is running\n")


def test_the_first_run_shows_one_bar_at_a_time_and_then_the_answer(shell, hub, checkpoint):
    shutil.copytree(checkpoint, hub.root / DEFAULT_MODEL)
    (hub.root / DEFAULT_MODEL / "chat_template.jinja").write_text("{{ messages[0].content }}")
    hub.held = max(file.name for file in checkpoint.glob("*.safetensors"))
    first = f"tokend: fetching {DEFAULT_MODEL} from Hugging Face"
    with shell.terminal("tokend", "ask", "--threads", 1, "--choices", "yes", "Well?") as terminal:
        terminal.until(
            lambda: re.fullmatch(rf"{first}\ndownloading SmolLM2\S+ +\d+%\|.*\| \S+B/\S+B \S+", terminal.text)
        )
        hub.release.set()
        assert terminal.wait() == 0 and terminal.lines == [first, "yes"]
        assert b"\rconverting SmolLM2" in terminal.raw and terminal.raw.count(b"\n") == 2


def test_ctrl_c_ends_a_download_at_once_and_tidily(shell, hub):
    hub.held = "m-Q6_K.gguf"
    with shell.terminal("tokend", "pull", "a/Ready:Q6_K") as terminal:
        terminal.until(lambda: any(map(os.path.getsize, shell.folder.glob("cache/models/*/downloads.jsonl"))))
        terminal.type("\x03")
        assert terminal.wait() == 130 and "Traceback" not in terminal.text
    assert on_disk(shell) == 0 and not listing(shell)


def test_packed_weights_are_shared_listed_and_removed(shell, hub, smol):
    def serve(model, *flags):
        command = ["tokend", "serve", "-m", model, "--device", "cpu", "--threads", 1, *flags]
        script = lines({"op": "prefill", "text": "Hello"}, {"op": "logits", "full": True})
        return json.loads(shell.output(*command, stdin=script).splitlines()[-1])["logits"]

    def entries():
        return {file: file.stat().st_mtime_ns for file in shell.folder.glob("cache/weights/*")}

    (hub.root / "a/Smol").mkdir()
    (hub.root / "a/Smol/m-Q8_0.gguf").symlink_to(smol)
    expected = serve(smol, "--no-weight-cache")
    assert serve(smol, "--weight-cache-bytes", "1M") == expected and not entries()
    assert serve(smol) == expected and len(entries()) == 1
    first = entries()
    assert serve(smol) == expected and entries() == first

    assert serve("a/Smol") == expected
    size = next(iter(first)).stat().st_size
    rows = listing(shell)
    assert (rows["a/Smol"]["packed_bytes"], rows["weight cache"]["bytes"]) == (size, 2 * size)
    shell.output("tokend", "rm", "Smol")
    assert entries() == first
    assert "your own" in shell.output("tokend", "rm", smol) and not entries() and os.path.exists(smol)
    serve(smol)
    shell.output("tokend", "rm", "--weight-cache")
    assert not entries()
