import contextlib
import os
import random
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Quant
from vocabularies import finish

from tokend.kernels.errors import BadModel, TokendError, Unsupported
from tokend.kernels.weights import WeightType
from tokend.models.gguf_file import open_gguf
from tokend.models.gguf_header import read_header
from tokend.models.text.tokenizer import Tokenizer

MATRIX = np.arange(3 * 64, dtype="f4").reshape(3, 64) / 8


def write(path, tensors=None, arrays=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    for key, values in (arrays or {}).items():
        writer.add_array(key, values)
    for name, (data, kind) in (tensors or {}).items():
        writer.add_tensor(name, data, raw_dtype=kind)
    finish(writer)
    return path


def by_hand(path, entries, data_bytes):
    """A file of (name, shape, type, offset) entries that need not make sense."""
    header = b"GGUF" + struct.pack("<IQQ", 3, len(entries), 0)
    for name, shape, kind, offset in entries:
        header += struct.pack(
            f"<Q{len(name)}sI{len(shape)}QIQ", len(name), name, len(shape), *shape[::-1], kind, offset
        )
    path.write_bytes(header)
    os.truncate(path, len(header) + -len(header) % 32 + data_bytes)
    return path


def test_it_reads_what_the_gguf_package_reads(tiny_model):
    path = tiny_model("qwen3moe", kind="Q8_0")
    ours, theirs = open_gguf(path), gguf.GGUFReader(path)
    assert ours.metadata == {key: field.contents() for key, field in theirs.fields.items() if key[:5] != "GGUF."}
    assert list(ours.tensors) == [tensor.name for tensor in theirs.tensors]
    for tensor in theirs.tensors:
        assert ours.tensors[tensor.name].shape == tuple(tensor.shape[::-1])
        weight = ours.weight(tensor.name)
        assert weight.data.tobytes() == tensor.data.tobytes() and weight.type == tensor.tensor_type
        assert weight is ours.weight(tensor.name) and not weight.data.flags.writeable


def test_bulk_decoding_is_not_fooled_by_strings_that_look_like_lengths(tmp_path):
    rng = random.Random(0)
    awkward = [
        b"",
        b"\0",
        b"\0" * 9,
        b"\1" + b"\0" * 7 + b"x",
        b"a" * 255,
        b"b" * 256,
        b"c" * 70_000,
        b"\xe2\x96",
        b"\1",
    ]
    plain = [b"a", b"word", "▁é🦉".encode()]
    for share in (0, 0.002, 0.3):
        strings = [rng.choice(awkward if rng.random() < share else plain) for _ in range(int(3 / (share + 2e-4)) + 99)]
        items = b"".join(struct.pack("<Q", len(string)) + string for string in strings)
        array = struct.pack("<IIQ", 9, 8, len(strings)) + items
        keys = b"".join(struct.pack("<Q", 1) + key + array for key in (b"a", b"b"))
        (tmp_path / f"{share}.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 2) + keys)
        expected = [string.decode(errors="surrogateescape") for string in strings]
        assert open_gguf(tmp_path / f"{share}.gguf").metadata == {"a": expected, "b": expected}


@pytest.mark.parametrize("kind", [Quant.F32, Quant.F16, Quant.BF16, Quant.Q8_0])
def test_floats_of_any_type(tmp_path, kind):
    stored = gguf.quantize(MATRIX, kind)
    values = open_gguf(write(tmp_path / "a.gguf", {"t": (stored, kind)})).floats("t")
    assert values.dtype == np.float32 and np.array_equal(values, gguf.dequantize(stored, kind))


def test_types_that_cannot_run_are_described_and_refused_by_name(tmp_path):
    file = open_gguf(by_hand(tmp_path / "a.gguf", [(b"old", (2, 256), Quant.Q8_K, 0), (b"new", (8,), 99, 608)], 640))
    assert (file.tensors["old"].type, file.tensors["old"].nbytes) == (None, 584)
    with pytest.raises(Unsupported, match=r"old.*Q8_K"):
        file.weight("old")
    with pytest.raises(Unsupported, match=r"new.*99"):
        file.floats("new")
    with pytest.raises(BadModel, match="no tensor absent"):
        file.weight("absent")


def test_tensors_past_4_gib(tmp_path):
    path = by_hand(tmp_path / "sparse.gguf", [(b"big", (5, 2**14, 2**14), 0, 0), (b"last", (8,), 0, 5 << 30)], 5 << 30)
    with open(path, "ab") as file:
        file.write(MATRIX[0, :8].tobytes())
    file = open_gguf(path)
    big = file.weight("big")
    assert (big.type, big.experts, big.rows, big.columns) == (WeightType.F32, 5, 2**14, 2**14)
    assert np.array_equal(file.floats("last"), MATRIX[0, :8])


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        ([(b"a", (16,), 0, 0), (b"b", (8,), 0, 32)], "overlaps"),
        ([(b"a", (8,), 0, 0), (b"a", (8,), 0, 32)], "twice"),
        ([(b"a", (33,), 0, 0)], "ends at byte"),
        ([(b"a", (2**63, 2**63), 0, 0)], "ends at byte"),
        ([(b"a", (8,), 0, 2**64 - 32)], "ends at byte"),
        ([(b"a", (8,), 0, 4)], "not aligned"),
        ([(b"a", (0, 8), 0, 0)], "cannot have shape"),
        ([(b"a", (33,), Quant.Q8_0, 0)], "cannot have shape"),
        ([(b"a", (1,) * 5, 0, 0)], "5 dimensions"),
    ],
)
def test_a_bad_layout_is_refused(tmp_path, entries, problem):
    with pytest.raises(BadModel, match=rf"bad\.gguf.*{problem}"):
        open_gguf(by_hand(tmp_path / "bad.gguf", entries, 128))


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html>", "not a GGUF"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b'\2\0\0\0\0\0\0\0{"a"', "safetensors"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version 1"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "cannot hold"),
    ],
)
def test_other_files_are_refused_for_what_they_are(tmp_path, data, problem):
    (tmp_path / "bad.gguf").write_bytes(data)
    with pytest.raises(BadModel, match=rf"bad\.gguf.*{problem}"):
        open_gguf(tmp_path / "bad.gguf")


