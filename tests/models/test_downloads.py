"""Deleting from Hugging Face's cache, in which several links may lead to one file."""

import os

import pytest

from tokend.models.downloads import Downloads


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEND_CACHE", str(tmp_path / "cache"))
    return Downloads("a/b")


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


def write(path, size=100):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"x" * size)
    return path


def test_a_blob_stays_while_another_revision_links_to_it(record, tmp_path):
    blob = write(tmp_path / "models--a--b/blobs/1")
    ours, theirs = (link(tmp_path / f"models--a--b/snapshots/{commit}/Q4/m.gguf", blob) for commit in "xy")
    record.add(ours)
    assert record.delete([ours, theirs]) == 0 and theirs.is_file() and not ours.is_symlink()


def test_the_shared_store_keeps_a_file_until_its_last_repository_goes(record, tmp_path):
    shared, notes = write(tmp_path / "blobs/ab/abcd"), write(tmp_path / "blobs/ab/abcd.refs")
    homes = [tmp_path / "models--a--b", tmp_path / "models--a--copy"]
    first, second = (link(home / "snapshots/x/m.gguf", link(home / "blobs/1", shared)) for home in homes)
    record.add(first), record.add(second)
    assert record.delete([first]) == 0 and second.is_file() and not homes[0].exists()
    assert record.delete([second]) == 100 and not shared.exists() and not notes.exists()


def test_a_file_that_was_fetched_again_or_replaced_by_a_link_is_no_longer_ours(record, tmp_path):
    blob = write(tmp_path / "models--a--b/blobs/1")
    record.add(pointer := link(tmp_path / "models--a--b/snapshots/x/m.gguf", blob))
    moved = blob.rename(tmp_path / "mine.gguf")
    pointer.unlink()
    link(pointer, moved)
    assert record.delete([pointer]) == 0 and moved.is_file()

    record.add(pointer := link(tmp_path / "models--a--b/snapshots/x/n.gguf", write(blob)))
    os.utime(blob, ns=(1, 1))
    assert record.delete([pointer]) == 0 and pointer.is_file()


def test_a_damaged_record_loses_only_its_damaged_lines(record, tmp_path):
    write(tmp_path / "cache/models/a--b/downloads.jsonl").write_bytes(b'\xff\n[]\n{"path": 3}\n{"pa\n')
    record.add(copy := write(tmp_path / "models--a--b/snapshots/x/m.gguf"))  # as where there are no links
    assert record.files() == [copy] and record.delete([copy]) == 100
