"""The state of one running context: pinned while it runs, and linked into the tree as it grows."""

from collections.abc import Container, Sequence

from tokend.daemon.engine.memory import checkpoints
from tokend.daemon.engine.memory.cache import Cache
from tokend.daemon.engine.memory.pools import Units, pages_for
from tokend.daemon.engine.memory.tree import Block, Checkpoint, Match, Page, RefKind, Tokens, WindowPage
from tokend.kernels.state import PAGE_TOKENS, PageTables, Pool
from tokend.kernels.weights import Floats


class BlockTable:
    """Each step is `prepare`, then `commit` or `retreat`. `tokens` is its owner's, and may grow."""

    def __init__(self, cache: Cache, tokens: Tokens, match: Match, *, interactive: bool) -> None:
        self.position = match.position
        self.checkpoint = match.checkpoint  # at `position`; models without recurrent layers may do without
        self.fresh: list[Checkpoint] = []  # for the prepared step to fill
        self._cache, self._tree, self._tokens = cache, cache.tree, tokens
        self._pages = list(match.pages)
        self._units = [page.unit for page in match.pages]
        self._windows = list(match.windows)  # of the last few pages
        self._copied: Page | None = None  # the page that the last one began as
        for block in self.blocks():
            cache.add_ref(block, RefKind.RUNNING)
        cache.holders[RefKind.RUNNING].add(self)
        self._keeps_edit_points = interactive and cache.tree.recurrent
        if self.checkpoint and self._keeps_edit_points:
            cache.keep_edit_point(self.checkpoint)

    def blocks(self) -> list[Block]:
        return [*self._pages, *self._windows, *([self.checkpoint] if self.checkpoint else []), *self.fresh]

    def units(self) -> Units:
        return len(self._pages), len(self._windows), self.checkpoint is not None

    def tables(self) -> PageTables:
        return self._tree.tables(self._units, self._windows)

    def need(self, end: int, stops: int) -> Units:
        """What `prepare` would allocate."""
        pages = pages_for(end) - len(self._pages) + self._must_copy()
        return pages, pages if self._tree.window else 0, stops

    def prepare(self, end: int, stops: Sequence[int]) -> None:
        """Gets pages to write up to `end`, and a checkpoint for each of the positions in `stops`."""
        if self._must_copy():
            self._copy_last()
        while len(self._pages) * PAGE_TOKENS < end:
            self._add_page()
            if self._tree.window:
                self._windows.append(self._cache.allocate(WindowPage))
        self._add_checkpoints(stops)

    def prepare_load(self, end: int, window_start: int) -> None:
        """As `prepare`, from the start of a page, for state that is read from a file and holds only its last window."""
        while len(self._pages) * PAGE_TOKENS < end:
            self._add_page()
        if self._tree.window:
            self._windows = [self._cache.allocate(WindowPage) for _ in self._pages[window_start // PAGE_TOKENS :]]
            if self._windows and window_start % PAGE_TOKENS:
                self._windows[0].start = window_start
        self._add_checkpoints([end])

    def commit(self, end: int, hidden: Sequence[Floats], keep: Container[int] = ()) -> None:
        """The prepared step stands as far as `end`. `hidden` has a row for each of the leading fresh checkpoints.

        Those at the positions in `keep` join the tree.
        """
        filled, self.fresh = self.fresh[: len(hidden)], self.fresh[len(hidden) :]
        self.position = end
        self.retreat()
        for index in range(self._first_unlinked(), end // PAGE_TOKENS):
            self._link_page(index)
        self._set_checkpoint(None)
        for checkpoint, row in zip(filled, hidden, strict=True):
            checkpoint.hidden = row
            self._set_checkpoint(self._link_checkpoint(checkpoint) if checkpoint.position in keep else checkpoint)
        for _ in range(self._tree.window_start(end) // PAGE_TOKENS - self._window_skip() if self._windows else 0):
            self._leave_window()

    def retreat(self) -> None:
        """Gives back whatever was prepared beyond the position."""
        while self.fresh:
            self._cache.drop_ref(self.fresh.pop(), RefKind.RUNNING)
        while len(self._pages) > pages_for(self.position):
            if self._windows:
                self._cache.drop_ref(self._windows.pop(), RefKind.RUNNING)
            self._units.pop()
            self._cache.drop_ref(self._pages.pop(), RefKind.RUNNING)

    def publish(self) -> None:
        """Lets others find all of the state, the unfinished page too."""
        if self.position % PAGE_TOKENS:
            self._link_page(len(self._pages) - 1)
        if self.checkpoint:
            self.checkpoint = self._link_checkpoint(self.checkpoint)

    def release(self) -> None:
        self.retreat()
        self.publish()
        for block in reversed(self.blocks()):
            self._cache.drop_ref(block, RefKind.RUNNING)
        self._cache.holders[RefKind.RUNNING].remove(self)

    def thin(self) -> None:
        self._cache.thin(self._pages, len(self._tokens))

    def _leave_window(self) -> None:
        old = self._window_skip() - checkpoints.RECENT // PAGE_TOKENS
        self._cache.drop_ref(self._windows.pop(0), RefKind.RUNNING)
        if old >= 0 and (window := self._pages[old].window):
            self._cache.demote(window)

    def _window_skip(self) -> int:
        return len(self._pages) - len(self._windows)

    def _must_copy(self) -> bool:
        return self.position % PAGE_TOKENS > 0 and self._pages[-1].parent is not None

    def _first_unlinked(self) -> int:
        index, skip = len(self._pages), self._window_skip()
        while index and (
            self._pages[index - 1].parent is None or (index > skip and self._windows[index - 1 - skip].parent is None)
        ):
            index -= 1
        return index

    def _add_page(self) -> None:
        self._pages.append(self._cache.allocate(Page))
        self._units.append(self._pages[-1].unit)

    def _add_checkpoints(self, positions: Sequence[int]) -> None:
        for position in positions:
            self.fresh.append(self._cache.allocate(Checkpoint))
            self.fresh[-1].position = position

    def _set_checkpoint(self, checkpoint: Checkpoint | None) -> None:
        if self.checkpoint:
            self._cache.drop_ref(self.checkpoint, RefKind.RUNNING)
        self.checkpoint = checkpoint

    def _copy_last(self) -> None:
        cache = self._cache
        if self._windows:
            window, copy = self._windows[-1], cache.allocate(WindowPage)
            cache.pools.copy(Pool.WINDOW, window.unit, copy.unit)
            copy.start, self._windows[-1] = window.start, copy
            cache.drop_ref(window, RefKind.RUNNING)
        self._copied = self._pages.pop()
        self._units.pop()
        self._add_page()
        cache.pools.copy(Pool.FULL, self._copied.unit, self._units[-1])
        cache.drop_ref(self._copied, RefKind.RUNNING)

    def _link_page(self, index: int) -> None:
        """Links a page and its window page, or takes the tree's if it has the same tokens already."""
        page, parent = self._pages[index], self._pages[index - 1] if index else self._tree.root
        slot = index - self._window_skip()
        window = self._windows[slot] if slot >= 0 else None
        if page.parent is None:
            stop = min(self.position, (index + 1) * PAGE_TOKENS)
            page.key = self._tokens[index * PAGE_TOKENS : stop].tobytes()
            # A longer page's window page cannot be made good from a shorter one's, so such a pair stays apart.
            whole = stop % PAGE_TOKENS == 0
            twin = next((other for other in parent.covering(page.key) if whole or _serves(other, window)), None)
            if twin:
                self._swap(page, twin)
                page = self._pages[index] = twin
                self._units[index] = twin.unit
            else:
                parent.adopt(page)
        if window and window.parent is None:
            self._windows[slot] = self._link_window(page, window)
        copied, self._copied = self._copied, None
        outgrown = (
            copied and copied.parent is parent and copied.ref_kind is RefKind.NONE and page.key.startswith(copied.key)
        )
        if copied and outgrown and _serves(page, copied.window):
            self._cache.unlink(copied)

    def _link_window(self, page: Page, window: WindowPage) -> WindowPage:
        if page.window is None:
            page.window, window.parent = window, page
            return window
        if page.window.start > window.start:
            self._cache.pools.copy(Pool.WINDOW, window.unit, page.window.unit)
            page.window.start = window.start
        self._swap(window, page.window)
        return page.window

    def _link_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        if checkpoint.parent is not None:
            return checkpoint
        index = (checkpoint.position - 1) // PAGE_TOKENS
        self._link_page(index)
        parent = self._pages[index - 1] if index else self._tree.root
        key = self._tokens[index * PAGE_TOKENS : checkpoint.position].tobytes()
        if twin := parent.checkpoints.get(key):
            self._swap(checkpoint, twin)
            return twin
        # The row is a view of its whole batch's, which must not live as long.
        checkpoint.parent, checkpoint.key, checkpoint.hidden = parent, key, checkpoint.hidden.copy()
        parent.checkpoints[key] = checkpoint
        if self._keeps_edit_points:
            self._cache.keep_edit_point(checkpoint)
        return checkpoint

    def _swap(self, mine: Block, theirs: Block) -> None:
        self._cache.add_ref(theirs, RefKind.RUNNING)
        self._cache.drop_ref(mine, RefKind.RUNNING)


def _serves(page: Page, window: WindowPage | None) -> bool:
    """Whether the page's window page holds all that this one does."""
    return window is None or (page.window is not None and page.window.start <= window.start)
