"""`tokend search` and `tokend embed`, on the trained MiniLM."""

import json
import os
import random
import sqlite3
import subprocess
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import require
from terminal import Shell

from tokend.daemon.selection import default_embedder
from tokend.daemon.shell.search.files import walk
from tokend.daemon.shell.search.passages import MAX_CHARS, SCRAP_CHARS, passages
from tokend.daemon.shell.search.vector_cache import VectorCache
from tokend.models.default import DEFAULT_EMBEDDER

NETWORK = '''import time

BACKGROUND = "navy"  # the color behind the logo at the top of every page


def fetch(url):
    """Tries a failed request again, waiting twice as long after each attempt."""
    for attempt in range(5):
        time.sleep(2**attempt)
'''
RECIPE = "# Bread\n\nKnead flour, water, salt and yeast, let the dough rise, and bake it in a hot oven.\n"


@pytest.fixture(scope="module")
def minilm(hub_model):
    return hub_model(DEFAULT_EMBEDDER)


@pytest.fixture(scope="module")
def shell(tmp_path_factory, minilm):
    with Shell(tmp_path_factory.mktemp("search"), TOKEND_MODEL=str(minilm)) as opened:
        yield opened


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def search(shell, *words):
    return shell.run("tokend", "search", "--threads", 1, *words)


def embed(shell, text, *flags):
    status, stdout, stderr = shell.run("tokend", "embed", "--threads", 1, *flags, stdin=text.encode())
    return status, list(map(json.loads, stdout.splitlines())), stderr


def test_it_finds_a_passage_by_meaning_however_the_file_was_saved(shell):
    saved = {"lf.py": NETWORK, "crlf.py": NETWORK.replace("\n", "\r\n"), "utf16.py": NETWORK.encode("utf-16")}
    write(shell.folder / "a", saved | {"bread.md": RECIPE, "logo.png": b"\x89PNG\0\0", "old.txt": b"caf\xe9"})
    status, stdout, stderr = search(shell, "where are retries handled", "-n", 3, "a", "a/lf.py")
    assert status == 0 and stdout.startswith('a/crlf.py:6: def fetch(url): """Tries a failed')
    assert [line.split(": ")[0] for line in stdout.splitlines()] == ["a/crlf.py:6", "a/lf.py:6", "a/utf16.py:6"]
    assert stderr.count("not searched") == 1 and "a/old.txt" in stderr

    [best] = json.loads(search(shell, "--json", "-n", 1, "baking a loaf", "a")[1])
    assert (best["path"], best["line"], best["last_line"], best["text"]) == ("a/bread.md", 1, 3, RECIPE.strip())
    query, text = embed(shell, f"baking a loaf\n{' '.join(RECIPE.split())}")[1]
    assert best["score"] == pytest.approx(np.dot(query, text), abs=1e-6)


def test_only_what_changed_is_embedded_again(shell):
    sections = [f"## Part {number}\n\n" + f"Notes on subject number {number}. " * 3 for number in range(20)]
    write(shell.folder / "b", {"notes.md": "\n\n".join(sections)})
    first = search(shell, "--json", "subject seven", "b")[1]
    assert search(shell, "--json", "subject seven", "b")[1] == first
    with closing(sqlite3.connect(shell.folder / "cache/search/vectors.db")) as database, database:
        database.execute("UPDATE vectors SET vector = zeroblob(length(vector))")  # which shows those that are reused
    sections[3] += "\nA new line."
    (shell.folder / "b/notes.md").unlink()
    write(shell.folder / "b", {"moved.md": "\n\n".join(sections)})
    found = json.loads(search(shell, "--json", "-n", 99, "subject seven", "b")[1])
    assert len(found) == 20 and [one["text"] for one in found if one["score"]] == [sections[3].replace(" \n", "\n")]

    (shell.folder / "cache/search/vectors.db").write_bytes(b"damaged" * 1000)
    status, stdout, stderr = search(shell, "--json", "subject seven", "b")
    assert status == 0 and all(one["score"] for one in json.loads(stdout)) and "vectors are not kept" in stderr
    assert search(shell, "--json", "subject seven", "b") == (0, stdout, "")
    shell.output("tokend", "rm", "--prompt-cache")
    assert not list((shell.folder / "cache/search").iterdir())


def test_the_end_of_a_passage_with_many_tokens_counts(shell):
    noise = "".join(random.Random(0).choices("+-*/=<>", k=600))
    write(shell.folder / "c", {"one.txt": f"{noise} income tax forms", "two.txt": f"{noise} a volcano erupts"})
    found = json.loads(search(shell, "--json", "lava", "c")[1])
    assert found[0]["path"] == "c/two.txt" and found[0]["score"] > found[1]["score"]


def test_faults_are_named(shell, tiny_model):
    write(shell.folder / "d", {"a.txt": RECIPE, "big/data.csv": "1,2\n" * 300_000, "image.png": b"\x89PNG\0\0"})
    for words, status, cause in [
        (["bread", "d/none"], 2, "no file 'd/none'"),
        (["bread", "d/image.png"], 2, "d/image.png is an image"),
        ([" ", "d/a.txt"], 2, "query is empty"),
        (["bread " * 600, "d/a.txt"], 2, "query is longer than"),
        (["bread", "d/big"], 1, "d/big/data.csv is over 1 MiB"),
        (["bread", "d/a.txt", "-m", tiny_model()], 2, "gives no vectors"),
    ]:
        outcome = search(shell, *words)
        assert outcome[:2] == (status, "") and cause in outcome[2], outcome


