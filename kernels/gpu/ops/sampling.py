"""The sampler's kernels.

A token's key packs its score and its id into one integer, so that the better of two tokens has the larger key and ties
go to the lower id. Every filter keeps the tokens above some key, and none needs them sorted.
"""

import triton
import triton.language as tl

# The columns of a table of 64-bit settings, with a row for each draw. The last six are float64.
ROW, NOISE_KEY, MASK, TOP_K, COLDNESS, TOP_P, LOG_MIN_P, REPEAT, PRESENCE, FREQUENCY, SETTINGS = map(
    tl.constexpr, range(11)
)

GOLDEN = tl.constexpr(0x9E3779B97F4A7C15)
FIRST_MIXER = tl.constexpr(0xBF58476D1CE4E5B9)
SECOND_MIXER = tl.constexpr(0x94D049BB133111EB)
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
def make_keys(logits, settings, masks, keys, noise, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    draw = tl.program_id(1).to(tl.int64)
    settings += draw * SETTINGS
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = token < VOCAB
    logit = tl.load(logits + tl.load(settings + ROW) * VOCAB + token, mask=inside, other=0.0)
    key = _key(logit, token)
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


@triton.jit(do_not_specialize=["count"])
def edit_keys(settings, edits, keys, count, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Applies bias and penalties. Each edit is a draw, a token, how often that came lately, and a float64 bias."""
    index = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), count - 1)
    draw, token = tl.load(edits + 4 * index), tl.load(edits + 4 * index + 1)
    seen = tl.load(edits + 4 * index + 2).to(tl.float64)
    settings += draw * SETTINGS
    key = tl.load(keys + draw * VOCAB + token)
    score = _rounded(_score(key) + _real(edits + 4 * index, 3))
    repeat = _real(settings, REPEAT)
    penalized = _rounded(tl.where(score > 0.0, score / repeat, score * repeat))
    penalized = _rounded(penalized - _real(settings, PRESENCE) - seen * _real(settings, FREQUENCY))
    edited = _key(tl.where(seen > 0.0, penalized, score).to(tl.float32), token)
    own = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK) < count
    tl.store(keys + draw * VOCAB + token, edited, mask=own & (key != BANNED) & (key != BROKEN))


@triton.jit
def choose(settings, keys, noise, floors, chosen, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """`floors` has the last key that each draw's top-k keeps. A draw with no answer gives -1."""
    draw = tl.program_id(0).to(tl.int64)
    settings += draw * SETTINGS
    keys += draw * VOCAB
    noise += draw * VOCAB
    tops = tl.full((BLOCK,), BANNED, tl.int64)
    for first in range(0, VOCAB, BLOCK):
        token = first + tl.arange(0, BLOCK)
        tops = tl.maximum(tops, tl.load(keys + token, mask=token < VOCAB, other=BANNED))
    top = tl.max(tops)
    valid = (top != BANNED) & (top != BROKEN)

    winner = top
    coldness = _real(settings, COLDNESS)
    if valid & (coldness > 0.0):
        top_k = tl.load(settings + TOP_K) > 0
        above = tl.maximum(tl.load(floors + draw, mask=top_k, other=BANNED), BANNED + 1) - 1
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
    tl.store(chosen + draw, tl.where(valid, ~winner & LAST_ID, -1))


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
def softmax_totals(logits, rows, totals, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """For each row, its highest logit, and the sum of exp(logit - that), or NaN if one is not finite."""
    logits += tl.load(rows + tl.program_id(0)) * VOCAB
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
