import json
import os
import re
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from checkpoints import write_checkpoint
from fake_hub import COMMIT, serving_hub
from rewriting import rewrite
from tiny_models import VARIANTS

from tokend.kernels.errors import BadModel, BadRequest, IOFailure, NotFound
from tokend.models.choice import choose_gguf
from tokend.models.default import DEFAULT_MODEL
from tokend.models.fetch import resolve_model
from tokend.models.gguf_file import open_gguf

RESOLVE = """
import json, logging, sys
from tokend.kernels.errors import TokendError
from tokend.models.fetch import resolve_model
logging.basicConfig()
logging.getLogger("tokend").setLevel(logging.INFO)
def outcome(spec):
    try:
        return str(resolve_model(spec))
    except TokendError as error:
        return f"{error.code}: {error.message}"
outcomes = [outcome(spec) for spec in json.loads(sys.argv[1])]
print(json.dumps([outcomes, sorted({"huggingface_hub", "gguf", "torch"} & set(sys.modules))]))
"""


@pytest.fixture
def hub(tmp_path):
    with serving_hub(tmp_path) as server:
        yield server


@pytest.fixture
def resolve_elsewhere(hub, tmp_path):
    """In a new process, with empty caches and `hub` for Hugging Face: (outcomes, heavy imports, stderr)."""

    def resolve(*specs, **variables):
        settings = hub.variables | {"TOKEND_CACHE": str(tmp_path / "cache")}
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


def test_a_gguf_repository_gives_only_the_parts_asked_for(hub, resolve_elsewhere, tiny_model):
    parts = ["Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf"]
    rewrite(tiny_model("llama"), hub.root / "a/b/Q6_K/m-Q6_K.gguf", split_max_tensors=15)
    for name in ["m-Q8_0.gguf", "mmproj-Q6_K.gguf"]:
        (hub.root / "a/b" / name).write_text(name)
    (path, no_quant, no_repository), _, _ = resolve_elsewhere("a/b:q6_k", "a/b:Q2_K", "a/absent")
    assert hub.fetched == set(parts) and open_gguf(path).tensors.keys() == open_gguf(tiny_model("llama")).tensors.keys()
    assert path.endswith(parts[0])
    assert no_quant.startswith("not_found") and "Q2_K" in no_quant and "m-Q8_0" in no_quant
    assert no_repository.startswith("not_found") and "a/absent" in no_repository
    (again, unreachable), _, _ = resolve_elsewhere("a/b:Q6_K", "a/b:Q8_0", HF_HUB_OFFLINE="1")
    assert again == path and unreachable.startswith("io_error: Cannot download a/b")


@pytest.mark.parametrize("is_mirror", [False, True])
def test_what_cannot_run_is_refused_from_its_headers(hub, resolve_elsewhere, tiny_model, is_mirror):
    hub.is_mirror, model, folder = is_mirror, tiny_model("llama3"), hub.root / "a/b"
    faults = {
        "architecture": ({"metadata": {"general.architecture": "rwkv7"}}, "unsupported.*rwkv7"),
        "drafter": ({"metadata": {"general.architecture": "eagle3"}}, "unsupported.*is a drafter"),
        "pre": ({"metadata": {"tokenizer.ggml.pre": "viking"}}, "unsupported.*viking"),
        "missing": ({"tensors": {"blk.1.ffn_up.weight": None}}, r"bad_model.*blk\.1\.ffn_up"),
        "type": (
            {"tensors": {"blk.1.ffn_down.weight": np.zeros((64, 96), np.int8)}, "split_max_tensors": 5},
            r"unsupported.*blk\.1\.ffn_down.* I8",
        ),
        "part": ({"split_max_tensors": 5}, "bad_model.*00002-of.*not in the repository"),
        "short": ({}, "bad_model.*cut short"),
    }
    for name, (changes, _) in faults.items():
        rewrite(model, folder / f"m-{name}.gguf", **changes)
    next(folder.glob("m-part-00002-*")).unlink()
    os.truncate(folder / "m-short.gguf", model.stat().st_size - 100)
    os.truncate(folder / "m-pre.gguf", 1 << 36)
    (folder / "m-endless.gguf").write_bytes(b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1 << 27))
    os.truncate(folder / "m-endless.gguf", 1 << 36)
    faults["endless"] = {}, "bad_model.*header of over 128 MiB"

    outcomes, _, _ = resolve_elsewhere(*(f"a/b:{name}" for name in faults))
    for outcome, (_, expected) in zip(outcomes, faults.values(), strict=True):
        assert re.match(f"{expected}.*nothing was downloaded", outcome)
    assert not hub.fetched and max(hub.sent.values()) < 32 << 20  # no more than sockets buffer


def test_every_family_passes_the_check_of_its_headers(hub, resolve_elsewhere, tiny_model):
    (hub.root / "a/b").mkdir(parents=True)
    for number, variant in enumerate(VARIANTS):
        shutil.copy(tiny_model(variant), hub.root / f"a/b/m{number}.gguf")
    outcomes, _, _ = resolve_elsewhere(*(f"a/b:m{number}" for number in range(len(VARIANTS))))
    assert [Path(path).name for path in outcomes] == [f"m{number}.gguf" for number in range(len(VARIANTS))]


