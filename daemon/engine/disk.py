"""Hands state in memory to storage, and writes finished prompts to the disk cache behind the engine's back."""

import sys
from collections import deque
from functools import partial

from tokend.daemon.engine.inbox import Inbox, Workers
from tokend.daemon.engine.memory import checkpoints
from tokend.daemon.engine.memory.cache import BlockLock, Cache
from tokend.daemon.engine.memory.tree import Checkpoint, Match, PrefixTree, RefKind, Tokens
from tokend.daemon.faults import explain
from tokend.daemon.storage import state
from tokend.daemon.storage.disk_cache import DiskCache
from tokend.kernels.state import PAGE_TOKENS

BACKLOG = 256  # prompts that wait to be written; past it, the oldest is not


def locate(tree: PrefixTree, match: Match, checkpoint: Checkpoint | None) -> state.Checkpoint:
    """Where the state at a checkpoint within the match lies, or that at its end."""
    tables = tree.tables([page.unit for page in match.pages], match.windows)
    window_start = max((page.start for page in match.windows), default=0)
    if checkpoint is None:
        return state.Checkpoint(match.position, tables, None, None, window_start)
    slot = checkpoint.unit if tree.recurrent else None
    return state.Checkpoint(checkpoint.position, tables, slot, checkpoint.hidden, window_start)


class DiskWriter:
    """Only the prompt being written is pinned. The rest wait as tokens, and get whatever memory still has of them."""

    def __init__(self, files: DiskCache, cache: Cache, inbox: Inbox) -> None:
        self.busy = False
        self.files, self._cache = files, cache
        self._worker = Workers(inbox, 1, urgent=False)
        self._backlog: deque[Tokens] = deque(maxlen=BACKLOG)

    def offer(self, tokens: Tokens) -> None:
        if len(tokens) >= PAGE_TOKENS:
            self._backlog.append(tokens)
            self._write_next()

    def _write_next(self) -> None:
        if self.busy or not self._backlog:
            return
        tokens, tree = self._backlog.popleft(), self._cache.tree
        match = tree.find(tokens)
        # Recent window pages and checkpoints go too, for a later prompt that parts from this one before its end.
        recent = match.pages[-(checkpoints.RECENT + (tree.window or 0)) // PAGE_TOKENS :]
        for page in reversed(recent[: len(recent) - len(match.windows)]):
            if page.window is None:
                break
            match.windows.insert(0, page.window)
        earlier = [c for page in recent for c in page.own_checkpoints() if c.position < match.position]
        lock = BlockLock(self._cache, [*match.blocks(), *earlier], RefKind.RUNNING)
        located = [locate(tree, match, checkpoint) for checkpoint in (match.checkpoint, *earlier)]
        self.busy = True
        self._worker.run(partial(self.files.store, tokens, located), partial(self._written, lock))

    def _written(self, lock: BlockLock, result: object) -> None:
        lock.release()
        self.busy = False
        if isinstance(result, Exception):
            print(f"tokend: a prompt was not saved to the disk cache: {explain(result).message}", file=sys.stderr)
        self._write_next()
