import json
import os
import random
import resource
import signal
import stat
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from paged_runs import STATE_KINDS, Runner, noise
from safetensors.numpy import load_file, save_file
from snapshot_bytes import parse, seal
from tiny_models import VOCAB, WINDOW

from tokend.daemon.storage import private_files
from tokend.daemon.storage.snapshots import Context, open_snapshot, snapshot_path, write_snapshot
from tokend.daemon.storage.state import StateLocation
from tokend.kernels.errors import BadRequest, BadSnapshot, IOFailure, ModelMismatch, NotFound

CONVERSATION = '{"messages":[{"role":"user","content":"Caf\u00e9?"}]}'.encode()
FORMAT_1 = Path(__file__).with_name("format1.snap")


def save(runner, path, tokens, conversation=None):
    checkpoint = runner.run(tokens)
    size = write_snapshot(runner.origin, path, Context(tokens, conversation), checkpoint)
    assert size == snapshot_path(path).stat().st_size
    return checkpoint


def assemble(header, body):
    text = json.dumps(header, separators=(",", ":")).encode()
    return seal(len(text).to_bytes(8, "little") + text + body)


def with_metadata(path, **fields):
    header, body = parse(path.read_bytes())
    header["__metadata__"] |= fields
    path.write_bytes(assemble(header, body))


@pytest.fixture
def runner(tiny_model):
    return Runner(tiny_model("llama"))


@pytest.fixture
def saved(runner, tmp_path):
    save(runner, tmp_path / "a.snap", noise(40), CONVERSATION)
    return tmp_path / "a.snap"


@pytest.mark.parametrize("variant", STATE_KINDS)
@pytest.mark.parametrize("length", [1, WINDOW - 1, WINDOW, 64, 103])
def test_a_restored_context_goes_on_with_the_same_bits(tiny_model, tmp_path, variant, length):
    first, second = Runner(tiny_model(variant)), Runner(tiny_model(variant))
    original = save(first, tmp_path / "a.snap", noise(length), CONVERSATION)
    second.run(noise(50, seed=9))  # so that the page numbers differ
    with open_snapshot(second.origin, tmp_path / "a.snap") as snapshot:
        assert snapshot.context == Context(noise(length), CONVERSATION)
        restored = second.restore(snapshot)
    assert second.bits(restored) == first.bits(original)
    assert second.bits(second.run([7, 8, 9], restored)) == first.bits(first.run([7, 8, 9], original))


@pytest.mark.parametrize("variant", STATE_KINDS)
def test_the_safetensors_library_reads_state_cut_to_the_token(tiny_model, tmp_path, variant):
    runner = Runner(tiny_model(variant))
    checkpoint = save(runner, tmp_path / "a.snap", noise(70))
    tensors = load_file(tmp_path / "a.snap")
    assert tensors.pop("tokens").tolist() == noise(70)
    assert np.array_equal(tensors.pop("hidden"), checkpoint.hidden)
    for cache in runner.layout.caches:
        start = 70 - (WINDOW - 1) if cache.window else 0
        keys, values = runner.backend.state.read_kv(cache, checkpoint.pages, start, 70)
        assert np.array_equal(tensors.pop(f"kv.{cache.index}"), keys if cache.latent else np.stack([keys, values], 1))
    for block in runner.layout.blocks:
        history, matrices = runner.backend.state.read_recurrent(block, checkpoint.slot)
        assert np.array_equal(tensors.pop(f"recurrent.{block.index}.history"), history)
        assert np.array_equal(tensors.pop(f"recurrent.{block.index}.matrices"), matrices)
    assert not tensors


def test_a_long_context_is_streamed(tiny_model, tmp_path):
    runner = Runner(tiny_model("llama", layers=1, heads=8, kv_heads=8, head_size=256))
    tokens, [cache] = noise(3001), runner.layout.caches
    pages, _ = runner.fresh(len(tokens))
    keys, values = np.random.default_rng(0).integers(-999, 999, (2, len(tokens), 8, 256), np.int16).astype("f2")
    runner.backend.state.write_kv(cache, pages, 0, keys, values)
    checkpoint = StateLocation(len(tokens), pages, None, np.ones(64, "f4"))
    tracemalloc.start()
    try:
        size = write_snapshot(runner.origin, tmp_path / "a.snap", Context(tokens), checkpoint)
        with open_snapshot(runner.origin, tmp_path / "a.snap") as snapshot:
            restored = runner.restore(snapshot)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size > 24e6 and peak < 6e6
    assert np.array_equal(runner.backend.state.read_kv(cache, restored.pages, 0, len(tokens)), (keys, values))


def test_other_arithmetic_gives_the_context_alone(runner, saved):
    with_metadata(saved, arithmetic="another device")
    with open_snapshot(runner.origin, saved) as snapshot:
        assert snapshot.context == Context(noise(40), CONVERSATION) and snapshot.hidden is None


