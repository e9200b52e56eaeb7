"""The plainest definition of a draw, in float64 with a full sort, and seeded cases to hold any sampler to it."""

import numpy as np

from tokend.kernels.sampling import LOGPROB_FLOOR, Draw, Pick, Sampling

GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def mix(bits):
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


def noise(seed, position, vocab):
    key = mix(np.array([seed], np.uint64) ^ mix(np.array([position], np.uint64) + GOLDEN))
    bits = mix(key + np.arange(1, vocab + 1, dtype=np.uint64) * GOLDEN)
    return -np.log(-np.log(((bits >> np.uint64(12)) + 0.5) / 2**52))


def pack_mask(allowed):
    """A draw's mask, from one boolean per token."""
    padded = np.pad(allowed, (0, -len(allowed) % 32))
    return np.packbits(padded, bitorder="little").view(np.uint32)


def logprobs(row):
    row = row.astype(np.float64)
    shifted = row - row.max()
    return np.maximum(shifted - np.log(np.exp(shifted).sum()), LOGPROB_FLOOR)


def best_first(scores):
    return np.argsort(-scores, kind="stable")


def adjusted(row, draw):
    """Logits after bias, penalties and the mask. Each step's result is a finite float32."""

    def rounded(value):
        limit = float(np.finfo(np.float32).max)
        return float(np.float32(min(max(value, -limit), limit)))

    sampling, scores = draw.sampling, row.astype(np.float64)
    for token, bias in sampling.bias.items():
        scores[token] = rounded(float(scores[token]) + bias)
    for token in set(draw.recent):
        score = float(scores[token])
        score = rounded(score / sampling.repeat_penalty if score > 0 else score * sampling.repeat_penalty)
        count = list(draw.recent).count(token)
        scores[token] = rounded(score - sampling.presence_penalty - count * sampling.frequency_penalty)
    if draw.mask is not None:
        scores[np.unpackbits(draw.mask.view(np.uint8), count=len(row), bitorder="little") == 0] = -np.inf
    return scores


def kept_scores(row, draw):
    """Tempered scores, with the best at 0 and those that a filter drops at minus infinity."""
    sampling, scores = draw.sampling, adjusted(row, draw)
    order = best_first(scores)
    with np.errstate(over="ignore"):
        scores = (scores - scores.max()) / sampling.temperature
    kept = order[: sampling.top_k or None]
    if sampling.top_p < 1:
        running = np.cumsum(np.exp(scores[kept]))
        kept = kept[: np.searchsorted(running, sampling.top_p * running[-1]) + 1]
    kept = kept[np.exp(scores[kept]) >= sampling.min_p]
    result = np.full(len(row), -np.inf)
    result[kept] = scores[kept]
    return result


def probabilities(row, draw):
    weights = np.exp(kept_scores(row, draw))
    return weights / weights.sum()


def sample(row, draw):
    if not np.isfinite(row).all() or np.isneginf(scores := adjusted(row, draw)).all():
        return Pick(None)
    if draw.sampling.temperature > 0:
        scores = kept_scores(row, draw) + noise(draw.sampling.seed, draw.position, len(row))
    token = int(scores.argmax())
    with np.errstate(over="ignore"):
        ranking = [(int(best), float(row[best] - row.max())) for best in best_first(row)[: draw.ranked]]
    if draw.alternatives is None:
        return Pick(token, ranking=ranking)
    raw = logprobs(row)
    return Pick(token, raw[token], [(int(best), raw[best]) for best in best_first(row)[: draw.alternatives]], ranking)


def random_rows(rng, vocab):
    """Float32 logits that are peaked, flat, full of ties, all equal, and far from zero."""
    normal = rng.standard_normal((5, vocab))
    rows = [normal[0] * 4, normal[1] * 0.05, np.round(normal[2] * 2), np.zeros(vocab), normal[4] * 2 - 300]
    return np.array(rows, np.float32)


def random_draw(rng, row, vocab):
    """Each option is on about half of the time."""

    def one_of(*values):
        return values[rng.integers(len(values))]

    sampling = Sampling(
        temperature=one_of(0.0, 0.2, 0.7, 1.0, 3.0),
        top_k=one_of(0, 0, 0, 1, 5, 40, vocab // 2, vocab + 3),
        top_p=one_of(1.0, 1.0, 0.1234, 0.5123, 0.9123, 0.9912),
        min_p=one_of(0.0, 0.0, 0.05, 0.6),
        seed=int(rng.integers(2**64, dtype=np.uint64)),
        bias=one_of({}, {int(token): float(rng.normal(0, 6)) for token in rng.integers(vocab, size=6)}),
        repeat_penalty=one_of(1.0, 1.3),
        presence_penalty=one_of(0.0, 0.5),
        frequency_penalty=one_of(0.0, 0.25, -0.25),
    )
    recent = rng.choice(rng.integers(vocab, size=20), one_of(0, 64)).tolist()
    mask = one_of(None, None, pack_mask(rng.random(vocab) < 0.5), pack_mask(rng.random(vocab) < 3 / vocab))
    return Draw(row, int(rng.integers(100_000)), sampling, recent, mask, one_of(None, None, 0, 5), one_of(0, 3, 8))


def assert_same_pick(pick, expected, tolerance=1e-5):
    assert pick.token == expected.token
    assert list(pick.ranking) == list(expected.ranking)
    assert (pick.logprob is None) == (expected.logprob is None)
    assert [token for token, _ in pick.top] == [token for token, _ in expected.top]
    if expected.logprob is not None:
        found, wanted = ([each.logprob, *(logprob for _, logprob in each.top)] for each in (pick, expected))
        np.testing.assert_allclose(found, wanted, rtol=1e-6, atol=tolerance)
