import json
from pathlib import Path

import pytest
from tiny_models import VOCAB, WINDOW, write_tiny_model

from tokend.daemon.storage.describe import describe
from tokend.kernels.errors import BadModel, BadRequest, BadSnapshot, NotFound

FORMAT_1 = Path(__file__).with_name("format1.snap")


def test_a_snapshot():
    facts = json.loads(json.dumps(describe(FORMAT_1)))
    expected = {"kind": "snapshot", "format": 1, "model": "tiny-llama", "tokens": 39, "conversation": True}
    assert expected.items() <= facts.items() and facts["bytes"] == FORMAT_1.stat().st_size


def test_a_model(tiny_model):
    facts = json.loads(json.dumps(describe(tiny_model("gpt-oss", kind="Q8_0"))))
    expected = {"kind": "model", "family": "gpt-oss", "runnable": True, "layers": 2, "vocab": VOCAB, "window": WINDOW}
    assert expected.items() <= facts.items() and set(facts["tensors"]) == {"F32", "Q8_0"}
    assert facts["state_bytes"] == {"per_token": 256, "per_window_token": 256, "recurrent": 0}


def test_a_model_that_cannot_be_run_is_described_with_the_reason(tmp_path):
    facts = describe(
        write_tiny_model(tmp_path / "odd.gguf", "llama", metadata={"llama.rope.scaling.type": "unheard-of"})
    )
    assert facts["runnable"] is False and "unheard-of" in facts["problem"] and facts["parameters"] > 0


def test_bad_files_are_named(tmp_path):
    (tmp_path / "cut.snap").write_bytes(FORMAT_1.read_bytes()[:-1])
    (tmp_path / "empty.gguf").touch()
    for name, error in {"cut.snap": BadSnapshot, "empty.gguf": BadModel, "absent": NotFound, "": BadRequest}.items():
        with pytest.raises(error, match=name or tmp_path.name):
            describe(tmp_path / name)
