"""Shares one tick's tokens among the work that could run. Pure: it sees only numbers."""

from collections.abc import Sequence

from msgspec import Struct

from tokend.daemon.engine.request import Priority

NEARLY_DONE = 64  # tokens left
SIDE_SHARE = {Priority.NORMAL: 32, Priority.BACKGROUND: 16}  # tokens a tick, beside work that is more urgent
LONG_SHARE = 32  # for long prefills together, in a tick that finishes a short one
# A decode gets one token a tick, so it is as slow as the ticks are long. For each token decoded, the long prefills of
# its priority earn only this part of the budget. They save it up, because a chunk of very few tokens is inefficient.
EARNED_PART = 1 / 64
SAVED_PART = 1 / 8
PATIENCE = 8  # ticks that may pass some work over, before it gets RATION tokens
RATION = 16
BACKGROUND_EARNS = 2  # tokens, for each more urgent one that is decoded. It too saves them up, for a whole SIDE_SHARE
MOST_DRAFTS = 48


class Demand(Struct, frozen=True):
    priority: Priority
    remaining: int
    decoding: bool = False  # then it has one token to run, and may add drafts
    waited: int = 0  # ticks since it last ran
    most: int | None = None  # tokens in one tick
    scored: bool = False  # needs logits for every token
    computed: int = 0  # tokens that have run, beyond those that the cache gave

    def is_long(self, budget: int) -> bool:
        """A prefill of several ticks, until it is nearly done."""
        return self.remaining > NEARLY_DONE and self.computed + self.remaining > budget


class Grant(Struct, frozen=True):
    index: int  # of the demand
    tokens: int  # for a decode, more than one is room for drafts


def share_tokens(demands: Sequence[Demand], budget: int, scored_rows: int) -> list[Grant]:
    """By priority: decodes, then prefills that are nearly done, then the others in turn."""
    if len(demands) <= budget and all(each.decoding and each.priority is demands[0].priority for each in demands):
        rows = min(1 + MOST_DRAFTS, budget // len(demands))  # the usual tick, which must cost next to nothing
        return [Grant(index, rows) for index in range(len(demands))]
    order = sorted(range(len(demands)), key=lambda index: _rank(demands[index]))
    if _background_rests(demands):
        order = [index for index in order if demands[index].priority is not Priority.BACKGROUND]
    grants = _serve(demands, order, budget, scored_rows, None)
    if len(grants) < len(order):
        starved = max(order, key=lambda index: demands[index].waited)
        if demands[starved].waited >= PATIENCE and all(grant.index != starved for grant in grants):
            order.remove(starved)
            grants = _serve(demands, [starved, *order], budget, scored_rows, starved)
    return _with_drafts(demands, grants, budget)


def _rank(demand: Demand) -> tuple[int, int, int]:
    return demand.priority, 0 if demand.decoding else 1 if demand.remaining <= NEARLY_DONE else 2, -demand.waited


def _background_rests(demands: Sequence[Demand]) -> bool:
    """It is rationed as a whole: in a large batch, some demand or other is overdue at every tick."""
    background = [each for each in demands if each.priority is Priority.BACKGROUND]
    if len(background) in (0, len(demands)):
        return False
    begun = [each.waited for each in background if each.decoding or each.computed]
    rested = min(begun, default=max(each.waited for each in background))  # ticks since any of it ran
    decodes = sum(each.decoding for each in demands if each.priority is not Priority.BACKGROUND)
    return rested < PATIENCE and (1 + rested) * decodes * BACKGROUND_EARNS < SIDE_SHARE[Priority.BACKGROUND]


def _serve(
    demands: Sequence[Demand], order: Sequence[int], budget: int, scored_rows: int, starved: int | None
) -> list[Grant]:
    top = min(demand.priority for demand in demands)
    prefills = [demand.remaining for demand in demands if demand.priority is top and not demand.decoding]
    # While a first token is awaited, less urgent work gets only its ration.
    shares = [budget if priority is top else 0 if prefills else SIDE_SHARE.get(priority, 0) for priority in Priority]
    long_share = LONG_SHARE if min(prefills, default=budget) <= min(NEARLY_DONE, budget - 1) else budget
    if top is not Priority.BACKGROUND:  # nobody watches background work, and full ticks are the fastest
        long_share = min(long_share, _beside_decodes([each for each in demands if each.priority is top], budget))
    left, grants = budget, []
    for index in order:
        demand = demands[index]
        is_long = demand.is_long(budget)
        share = RATION if index == starved else min(shares[demand.priority], long_share if is_long else left)
        tokens = min(demand.remaining, demand.most or left, share, left, scored_rows if demand.scored else left)
        if tokens > 0:
            grants.append(Grant(index, tokens))
            left -= tokens
            shares[demand.priority] -= tokens
            long_share -= tokens * is_long
            scored_rows -= tokens * demand.scored
    return grants


def _beside_decodes(peers: Sequence[Demand], budget: int) -> int:
    """The most tokens for the long prefills among demands of one priority."""
    decodes = sum(demand.decoding for demand in peers)
    waits = [demand.waited for demand in peers if demand.is_long(budget)]
    if not (decodes and waits):
        return budget
    earned = (1 + min(waits)) * decodes * EARNED_PART
    return int(earned * budget) if earned >= SAVED_PART else 0


def _with_drafts(demands: Sequence[Demand], grants: list[Grant], budget: int) -> list[Grant]:
    """What is left of the budget goes to the most urgent decodes, in equal parts."""
    top = min(demand.priority for demand in demands)
    drafting = {g.index for g in grants if demands[g.index].decoding and demands[g.index].priority is top}
    if not drafting:
        return grants
    room = min(MOST_DRAFTS, (budget - sum(grant.tokens for grant in grants)) // len(drafting))
    return [Grant(grant.index, 1 + room) if grant.index in drafting else grant for grant in grants]
