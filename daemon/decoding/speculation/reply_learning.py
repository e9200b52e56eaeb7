"""Turns the rows that decodes have run into a `ReplyTable`'s entries, and hands those to an archive if there is one."""

import threading
from collections.abc import Sequence
from itertools import chain
from typing import Protocol

import numpy as np

from tokend.daemon.decoding.speculation.reply_table import ENTRY, RANKED, TAIL, Entries, ReplyTable
from tokend.kernels.sampling import Pick
from tokend.kernels.weights import Floats

VOTE_TEMPERATURE = 1.0  # at which an entry shares its vote. A runner-up in one context may be the best in the next
BATCH_ROWS = 32  # that wait to be added together, which costs far less than one at a time

_Ranking = Sequence[tuple[int, float]]


class Archive(Protocol):
    """Keeps entries beyond the daemon's life. Only `load` and `close` may block."""

    def load(self) -> tuple[Entries, Floats] | None: ...

    def add(self, entries: Entries, centre: Floats) -> None: ...

    def close(self) -> None: ...


def _with_token(ranking: _Ranking, token: int, greedy: bool) -> _Ranking:
    """A ranking is of the raw logits. What a mask or a penalty chose instead goes first, and a rare draw goes last."""
    others = [pair for pair in ranking if pair[0] != token]
    if greedy:
        return [(token, 1.0), *others[: RANKED - 1]]
    return ranking if len(others) < RANKED else [*others[:-1], (token, others[-1][1])]


class Learner:
    def __init__(self, vocab: int, archive: Archive | None) -> None:
        self.table = ReplyTable()
        self._vocab, self._archive = vocab, archive
        self._loading, self._loaded = threading.Lock(), False
        # For each row: the columns of the hidden row before it and of its own, its tail, and its ranking.
        self._waiting: list[tuple[Floats, Floats, Sequence[int], _Ranking]] = []

    def load(self) -> None:
        """On any thread, before the table is used. Only the first call reads the archive."""
        with self._loading:
            if not self._loaded and self._archive is not None and (found := self._archive.load()):
                entries, centre = found
                tokens, shares = entries["tokens"], entries["shares"]
                usable = (tokens >= 0) & (tokens < self._vocab) & (shares >= 0) & (shares <= 1)
                self.table.restore(entries[usable.all(axis=1) & (shares[:, 0] > 0)], centre)
            self._loaded = True

    def note(self, before: Floats, columns: Floats, tokens: Sequence[int], picks: Sequence[Pick], greedy: bool) -> None:
        """Consecutive rows. `tokens` are the first one's tail, and then the others' own."""
        for row, (own, pick) in enumerate(zip(columns, picks, strict=True)):
            if pick.token is not None and len(ranking := pick.ranking) == RANKED:
                if pick.token != ranking[0][0]:
                    ranking = _with_token(ranking, pick.token, greedy)
                self._waiting.append((before, own, tokens[row : row + TAIL], ranking))
            before = own
        if len(self._waiting) >= BATCH_ROWS:
            self.learn()

    def learn(self) -> None:
        """Adds the rows that wait."""
        if not self._waiting:
            return
        table, (befores, columns, tails, rankings) = self.table, zip(*self._waiting, strict=True)
        self._waiting = []
        rows, entries = np.array(columns), np.empty(len(columns), ENTRY)
        table.move_centre(rows)
        entries["before"], entries["sketch"] = table.sketch(np.array(befores)), table.sketch(rows)
        ranked = np.fromiter(chain.from_iterable(chain.from_iterable(rankings)), np.float64).reshape(-1, RANKED, 2)
        shares = np.exp(ranked[..., 1] / VOTE_TEMPERATURE)
        entries["tail"], entries["tokens"] = tails, ranked[..., 0]
        entries["shares"] = shares / shares.sum(axis=1, keepdims=True)
        table.extend(entries)
        if self._archive is not None:
            self._archive.add(entries, table.centre)

    def close(self) -> None:
        if self._archive is not None:
            self._archive.close()