def test_format_1_opens_for_good(runner):
    tokens = list(b"Tokens are the truth; state is a cache.")
    with open_snapshot(runner.origin, FORMAT_1) as snapshot:
        assert snapshot.context == Context(tokens, CONVERSATION)
    # The file's state is tagged as the reference device's. Take it for this device's, to check its layout too.
    runner.origin.arithmetic = parse(FORMAT_1.read_bytes())[0]["__metadata__"]["arithmetic"]
    with open_snapshot(runner.origin, FORMAT_1) as snapshot:
        restored = runner.restore(snapshot)
    ours, theirs = runner.run([*tokens, 7]).hidden, runner.run([7], restored).hidden
    assert np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(ours)


def test_other_weights_are_named(tiny_model, saved):
    for other in (tiny_model("llama", seed=1), tiny_model("llama", kind="Q8_0"), tiny_model("qwen35")):
        with pytest.raises(ModelMismatch, match=r"a\.snap.*tiny-llama"):
            open_snapshot(Runner(other).origin, saved)


def test_a_newer_format_is_named_whatever_else_it_changes(runner, saved):
    header = json.dumps({"__metadata__": {"kind": "tokend.snapshot", "format": "3"}, "x": {"dtype": "F8"}}).encode()
    saved.write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(BadSnapshot, match=r"format 3, which is newer.*upgrade"):
        open_snapshot(runner.origin, saved)


def test_what_is_not_a_snapshot_is_refused(runner, tmp_path):
    save_file({"weight": np.ones(4, "f4")}, tmp_path / "weights", {"format": "pt"})
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "text").write_text("Dear diary\n")
    for path in (tmp_path / "weights", tmp_path / "fifo", tmp_path / "text", tmp_path, runner.model.file.path):
        with pytest.raises(BadSnapshot, match=path.name):
            open_snapshot(runner.origin, path)
    for path in (tmp_path / "absent", tmp_path / "text/below"):
        with pytest.raises(NotFound, match=path.name):
            open_snapshot(runner.origin, path)
    with pytest.raises(BadRequest, match="path"):
        open_snapshot(runner.origin, "a\0b")


@pytest.mark.parametrize("token", [-1, VOCAB])
def test_tokens_outside_the_vocabulary_are_refused(runner, saved, token):
    header, body = parse(saved.read_bytes())
    saved.write_bytes(assemble(header, np.int32(token).tobytes() + body[4:]))
    with pytest.raises(BadSnapshot, match="vocabulary"):
        open_snapshot(runner.origin, saved)


def test_a_missing_tensor_is_named(runner, tmp_path):
    save(runner, tmp_path / "a.snap", noise(5))
    header, body = parse((tmp_path / "a.snap").read_bytes())
    start, _ = header.pop("kv.1")["data_offsets"]
    (tmp_path / "a.snap").write_bytes(assemble(header, body[:start]))
    with pytest.raises(BadSnapshot, match=r"nothing where this model needs 'kv\.1'"):
        open_snapshot(runner.origin, tmp_path / "a.snap")


