"""Snapshot files of sessions that hold images."""

from pathlib import Path

import numpy as np
import pytest
from engine_rig import bits, decode
from forward import relative_errors
from image_rig import KINDS_OF_SIGHT, SeeingRig, image_ids, png, turn
from safetensors.numpy import load_file
from snapshot_bytes import parse, seal
from tiny_vision import write_seeing_model

from tokend.daemon.protocol.commands import Logits, Prefill, Restore, Rewind, Snapshot
from tokend.daemon.storage.describe import describe
from tokend.models.vision import projector

A, B = png(0, (12, 3)), png(1, (3, 12))
CHAT = turn(A, "and", B, A, "What?")
FORMAT_2 = Path(__file__).with_name("format2.snap")


def save(rig, path, message=CHAT):
    rig.call(Prefill(messages=[message]))
    rig.call(Snapshot(path=str(path)))
    return Restore(path=str(path))


@pytest.mark.parametrize("kind", KINDS_OF_SIGHT)
def test_another_daemon_goes_on_without_encoding(seeing_model, kind, tmp_path):
    first, second = SeeingRig(seeing_model(kind)), SeeingRig(seeing_model(kind))
    assert second.call(save(first, tmp_path / "a.snap")).replayed == 0
    tokens = first.tokenize(CHAT)
    assert second.assert_exact("s", tokens) == 0
    second.call(Snapshot(name="asked"))
    assert second.call(decode(8)).tokens == first.call(decode(8)).tokens and second.encoded_rows == 0

    second.call(Restore(name="asked"))
    second.call(Prefill(messages=[turn(B, "And this?")], append=True))
    second.assert_exact("s", first.tokenize(CHAT, turn(B, "And this?")))

    # A context that ends within an image.
    first.call(Rewind(position=(middle := tokens.index(image_ids(tokens)[2]))))
    first.call(Snapshot(path=str(tmp_path / "cut.snap")))
    second.call(Restore(path=str(tmp_path / "cut.snap")))
    second.call(Prefill(tokens=[5], append=True))
    second.assert_exact("s", [*tokens[:middle], 5])


def test_only_a_session_with_images_needs_format_2(seeing_model, tmp_path):
    rig, path = SeeingRig(seeing_model("idefics3")), tmp_path / "a.snap"
    save(rig, path)
    tensors = load_file(path)
    assert (describe(str(path))["format"], describe(str(path))["images"]) == (2, 3)
    assert [tensors[name].tobytes() for name in sorted(tensors) if name.startswith("image.")] == [A, B]
    assert tensors["images"].tolist() == [[0, 1, 0], [16, 16, 16], [0, 1, 2]]
    rig.call(Rewind(position=3))
    rig.call(Snapshot(path=str(path)))
    assert describe(str(path))["format"] == 1


def test_format_2_opens_for_good(seeing_model):
    rig = SeeingRig(seeing_model("idefics3"))
    replayed, tokens = rig.call(Restore(path=str(FORMAT_2))).replayed, rig.tokenize(CHAT)
    assert replayed == len(tokens)
    rig.assert_exact("s", tokens)
    rig.call(Prefill(messages=[turn("Why?")], append=True))
    rig.assert_exact("s", rig.tokenize(CHAT, turn("Why?")))
    # The file's state has an arithmetic tag of its own. Take it for this device's, to check its layout too.
    rig = SeeingRig(seeing_model("idefics3"), arithmetic="sample")
    rig.call(Restore(path=str(FORMAT_2)))
    rig.call(Prefill(tokens=[7], append=True))
    ours, theirs = rig.cold.bits([*tokens, 7]), bits(rig.call(Logits(full=True)))
    assert relative_errors(np.frombuffer(theirs, "<f4"), np.frombuffer(ours, "<f4")) < 0.02


def test_after_a_change_of_preprocessing_it_is_rebuilt_from_its_pictures(seeing_model, tmp_path, monkeypatch):
    first = SeeingRig(seeing_model("qwen3vl"))
    restore = save(first, tmp_path / "a.snap")
    monkeypatch.setattr(projector, "_PREPROCESSING", 0)
    second = SeeingRig(seeing_model("qwen3vl"))
    assert second.call(restore).replayed == len(first.tokens_of()) and second.tokens_of() != first.tokens_of()
    second.assert_exact("s", second.tokenize(CHAT))


def test_another_encoder_or_none_is_named(seeing_model, tmp_path):
    restore = save(SeeingRig(seeing_model("idefics3")), tmp_path / "a.snap")
    model, mmproj = write_seeing_model(tmp_path, "idefics3", seed=1)
    other, blind = SeeingRig(model), SeeingRig(model)
    error = other.refusal(restore)
    assert error.code == "model_mismatch" and "another image encoder" in error.message and mmproj.name in error.message
    mmproj.unlink()
    assert "--mmproj" in blind.refusal(restore).message


def test_a_file_whose_parts_disagree_changes_nothing(seeing_model, tmp_path):
    rig, path = SeeingRig(seeing_model("idefics3")), tmp_path / "a.snap"
    restore, tokens = save(rig, path), rig.tokenize(CHAT)
    data, first_row = path.read_bytes(), tokens.index(image_ids(tokens)[0])
    header, body = parse(data)
    changes = [("images", index, value) for index in (0, 3, 6) for value in (-1, 2, 2**31 - 1)]
    changes += [("tokens", first_row + 1, 5), ("tokens", 0, 2**30), ("tokens", len(tokens) - 1, 2**30)]
    for name, index, value in [*changes, ("image.0", 0, 0), ("image.1", 12, 0)]:
        at = len(data) - len(body) + header[name]["data_offsets"][0] + 4 * index
        path.write_bytes(seal(data[:at] + value.to_bytes(4, "little", signed=True) + data[at + 4 :]))
        assert rig.refusal(restore).code == "bad_snapshot", (name, index, value)
    rig.assert_exact("s", tokens)
