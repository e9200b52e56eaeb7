"""Keeps blocks alive by their reference counts, and evicts the rest in order when room is needed."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import TypeVar

from tokend.daemon.engine.memory import checkpoints
from tokend.daemon.engine.memory.pools import Pools, Units, total
from tokend.daemon.engine.memory.tree import Block, Checkpoint, Page, PrefixTree, RefKind, Tokens, WindowPage
from tokend.daemon.engine.request import Priority
from tokend.kernels.state import Pool

INTERACTIVE_SHARE = 0.5  # of the budget, which other work cannot take from idle interactive sessions
EDIT_POINTS = 8  # checkpoints that interactive work last made or resumed from, which outlast other idle sessions

# A bulk job leaves a short branch behind for each request, which would fill any budget and never be read again.
SCRAP_PAGES = 16
SCRAP_BYTES = 512 << 20
FEWEST_SCRAPS, MOST_SCRAPS = 16, 128

AnyBlock = TypeVar("AnyBlock", bound=Block)
_REF_KINDS = tuple(RefKind)


class BlockLock:
    """A reference to each of some blocks. The last is dropped first, so that leaves are evicted before their roots."""

    def __init__(self, cache: "Cache", blocks: list[Block], kind: RefKind) -> None:
        self.blocks = blocks
        self.ref_kind = kind
        self._cache = cache
        for block in blocks:
            cache.add_ref(block, kind)
        cache.holders[kind].add(self)

    @property
    def bytes(self) -> int:
        return sum(self._cache.pools.sizes[block.pool] for block in self.blocks)

    def shrink(self) -> None:
        self._cache.drop_ref(self.blocks.pop(), self.ref_kind)

    def release(self) -> None:
        while self.blocks:
            self.shrink()
        self._cache.forget(self)


class Cache:
    def __init__(self, pools: Pools) -> None:
        self.pools = pools
        self.tree = PrefixTree(pools.store.layout)
        self.units = [[0, 0, 0] for _ in RefKind]  # in each pool, by strongest kind of reference
        self.holders: list[set[object]] = [set() for _ in RefKind]
        self.evicted_units = 0
        self.evicted_sessions = 0
        # Unreferenced blocks of each pool, oldest first. Stale ones are window pages far behind their context's end.
        self._unreferenced: list[OrderedDict[Block, None]] = [OrderedDict() for _ in Pool]
        self._stale: OrderedDict[Block, None] = OrderedDict()
        self._idle: list[OrderedDict[BlockLock, None]] = [OrderedDict() for _ in Priority]
        self._tips: OrderedDict[Block, None] = OrderedDict()  # where unreferenced branches end
        self._edit_points: OrderedDict[Block, None] = OrderedDict()  # oldest first
        self._most_tips = max(FEWEST_SCRAPS, min(MOST_SCRAPS, SCRAP_BYTES // max(1, pools.bytes((2, 2, 2)))))

    def pinned(self) -> Units:
        return total(self.units[RefKind.SNAPSHOT], self.units[RefKind.RUNNING])

    def protected(self) -> Units:
        """What less urgent work must leave to idle interactive sessions."""
        held = self.units[RefKind.INTERACTIVE]
        size, share = self.pools.bytes(held), int(self.pools.budget * INTERACTIVE_SHARE)
        return held if size <= share else [count * share // size for count in held]

    def keep_idle(self, tokens: Tokens, priority: Priority) -> BlockLock:
        """Keeps what there is of an idle session's state until the room is needed, and thins its checkpoints."""
        match = self.tree.find(tokens)
        lock = BlockLock(
            self, match.blocks(), RefKind.INTERACTIVE if priority is Priority.INTERACTIVE else RefKind.SESSION
        )
        self._idle[priority][lock] = None
        self.thin(match.pages, len(tokens))
        return lock

    def keep_edit_point(self, checkpoint: Checkpoint) -> None:
        """Without it, the next keystroke on a model with recurrent layers might replay its whole buffer."""
        if checkpoint not in self._edit_points:
            self.add_ref(checkpoint, RefKind.INTERACTIVE)
        self._edit_points[checkpoint] = None
        self._edit_points.move_to_end(checkpoint)
        if len(self._edit_points) > EDIT_POINTS:
            self._drop_edit_point()

    def thin(self, path: Sequence[Page], end: int) -> None:
        for checkpoint in checkpoints.outdated(path, end):
            if checkpoint.ref_kind is RefKind.NONE:
                self.unlink(checkpoint)

    def demote(self, window: WindowPage) -> None:
        """It lies too far back for an edit to be likely there, so it will be the first to go."""
        if window.ref_kind is RefKind.NONE:
            self._unqueue(window)
            self._stale[window] = None

    def forget(self, lock: BlockLock) -> None:
        self.holders[lock.ref_kind].discard(lock)
        for idle in self._idle:
            idle.pop(lock, None)

    def allocate(self, block_type: type[AnyBlock]) -> AnyBlock:
        """A block for running work, which has made room for it."""
        block = block_type(self.pools.take(block_type.pool))
        block.ref_counts[RefKind.RUNNING], block.ref_kind = 1, RefKind.RUNNING
        self.units[RefKind.RUNNING][block.pool] += 1
        return block

    def add_ref(self, block: Block, kind: RefKind) -> None:
        block.ref_counts[kind] += 1
        if kind < block.ref_kind:
            if block.ref_kind is RefKind.NONE:
                self._unqueue(block)
            self._reclassify(block, kind)

    def drop_ref(self, block: Block, kind: RefKind) -> None:
        block.ref_counts[kind] -= 1
        if block.ref_counts[block.ref_kind]:
            return
        if any(block.ref_counts):
            self._reclassify(block, next(other for other in _REF_KINDS if block.ref_counts[other]))
            return
        self._reclassify(block, RefKind.NONE)
        if block.parent is None:
            self._free(block)
            return
        self._unreferenced[block.pool][block] = None
        if isinstance(block, Page) and not block.children:
            self._tips[block] = None
            if len(self._tips) > self._most_tips:
                self._sweep(self._tips.popitem(last=False)[0])

    def make_room(self, need: Units) -> None:
        """The caller has checked that `need` fits beside what is pinned."""
        while lacking := self.pools.lacking(total(self.pools.used, need)):
            if victim := self._victim(lacking):
                self.unlink(victim)
                self.evicted_units += 1
                continue
            if self._edit_points and not (self._idle[Priority.NORMAL] or self._idle[Priority.BACKGROUND]):
                self._drop_edit_point()
                continue
            lock = next(next(iter(idle)) for idle in reversed(self._idle) if idle)
            if lock.blocks:
                lock.shrink()
            if not lock.blocks:
                lock.release()
                self.evicted_sessions += 1

    def unlink(self, block: Block) -> None:
        """Takes a block out of the tree, with all that hangs from it. A page must be an unreferenced leaf."""
        parent = block.parent
        assert parent is not None
        if isinstance(block, Page):
            assert block.ref_kind is RefKind.NONE and not block.children
            parent.disown(block)
            for checkpoint in block.own_checkpoints():
                if next(parent.covering(checkpoint.key), None) is None:
                    self.unlink(checkpoint)
            if block.window:
                self.unlink(block.window)
        elif isinstance(block, Checkpoint):
            del parent.checkpoints[block.key]
        else:
            parent.window = None
        block.parent = None
        if block.ref_kind is RefKind.NONE:
            self._unqueue(block)
            self._free(block)

    def check(self, running: Iterable[Block] = ()) -> None:
        """Asserts that every unit is accounted for, given the blocks that block tables refer to."""
        references = Counter((block, RefKind.RUNNING) for block in running)
        references.update((block, RefKind.INTERACTIVE) for block in self._edit_points)
        for holder in set().union(*self.holders):
            if isinstance(holder, BlockLock):
                references.update((block, holder.ref_kind) for block in holder.blocks)
        blocks = {block for block, _ in references}
        for page in [self.tree.root, *self.tree.pages()]:
            parts: list[Block] = [*page.children, *page.checkpoints.values(), *([page.window] if page.window else [])]
            assert all(part.parent is page for part in parts), "a block names another parent than its own"
            assert [child.key for child in page.children] == sorted(child.key for child in page.children)
            assert all(any(page.covering(key)) for key in page.checkpoints), "a checkpoint has outlived its page"
            blocks.update(parts)
        queued = [block for queue in (*self._unreferenced, self._stale) for block in queue]
        assert Counter(queued) == Counter(block for block in blocks if block.ref_kind is RefKind.NONE)
        assert all(block.ref_counts == [references[block, kind] for kind in _REF_KINDS[:-1]] for block in blocks)
        counts = Counter((block.ref_kind, block.pool) for block in blocks)
        assert self.units == [[counts[kind, pool] for pool in Pool] for kind in RefKind]
        assert len({(block.pool, block.unit) for block in blocks}) == len(blocks), "two blocks share a unit"
        assert self.pools.used == total(*self.units), "a unit has leaked"
        assert not self.pools.lacking(self.pools.used), "the budget is overdrawn"

    def _victim(self, lacking: Sequence[Pool]) -> Block | None:
        """Stale window pages, then prefixes that no one owns, then what only makes a rewind cheaper."""
        if self._stale and WindowPage.pool in lacking:
            return next(iter(self._stale))
        for pool in lacking:
            if self._unreferenced[pool] and (pool is Pool.FULL or self.pools.sizes[pool]):
                return next(iter(self._unreferenced[pool]))
        return None

    def _drop_edit_point(self) -> None:
        self.drop_ref(self._edit_points.popitem(last=False)[0], RefKind.INTERACTIVE)

    def _sweep(self, tip: Block) -> None:
        """Evicts the unreferenced branch that ends here, if it is short."""
        branch = [tip]
        while (parent := branch[-1].parent) and parent.parent and parent.ref_kind is RefKind.NONE:
            if len(parent.children) > 1:
                break
            if len(branch) == SCRAP_PAGES:
                return
            branch.append(parent)
        for page in branch:
            self.unlink(page)
        self.evicted_units += len(branch)

    def _reclassify(self, block: Block, kind: RefKind) -> None:
        self.units[block.ref_kind][block.pool] -= 1
        self.units[kind][block.pool] += 1
        block.ref_kind = kind

    def _unqueue(self, block: Block) -> None:
        for queue in (self._unreferenced[block.pool], self._stale, self._tips):
            queue.pop(block, None)

    def _free(self, block: Block) -> None:
        self.units[RefKind.NONE][block.pool] -= 1
        self.pools.give(block.pool, block.unit)