def test_what_is_not_a_file_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", tmp_path, tmp_path / "absent"):
        with pytest.raises(BadModel, match=path.name):
            open_gguf(path)


def test_a_split_model_is_read_as_one(tmp_path):
    write(tmp_path / "m.gguf", {f"t{i}": (MATRIX + i, None) for i in range(5)}, split_max_tensors=2)
    first, second, third = parts = sorted(tmp_path.iterdir())
    file = open_gguf(first)
    assert file.parts == tuple(parts) and all(np.array_equal(file.floats(f"t{i}"), MATRIX + i) for i in range(5))
    with pytest.raises(BadModel, match="Give the first part"):
        open_gguf(second)
    third.replace(second)
    with pytest.raises(BadModel, match=r"00003-of-00003.*missing"):
        open_gguf(first)
    os.link(second, third)
    with pytest.raises(BadModel, match="not part 2 of 3"):
        open_gguf(first)
    with pytest.raises(BadModel, match="its name must end in"):
        open_gguf(first.rename(tmp_path / "renamed.gguf"))


def test_a_file_cut_anywhere_is_refused(tmp_path):
    path = write(tmp_path / "cut.gguf", {"t": (MATRIX[0], None)}, {"words": ["ab"] * 9, "numbers": [1, 2]})
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(BadModel, match=r"cut\.gguf"):
            open_gguf(path)


def test_a_mutated_header_works_or_gets_a_clear_error(tiny_model, tmp_path):
    original, path = tiny_model("llama").read_bytes(), tmp_path / "mutant.gguf"
    path.write_bytes(original)
    header, rng, refused = original[: read_header(path, original).size], random.Random(0), 0
    numbers = [struct.pack("<Q", value) for value in (0, 1, 9, 255, 2**31, 2**32 - 1, 2**63, 2**64 - 1)]
    for _ in range(1000):
        mutant = bytearray(header)
        for _ in range(rng.randint(1, 2)):
            patch, at = (
                rng.choice([rng.randbytes(1), rng.choice(numbers)[: rng.choice([1, 4, 8])]]),
                rng.randrange(len(header) - 8),
            )
            mutant[at : at + len(patch)] = patch
        with open(path, "r+b") as out:
            out.write(mutant)
        try:
            file = open_gguf(path)
            tokenizer = Tokenizer(file)
            assert len(tokenizer.pieces) == tokenizer.size
            tokenizer.decode(tokenizer.encode("the <|im_end|> 🦉", special=True))
            for name in file.tensors:
                with contextlib.suppress(Unsupported):
                    assert file.weight(name).data.size == file.tensors[name].nbytes
        except TokendError as error:
            assert b"mutant.gguf" in error.message.encode()
            refused += 1
    assert 0 < refused < 1000
