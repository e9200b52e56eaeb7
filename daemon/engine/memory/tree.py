"""The prefix tree: every cached context is a path of pages, found again by its tokens.

A linked page never changes. Whoever goes on from the middle of one works on a copy.
"""

from array import array
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from enum import IntEnum
from operator import attrgetter
from typing import TypeAlias

from msgspec import Struct

from tokend.kernels.state import PAGE_TOKENS, PageTables, Pool, StateLayout
from tokend.kernels.weights import Floats
from tokend.models.text.tokens import common_prefix

Tokens: TypeAlias = "array[int]"  # of type code "i"
TOKEN_BYTES = 4
PAGE_KEY_BYTES = PAGE_TOKENS * TOKEN_BYTES
_by_key = attrgetter("key")


class RefKind(IntEnum):
    """The kinds of reference that keep a block, strongest first. The first two pin it."""

    SNAPSHOT = 0
    RUNNING = 1
    INTERACTIVE = 2
    SESSION = 3
    NONE = 4


class Block:
    """A unit in use. Until it is linked into the tree, only references keep it."""

    __slots__ = ("parent", "ref_counts", "ref_kind", "unit")
    pool: Pool

    def __init__(self, unit: int) -> None:
        self.unit = unit
        self.parent: Page | None = None  # what it hangs from, once linked
        self.ref_counts = [0, 0, 0, 0]  # how many of each kind
        self.ref_kind = RefKind.NONE  # the strongest


class Page(Block):
    """Up to PAGE_TOKENS tokens, and their KV in the layers without a window. Only whole pages have children."""

    __slots__ = ("checkpoints", "children", "key", "window")
    pool = Pool.FULL

    def __init__(self, unit: int) -> None:
        super().__init__(unit)
        self.key = b""  # its tokens
        self.children: list[Page] = []  # sorted by key, so that the closest match is a neighbour
        self.window: WindowPage | None = None
        # Those within its children, by their tokens since this page, since several children may begin alike.
        self.checkpoints: dict[bytes, Checkpoint] = {}

    def covering(self, key: bytes) -> Iterator["Page"]:
        """The children that begin with these tokens."""
        index = bisect_left(self.children, key, key=_by_key)
        while index < len(self.children) and self.children[index].key.startswith(key):
            yield self.children[index]
            index += 1

    def closest(self, key: bytes) -> tuple["Page | None", int]:
        """The child that shares most leading tokens with `key`, and how many."""
        index = bisect_left(self.children, key, key=_by_key)
        if index < len(self.children) and self.children[index].key.startswith(key):
            return self.children[index], len(key) // TOKEN_BYTES
        neighbours = [(child, common_prefix(child.key, key)) for child in self.children[max(0, index - 1) : index + 1]]
        return max(neighbours, key=lambda pair: pair[1], default=(None, 0))

    def adopt(self, child: "Page") -> None:
        child.parent = self
        insort(self.children, child, key=_by_key)

    def disown(self, child: "Page") -> None:
        del self.children[self.children.index(child, bisect_left(self.children, child.key, key=_by_key))]

    def own_checkpoints(self) -> list["Checkpoint"]:
        """Those at this page's own tokens, in order."""
        if self.parent is None or not (checkpoints := self.parent.checkpoints):
            return []
        keys = (self.key[:end] for end in range(TOKEN_BYTES, len(self.key) + 1, TOKEN_BYTES))
        return [checkpoints[key] for key in keys if key in checkpoints]


class WindowPage(Block):
    """The same tokens' KV in the layers with a window, which can be evicted by itself."""

    __slots__ = ("start",)
    pool = Pool.WINDOW

    def __init__(self, unit: int) -> None:
        super().__init__(unit)
        self.start = 0  # one that was read from a file may hold nothing before this position


class Checkpoint(Block):
    """What KV does not hold about one position: the recurrent state, and the last token's hidden row."""

    __slots__ = ("hidden", "key", "position")
    pool = Pool.RECURRENT
    hidden: Floats
    position: int
    key: bytes


class Match(Struct, frozen=True):
    """The furthest position from which the cache can go on with some tokens, and all that this takes."""

    position: int
    pages: list[Page]
    windows: list[WindowPage]  # of the last few pages
    checkpoint: Checkpoint | None
    known: int  # leading tokens that have pages, which may be more
    later: Sequence[Page] = ()  # the pages of those

    def blocks(self) -> list[Block]:
        """Each after all that it depends on."""
        return [*self.pages, *self.later, *self.windows, *([self.checkpoint] if self.checkpoint else [])]


class PrefixTree:
    def __init__(self, layout: StateLayout) -> None:
        self.root = Page(0)
        self.window = layout.window
        self.recurrent = bool(layout.blocks)
        self._paged = layout.unit_bytes(Pool.FULL) > 0

    def window_start(self, position: int) -> int:
        """The first position whose window KV the token at `position` sees."""
        return max(0, position + 1 - self.window) if self.window else position

    def tables(self, full: list[int], windows: Sequence[WindowPage]) -> PageTables:
        skip = len(full) - len(windows) if self.window else 0
        return PageTables(full[:] if self._paged else (), [page.unit for page in windows], skip)

    def find(self, tokens: Tokens, limit: int | None = None) -> Match:
        """A match on all of `tokens` always has a checkpoint, so that logits need only the head."""
        data = tokens.tobytes()
        path, known = self.walk(data if limit is None else data[: limit * TOKEN_BYTES])
        # Each position passed over is a token to run again, which costs far more than looking did.
        for position in range(known, 0, -1):
            index = (position - 1) // PAGE_TOKENS
            parent = path[index - 1] if index else self.root
            key = data[index * PAGE_KEY_BYTES : position * TOKEN_BYTES]
            checkpoint = parent.checkpoints.get(key)
            if checkpoint is None and (self.recurrent or position == len(tokens)):
                continue
            for page in parent.covering(key):
                windows = self._windows(path, page, position)
                if windows is not None:
                    later = path[index + (page is path[index]) :]
                    return Match(position, [*path[:index], page], windows, checkpoint, known, later)
        return Match(0, [], [], None, known, path)

    def walk(self, data: bytes) -> tuple[list[Page], int]:
        """The pages that hold the longest prefix of these tokens, and its length."""
        path, known, parent = [], 0, self.root
        for start in range(0, len(data), PAGE_KEY_BYTES):
            page, shared = parent.closest(data[start : start + PAGE_KEY_BYTES])
            if page is None or not shared:
                break
            path.append(page)
            known += shared
            if shared < PAGE_TOKENS:
                break
            parent = page
        return path, known

    def pages(self) -> Iterator[Page]:
        unvisited = list(self.root.children)
        while unvisited:
            page = unvisited.pop()
            unvisited += page.children
            yield page

    def _windows(self, path: list[Page], last: Page, position: int) -> list[WindowPage] | None:
        """The window pages that going on from `position` needs, if they are all there."""
        if not self.window:
            return []
        start, last_index, windows = self.window_start(position), (position - 1) // PAGE_TOKENS, []
        for index in range(start // PAGE_TOKENS, last_index + 1):
            window = (last if index == last_index else path[index]).window
            if window is None or window.start > start:
                return None
            windows.append(window)
        return windows
