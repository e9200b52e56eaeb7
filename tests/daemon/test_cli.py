"""The subcommands other than `serve`, and the flags' values."""

import json
import subprocess
import sys

import pytest
from wire import PATIENCE, TOKEND, Daemon, pipe

from tokend.daemon.protocol.schema import protocol_schema
from tokend.daemon.version import __version__


def tokend(*words):
    return subprocess.run([*TOKEND, *map(str, words)], capture_output=True, text=True, timeout=PATIENCE)


def test_version_and_schema():
    assert tokend("--version").stdout == f"tokend {__version__}\n"
    assert json.loads(tokend("schema").stdout) == protocol_schema()


def test_inspect_describes_a_model(tiny_model):
    facts = json.loads(tokend("inspect", tiny_model("qwen3")).stdout)
    assert (facts["kind"], facts["family"], facts["layers"]) == ("model", "qwen3", 3)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ([], "--help"),
        (["srve"], "serve"),
        (["inspect", "/nowhere/a.gguf"], "a.gguf"),
        (["convert", "/nowhere/model", "/nowhere/a.gguf"], "/nowhere"),
    ],
)
def test_a_failure_is_one_line_and_status_2(words, named):
    run = tokend(*words)
    [line] = run.stderr.splitlines()
    assert (run.returncode, run.stdout) == (2, "") and line.startswith("tokend: ") and named in line


def test_a_reader_that_has_gone_gets_no_traceback():
    with subprocess.Popen([*TOKEND, "schema"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.wait(PATIENCE), process.stderr.read()) == (141, b"")


@pytest.mark.parametrize("size", ["1572864", "1.5M", "1536KiB"])
def test_a_size_may_have_a_unit(tiny_model, size):
    with Daemon(tiny_model(), "--cache-bytes", size) as daemon:
        assert daemon.call("stats")["memory"]["budget"] == 1572864


def test_flags_that_change_only_the_speed_take_effect_and_change_no_token(tiny_model, tmp_path):
    script = [{"op": "generate", "text": "x" * 200, "max_tokens": 20, "temperature": 1, "seed": 1, "ignore_eos": True}]
    split = ["--device", "cpu,cpu", "--split", "1,1", "--no-peer-copy"]
    disk = ["--cache-dir", tmp_path / "cache", "--cache-dir-bytes", "1G", "--trace", tmp_path / "trace.json"]
    _, [plain] = pipe(tiny_model(), script)
    run, [done] = pipe(tiny_model(), script, "--draft-model", tiny_model(layers=1), *split, *disk)
    ready = json.loads(run.stdout.splitlines()[0])
    assert done["tokens"] == plain["tokens"]
    assert ready["device"] == "cpu,cpu" and {"disk_cache", "draft_model"} <= set(ready["features"])
    assert json.loads((tmp_path / "trace.json").read_text())
    assert any(path.is_file() for path in (tmp_path / "cache").rglob("*"))


def test_the_command_line_and_the_protocol_need_no_numpy():
    modules = "tokend.daemon.cli, tokend.daemon.protocol.parsing, tokend.daemon.protocol.events"
    check = f"import sys, {modules}; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", check], timeout=PATIENCE).returncode == 0
