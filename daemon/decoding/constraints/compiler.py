"""Compiles constraints for one vocabulary, and keeps the latest."""

import functools
from collections.abc import Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tokend.daemon.decoding.constraints.constraint import Constraint, Vocabulary
from tokend.daemon.decoding.constraints.grammars import grammar_for, refusal
from tokend.daemon.decoding.masks import mask_of
from tokend.daemon.decoding.options import ConstraintSpec
from tokend.daemon.decoding.text import text_pieces
from tokend.kernels.errors import BadRequest
from tokend.models.text.tokenizer import Tokenizer

CACHED_CONSTRAINTS = 32

_SPECIAL = b"\xff"  # begins a token that llguidance must not take for text


class _TokenSource:
    """The tokenizer as llguidance wants it. Its end token is an extra one, since a model may have several or none."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        pieces, spellings = text_pieces(tokenizer), tokenizer.vocabulary.spellings
        self.tokens = [piece or _SPECIAL + name.encode() for piece, name in zip(pieces, spellings, strict=True)]
        self.tokens.append(_SPECIAL + b"<end of the constraint>")
        self.eos_token_id = tokenizer.size
        self.bos_token_id = None
        self.by_piece = {piece: token for token, piece in enumerate(pieces) if piece}
        self._longest = max(map(len, pieces))

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly this text, by longest match where the tokenizer would normalize it."""
        tokens = self._tokenizer.encode(text.decode(), continuation=True)
        if b"".join(self.tokens[token] for token in tokens) == text:
            return tokens
        tokens, start = [], 0
        while start < len(text):
            stop = min(len(text), start + self._longest)
            while stop > start and text[start:stop] not in self.by_piece:
                stop -= 1
            if stop == start:
                break
            tokens.append(self.by_piece[text[start:stop]])
            start = stop
        return tokens


class Compiler:
    def __init__(self, tokenizer: Tokenizer) -> None:
        source = _TokenSource(tokenizer)
        self._tokens = LLTokenizer(TokenizerWrapper(source))
        self._vocabulary = Vocabulary(
            size=tokenizer.size,
            ends=mask_of(list(tokenizer.end_tokens), tokenizer.size),
            byte_tokens={piece[0]: token for piece, token in source.by_piece.items() if len(piece) == 1},
        )
        self._compiled = functools.lru_cache(CACHED_CONSTRAINTS)(self._compile)

    def open(self, spec: ConstraintSpec, context: Sequence[int], ignore_eos: bool) -> Constraint:
        start = len(context) if spec.start is None else spec.start
        if not 0 <= start <= len(context):
            raise BadRequest(f"`constraint_from` is {start}, but must be a position from 0 to {len(context)}")
        field, grammar = grammar_for(spec)
        constraint = Constraint(self._compiled(field, grammar), field, self._vocabulary, ignore_eos)
        constraint.replay(context[start:], start)
        return constraint

    def _compile(self, field: str, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokens, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        # Some faults show only in the first mask, and the lexer states that it builds serve every copy.
        matcher.compute_bitmask()
        if fault := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise refusal(field, fault)
        return matcher
