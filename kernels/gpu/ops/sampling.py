"""The sampler's kernels.

A token's key packs its score and its id into one integer, so that the better of two tokens has the larger key and ties
go to the lower id. Every filter keeps the tokens above some key, and none needs them sorted.
"""

import triton
import triton.language as tl

from tokend.kernels import sampling

# The columns of a table of 64-bit settings, with a row for each draw. The last six are float64.
# ADDRESS is that of its logits, so that one captured graph can draw from any plan's.
ADDRESS, NOISE_KEY, MASK, TOP_K, RANKED, COLDNESS, TOP_P, LOG_MIN_P, REPEAT, PRESENCE, FREQUENCY, SETTINGS = map(
    tl.constexpr, range(12)
)

RANKS = tl.constexpr(8)  # the most of a row's best tokens that these kernels list
GOLDEN = tl.constexpr(sampling.GOLDEN)
FIRST_MIXER = tl.constexpr(sampling.FIRST_MIXER)
SECOND_MIXER = tl.constexpr(sampling.SECOND_MIXER)
LARGEST_FLOAT = tl.constexpr(3.4028234663852886e38)
LAST_ID = tl.constexpr(0x7FFFFFFF)
BANNED = tl.constexpr(1 - (1 << 63))  # below every token's key
BROKEN = tl.constexpr((1 << 63) - 1)  # above them: the key of a logit that is not finite


@triton.jit
def _real(settings, COLUMN: tl.constexpr):
    return tl.load(settings + COLUMN).to(tl.float64, bitcast=True)


@triton.jit
def _key(score, token):
    bits = tl.where(score == 0.0, 0, score.to(tl.int32, bitcast=True))
    ordered = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    return ordered.to(tl.int64) << 32 | (token ^ LAST_ID).to(tl.int64)


@triton.jit
def _score(key):
    ordered = (key >> 32).to(tl.int32)
    return tl.where(ordered < 0, ordered ^ 0x7FFFFFFF, ordered).to(tl.float32, bitcast=True).to(tl.float64)


@triton.jit
def _rounded(score):
    return tl.minimum(tl.maximum(score.to(tl.float32), -LARGEST_FLOAT), LARGEST_FLOAT).to(tl.float64)


@triton.jit
def _list_best(key, out, count):
    for rank in range(count):
        best = tl.max(key)
        tl.store(out + rank, best)
        key = tl.where(key == best, BANNED, key)


