"""The vectors of passages that were embedded before, in a database that all searches share."""

import os
import sqlite3
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from tokend.daemon.shell.console import remark

MAX_BYTES = 1 << 30

_WAIT_SECONDS = 30  # for another search's write
_DAY_SECONDS = 86400
_SCHEMA = "CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB NOT NULL, day INTEGER NOT NULL)"
_EVICT = "DELETE FROM vectors WHERE rowid IN (SELECT rowid FROM vectors ORDER BY day, rowid LIMIT ?)"


class VectorCache:
    """If the database fails, that is said once, and the search goes on without it."""

    def __init__(self, path: str, max_bytes: int = MAX_BYTES) -> None:
        self._path, self._max_bytes, self._today = path, max_bytes, int(time.time() // _DAY_SECONDS)
        self._database: sqlite3.Connection | None = None
        try:
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            self._database = sqlite3.connect(path, timeout=_WAIT_SECONDS)
            self._database.execute(_SCHEMA)
        except (OSError, sqlite3.Error) as error:
            self._give_up(error)

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        if (database := self._database) is not None:
            among = f"key IN ({','.join('?' * len(keys))})"
            try:
                with database:
                    today = self._today
                    database.execute(f"UPDATE vectors SET day = ? WHERE day < ? AND {among}", [today, today, *keys])
                    return dict(database.execute(f"SELECT key, vector FROM vectors WHERE {among}", keys))
            except sqlite3.Error as error:
                self._give_up(error)
        return {}

    def put(self, vectors: Mapping[bytes, bytes]) -> None:
        """Past the cap, those that went unused for longest make room."""
        if (database := self._database) is not None:
            rows = [(key, vector, self._today) for key, vector in vectors.items()]
            try:
                with database:
                    database.executemany("REPLACE INTO vectors VALUES (?, ?, ?)", rows)
                    while _used_bytes(database) > self._max_bytes and (count := _count(database)):
                        database.execute(_EVICT, [count // 8 + 1])
            except sqlite3.Error as error:
                self._give_up(error)

    def close(self) -> None:
        if self._database is not None:
            self._database.close()
        self._database = None

    def _give_up(self, error: Exception) -> None:
        self.close()
        remark(f"this search's vectors are not kept, because {self._path} cannot be used: {error}")
        if getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            with suppress(OSError):  # so that the next search begins a new one
                os.unlink(self._path)


def _count(database: sqlite3.Connection) -> int:
    return int(database.execute("SELECT count(*) FROM vectors").fetchone()[0])


def _used_bytes(database: sqlite3.Connection) -> int:
    query = "SELECT (page_count - freelist_count) * page_size"
    return int(
        database.execute(f"{query} FROM pragma_page_count, pragma_freelist_count, pragma_page_size").fetchone()[0]
    )
