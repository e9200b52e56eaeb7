"""From the command line to the printed results."""

import argparse
import heapq
import os
from collections.abc import Iterator, Sequence
from contextlib import closing

import msgspec

from tokend.daemon.shell.console import remark, write
from tokend.daemon.shell.embed import embedder
from tokend.daemon.shell.inputs import read_text
from tokend.daemon.shell.reconnecting import BAR_DELAY_SECONDS
from tokend.daemon.shell.search.files import walk
from tokend.daemon.shell.search.passages import Passage, passages
from tokend.daemon.shell.search.scoring import Scorer
from tokend.daemon.shell.search.vector_cache import VectorCache
from tokend.daemon.shell.tables import print_json
from tokend.kernels.errors import BadRequest, IOFailure, NotFound, TooLarge
from tokend.models.cache import cache_path
from tokend.models.progress import progress

MAX_FILE_BYTES = 1 << 20  # of a file that is found in a folder. Larger ones are mostly data or generated code
MAX_PASSAGES = 200_000

_BATCH = 64  # passages: few enough that the bar moves, and that an interrupted search loses little
_SNIFFED_BYTES = 8000  # in which git, too, looks for a zero byte
_NAMED_FAULTS = 5
_SHOWN_CHARS = 160


def search(arguments: argparse.Namespace) -> int:
    if not arguments.query.strip():
        raise BadRequest("the query is empty; say in words what you are looking for")
    found = _passages(arguments.paths or ["."])
    if not found:
        remark("there is no text to search there, apart from any files that are hidden or ignored")
        return 1
    scores: list[float] = []
    with embedder(arguments) as client, closing(VectorCache(cache_path("search", "vectors.db"))) as cache:
        scorer = Scorer(client, cache, _shown(arguments.query))
        with progress("embedding", len(found), "passage", BAR_DELAY_SECONDS) as bar:
            for start in range(0, len(found), _BATCH):
                scores += scorer.scores([passage.text for passage in found[start : start + _BATCH]])
                bar.reach(len(scores))
    best = heapq.nlargest(arguments.count, zip(scores, found, strict=True), key=lambda pair: pair[0])
    if arguments.json:
        print_json([msgspec.structs.asdict(passage) | {"score": score} for score, passage in best])
    else:
        write("".join(_one_line(passage) for _, passage in best))
    return 0


def _one_line(passage: Passage) -> str:
    path = passage.path.replace("\n", "\\n")
    return f"{path}:{passage.line}: {' '.join(passage.text.split())[:_SHOWN_CHARS]}\n"


def _passages(paths: Sequence[str]) -> list[Passage]:
    found: list[Passage] = []
    faults: list[str] = []
    for path, text in _texts(paths, faults):
        found += passages(_shown(path), text)
        if len(found) > MAX_PASSAGES:
            raise TooLarge(f"with {path}, there are over {MAX_PASSAGES:,} passages; name smaller folders")
    for fault in faults[:_NAMED_FAULTS]:
        remark(f"not searched: {fault}")
    if len(faults) > _NAMED_FAULTS:
        remark(f"not searched: {len(faults) - _NAMED_FAULTS} more like those")
    return found


def _texts(paths: Sequence[str], faults: list[str]) -> Iterator[tuple[str, str]]:
    """Each file once. A fault in one that was named is an error. In a folder it is noted, unless the file is binary."""
    seen: set[str] = set()
    for given in paths:
        is_folder = os.path.isdir(given)
        for path in walk(given, lambda path, why: faults.append(f"{path}: {why}")) if is_folder else [given]:
            if (real := os.path.realpath(path)) in seen:
                continue
            seen.add(real)
            try:
                yield path, read_text(path, MAX_FILE_BYTES) if is_folder else read_text(path)
            except (BadRequest, TooLarge, IOFailure, NotFound) as error:
                if not is_folder:
                    raise
                if not _is_binary(path):
                    faults.append(error.message)


def _is_binary(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return b"\0" in file.read(_SNIFFED_BYTES)
    except OSError:
        return False


def _shown(name: str) -> str:
    """A file's name, or a word of the command line, need not be UTF-8."""
    return os.fsencode(name).decode(errors="replace")
