"""Tells storage where state lies in memory, and writes finished prompts to the disk cache in the background."""

import logging
from collections import deque
from functools import partial
from typing import TYPE_CHECKING

from tokend.daemon.engine.executor import Executor, Task
from tokend.daemon.engine.images import PromptImages
from tokend.daemon.engine.inbox import Inbox
from tokend.daemon.engine.memory import checkpoints
from tokend.daemon.engine.memory.cache import BlockLock, Cache
from tokend.daemon.engine.memory.tree import Checkpoint, Match, PrefixTree, RefKind, Tokens
from tokend.daemon.engine.request import Priority
from tokend.daemon.faults import explain
from tokend.daemon.storage import state
from tokend.kernels.state import PAGE_TOKENS

if TYPE_CHECKING:
    from tokend.daemon.storage.disk_cache import DiskCache

BACKLOG = 256  # prompts that wait to be written; past it, the oldest is not


def locate(tree: PrefixTree, match: Match, checkpoint: Checkpoint | None) -> state.StateLocation:
    """Where the state at a checkpoint within the match lies, or that at its end."""
    tables = tree.tables([page.unit for page in match.pages], match.windows)
    window_start = max((page.start for page in match.windows), default=0)
    if checkpoint is None:
        return state.StateLocation(match.position, tables, None, None, window_start)
    slot = checkpoint.unit if tree.recurrent else None
    return state.StateLocation(checkpoint.position, tables, slot, checkpoint.hidden, window_start)


class DiskWriter:
    """Only the prompt being written is pinned. The rest wait as tokens, and get whatever memory still has of them."""

    def __init__(self, files: "DiskCache", cache: Cache, inbox: Inbox, executor: Executor) -> None:
        self.files, self._cache, self._inbox, self._executor = files, cache, inbox, executor
        self._backlog: deque[tuple[Tokens, PromptImages]] = deque(maxlen=BACKLOG)
        self._lock: BlockLock | None = None  # on the prompt being written
        self._writing = False  # the executor's thread clears it

    @property
    def busy(self) -> bool:
        return self._lock is not None

    def offer(self, tokens: Tokens, images: PromptImages) -> None:
        if len(tokens) >= PAGE_TOKENS:
            self._backlog.append((tokens, images))
            self.advance()

    def advance(self) -> None:
        """Unpins a prompt that has been written, and starts on the next."""
        if self._lock and not self._writing:
            self._lock.release()
            self._lock = None
        if self._backlog and not self._lock:
            self._write_next()

    def _write_next(self) -> None:
        (tokens, images), tree = self._backlog.popleft(), self._cache.tree
        match = tree.find(tokens)
        # Recent window pages and checkpoints go too, for a later prompt that parts from this one before its end.
        recent = match.pages[-(checkpoints.RECENT + (tree.window or 0)) // PAGE_TOKENS :]
        for page in reversed(recent[: len(recent) - len(match.windows)]):
            if page.window is None:
                break
            match.windows.insert(0, page.window)
        earlier = [c for page in recent for c in page.own_checkpoints() if c.position < match.position]
        self._lock = BlockLock(self._cache, [*match.blocks(), *earlier], RefKind.RUNNING)
        located = [locate(tree, match, checkpoint) for checkpoint in (match.checkpoint, *earlier)]
        self._writing = True
        store = partial(self.files.store, tokens, located, images.digests())
        self._executor.submit(Task(store, self._written, Priority.BACKGROUND))

    def _written(self, result: object) -> None:
        if isinstance(result, Exception):
            logging.getLogger(__name__).warning("a prompt was not saved to the disk cache: %s", explain(result).message)
        self._writing = False
        self._inbox.post()
