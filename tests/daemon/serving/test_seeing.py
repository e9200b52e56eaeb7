"""Images through a daemon's pipes."""

import shutil

from image_rig import png, turn
from tiny_vision import write_mmproj
from wire import Daemon, pipe

CHAT = [turn(png(0), "What?")]


def test_the_encoder_is_named_or_found(seeing_model, tmp_path):
    model, alone = seeing_model("gemma3"), shutil.copy(seeing_model("gemma3"), tmp_path)
    with Daemon(alone) as daemon:
        assert "images" not in daemon.ready["features"]
        error = daemon.refusal("prefill", messages=CHAT)
        assert error["code"] == "unsupported" and "--mmproj" in error["message"]
    with Daemon(model) as found, Daemon(alone, "--mmproj", model.with_suffix(".mmproj.gguf")) as named:
        for daemon in found, named:
            assert "images" in daemon.ready["features"]
            daemon.call("prefill", messages=CHAT)
        assert found.bits() == named.bits()
    _, [error] = pipe(alone, [], "--mmproj", write_mmproj(tmp_path / "other.gguf", "qwen35"))
    assert error["code"] == "model_mismatch"


def test_a_split_or_more_threads_change_no_bit(seeing_model):
    model, split = seeing_model("qwen3vl"), ["--device", "cpu,cpu", "--split", "1,1", "--threads", 2]
    with Daemon(model) as whole, Daemon(model, *split) as parts:
        for daemon in whole, parts:
            daemon.call("prefill", messages=CHAT)
        assert whole.bits() == parts.bits()


def test_smolvlms_reply_is_sent_back_as_it_was_decoded(hub_model):
    """Its prompt ends before the space that its template writes in front of an earlier reply."""
    chat = [turn("What colour is a ripe tomato? Answer with one word.")]
    with Daemon(hub_model("HuggingFaceTB/SmolVLM-256M-Instruct")) as daemon:
        first = daemon.call("generate", session="s", messages=chat, max_tokens=40)
        assert first["finish"] == "eos" and first["text"] == f" {first['content']}"
        second = daemon.call("prefill", session="s", append=True, messages=[turn("And a lemon?")])
        assert second["cached"] == first["position"]
