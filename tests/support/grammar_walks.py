"""Runs a constraint's grammar in this process, on a vocabulary of single bytes."""

from functools import cache
from types import SimpleNamespace

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from tokend.daemon.decoding.constraints.grammars import grammar_for

END = 256
_WEIGHTS = np.array([1.0] * 128 + [0.1] * 128 + [30.0])
_WEIGHTS[list(b"ab0129-.\\")] = 8.0


class _Bytes(SimpleNamespace):
    def __call__(self, text):
        return list(text.encode() if isinstance(text, str) else text)


@cache
def _vocabulary():
    tokens = [bytes([byte]) for byte in range(256)] + [b"\xff<end>"]
    return LLTokenizer(TokenizerWrapper(_Bytes(tokens=tokens, eos_token_id=END, bos_token_id=None)))


def compiled(field, value):
    matcher = LLMatcher(_vocabulary(), grammar_for(field, value, None), log_level=0)
    matcher.compute_bitmask()
    assert not matcher.is_error() and not matcher.get_grammar_warnings(), matcher.get_error()
    return matcher


def accepts(matcher, text):
    matcher, data = matcher.deep_copy(), list(text.encode())
    return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()


def random_json(matcher, rng, limit=600):
    """A text drawn from the masks, ever more eager to close what is open. None if it runs past the limit."""
    matcher, text, weights = matcher.deep_copy(), bytearray(), _WEIGHTS.copy()
    eagerness = rng.choice([1.0, 8.0, 40.0])
    while len(text) < limit:
        weights[list(b'"]},')] = np.array([3, 1, 1, 2]) * eagerness * (1 + len(text) / 30)
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")[: END + 1]
        assert not matcher.is_error(), (text, matcher.get_error())
        odds = np.cumsum(weights * mask)
        byte = int(np.searchsorted(odds, rng.random() * odds[-1], side="right"))
        if byte == END:
            return text.decode()
        text.append(byte)
        matcher.consume_token(byte)
    return None
