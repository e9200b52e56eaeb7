import os
import random
import resource
import shutil
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace
from paged_runs import STATE_KINDS, Runner, noise

from tokend.daemon.storage.cache_folder import CacheFolder
from tokend.daemon.storage.disk_cache import DiskCache
from tokend.daemon.storage.snapshots import Context, open_snapshot, write_snapshot
from tokend.kernels.state import PAGE_TOKENS, PageTables, Pool


class Visit(Runner):
    """What one daemon does with a cache folder."""

    def __init__(self, model, folder, *cap):
        super().__init__(model)
        self.cache = DiskCache(self.origin, folder, *cap)

    def store(self, tokens, *earlier):
        """With checkpoints at the `earlier` positions too."""
        checkpoints, last = [], None
        for position in [*earlier, len(tokens)]:
            checkpoints.append(last := self.run(tokens[last.position if last else 0 : position], last))
        self.cache.store(tokens, checkpoints)

    def reuse(self, tokens):
        """How many tokens the cache gave. The logits must be those of a cold run."""
        hit = self.cache.find(tokens)
        loaded = hit and self.cache.load(hit, *self.fresh(hit.length, hit.window_start))
        if not loaded:
            return 0
        end = self.run(tokens[hit.length :], loaded) if hit.length < len(tokens) else loaded
        assert self.bits(end) == self.bits(self.run(tokens))
        return hit.length


def entries(folder):
    return sorted(path for path in folder.rglob("*.*") if path.suffix in (".full", ".window", ".end"))


def size_of(folder):
    return sum(path.stat().st_size for path in entries(folder))


@pytest.mark.parametrize("variant", STATE_KINDS)
@pytest.mark.parametrize("length", [PAGE_TOKENS, 128, 150])
def test_a_prompt_and_what_follows_it_hit_to_the_token(tiny_model, tmp_path, variant, length):
    Visit(tiny_model(variant), tmp_path).store(noise(length))
    later = Visit(tiny_model(variant), tmp_path)
    assert later.reuse(noise(length)) == later.reuse(noise(length) + noise(70, seed=1)) == length
    assert later.reuse(noise(length, seed=2)) == 0


@pytest.mark.parametrize("variant", STATE_KINDS)
def test_a_second_question_hits_near_where_it_parts(tiny_model, tmp_path, variant):
    Visit(tiny_model(variant), tmp_path).store(noise(200) + noise(30, seed=1), 100, 185)
    later = Visit(tiny_model(variant), tmp_path)
    assert later.reuse(noise(200) + noise(30, seed=2)) == (185 if variant in ("qwen35", "nemotron_h") else 192)
    # A whole prompt needs a hidden row, which a page does not have.
    assert later.reuse(noise(160)) == (100 if variant in ("qwen35", "nemotron_h") else 128)


def test_window_pages_that_were_released_or_never_whole_are_not_stored(tiny_model, tmp_path):
    visit, tokens = Visit(tiny_model("gpt-oss"), tmp_path / "cache"), noise(170)
    write_snapshot(visit.origin, tmp_path / "a.snap", Context(tokens[:100]), visit.run(tokens[:100]))
    with open_snapshot(visit.origin, tmp_path / "a.snap") as snapshot:
        visit.cache.store(tokens, [visit.run(tokens[100:], visit.restore(snapshot))])
    assert [visit.reuse(tokens[:length]) for length in (100, 127, 130, 170)] == [0, 0, 128, 170]


def test_only_what_memory_lacks_is_found_and_read(tiny_model, tmp_path):
    visit, tokens = Visit(tiny_model(), tmp_path), noise(150)
    visit.store(tokens)
    assert visit.cache.find(tokens, held=150) is None and visit.cache.find([*tokens[:140], 1, 2], held=128) is None
    held, hit = visit.run(tokens[:64]), visit.cache.find(tokens, held=64)
    max(entries(tmp_path), key=lambda path: path.stat().st_mtime_ns).unlink()  # the first page
    loaded = visit.cache.load(hit, PageTables([*held.pages.full, *visit.fresh(150 - 64)[0].full]), None, start=64)
    assert visit.bits(visit.run([7], loaded)) == visit.bits(visit.run([*tokens, 7]))


def test_a_shared_prefix_is_written_once(tiny_model, tmp_path):
    visit = Visit(tiny_model(), tmp_path)
    visit.store(noise(320))
    before = {path: path.stat().st_ino for path in entries(tmp_path)}
    visit.store(noise(320) + noise(40, seed=1))
    visit.store(noise(300) + noise(5, seed=2))
    after = {path: path.stat().st_ino for path in entries(tmp_path)}
    assert before.items() <= after.items()
    assert sorted(path.suffix for path in after.keys() - before.keys()) == [".end", ".end", ".full"]


def test_a_checkpoint_with_no_hidden_row_gives_its_pages(tiny_model, tmp_path):
    visit = Visit(tiny_model(), tmp_path)
    visit.cache.store(noise(70), [replace(visit.run(noise(70)), hidden=None)])
    assert visit.reuse(noise(70)) == 64


def test_other_weights_or_arithmetic_miss(tiny_model, tmp_path):
    visit = Visit(tiny_model(), tmp_path)
    visit.store(noise(70))
    assert Visit(tiny_model(seed=1), tmp_path).reuse(noise(70)) == 0
    visit.origin.arithmetic = "another device"
    assert DiskCache(visit.origin, tmp_path).find(noise(70)) is None


