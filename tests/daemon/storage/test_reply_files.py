"""What the `memory` source of drafts keeps in the disk cache."""

import os
import shutil
import time

import numpy as np
import pytest
from engine_rig import Rig, generate, noise
from wire import Daemon

from tokend.daemon.decoding.speculation.reply_learning import Learner
from tokend.daemon.decoding.speculation.reply_table import ENTRY, SKETCH_BITS
from tokend.daemon.storage import reply_files
from tokend.daemon.storage.reply_files import ReplyFiles

CENTRE = np.ones(SKETCH_BITS, np.float32)


def files_in(folder, model="m", cap=1 << 30, capacity=100):
    return ReplyFiles(folder, cap, model, ENTRY, SKETCH_BITS, capacity)


def save(files, numbers):
    entries = np.zeros(len(numbers), ENTRY)
    entries["tokens"][:, 0], entries["shares"][:, 0] = numbers, 1
    files.add(entries, CENTRE * numbers[0])
    files.close()


def loaded(folder, **options):
    found = files_in(folder, **options).load()
    return found[0]["tokens"][:, 0].tolist() if found else []


def saved(folder):
    return sorted(folder.rglob("*.replies"), key=os.path.getmtime)


def test_daemons_add_to_one_folder_and_a_new_one_reads_them_all(tmp_path):
    one, other = files_in(tmp_path), files_in(tmp_path)
    for files, numbers in (one, [1, 2]), (other, [3]), (one, [4]):
        save(files, numbers)
    assert loaded(tmp_path) == [3, 1, 2, 4] and loaded(tmp_path, model="another") == []
    assert files_in(tmp_path).load()[1][0] == 4
    assert [path.stat().st_mode & 0o777 for path in saved(tmp_path)] == [0o600] * 2


def test_files_are_bounded_in_size_and_number(tmp_path, monkeypatch):
    monkeypatch.setattr(reply_files, "FILE_ENTRIES", 2)
    monkeypatch.setattr(reply_files, "MAX_FILES", 4)
    files = files_in(tmp_path)
    for number in range(12):
        save(files, [number])
    assert len(saved(tmp_path)) == 4 and loaded(tmp_path) == list(range(4, 12))
    assert loaded(tmp_path, capacity=4) == [8, 9, 10, 11] and len(saved(tmp_path)) == 2


@pytest.mark.parametrize("cap", [100, 8000])
def test_they_count_towards_the_folders_cap(tmp_path, cap):
    for number in range(8):
        save(files_in(tmp_path, cap=cap), [number] * 5)
    assert sum(path.stat().st_size for path in saved(tmp_path)) <= cap
    assert loaded(tmp_path)[-1:] == ([7] if cap > 100 else [])


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[: -ENTRY.itemsize],
        lambda data: data + bytes(ENTRY.itemsize),
        lambda data: data[:-9] + b"\1" + data[-8:],
        lambda data: data.replace(b"centre", b"center"),
        lambda data: b"\xff" * len(data),
    ],
)
def test_a_damaged_file_is_removed_and_the_others_are_read(tmp_path, damage):
    save(files_in(tmp_path), [1])
    save(files_in(tmp_path), [2, 3])
    good, bad = saved(tmp_path)
    bad.write_bytes(damage(bad.read_bytes()))
    assert loaded(tmp_path) == [1] and saved(tmp_path) == [good]


def test_what_was_cleared_is_not_written_again(tmp_path):
    save(files := files_in(tmp_path), [1])
    shutil.rmtree(tmp_path / "tokend-state")
    save(files, [2])
    assert loaded(tmp_path) == [2]


def test_a_folder_that_cannot_be_used_is_reported_once(tmp_path, caplog):
    (tmp_path / "file").touch()
    files = files_in(tmp_path / "file")
    assert files.load() is None
    save(files, [1])
    assert len(caplog.messages) == 1 and "will not draft" in caplog.text


def test_tokens_outside_the_vocabulary_are_not_learnt(tmp_path):
    save(files_in(tmp_path), [5, -1, 300, 6])
    (learner := Learner(300, files_in(tmp_path))).load()
    assert learner.table.tokens[1:4, 0].tolist() == [5, 6, 0]


