import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from checkpoints import write_checkpoint

from tokend.kernels.errors import BadModel, BadRequest, IOFailure, NotFound
from tokend.models.default import DEFAULT_MODEL
from tokend.models.fetch import choose_gguf, resolve_model
from tokend.models.gguf_file import open_gguf

COMMIT = "0" * 40
RESOLVE = """
import json, sys
from tokend.kernels.errors import TokendError
from tokend.models.fetch import resolve_model
def outcome(spec):
    try:
        return str(resolve_model(spec))
    except TokendError as error:
        return f"{error.code}: {error.message}"
outcomes = [outcome(spec) for spec in json.loads(sys.argv[1])]
print(json.dumps([outcomes, sorted({"huggingface_hub", "gguf", "torch"} & set(sys.modules))]))
"""


class HubHandler(BaseHTTPRequestHandler):
    """Serves the folders under `server.root` as repositories."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
        _, owner, name, action, _, *rest = [*path.split("/"), "", ""]
        repository = self.server.root / owner / name
        files = {str(file.relative_to(repository)): file for file in repository.rglob("*") if file.is_file()}
        if action == "resolve" and files:
            self.server.fetched.add("/".join(filter(None, rest)))
            body = files["/".join(filter(None, rest))].read_bytes()
        elif action == "tree" and files:
            body = json.dumps(
                [
                    {
                        "type": "file",
                        "path": key,
                        "size": file.stat().st_size,
                        "oid": hashlib.sha1(file.read_bytes()).hexdigest(),
                    }
                    for key, file in files.items()
                ]
            ).encode()
        else:
            body = json.dumps({"id": name, "sha": COMMIT, "siblings": [{"rfilename": key} for key in files]}).encode()
        self.send_response(200 if files else 404)
        for header in (
            ("Content-Length", len(body)),
            ("ETag", hashlib.sha1(body).hexdigest()),
            ("X-Repo-Commit", COMMIT),
        ):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.root, server.fetched = tmp_path / "hub", set()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def resolve_elsewhere(hub, tmp_path):
    """In a new process, with empty caches and `hub` for Hugging Face: (outcomes, heavy imports, stderr)."""

    def resolve(*specs, **variables):
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_CACHE": str(tmp_path / "hf/hub"),
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
            "TOKEND_CACHE": str(tmp_path / "cache"),
        }
        command = [sys.executable, "-P", "-c", RESOLVE, json.dumps(specs)]
        run = subprocess.run(
            command, env=os.environ | settings | variables, capture_output=True, text=True, timeout=120
        )
        assert run.returncode == 0, run.stderr
        return *json.loads(run.stdout), run.stderr

    return resolve


def test_the_default_model_is_converted_once_and_then_needs_nothing(hub, resolve_elsewhere, tmp_path):
    write_checkpoint(hub.root / DEFAULT_MODEL, shard_size="300KB")
    (hub.root / DEFAULT_MODEL / "pytorch_model.bin").touch()
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(resolve_elsewhere, [None, None])
    assert first[0] == second[0] and (first[2] + second[2]).count("converting") == 1
    assert "torch" not in first[1] + second[1] and "pytorch_model.bin" not in hub.fetched
    assert open_gguf(first[0][0]).tensors["blk.0.attn_q.weight"].type_name == "Q8_0"

    [other], _, _ = resolve_elsewhere(f"{DEFAULT_MODEL}:f16", HF_HUB_OFFLINE="1")
    assert open_gguf(other).tensors["blk.0.attn_q.weight"].type_name == "F16"
    shutil.rmtree(tmp_path / "hf")
    assert resolve_elsewhere(None, f"{DEFAULT_MODEL}:Q8_0", HF_HUB_OFFLINE="1") == (first[0] * 2, [], "")


def test_a_gguf_repository_gives_only_the_parts_asked_for(hub, resolve_elsewhere):
    parts = ["Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf"]
    (hub.root / "a/b/Q6_K").mkdir(parents=True)
    for name in [*parts, "m-Q8_0.gguf", "mmproj-Q6_K.gguf"]:
        (hub.root / "a/b" / name).write_text(name)
    (path, no_quant, no_repository), _, _ = resolve_elsewhere("a/b:q6_k", "a/b:Q2_K", "a/absent")
    assert hub.fetched == set(parts) and [file.read_text() for file in sorted(Path(path).parent.iterdir())] == parts
    assert path.endswith(parts[0])
    assert no_quant.startswith("not_found") and "Q2_K" in no_quant and "m-Q8_0" in no_quant
    assert no_repository.startswith("not_found") and "a/absent" in no_repository
    (again, unreachable), _, _ = resolve_elsewhere("a/b:Q6_K", "a/b:Q8_0", HF_HUB_OFFLINE="1")
    assert again == path and unreachable.startswith("io_error: Cannot download a/b")


def test_an_unknown_architecture_is_refused_before_its_weights_are_fetched(hub, resolve_elsewhere):
    (hub.root / "a/b").mkdir(parents=True)
    (hub.root / "a/b/config.json").write_text('{"model_type": "mamba"}')
    (hub.root / "a/b/model.safetensors").write_text("weights")
    [outcome], _, _ = resolve_elsewhere("a/b")
    assert outcome.startswith("unsupported") and "mamba" in outcome and hub.fetched == {"config.json"}


@pytest.mark.parametrize(
    ("files", "quant", "chosen"),
    [
        (["m.f16.gguf", "m.Q8_0.gguf", "m.Q4_K_M.gguf"], None, ["m.Q4_K_M.gguf"]),
        (["anything.gguf", "mmproj-F16.gguf", "imatrix.gguf"], None, ["anything.gguf"]),
        (["m-BF16.gguf", "m-F16.gguf", "mmproj-F16.gguf"], "F16", ["m-F16.gguf"]),
        (["m-Q4_0_4_4.gguf", "m-q4_0.gguf"], "Q4_0", ["m-q4_0.gguf"]),
        (["m-Q4_0.gguf", "m-Q4_0-00001-of-00002.gguf", "m-Q4_0-00002-of-00002.gguf"], "Q4_0", ["m-Q4_0.gguf"]),
        (["a-Q8_0.gguf", "big-a-Q8_0.gguf"], "A-Q8_0.GGUF", ["a-Q8_0.gguf"]),
        (["m-Q4_0.gguf", "model.safetensors"], "Q8_0", []),
    ],
)
def test_choosing_among_files(files, quant, chosen):
    assert choose_gguf("a/b", files, quant) == chosen


def test_a_choice_is_never_guessed():
    with pytest.raises(BadRequest, match="a-Q8_0, b-Q8_0"):
        choose_gguf("a/b", ["a-Q8_0.gguf", "b-Q8_0.gguf"], None)
    with pytest.raises(NotFound, match="m-Q4_K_M, m-Q4_K_S"):
        choose_gguf("a/b", ["m-Q4_K_M.gguf", "m-Q4_K_S.gguf"], "Q4_K")


def test_local_files_and_folders_of_them(tmp_path):
    for name in ("m-Q4_0.gguf", "m-Q8_0.gguf", "odd:name"):
        (tmp_path / name).touch()
    assert resolve_model(str(tmp_path / "odd:name")) == tmp_path / "odd:name"
    assert resolve_model(str(tmp_path)) == tmp_path / "m-Q8_0.gguf"
    assert resolve_model(f"{tmp_path}:q4_0") == tmp_path / "m-Q4_0.gguf"
    with pytest.raises(BadRequest, match="one file"):
        resolve_model(f"{tmp_path}/m-Q8_0.gguf:Q4_0")
    (tmp_path / "empty").mkdir()
    with pytest.raises(BadModel, match="empty holds no GGUF"):
        resolve_model(str(tmp_path / "empty"))


@pytest.mark.parametrize("spec", ["absent", "models/absent.gguf", "./absent", "/absent/model", ""])
def test_a_missing_path_is_not_taken_for_a_repository(spec):
    with pytest.raises(NotFound, match=f"no model at {spec}"):
        resolve_model(spec)


def test_a_folder_is_converted_again_only_when_it_changes(tmp_path, capsys, monkeypatch):
    write_checkpoint(tmp_path)
    first = resolve_model(str(tmp_path))
    assert resolve_model(str(tmp_path)) == first and capsys.readouterr().err.count("converting") == 1
    (tmp_path / "chat_template.jinja").write_text("changed")
    assert open_gguf(resolve_model(str(tmp_path))).metadata["tokenizer.chat_template"] == "changed"
    assert not first.exists()
    monkeypatch.setenv("TOKEND_CACHE", str(tmp_path / "config.json"))
    with pytest.raises(IOFailure, match="TOKEND_CACHE"):
        resolve_model(str(tmp_path))