def test_offline_a_whole_model_of_any_revision_in_the_cache_is_used(hub, resolve_elsewhere, tiny_model, tmp_path):
    model, revisions = tiny_model("llama"), tmp_path / "hf/hub/models--a--b/snapshots"
    old = rewrite(model, revisions / "old/m-Q8_0.gguf")
    rewrite(model, revisions / "new/mtp-m-Q4_K_M.gguf")
    rewrite(model, revisions / "new/m-Q4_K_M.gguf", split_max_tensors=15)
    (revisions / "new/m-Q4_K_M-00002-of-00002.gguf").unlink()
    (default, named, partial), _, stderr = resolve_elsewhere("a/b", "a/b:Q8_0", "a/b:Q4_K_M", HF_HUB_OFFLINE="1")
    assert default == named == str(old) and "out of reach" in stderr
    assert partial.startswith("io_error: Cannot download a/b") and "m-Q8_0" in partial
    rewrite(model, hub.root / "a/b/m-Q4_K_M.gguf")
    assert resolve_elsewhere("a/b")[0][0].endswith("m-Q4_K_M.gguf")


def test_a_wrong_pick_of_an_earlier_release_is_corrected(hub, resolve_elsewhere, tiny_model, tmp_path):
    model, downloads = tiny_model("llama"), tmp_path / "hf/hub/models--a--b/snapshots" / COMMIT
    head = {"blk.0.attn_norm.weight": None, "blk.1.nextn.enorm.weight": np.ones(64, "f4")}
    picks = {
        "default": rewrite(model, downloads / "eagle3-m-Q8_0.gguf"),
        "Q4_0": rewrite(model, downloads / "MTP/m-Q4_0.gguf"),
        "M-Q4_0": rewrite(model, downloads / "m-Q4_0-MTP.gguf", tensors=head),
        "Q6_K": rewrite(model, downloads / "m-MTP-Q6_K.gguf"),  # a whole model
    }
    (tmp_path / "cache/models/a--b").mkdir(parents=True)
    for request, pick in picks.items():
        (tmp_path / f"cache/models/a--b/{request}.link").symlink_to(pick)
    rewrite(model, hub.root / "a/b/m-Q4_0.gguf")
    specs = "a/b", "a/b:Q4_0", "a/b:m-Q4_0", "a/b:Q6_K"
    outcomes, _, _ = resolve_elsewhere(*specs)
    assert [Path(path).relative_to(downloads).as_posix() for path in outcomes] == [
        *["m-Q4_0.gguf"] * 3,
        "m-MTP-Q6_K.gguf",
    ]
    assert resolve_elsewhere(*specs, HF_HUB_OFFLINE="1") == (outcomes, [], "")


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
        (["eagle3-m-Q8_0.gguf", "dflash-m-Q8_0.gguf", "dspark-m-Q8_0.gguf", "m-MXFP4.gguf"], None, ["m-MXFP4.gguf"]),
        (["mtp-m-Q4_0.gguf", "MTP/m-Q4_0.gguf", "m-Q4_0-MTP.gguf", "m-Q4_0.gguf"], "Q4_0", ["m-Q4_0.gguf"]),
        (["ple-m-Q8_0.gguf", "no-ple-m-Q8_0.gguf", "m-Q8_0.gguf"], "Q8_0", ["m-Q8_0.gguf"]),
        (["m-DFlash-Q8_0.gguf", "m-UD-Q4_K_XL.gguf"], None, ["m-UD-Q4_K_XL.gguf"]),
        (["m-MTP-Q8_0.gguf", "m-MTP-Q4_K_M.gguf", "mtp-m-Q4_K_M.gguf"], None, ["m-MTP-Q4_K_M.gguf"]),
        (["smtp-helper-Q8_0.gguf", "mtpx-Q4_0.gguf"], None, ["smtp-helper-Q8_0.gguf"]),
        (["m-Q4_K_M-imatrix.gguf", "m-Q8_0.gguf", "m.imatrix.gguf"], None, ["m-Q4_K_M-imatrix.gguf"]),
        (["m-IQ4_XS_imatrix.gguf", "m-Q8_0.gguf"], "IQ4_XS", ["m-IQ4_XS_imatrix.gguf"]),
        (["m-imatrix-IQ3_S.gguf", "m-BF16-imatrix.gguf", "imatrix-m-Q8_0.gguf"], None, ["m-imatrix-IQ3_S.gguf"]),
        (["m-imatrix.gguf", "mtp-m.gguf", "model.safetensors"], None, []),
    ],
)
def test_choosing_among_files(files, quant, chosen):
    assert choose_gguf("a/b", files, quant) == chosen


def test_a_choice_is_never_guessed():
    with pytest.raises(BadRequest, match="a-Q8_0, b-Q8_0"):
        choose_gguf("a/b", ["a-Q8_0.gguf", "b-Q8_0.gguf"], None)
    with pytest.raises(NotFound, match="m-Q4_K_M, m-Q4_K_S"):
        choose_gguf("a/b", ["m-Q4_K_M.gguf", "m-Q4_K_S.gguf"], "Q4_K")
    with pytest.raises(NotFound, match=r"no Q8_0 .* m-MXFP4\.$"):
        choose_gguf("a/b", ["eagle3-m-Q8_0.gguf", "m-MXFP4.gguf"], "Q8_0")
    with pytest.raises(BadModel, match="only files that go with a model: mtp-m"):
        choose_gguf("a/b", ["mtp-m.gguf"], None)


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


def test_a_folder_is_converted_again_only_when_it_changes(tmp_path, caplog, monkeypatch):
    caplog.set_level("INFO", "tokend")
    write_checkpoint(tmp_path)
    first = resolve_model(str(tmp_path))
    assert resolve_model(str(tmp_path)) == first and caplog.text.count("converting") == 1
    (tmp_path / "chat_template.jinja").write_text("changed")
    assert open_gguf(resolve_model(str(tmp_path))).metadata["tokenizer.chat_template"] == "changed"
    assert not first.exists()
    monkeypatch.setenv("TOKEND_CACHE", str(tmp_path / "config.json"))
    with pytest.raises(IOFailure, match="TOKEND_CACHE"):
        resolve_model(str(tmp_path))