def test_a_file_that_changes_after_the_check_is_caught(runner, saved):
    good = saved.read_bytes()
    for changed in (good[:-200] + bytes(200), good[: len(good) // 2]):
        saved.write_bytes(good)
        with open_snapshot(runner.origin, saved) as snapshot:
            saved.write_bytes(changed)
            with pytest.raises(BadSnapshot, match="changed while"):
                runner.restore(snapshot)


def test_a_file_replaced_after_the_check_is_restored_as_it_was(runner, saved):
    with open_snapshot(runner.origin, saved) as snapshot:
        save(runner, saved, noise(9, seed=1))
        restored = runner.restore(snapshot)
    assert runner.bits(runner.run([7], restored)) == runner.bits(runner.run([*noise(40), 7]))


def damage(rng, data):
    at = rng.randrange(min(len(data), rng.choice([8, 100, 900, len(data)])))
    return rng.choice(
        [
            data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
            data[:at] + data[at + rng.randint(1, 9) :],
            data[:at] + rng.randbytes(rng.randint(1, 9)) + data[at:],
            data[:at],
            data + b"\0",
        ]
    )


def test_any_damage_is_a_bad_snapshot_and_leaks_no_descriptor(runner, saved):
    rng, good, descriptors = random.Random(1), saved.read_bytes(), len(os.listdir("/dev/fd"))
    for _ in range(500):
        saved.write_bytes(damage(rng, good))
        with pytest.raises(BadSnapshot, match=r"a\.snap"):
            open_snapshot(runner.origin, saved)
    assert len(os.listdir("/dev/fd")) <= descriptors


def edit_header(rng, data):
    header, body = parse(data)
    odd = [None, -1, 0, 1, 2**31, 2**70, 1.5, "", "F32", "\u0663", "x" * 9999, [], {}, [0], [-1, 4], [0, 2**62]]
    name = rng.choice(list(header))
    match rng.randrange(5):
        case 0:
            del header[name]
        case 1:
            header[rng.choice([name, "extra"])] = rng.choice([*odd, header["tokens"]])
        case 2:
            del header[name][rng.choice(list(header[name]))]
        case 3:
            header[name][rng.choice(list(header[name]))] = rng.choice(odd)
        case 4:
            rng.shuffle(header[name].get("shape", []))
    return assemble(header, body)


@pytest.mark.parametrize("variant", ["gpt-oss", "qwen35"])
def test_damage_behind_a_repaired_checksum_is_refused_or_harmless(tiny_model, tmp_path, variant):
    runner, path, rng = Runner(tiny_model(variant)), tmp_path / "a.snap", random.Random(2)
    save(runner, path, noise(40), CONVERSATION)
    good, (pages, slot), refused = path.read_bytes(), runner.fresh(40), 0
    for _ in range(500):
        path.write_bytes(seal(damage(rng, good)) if rng.random() < 0.4 else edit_header(rng, good))
        try:
            snapshot = open_snapshot(runner.origin, path)
        except (BadSnapshot, ModelMismatch) as error:
            assert "a.snap" in error.message and len(error.message) < 1000
            refused += 1
            continue
        with snapshot:
            assert len(snapshot.context.tokens) == 40 and max(snapshot.context.tokens) < VOCAB
            if snapshot.hidden is not None:
                snapshot.fill(pages, slot)
    assert 300 < refused < 500


@pytest.fixture(params=["nameless", "named"])
def either_temporary(request, monkeypatch):
    if request.param == "named":
        monkeypatch.setattr(private_files, "_open_nameless", lambda folder: None)


@pytest.mark.usefixtures("either_temporary")
def test_a_snapshot_is_private_even_over_a_public_file(runner, tmp_path):
    (tmp_path / "a.snap").touch(0o666)
    umask = os.umask(0)
    try:
        save(runner, tmp_path / "a.snap", noise(3))
    finally:
        os.umask(umask)
    assert stat.S_IMODE((tmp_path / "a.snap").stat().st_mode) == 0o600 and os.listdir(tmp_path) == ["a.snap"]


@pytest.mark.usefixtures("either_temporary")
def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(runner, saved):
    good, tokens = saved.read_bytes(), noise(90)
    checkpoint, limits = runner.run(tokens), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(IOFailure, match=r"a\.snap: File too large"):
            write_snapshot(runner.origin, saved, Context(tokens), checkpoint)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved.read_bytes() == good and os.listdir(saved.parent) == ["a.snap"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs O_TMPFILE")
def test_a_process_killed_in_mid_write_leaves_nothing(tmp_path):
    script = (
        "import os, pathlib, sys\n"
        "from tokend.daemon.storage.private_files import replacing\n"
        "with replacing(pathlib.Path(sys.argv[1]), durable=True) as file:\n"
        "    os.write(file, b'half')\n"
        "    os.kill(os.getpid(), 9)\n"
    )
    assert subprocess.run([sys.executable, "-P", "-c", script, tmp_path / "a.snap"]).returncode == -signal.SIGKILL
    assert not os.listdir(tmp_path)


def test_odd_targets_are_refused_and_left_alone(tiny_model, tmp_path):
    model = tmp_path / "model.gguf"
    model.write_bytes(tiny_model().read_bytes())
    runner = Runner(model)
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "folder").mkdir()
    (tmp_path / "loop").symlink_to("loop")
    before = {path.name: path.lstat().st_ino for path in tmp_path.iterdir()}
    causes = {
        "fifo": "not a regular file",
        "folder": "is a folder",
        "absent/a.snap": "does not exist",
        "fifo/a.snap": "Not a directory",
        "model.gguf": "model's own file",
        "loop": "symbolic links",
        "n" * 300: "too long",
    }
    for name, cause in causes.items():
        with pytest.raises(IOFailure, match=f"{name}: .*{cause}"):
            save(runner, tmp_path / name, noise(3))
    assert {path.name: path.lstat().st_ino for path in tmp_path.iterdir()} == before


def test_links_and_the_home_folder_are_followed(runner, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link").symlink_to("n" * 255)
    save(runner, "~/link", noise(3))
    assert (tmp_path / "link").is_symlink() and snapshot_path("~/link") == tmp_path.resolve() / ("n" * 255)
    with open_snapshot(runner.origin, "~/link") as snapshot:
        assert snapshot.context == Context(noise(3))
