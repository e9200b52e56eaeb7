"""Weights in the kernels' layout: shared within a process, and kept on disk between processes."""

import ctypes
import errno
import gc
import os
import resource
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from http_server import eventually
from msgspec.structs import replace
from random_weights import random_weight
from tiny_models import VARIANTS
from wire import Daemon

from tokend.kernels.backend import Lane
from tokend.kernels.cpu import packing, panels, prepared, store, weight_cache
from tokend.kernels.cpu.backend import CpuShard
from tokend.kernels.cpu.library import Library, library, thread_pool
from tokend.kernels.cpu.packing import PackedWeights
from tokend.kernels.cpu.panels import Layout
from tokend.kernels.cpu.prepared import MIN_BYTES, FileRegion
from tokend.kernels.cpu.weight_cache import WeightCache
from tokend.kernels.graph import Experts
from tokend.kernels.mapped_file import file_of
from tokend.kernels.state import PageTables
from tokend.kernels.weights import Weight, WeightType
from tokend.models.gguf_file import open_gguf
from tokend.models.load import load_model


def address(packed, weight):
    return packed.matrix(weight, None).data


def test_a_second_shard_uses_the_first_ones_copy_and_keeps_it_alive():
    shared, own = (Weight("w", WeightType.F32, np.full((16, 4), n, np.float32).view(np.uint8)) for n in (1, 2))
    first = PackedWeights([shared], thread_pool(1))
    second = PackedWeights([own, shared], thread_pool(1))
    assert address(second, shared) == address(first, shared) != address(second, own)
    region = weakref.ref(first.regions[0])
    del first
    gc.collect()
    assert ctypes.string_at(address(second, shared), 256) == shared.data.tobytes()
    del second
    assert region() is None


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Keeps even tiny models, in chunks so small that most panels cross an end."""
    monkeypatch.setattr(prepared, "MIN_BYTES", 1)
    monkeypatch.setattr(panels, "CHUNK_BYTES", 12288)
    monkeypatch.setattr(packing, "weight_cache", WeightCache(str(tmp_path / "weights")))
    return packing.weight_cache


@pytest.fixture
def writes(monkeypatch):
    """The sizes of the files written so far."""
    sizes, write = [], Layout.write
    monkeypatch.setattr(Layout, "write", lambda layout, *rest: (sizes.append(layout.size), write(layout, *rest))[1])
    return sizes


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copy(tiny_model(kind="Q8_0"), tmp_path / "m.gguf")


def pack(path, threads=2):
    """As another daemon would."""
    weights = [weight for node in load_model(open_gguf(path)).graph.nodes() for weight in node.weights()]
    return weights, PackedWeights(weights, thread_pool(threads))


def assert_right(weights, packed):
    for weight in weights:
        alone = Layout([weight]).in_memory(thread_pool(1)).bytes.tobytes()
        size = panels._panel_count(weight) * panels._panel_bytes(weight)
        assert ctypes.string_at(address(packed, weight), size) == alone[:size], weight.name
    return packed


def is_mapped(packed):
    return any(isinstance(region, FileRegion) for region in packed.regions)


def sources(cache):
    return [os.path.basename(entry.source) for entry in cache.entries()]


@pytest.mark.parametrize("variant", ["llama", "phi3", "gpt-oss", "qwen3next", "deepseek2", "gemma4"])
def test_a_later_start_maps_what_the_first_one_packed(cache, writes, tiny_model, variant):
    for threads in (3, 1):
        assert is_mapped(assert_right(*pack(tiny_model(variant, kind="Q8_0"), threads)))
    assert len(writes) == 1
    (entry,) = cache.entries()
    assert not (os.stat(cache.folder).st_mode | os.stat(entry.path).st_mode) & 0o077


@pytest.mark.parametrize("kind", WeightType, ids=lambda kind: kind.name)
def test_a_file_holds_the_bytes_that_memory_would(cache, tmp_path, kind):
    rng = np.random.default_rng(0)
    weights = [random_weight(rng, kind, rows, 512, experts) for rows, experts in [(33, 3), (1, None), (160, None)]]
    layout = Layout(weights)
    with open(tmp_path / "packed", "w+b") as file:
        layout.write(file.fileno(), thread_pool(3), most_unsynced=None)
        assert file.read() == layout.in_memory(thread_pool(1)).bytes.tobytes()


def test_other_parts_of_a_file_are_other_entries_and_computed_weights_are_in_none(cache, model):
    whole = open_gguf(model).weight("token_embd.weight")
    reordered = replace(whole, data=whole.data[::-1].copy(), mapped=False)
    for weight in whole.row_range(0, 32), whole.row_range(32, 64), reordered:
        assert is_mapped(assert_right([weight], PackedWeights([weight], thread_pool(1)))) == (weight is not reordered)
    assert len(cache.entries()) == 2


def test_a_tiny_model_leaves_nothing(cache, model, monkeypatch):
    monkeypatch.setattr(prepared, "MIN_BYTES", MIN_BYTES)
    assert not is_mapped(pack(model)[1]) and not os.path.exists(cache.folder)


def overwrite(path, data, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, os.path.getsize(path) - 1),
        lambda path: overwrite(path, bytes(5000), 100),
        lambda path: overwrite(path, b"more", os.path.getsize(path)),
    ],
)
def test_a_damaged_entry_is_written_again(cache, writes, model, damage):
    _running = pack(model)
    damage(cache.entries()[0].path)
    assert is_mapped(assert_right(*pack(model))) and len(writes) == 2 and sources(cache) == ["m.gguf"]


def test_a_folder_with_an_entrys_name_is_left_alone(cache, model):
    os.makedirs(stray := os.path.join(cache.folder, f"{0:032}-{0:032}-{0:016}"))
    assert is_mapped(assert_right(*pack(model))) and sources(cache) == ["m.gguf"] and os.path.isdir(stray)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_changed_model_never_gets_the_old_ones_weights(cache, model, tiny_model, in_place):
    pack(model)
    before = os.stat(model)
    if not in_place:
        os.unlink(model)
    shutil.copyfile(tiny_model(kind="Q8_0", seed=1), model)
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert is_mapped(assert_right(*pack(model))) and sources(cache) == ["m.gguf"]


def test_a_model_that_changes_while_it_is_read_is_not_kept(cache, model, monkeypatch, caplog):
    write = Layout.write
    monkeypatch.setattr(Layout, "write", lambda *arguments: (write(*arguments), os.utime(model, (1, 1))))
    assert not is_mapped(pack(model)[1]) and cache.entries() == [] and "changed" in caplog.text


def test_another_build_of_the_kernels_packs_again(cache, writes, model, monkeypatch):
    pack(model)
    monkeypatch.setattr(prepared, "library", lambda: SimpleNamespace(image=b"another build"))
    pack(model)
    assert len(writes) == 2 and sources(cache) == ["m.gguf"]


def test_a_process_that_outlives_an_upgrade_still_names_its_own_build(cache, writes, model, tmp_path, monkeypatch):
    loaded = Library(path := str(shutil.copy(library()._name, tmp_path)))
    os.unlink(path)
    shutil.copy(__file__, path)
    pack(model)
    monkeypatch.setattr(prepared, "library", lambda: loaded)
    assert is_mapped(pack(model)[1]) and len(writes) == 1


def test_an_entry_that_cannot_be_read_is_listed_and_written_again(cache, writes, model, monkeypatch):
    def open_unless_marked(path, *rest):
        """As for any user but root."""
        if os.path.exists(path) and not os.stat(path).st_mode & 0o400:
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_open(path, *rest)

    pack(model)
    os.chmod(cache.entries()[0].path, 0)
    real_open = os.open
    monkeypatch.setattr(os, "open", open_unless_marked)
    assert [entry.source for entry in cache.entries()] == [None]
    assert is_mapped(assert_right(*pack(model))) and len(writes) == 2 and sources(cache) == ["m.gguf"]


def test_only_an_entry_that_was_synced_is_believed_after_a_restart(cache, writes, model, tmp_path, monkeypatch):
    def restart(boot):
        (tmp_path / "boot").write_text(boot)
        monkeypatch.setattr(weight_cache, "BOOT_ID", tmp_path / "boot")
        pack(model)
        return len(writes)

    assert [restart("first"), restart("first"), restart("second")] == [1, 1, 2]
    monkeypatch.setattr(weight_cache, "SYNC_AFTER_SECONDS", 0)
    pack(model)
    eventually(lambda: not os.stat(cache.entries()[0].path).st_mode & 0o200)
    assert restart("third") == 2
    os.unlink(cache.entries()[0].path)
    monkeypatch.setattr(weight_cache, "SYNC_AFTER_SECONDS", 1000)
    assert [restart(""), restart("")] == [3, 3]  # where boots have no names, it is synced at once


def test_the_cap_evicts_the_least_recently_used_that_is_not_in_use(cache, model, tmp_path, caplog):
    a, b, c, d = (shutil.copy(model, tmp_path / name) for name in "abcd")

    def use(path):
        """Waits until the file system's clock tells this use from the last."""
        eventually(lambda: (tmp_path.touch(), tmp_path.stat().st_ctime_ns)[1] > cache.entries()[-1].last_use)
        return pack(path)

    pack(a)
    cache.cap = 2 * cache.entries()[0].size
    for path in b, a, c:
        use(path)
    assert sources(cache) == ["a", "c"]
    running = use(a)
    use(c)
    also_running = use(d)
    assert sources(cache) == ["a", "d"]
    assert not is_mapped(assert_right(*use(b))) and "--weight-cache-bytes" in caplog.text
    assert sources(cache) == ["a", "d"]
    shutil.rmtree(cache.folder)
    assert_right(*running)
    assert_right(*also_running)


