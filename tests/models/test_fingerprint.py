import os

import gguf
import pytest
from tiny_models import write_tiny_model

from tokend.kernels.errors import IOFailure
from tokend.models import fingerprint
from tokend.models.fingerprint import Fingerprint
from tokend.models.gguf_file import open_gguf


def of(path):
    return Fingerprint(open_gguf(path))


def flip_a_weight(path):
    with open(path, "r+b") as file:
        tensor = open_gguf(path).tensors["blk.1.ffn_up.weight"]
        file.seek(tensor.offset + tensor.nbytes - 2)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEND_CACHE", str(tmp_path / "cache"))
    return write_tiny_model(tmp_path / "model.gguf", "llama")


@pytest.fixture
def settled(monkeypatch):
    monkeypatch.setattr(fingerprint, "SETTLED_NS", -1)


@pytest.mark.parametrize(
    ("metadata", "same"),
    [
        ({"general.name": "renamed", "general.license": "mit"}, True),
        ({"tokenizer.chat_template": "{{ messages }}"}, True),
        ({"llama.rope.freq_base": 777.0}, False),
        ({"llama.attention.layer_norm_rms_epsilon": 0.01}, False),
        ({"tokenizer.ggml.pre": "qwen2"}, False),
    ],
)
def test_only_metadata_that_bears_on_results_counts(model, tmp_path, metadata, same):
    other = write_tiny_model(tmp_path / "other.gguf", "llama", metadata=metadata)
    assert (of(other).value() == of(model).value()) is same


def test_parts_and_the_order_of_tensors_do_not_count(model, tmp_path):
    reader = gguf.GGUFReader(model)
    writer = gguf.GGUFWriter(tmp_path / "parts.gguf", "llama", split_max_tensors=8)
    for key, field in reversed(reader.fields.items()):
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reversed(reader.tensors):
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    parts = sorted(tmp_path.glob("parts-*"))
    assert len(parts) == 3 and of(parts[0]).value() == of(model).value()


@pytest.mark.usefixtures("settled")
def test_it_is_remembered_until_one_bit_changes_behind_the_same_times(model):
    assert of(model).remembered() is None
    value, before = of(model).value(), model.stat()
    assert of(model).remembered() == value
    flip_a_weight(model)
    while model.stat().st_ctime_ns == before.st_ctime_ns or model.stat().st_mtime_ns != before.st_mtime_ns:
        os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert of(model).remembered() is None and of(model).value() != value


def test_a_file_that_may_still_be_changing_is_not_remembered(model, monkeypatch):
    monkeypatch.setattr(fingerprint, "SETTLED_NS", 3600 * 10**9)
    of(model).value()
    assert of(model).remembered() is None


@pytest.mark.usefixtures("settled")
def test_a_damaged_or_unwritable_cache_costs_only_time(model, tmp_path, monkeypatch):
    value = of(model).value()
    [note] = (tmp_path / "cache/fingerprints").iterdir()
    for damaged in (b"", b"\xff" * 50, b"0" * 32 + note.read_bytes()[32:]):
        note.write_bytes(damaged)
        assert of(model).value() == value
    monkeypatch.setenv("TOKEND_CACHE", str(model / "cache"))
    assert of(model).value() == value


def test_it_describes_the_file_that_was_loaded(model, tmp_path):
    value, loaded = of(model).value(), of(model)
    write_tiny_model(tmp_path / "new.gguf", "llama", seed=1).replace(model)
    assert loaded.value() == value != of(model).value()


def test_a_file_overwritten_since_it_was_loaded_is_not_vouched_for(model):
    os.utime(model, (0, 0))
    loaded = of(model)
    flip_a_weight(model)
    with pytest.raises(IOFailure, match=r"model\.gguf was changed"):
        loaded.value()