def test_embed_stays_in_step_with_its_lines(shell):
    lines = ["A cat.", "", "word " * 600, *(f"line {number}" for number in range(300)), "A cat."]
    status, vectors, stderr = embed(shell, "\r\n".join(lines))
    assert status == 1 and "line 3 is longer" in stderr
    assert [vector and len(vector) for vector in vectors] == [384, 384, None, *[384] * 301]
    assert vectors[0] == vectors[-1]
    write(shell.folder, {"lines.txt": "A cat.\r\n".encode("utf-16")})
    assert embed(shell, "", "lines.txt") == (0, vectors[:1], "")
    status, [cut], stderr = embed(shell, lines[2], "--truncate")
    assert status == 0 and np.linalg.norm(cut) == pytest.approx(1) and "cut off" in stderr


def test_embed_answers_a_line_before_the_next_arrives(shell):
    with shell.start("tokend", "embed", "--threads", 1, bufsize=0) as process:
        process.stdin.write(b"first\n")
        assert len(json.loads(process.stdout.readline())) == 384
        assert process.communicate()[0] == b"" and process.returncode == 0


def test_a_default_model_that_writes_text_is_not_taken_for_an_embedder(monkeypatch, tiny_model, minilm):
    for model, used in (tiny_model(), DEFAULT_EMBEDDER), (minilm, str(minilm)):
        monkeypatch.setenv("TOKEND_MODEL", str(model))
        assert default_embedder() == used


def test_it_ignores_what_git_does(tmp_path, monkeypatch):
    rules = {
        ".gitignore": "\ufeff*.log\r\n!keep.log\r\n/build\r\ncache/\r\n!cache/a.py\r\nsrc/**/gen_*\r\n\\#*\r\n",
        "src/.gitignore": "!debug.log\n/local.py\n# a comment\n[ab].tmp\ndeep/*\n!deep/a.py\nx y \n",
    }
    names = [
        "a.py",
        "x.log",
        "keep.log",
        "debug.log",
        "local.py",
        "gen_a",
        "a.tmp",
        "c.tmp",
        "#x",
        "secret",
        "x y",
        "é",
    ]
    folders = [".", "build", "cache", "src", "src/build", "src/cache", "src/deep", "src/deep/er", "src/x.log.d"]
    write(tmp_path, rules | {f"{folder}/{name}": "" for folder in folders for name in names})
    monkeypatch.chdir(tmp_path)
    git = [require("git"), "-c", "core.excludesFile=/dev/null"]
    outside = list(walk("src", pytest.fail))
    subprocess.run([*git, "init", "-q"], check=True)
    assert list(walk("src", pytest.fail)) == outside
    write(tmp_path, {".git/info/exclude": "secret"})
    for where, folder in (".", "."), (".", "src"), ("src", "."), ("src", "deep"):
        monkeypatch.chdir(tmp_path / where)
        listed = subprocess.check_output([*git, "ls-files", "-zo", "--exclude-standard", folder], encoding="utf-8")
        visible = [path for path in listed.split("\0") if path and not os.path.basename(path).startswith(".")]
        assert sorted(walk(folder, pytest.fail)) == sorted(visible)
    monkeypatch.chdir(tmp_path)
    assert "cache/c.tmp" in walk("cache", pytest.fail)  # an ignored folder that is asked for by name


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(st.lists(st.tuples(st.sampled_from(["a", "b c", " ", "\n", "\r\n", "日"]), st.integers(1, 900)), max_size=8))
def test_passages_fit_and_lose_nothing(runs):
    text = "".join(piece * count for piece, count in runs)
    found, lines = list(passages("", text)), text.split("\n")
    assert "".join("".join(one.text.split()) for one in found) == "".join(text.split())
    for one in found:
        own = one.text.split("\n")
        assert len(one.text) <= MAX_CHARS + SCRAP_CHARS
        assert own[0].strip() in lines[one.line - 1] and own[-1].strip() in lines[one.last_line - 1]


def test_the_last_lines_of_a_long_function_stay_with_it():
    text = "def long():\n" + "    total += step(total)\n" * 32 + "    return total\n\n\n" + RECIPE
    assert [(one.line, one.last_line) for one in passages("", text)] == [(1, 34), (37, 39)]


def test_the_cache_drops_what_went_unused_for_longest(tmp_path, monkeypatch):
    keys = [bytes([number]) for number in range(90)]
    for day, batch in enumerate([keys[:30], keys[30:60], keys[60:]]):
        monkeypatch.setattr("time.time", lambda day=day: day * 86400.0)
        with closing(VectorCache(str(tmp_path / "vectors.db"), max_bytes=300_000)) as cache:
            cache.get(keys[:1])
            cache.put(dict.fromkeys(batch, bytes(4000)))
            kept = cache.get(keys) if day == 2 else {}
    assert {keys[0], *keys[60:]} <= kept.keys() and keys[1] not in kept