def test_a_deleted_models_entry_goes_when_another_is_written(cache, model, tmp_path):
    pack(other := shutil.copy(model, tmp_path / "other"))
    os.unlink(other)
    pack(model)
    assert sources(cache) == ["m.gguf"]


def refuse(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize(
    ("call", "stand_in", "cause"),
    [
        ("pwrite", refuse(errno.ENOSPC), "No space left"),
        ("ftruncate", refuse(errno.EFBIG), "too large"),
        ("mkdir", refuse(errno.EROFS), "Read-only"),
        ("statvfs", lambda _: SimpleNamespace(f_bavail=10**4, f_blocks=10**6, f_frsize=4096), "nearly full"),
        ("geteuid", lambda: 12345, "another user"),
    ],
)
def test_a_folder_that_cannot_be_used_costs_only_a_warning(cache, model, monkeypatch, caplog, call, stand_in, cause):
    with monkeypatch.context() as patch:
        patch.setattr(os, call, stand_in)
        assert not is_mapped(assert_right(*pack(model)))
    assert cause in caplog.text and cache.entries() == []


def test_starts_at_once_write_it_once(cache, writes, model):
    with ThreadPoolExecutor(4) as pool:
        assert all(is_mapped(assert_right(*started)) for started in list(pool.map(pack, [model] * 4)))
    assert len(writes) == 1


WRITER = """
import os, sys
from tokend.kernels.cpu.weight_cache import WeightCache
def fill(descriptor):
    os.pwrite(descriptor, b"half", 0)
    print(flush=True)
    sys.stdin.read()
WeightCache(sys.argv[1]).open(sys.argv[2], int(sys.argv[3]), sys.argv[4], fill)
"""


def test_a_writer_that_stalls_or_is_killed_spoils_nothing(cache, model, monkeypatch, caplog):
    size = pack(model)[1].regions[0].bytes.size
    os.unlink(path := cache.entries()[0].path)
    monkeypatch.setattr(weight_cache, "STALLED_SECONDS", 0.05)
    command = [sys.executable, "-P", "-c", WRITER, *os.path.split(path), str(size), model]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        assert not is_mapped(assert_right(*pack(model))) and "stalled" in caplog.text
        writer.kill()
    assert is_mapped(assert_right(*pack(model))) and sources(cache) == ["m.gguf"]


def test_no_family_copies_its_experts_at_load(tiny_model):
    """A copy would be in private memory, which the system cannot evict."""
    graphs = (load_model(open_gguf(tiny_model(variant))).graph for variant in VARIANTS)
    nodes = [node for graph in graphs for node in graph.nodes() if isinstance(node, Experts)]
    stacks = [weight for node in nodes for weight in node.weights()]
    assert stacks and [weight.name for weight in stacks if not file_of(weight.data)] == []


@pytest.mark.parametrize(
    ("variant", "cap"), [("gpt-oss", 0), ("gpt-oss", 1000), ("gpt-oss", 1 << 30), ("nemotron_h_moe", 1 << 30)]
)
def test_experts_beyond_memory_are_read_from_disk_with_the_same_bits(cache, tiny_model, monkeypatch, variant, cap):
    def run():
        graph = load_model(open_gguf(path)).graph
        shard = CpuShard(graph, range(len(graph.layers)), 2)
        budget = shard.state.default_budget()
        shard.state.reserve(1 << 24)
        rows = shard.start([Lane(list(range(20)), 0, PageTables([0], [0]), [19])]).run().hidden
        return rows.tobytes(), is_mapped(shard.weights), budget

    path, cache.cap = tiny_model(variant, kind="Q8_0"), 0
    expected, mapped, _ = run()
    assert not mapped and not os.path.exists(cache.folder)
    cache.cap, memory = cap, os.path.getsize(path) // 2
    for module in prepared, store:
        monkeypatch.setattr(module, "available_memory", lambda: memory)
    assert run() == (expected, True, memory // 4)
    assert len(os.listdir(cache.folder)) == (cap > 1000)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_daemons_map_one_entry_and_one_that_cannot_write_it_goes_on(smol, tmp_path, monkeypatch):
    def bits(daemon):
        daemon.call("prefill", text="Hello")
        return daemon.bits()

    def mapped(daemon):
        with open(f"/proc/{daemon.ready['pid']}/maps") as maps:
            return {line.split()[-1] for line in maps if f"{tmp_path}/weights/" in line}

    monkeypatch.setenv("TOKEND_CACHE", str(tmp_path))
    with Daemon(smol, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))) as cramped:
        expected = bits(cramped)
        assert not mapped(cramped) and not os.listdir(tmp_path / "weights")
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(Daemon, [smol] * 2)
    with first, second:
        (entry,) = (tmp_path / "weights").iterdir()
        assert mapped(first) == mapped(second) == {str(entry)}
        entry.unlink()
        assert bits(first) == bits(second) == expected