@triton.jit
def make_keys(settings, masks, keys, noise, leaders, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """`leaders` gets the best raw keys of each program, as many as the draw wants ranked."""
    draw = tl.program_id(1).to(tl.int64)
    settings += draw * SETTINGS
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = token < VOCAB
    logit = tl.load(tl.load(settings + ADDRESS).to(tl.pointer_type(tl.float32)) + token, mask=inside, other=0.0)
    key = _key(logit, token)
    leaders += (draw * tl.num_programs(0) + tl.program_id(0)) * RANKS
    _list_best(tl.where(inside, key, BANNED), leaders, tl.load(settings + RANKED).to(tl.int32))
    mask = tl.load(settings + MASK)
    if mask >= 0:
        word = tl.load(masks + mask * ((VOCAB + 31) // 32) + token // 32, mask=inside, other=0)
        key = tl.where((word >> token % 32 & 1) == 1, key, BANNED)
    tl.store(keys + draw * VOCAB + token, tl.where(tl.abs(logit) <= LARGEST_FLOAT, key, BROKEN), mask=inside)

    if _real(settings, COLDNESS) > 0.0:
        bits = tl.load(settings + NOISE_KEY).to(tl.uint64) + (token + 1).to(tl.uint64) * GOLDEN
        bits = (bits ^ bits >> 30) * FIRST_MIXER
        bits = (bits ^ bits >> 27) * SECOND_MIXER
        uniform = (((bits ^ bits >> 31) >> 12).to(tl.float64) + 0.5) * 2.0**-52
        tl.store(noise + draw * VOCAB + token, -tl.log(-tl.log(uniform)), mask=inside)


@triton.jit
def edit_keys(settings, edits, keys, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Applies bias and penalties. Each edit is a draw, a token, how often that came lately, and a float64 bias.

    They follow a row that begins with their count.
    """
    count = tl.load(edits).to(tl.int32)
    for first in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        index = first + tl.arange(0, BLOCK)
        edit = edits + 4 * (1 + tl.minimum(index, count - 1))
        draw, token, seen = tl.load(edit), tl.load(edit + 1), tl.load(edit + 2).to(tl.float64)
        own = settings + draw * SETTINGS
        key = tl.load(keys + draw * VOCAB + token)
        score = _rounded(_score(key) + _real(edit, 3))
        repeat = _real(own, REPEAT)
        penalized = _rounded(tl.where(score > 0.0, score / repeat, score * repeat))
        penalized = _rounded(penalized - _real(own, PRESENCE) - seen * _real(own, FREQUENCY))
        edited = _key(tl.where(seen > 0.0, penalized, score).to(tl.float32), token)
        tl.store(keys + draw * VOCAB + token, edited, mask=(index < count) & (key != BANNED) & (key != BROKEN))


@triton.jit
def choose(
    settings,
    keys,
    noise,
    leaders,
    chosen,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    LISTS: tl.constexpr,
    LEADERS: tl.constexpr,
):
    """A draw's row of `chosen` gets its token, or -1 if it has no answer, and then the keys of its ranking."""
    draw = tl.program_id(0).to(tl.int64)
    settings += draw * SETTINGS
    keys += draw * VOCAB
    noise += draw * VOCAB
    chosen += draw * (1 + RANKS)
    ranked, leader = tl.load(settings + RANKED).to(tl.int32), tl.arange(0, LEADERS)
    listed = (leader < LISTS * RANKS) & (leader % RANKS < ranked)
    _list_best(tl.load(leaders + draw * (LISTS * RANKS) + leader, mask=listed, other=BANNED), chosen + 1, ranked)

    tops = tl.full((BLOCK,), BANNED, tl.int64)
    for first in range(0, VOCAB, BLOCK):
        token = first + tl.arange(0, BLOCK)
        tops = tl.maximum(tops, tl.load(keys + token, mask=token < VOCAB, other=BANNED))
    top = tl.max(tops)
    valid = (top != BANNED) & (top != BROKEN)

    winner = top
    coldness = _real(settings, COLDNESS)
    if valid & (coldness > 0.0):
        above, top_k = tl.full((), BANNED, tl.int64), tl.load(settings + TOP_K)
        if top_k > 0:
            # A bound that leaves k of the tops takes no pass over the keys, and seldom leaves more than k of them.
            above = _bound(tops, None, above, top, top_k, VOCAB, BLOCK)
            above = _bound(None, keys, above, top, top_k, VOCAB, BLOCK)
        log_min_p, top_p = _real(settings, LOG_MIN_P), _real(settings, TOP_P)
        winner = _noisy_best(keys, noise, top, above, coldness, log_min_p, VOCAB, BLOCK)
        if top_p < 1.0:
            # Top-p keeps a token if the better ones weigh less than this. Where it drops the winner it drops all
            # worse tokens too, so the search goes on among the better ones: about half of the weight, each time.
            limit = top_p * _weight(keys, top, above, coldness, VOCAB, BLOCK)
            dropped = (winner != top) & (_weight(keys, top, winner, coldness, VOCAB, BLOCK) >= limit)
            while dropped:
                winner = _noisy_best(keys, noise, top, winner, coldness, log_min_p, VOCAB, BLOCK)
                dropped = (winner != top) & (_weight(keys, top, winner, coldness, VOCAB, BLOCK) >= limit)
    tl.store(chosen, tl.where(valid, ~winner & LAST_ID, -1))


@triton.jit
def _bound(held, keys, low, high, wanted, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Raises `low` by bisection until no more than `wanted` keys are over it. No two tokens have the same key."""
    count = _count_over(held, keys, low, VOCAB, BLOCK)
    while count > wanted:
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        over = _count_over(held, keys, middle, VOCAB, BLOCK)
        enough = over >= wanted
        low, high, count = tl.where(enough, middle, low), tl.where(enough, high, middle), tl.where(enough, over, count)
    return low


@triton.jit
def _count_over(held, keys, bound, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Of the keys `held` in registers, or else of those in memory."""
    if held is not None:
        counts = (held > bound).to(tl.int32)
    else:
        counts = tl.full((BLOCK,), 0, tl.int32)
        for first in range(0, VOCAB, BLOCK):
            token = first + tl.arange(0, BLOCK)
            counts += (tl.load(keys + token, mask=token < VOCAB, other=BANNED) > bound).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _noisy_best(keys, noise, top, above, coldness, log_min_p, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The key with the highest tempered score plus noise, of those over `above` that min-p keeps."""
    peak = _score(top)
    best = tl.full((BLOCK,), -float("inf"), tl.float64)
    best_keys = tl.full((BLOCK,), BANNED, tl.int64)
    for first in range(0, VOCAB, BLOCK):
        token = first + tl.arange(0, BLOCK)
        key = tl.load(keys + token, mask=token < VOCAB, other=BANNED)
        tempered = (_score(key) - peak) * coldness
        noisy = tempered + tl.load(noise + token, mask=token < VOCAB, other=0.0)
        better = (key > above) & (tempered >= log_min_p) & (noisy > best)
        best, best_keys = tl.where(better, noisy, best), tl.where(better, key, best_keys)
    return tl.max(tl.where(best == tl.max(best), best_keys, BANNED))


@triton.jit
def _weight(keys, top, above, coldness, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Of the tokens over `above`, where the best one weighs 1."""
    peak = _score(top)
    total = tl.full((BLOCK,), 0.0, tl.float32)
    for first in range(0, VOCAB, BLOCK):
        token = first + tl.arange(0, BLOCK)
        key = tl.load(keys + token, mask=token < VOCAB, other=BANNED)
        total += tl.where(key > above, tl.exp(((_score(key) - peak) * coldness).to(tl.float32)), 0.0)
    return tl.sum(total.to(tl.float64))


@triton.jit
def softmax_totals(addresses, totals, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """For each row, its highest logit, and the sum of exp(logit - that), or NaN if one is not finite."""
    logits = tl.load(addresses + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    peaks = tl.full((BLOCK,), -float("inf"), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        token = first + tl.arange(0, BLOCK)
        peaks = tl.maximum(peaks, tl.load(logits + token, mask=token < VOCAB, other=-float("inf")))
    peak = tl.max(peaks)
    total = tl.full((BLOCK,), 0.0, tl.float32)
    for first in range(0, VOCAB, BLOCK):
        token = first + tl.arange(0, BLOCK)
        logit = tl.load(logits + token, mask=token < VOCAB, other=0.0)
        weight = tl.where(tl.abs(logit) <= LARGEST_FLOAT, tl.exp(logit - peak), float("nan"))
        total += tl.where(token < VOCAB, weight, 0.0)
    tl.store(totals + 2 * tl.program_id(0), peak.to(tl.float64))
    tl.store(totals + 2 * tl.program_id(0) + 1, tl.sum(total.to(tl.float64)))
