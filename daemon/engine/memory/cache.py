"""Keeps blocks alive by their claims, and evicts the rest in order when room is needed."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import TypeVar

from tokend.daemon.engine.memory import checkpoints
from tokend.daemon.engine.memory.pools import Pools, Units, total
from tokend.daemon.engine.memory.tree import Block, Checkpoint, Claim, Page, PrefixTree, Tokens, WindowPage
from tokend.daemon.engine.requests import Priority
from tokend.kernels.state import Pool

INTERACTIVE_SHARE = 0.5  # of the budget, which other work cannot take from idle interactive sessions

# A bulk job leaves a short branch behind for each request, which would fill any budget and never be read again.
SCRAP_PAGES = 16
SCRAP_BYTES = 512 << 20
FEWEST_SCRAPS, MOST_SCRAPS = 16, 128

AnyBlock = TypeVar("AnyBlock", bound=Block)
_CLAIMS = tuple(Claim)


class Holding:
    """One claim on each of some blocks. It gives them up last first, so that leaves are evicted before their roots."""

    def __init__(self, cache: "Cache", blocks: list[Block], claim: Claim) -> None:
        self.blocks = blocks
        self.claim = claim
        self._cache = cache
        for block in blocks:
            cache.claim(block, claim)
        cache.holders[claim].add(self)

    @property
    def bytes(self) -> int:
        return sum(self._cache.pools.sizes[block.pool] for block in self.blocks)

    def shrink(self) -> None:
        self._cache.unclaim(self.blocks.pop(), self.claim)

    def release(self) -> None:
        while self.blocks:
            self.shrink()
        self._cache.forget(self)


class Cache:
    def __init__(self, pools: Pools) -> None:
        self.pools = pools
        self.tree = PrefixTree(pools.store.layout)
        self.units = [[0, 0, 0] for _ in Claim]  # in each pool, by strongest claim
        self.holders: list[set[object]] = [set() for _ in Claim]
        self.evicted_units = 0
        self.evicted_sessions = 0
        # Unclaimed blocks of each pool, oldest first. Stale ones are window pages far behind their context's end.
        self._unclaimed: list[OrderedDict[Block, None]] = [OrderedDict() for _ in Pool]
        self._stale: OrderedDict[Block, None] = OrderedDict()
        self._idle: list[OrderedDict[Holding, None]] = [OrderedDict() for _ in Priority]
        self._tips: OrderedDict[Block, None] = OrderedDict()  # where unclaimed branches end
        self._most_tips = max(FEWEST_SCRAPS, min(MOST_SCRAPS, SCRAP_BYTES // max(1, pools.bytes((2, 2, 2)))))

    def pinned(self) -> Units:
        return total(self.units[Claim.SNAPSHOT], self.units[Claim.RUNNING])

    def protected(self) -> Units:
        """What less urgent work must leave to idle interactive sessions."""
        held = self.units[Claim.INTERACTIVE]
        size, share = self.pools.bytes(held), int(self.pools.budget * INTERACTIVE_SHARE)
        return held if size <= share else [count * share // size for count in held]

    def keep_idle(self, tokens: Tokens, priority: Priority) -> Holding:
        """Keeps what there is of an idle session's state until the room is needed, and thins its checkpoints."""
        match = self.tree.find(tokens)
        holding = Holding(
            self, match.blocks(), Claim.INTERACTIVE if priority is Priority.INTERACTIVE else Claim.SESSION
        )
        self._idle[priority][holding] = None
        self.thin(match.pages, len(tokens))
        return holding

    def thin(self, path: Sequence[Page], end: int) -> None:
        for checkpoint in checkpoints.outdated(path, end):
            if checkpoint.claim is Claim.NONE:
                self.unlink(checkpoint)

    def demote(self, window: WindowPage) -> None:
        """It lies too far back for an edit to be likely there, so it will be the first to go."""
        if window.claim is Claim.NONE:
            self._unqueue(window)
            self._stale[window] = None

    def forget(self, holding: Holding) -> None:
        self.holders[holding.claim].discard(holding)
        for idle in self._idle:
            idle.pop(holding, None)

    def allocate(self, kind: type[AnyBlock]) -> AnyBlock:
        """A block for running work, which has made room for it."""
        block = kind(self.pools.take(kind.pool))
        block.claims[Claim.RUNNING], block.claim = 1, Claim.RUNNING
        self.units[Claim.RUNNING][block.pool] += 1
        return block

    def claim(self, block: Block, claim: Claim) -> None:
        block.claims[claim] += 1
        if claim < block.claim:
            if block.claim is Claim.NONE:
                self._unqueue(block)
            self._reclassify(block, claim)

    def unclaim(self, block: Block, claim: Claim) -> None:
        block.claims[claim] -= 1
        if block.claims[block.claim]:
            return
        if any(block.claims):
            self._reclassify(block, next(kind for kind in _CLAIMS if block.claims[kind]))
            return
        self._reclassify(block, Claim.NONE)
        if block.home is None:
            self._free(block)
            return
        self._unclaimed[block.pool][block] = None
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
            holding = next(next(iter(idle)) for idle in reversed(self._idle) if idle)
            if holding.blocks:
                holding.shrink()
            if not holding.blocks:
                holding.release()
                self.evicted_sessions += 1

    def unlink(self, block: Block) -> None:
        """Takes a block out of the tree, with all that hangs from it. A page must be an unclaimed leaf."""
        home = block.home
        assert home is not None
        if isinstance(block, Page):
            assert block.claim is Claim.NONE and not block.children
            home.disown(block)
            for checkpoint in block.own_checkpoints():
                if next(home.covering(checkpoint.key), None) is None:
                    self.unlink(checkpoint)
            if block.window:
                self.unlink(block.window)
        elif isinstance(block, Checkpoint):
            del home.checkpoints[block.key]
        else:
            home.window = None
        block.home = None
        if block.claim is Claim.NONE:
            self._unqueue(block)
            self._free(block)

    def check(self, running: Iterable[Block] = ()) -> None:
        """Asserts that every unit is accounted for, given the blocks that cursors claim."""
        claims = Counter((block, Claim.RUNNING) for block in running)
        for holder in set().union(*self.holders):
            if isinstance(holder, Holding):
                claims.update((block, holder.claim) for block in holder.blocks)
        blocks = {block for block, _ in claims}
        for page in [self.tree.root, *self.tree.pages()]:
            parts: list[Block] = [*page.children, *page.checkpoints.values(), *([page.window] if page.window else [])]
            assert all(part.home is page for part in parts), "a block has lost its way home"
            assert [child.key for child in page.children] == sorted(child.key for child in page.children)
            assert all(any(page.covering(key)) for key in page.checkpoints), "a checkpoint has outlived its page"
            blocks.update(parts)
        queued = [block for queue in (*self._unclaimed, self._stale) for block in queue]
        assert Counter(queued) == Counter(block for block in blocks if block.claim is Claim.NONE)
        assert all(block.claims == [claims[block, kind] for kind in _CLAIMS[:-1]] for block in blocks)
        counts = Counter((block.claim, block.pool) for block in blocks)
        assert self.units == [[counts[claim, pool] for pool in Pool] for claim in Claim]
        assert len({(block.pool, block.unit) for block in blocks}) == len(blocks), "two blocks share a unit"
        assert self.pools.used == total(*self.units), "a unit has leaked"
        assert not self.pools.lacking(self.pools.used), "the budget is overdrawn"

    def _victim(self, lacking: Sequence[Pool]) -> Block | None:
        """Stale window pages, then prefixes that no one owns, then what only makes a rewind cheaper."""
        if self._stale and WindowPage.pool in lacking:
            return next(iter(self._stale))
        for pool in lacking:
            if self._unclaimed[pool] and (pool is Pool.FULL or self.pools.sizes[pool]):
                return next(iter(self._unclaimed[pool]))
        return None

    def _sweep(self, tip: Block) -> None:
        """Evicts the unclaimed branch that ends here, if it is short."""
        branch = [tip]
        while (parent := branch[-1].home) and parent.home and parent.claim is Claim.NONE and len(parent.children) == 1:
            if len(branch) == SCRAP_PAGES:
                return
            branch.append(parent)
        for page in branch:
            self.unlink(page)
        self.evicted_units += len(branch)

    def _reclassify(self, block: Block, claim: Claim) -> None:
        self.units[block.claim][block.pool] -= 1
        self.units[claim][block.pool] += 1
        block.claim = claim

    def _unqueue(self, block: Block) -> None:
        for queue in (self._unclaimed[block.pool], self._stale, self._tips):
            queue.pop(block, None)

    def _free(self, block: Block) -> None:
        self.units[Claim.NONE][block.pool] -= 1
        self.pools.give(block.pool, block.unit)