def test_nothing_is_written_when_the_source_is_left_out(tiny_model, tmp_path):
    rig = Rig(tiny_model(), cache_dir=tmp_path, drafts=["context"])
    rig.call(generate(noise(1, 9), 60))
    rig.service.close()
    assert not saved(tmp_path)


@pytest.mark.parametrize("marked", ["generate", "prefill", "decode", "an earlier generate"])
def test_a_reply_that_is_kept_off_the_disk_is_neither_written_nor_drafted_from(tiny_model, tmp_path, marked):
    prompt, drawing = noise(1, 9), {"max_tokens": 40, "temperature": 1.0, "seed": 3, "ignore_eos": True}

    def reply(folder, disk_cache):
        """What a second reply to the prompt took from the first, and whether either was written."""
        with Daemon(tiny_model(), "--drafts", "memory", "--cache-dir", folder) as daemon:
            if marked == "generate":
                daemon.call("generate", tokens=prompt, disk_cache=disk_cache, **drawing)
            else:
                if marked == "an earlier generate":
                    daemon.call("generate", session="default", tokens=prompt, max_tokens=0, disk_cache=disk_cache)
                else:
                    daemon.call("prefill", tokens=prompt, disk_cache=disk_cache or marked != "prefill")
                daemon.call("decode", disk_cache=disk_cache or marked != "decode", **drawing)
            again = daemon.call("generate", tokens=prompt, disk_cache=False, **drawing)
            daemon.call("shutdown")
            daemon.process.wait(60)
        return bool(again["accepted"]), bool(saved(folder))

    assert reply(tmp_path / "private", False) == (False, False)
    assert reply(tmp_path / "usual", True) == (True, True)


PRIVATE = "prefill", {"tokens": noise(1, 9), "disk_cache": False}
USUAL = "prefill", {"tokens": noise(2, 9)}
SNAPSHOT, RESTORE = ("snapshot", {"name": "s"}), ("restore", {"name": "s"})
PRIVATE_DECODE = "decode", {"max_tokens": 9, "ignore_eos": True, "disk_cache": False}


@pytest.mark.parametrize(
    ("commands", "written"),
    [
        ([PRIVATE, SNAPSHOT, ("drop", {"session": "default"}), RESTORE], False),
        ([PRIVATE, ("prefill", {"tokens": noise(3, 70), "append": True})], False),
        ([PRIVATE, ("generate", {"tokens": noise(3, 70), "append": True, "max_tokens": 9, "ignore_eos": True})], False),
        ([PRIVATE, ("rewind", {"position": 5})], False),
        ([USUAL, PRIVATE_DECODE], False),
        ([PRIVATE, USUAL], True),
        ([USUAL, SNAPSHOT, PRIVATE, RESTORE], True),
    ],
)
def test_a_context_stays_off_the_disk_until_it_is_replaced(tiny_model, tmp_path, commands, written):
    with Daemon(tiny_model(), "--drafts", "memory", "--cache-dir", tmp_path) as daemon:
        for op, fields in commands:
            daemon.call(op, **fields)
        daemon.call("decode", max_tokens=40, temperature=1.0, seed=3, ignore_eos=True)
        daemon.call("shutdown")
        daemon.process.wait(60)
    assert bool(saved(tmp_path)) == written
    if USUAL not in commands:
        assert not [path for path in tmp_path.rglob("*.*") if path.suffix in (".full", ".end")]


@pytest.mark.parametrize("ending", ["shutdown", "kill"])
def test_a_later_daemon_drafts_from_an_earlier_ones_reply(tiny_model, tmp_path, ending):
    request = {"tokens": noise(1, 9), "max_tokens": 40, "temperature": 1.0, "seed": 3, "ignore_eos": True}
    flags = "--drafts", "memory", "--cache-dir", tmp_path
    with Daemon(tiny_model(), *flags) as daemon:
        first = daemon.call("generate", **request)
        if ending == "shutdown":
            daemon.call("shutdown")
        else:
            give_up = time.monotonic() + 60
            while not saved(tmp_path) and time.monotonic() < give_up:
                time.sleep(0.01)
            daemon.process.kill()
        daemon.process.wait(60)
    with Daemon(tiny_model(), *flags) as daemon:
        second = daemon.call("generate", **request)
    assert second["tokens"] == first["tokens"] and second["accepted"] >= first["accepted"] + 10
