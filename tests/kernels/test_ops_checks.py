"""`Ops` refuses the sizes that a kernel could not run, and declares the state that its nodes keep."""

import pytest
from op_cases import Maker, case_graph

from tokend.kernels.errors import BadModel
from tokend.kernels.graph import Activation, Routing, Rows
from tokend.kernels.state import PAGE_TOKENS, KVCache, Pool

X = Rows(0, 12)


def routed(make, used=2, activation=Activation.SILU, **routing):
    stack = make.linear(12, 12, experts=12)
    return make.ops.experts(X, X, used, None, stack, stack, activation, routing=Routing(**routing))


def scanned(make, heads=2, groups=1, state_size=4, skips=2):
    vectors = {"decay": make.vector(heads), "step_bias": make.vector(heads), "skip": make.vector(skips)}
    return make.ops.selective_scan(X, Rows(1, heads), groups=groups, state_size=state_size, **vectors)


REFUSED = {
    "1 heads of size 576": lambda make: make.ops.kv_cache(1, 576, value_size=512),
    "1 heads of size 641": lambda make: make.ops.kv_cache(1, 641, value_size=512, latent=True),
    "values of size 513": lambda make: make.ops.kv_cache(1, 64, value_size=513),
    "values of size 0": lambda make: make.ops.kv_cache(1, 64, value_size=0),
    "values of size 64": lambda make: make.ops.kv_cache(1, 64, latent=True),
    "values of size 32": lambda make: make.ops.kv_cache(1, 161, value_size=32, latent=True),
    "do not make 1 heads": lambda make: make.ops.attention(
        X, X, X, make.ops.kv_cache(1, 12, value_size=8, latent=True)
    ),
    "do not make 2 heads": lambda make: make.ops.attention(X, X, X, make.ops.kv_cache(2, 6, value_size=4)),
    "a matrix for each head": lambda make: make.ops.linear_heads(X, make.linear(4, 12)),
    "where 4 are needed": lambda make: make.ops.linear_heads(X, make.linear(4, 5, experts=3)),
    "into 5 parts": lambda make: make.ops.concat(X, Rows(1, 10), groups=5),
    "every 0 tokens": lambda make: make.ops.scale_by_position(X, 0.1, 0),
    "norm's weight": lambda make: make.ops.rms_norm(X, make.vector(6), 1e-6, size=3),
    "into 5 groups": lambda make: routed(make, groups=5),
    "1 of 4 groups cannot supply 4": lambda make: routed(make, used=4, groups=4),
    "5 of 4 groups": lambda make: routed(make, groups=4, groups_used=5),
    "ranked by their best 2": lambda make: routed(make, groups=12, groups_used=2),
    "selection bias": lambda make: routed(make, bias=make.vector(11)),
    "needs a gate": lambda make: routed(make, activation=Activation.CLAMPED_SWIGLU),
    "of 65 taps": lambda make: make.ops.convolve(X, make.vector(12, 65)),
    "convolution's bias": lambda make: make.ops.convolve(X, make.vector(12, 3), bias=make.vector(3)),
    "do not make 3 heads": lambda make: scanned(make, heads=3),
    "1 groups of 6": lambda make: scanned(make, state_size=6),
    "key_heads=3, value_heads=2": lambda make: scanned(make, groups=3, state_size=1),
    "the skip": lambda make: scanned(make, skips=3),
}


@pytest.mark.parametrize("problem", REFUSED)
def test_a_size_that_cannot_run_is_named(problem):
    with pytest.raises(BadModel, match=problem):
        REFUSED[problem](Maker())


def test_a_latent_cache_stores_its_keys_alone():
    assert case_graph("attention-latent").state.unit_bytes(Pool.FULL) == PAGE_TOKENS * 576 * 2


def test_a_plain_cache_keeps_the_spelling_that_names_files_in_the_disk_cache():
    cache = Maker().ops.kv_cache(2, 64, value_size=64)
    assert cache == KVCache(0, 2, 64, None) and repr(cache) == "KVCache(index=0, heads=2, head_size=64, window=None)"