def test_a_first_miss_does_not_wait_for_the_fingerprint(tiny_model, tmp_path):
    visit = Visit(tiny_model(), tmp_path)
    visit.origin.fingerprint = None
    assert visit.cache.find(noise(500)) is None


def test_a_slow_fingerprint_gives_misses_until_it_is_known(tiny_model, tmp_path, monkeypatch):
    Visit(tiny_model(), tmp_path).store(noise(70))
    visit, hashed = Visit(tiny_model(), tmp_path), threading.Event()
    value = visit.origin.fingerprint.value()
    monkeypatch.setattr(visit.origin.fingerprint, "value", lambda: hashed.wait() and value)
    assert visit.reuse(noise(70)) == 0
    hashed.set()
    assert any(visit.reuse(noise(70)) or time.sleep(0.01) for _ in range(3000))


@pytest.mark.parametrize("variant", ["gpt-oss", "qwen35"])
def test_damage_costs_time_and_is_mended_by_one_store(tiny_model, tmp_path, variant):
    visit, tokens, rng = Visit(tiny_model(variant), tmp_path), noise(100), random.Random(3)
    visit.store(tokens)
    for _ in range(25):
        needed = [tmp_path.glob(f"*/*/{entry.name}") for entry in visit.cache.find(tokens).entries]
        paths = rng.sample([next(found) for found in needed], rng.randint(1, 3))
        for path in paths:
            data, other = path.read_bytes(), rng.choice([p for p in entries(tmp_path) if p not in paths])
            at = rng.randrange(rng.choice([200, len(data)]))
            flipped = data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]
            path.write_bytes(rng.choice([flipped, data[:at], other.read_bytes()]))
        assert visit.reuse(tokens) == 0 and not any(path.exists() for path in paths)
        visit.store(tokens)
        assert visit.reuse(tokens) == 100


def test_the_cap_evicts_the_least_recently_used_from_its_end(tiny_model, tmp_path):
    page = Runner(tiny_model()).layout.unit_bytes(Pool.FULL)
    visit = Visit(tiny_model(), tmp_path, cap := 26 * page)
    first, second, third = (noise(320, seed) for seed in range(3))
    visit.store(first)
    visit.store(second)
    assert visit.reuse(first) == 320
    visit.store(third)
    assert size_of(tmp_path) <= cap
    assert (visit.reuse(first), visit.reuse(third)) == (320, 320) and 0 < visit.reuse(second) < 320


def test_a_context_larger_than_the_cap_keeps_its_start_and_spares_other_files(tiny_model, tmp_path):
    visit = Visit(tiny_model(), tmp_path, 100_000)
    visit.store(noise(64, seed=1))
    bystanders = [tmp_path / "notes.txt", entries(tmp_path)[0].with_name("notes.txt")]
    for path in bystanders:
        path.write_bytes(bytes(200_000))
    visit.store(noise(600))
    assert size_of(tmp_path) <= 100_000 and visit.reuse(noise(600)) >= 128 and all(map(os.path.exists, bystanders))


def test_it_is_private(tiny_model, tmp_path):
    umask = os.umask(0)
    try:
        Visit(tiny_model(), tmp_path / "cache").store(noise(70))
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}


def test_a_full_disk_or_a_lost_folder_costs_only_time(tiny_model, tmp_path, caplog):
    visit, limits = Visit(tiny_model(), tmp_path / "cache"), resource.getrlimit(resource.RLIMIT_FSIZE)
    checkpoint = visit.run(noise(70))
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        visit.cache.store(noise(70), [checkpoint])
        visit.cache.store(noise(70), [checkpoint])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(caplog.messages) == caplog.text.count("the disk cache") == 1
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == []
    shutil.rmtree(tmp_path / "cache")
    assert visit.reuse(noise(70)) == 0
    visit.store(noise(70))
    assert visit.reuse(noise(70)) == 70


def test_a_folder_that_cannot_be_made_is_reported(tiny_model, tmp_path, caplog):
    (tmp_path / "file").touch()
    visit = Visit(tiny_model(), tmp_path / "file/cache")
    assert "file/cache" in caplog.text
    visit.store(noise(70))
    assert visit.reuse(noise(70)) == 0


def test_several_daemons_share_a_folder_and_its_cap(tiny_model, tmp_path, caplog):
    def work(seed):
        visit, rng, reused = Visit(model, tmp_path, 200_000), random.Random(seed), 0
        for _ in range(25):
            tokens = noise(rng.randrange(40, 200), seed=rng.randrange(4))
            reused += visit.reuse(tokens)
            visit.store(tokens)
        return reused

    model = tiny_model("gpt-oss")
    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(work, range(3))) > 0
    assert size_of(tmp_path) <= 200_000 and not caplog.text


def test_an_entry_counts_though_another_daemon_evicted_while_it_was_written(tmp_path):
    slow, quick = (CacheFolder(tmp_path, "0" * 16, 1000) for _ in range(2))
    with slow.adding(f"{0:032x}.full", 400) as unfinished:
        os.write(unfinished, bytes(400))
        for number in range(1, 10):
            with quick.adding(f"{number:032x}.full", 100) as descriptor:
                os.write(descriptor, bytes(100))
    assert slow.has(f"{0:032x}.full") and size_of(tmp_path) <= 1000
