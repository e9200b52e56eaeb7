"""The process that runs llguidance for one decode at a time, on one grammar."""

import json
import pickle

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tokend.daemon.decoding.constraints.grammars import grammar_for
from tokend.daemon.decoding.constraints.messages import CALLS_FIELD, Answer, Begin, Calls, Consume, Validate
from tokend.daemon.decoding.constraints.schemas import enforceable_schema
from tokend.daemon.decoding.masks import mask_of
from tokend.daemon.decoding.text import text_pieces
from tokend.models.sandbox.fork_server import limit_memory, limit_time, serve
from tokend.models.text.conventions import choose_convention
from tokend.models.text.tokenizer import Tokenizer

_LIMITS = LLParserLimits(
    verbose_errors=False,
    max_items_in_row=20_000,  # llguidance's own 2,000 fails large real schemas in mid-decode
    initial_lexer_fuel=10_000_000,  # and its million, a few dozen tools whose strings have a long `minLength`
    # This fuel is spent only on states that are new, so running out would depend on earlier decodes and on drafts.
    # The worker's limits on time and memory stand in for it.
    step_lexer_fuel=2**60,
)
_decode = msgspec.msgpack.Decoder(Begin | Consume | Validate).decode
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
        self._by_piece = {piece: token for token, piece in enumerate(pieces) if piece}
        self._longest = max(map(len, pieces))

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly this text, by longest match where the tokenizer would normalize it."""
        tokens = self._tokenizer.encode(text.decode(), continuation=True)
        if b"".join(self.tokens[token] for token in tokens) == text:
            return tokens
        tokens, start = [], 0
        while start < len(text):
            stop = min(len(text), start + self._longest)
            while stop > start and text[start:stop] not in self._by_piece:
                stop -= 1
            if stop == start:
                break
            tokens.append(self._by_piece[text[start:stop]])
            start = stop
        return tokens


class Matchers:
    """One matcher follows the tokens taken, and only ever moves forward. A draft is tried on a copy of it.

    llguidance can also roll a matcher back, but may then answer with the mask of the tokens that were undone.
    """

    _matcher: LLMatcher

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokens = LLTokenizer(TokenizerWrapper(_TokenSource(tokenizer)))
        self._tokenizer, self._vocab = tokenizer, tokenizer.size
        self._no_tokens = mask_of([], tokenizer.size).tobytes()
        self._unenforced: list[str] = []
        self._compiled: LLMatcher | None = None
        self._ahead: LLMatcher | None = None  # the copy, which has consumed `_draft` too
        self._draft: list[int] = []

    def handle(self, message: bytes) -> bytes:
        limit_time(len(message))
        match request := _decode(message):
            case Begin():
                answer = msgspec.structs.replace(self._begin(request), unenforced=self._unenforced)
            case Consume():
                self._consume(request.tokens)
                answer = self._describe(self._look_ahead(request.draft) if request.draft else self._matcher)
                if answer.error:
                    # Copies of a matcher share its lexer, so a fault in a mere draft spoils them all. The decode goes
                    # on in a new worker, which reports the fault only if the tokens taken meet it too.
                    raise SystemExit
            case _:
                answer = Answer(valid=[self._matcher.validate_tokens(run) == len(run) for run in request.runs])
        return msgspec.msgpack.encode(answer)

    def _begin(self, request: Begin) -> Answer:
        if self._compiled is None:
            limit_memory(16 * len(request.source))
            try:
                value = json.loads(request.source)
                grammar = (
                    self._for_calls(Calls(**value))
                    if request.field == CALLS_FIELD
                    else grammar_for(request.field, value, self._tokenizer)
                )
            except Exception as error:  # a malformed schema can raise more than ValueError
                return Answer(error=str(error) or type(error).__name__)
            self._compiled = LLMatcher(self._tokens, grammar, log_level=0, limits=_LIMITS)
            # Some faults show only in the first mask, and the lexer states that it builds serve every copy.
            self._compiled.compute_bitmask()
        if fault := self._compiled.get_error() or "; ".join(self._compiled.get_grammar_warnings()):
            return Answer(error=fault)
        self._matcher, self._ahead = self._compiled.deep_copy(), None
        num_consumed = self._matcher.try_consume_tokens(request.tokens[:-1])
        if num_consumed == len(request.tokens) - 1:
            # Some faults show only if a mask came before the token, as one does in a decode.
            self._describe(self._matcher)
            num_consumed += self._matcher.try_consume_tokens(request.tokens[-1:])
        if num_consumed < len(request.tokens):
            return Answer(self._matcher.get_error(), may_end=self._matcher.is_accepting(), num_consumed=num_consumed)
        return msgspec.structs.replace(self._describe(self._matcher), num_consumed=num_consumed)

    def _for_calls(self, calls: Calls) -> str:
        tools = [{"name": name, "parameters": parameters} for name, parameters in calls.tools.items()]
        convention = choose_convention(self._tokenizer, calls.template)
        lark, unenforced = convention.grammar(tools, enforceable_schema, parallel=calls.parallel)
        self._unenforced = [name for name in calls.tools if name in unenforced]
        return LLMatcher.grammar_from_lark(lark)

    def _consume(self, tokens: list[int]) -> None:
        if not tokens:
            return
        if self._ahead is not None and tokens[: len(self._draft)] == self._draft:
            self._matcher, tokens = self._ahead, tokens[len(self._draft) :]  # the whole draft was right
        self._ahead = None
        if tokens:
            self._matcher.consume_tokens(tokens)

    def _look_ahead(self, draft: list[int]) -> LLMatcher:
        if self._ahead is None or draft[:-1] != self._draft:
            self._ahead, self._draft = self._matcher.deep_copy(), []
        self._ahead.consume_tokens(draft[len(self._draft) :])
        self._draft = draft
        return self._ahead

    def _describe(self, matcher: LLMatcher) -> Answer:
        if matcher.is_stopped():
            return Answer(matcher.get_error())
        # Without numpy, whose calls cost as much as the mask does once a step has emptied the processor's caches.
        mask, (byte, bit) = bytearray(matcher.compute_bitmask()), divmod(self._vocab, 8)
        may_end = bool(mask[byte] >> bit & 1)  # llguidance's end token lies just past the vocabulary
        mask[byte] &= ~(1 << bit)
        del mask[len(self._no_tokens) :]
        return Answer(matcher.get_error(), b"" if mask == self._no_tokens else bytes(mask), may_end)


if __name__ == "__main__":
    serve(lambda setup: Matchers(pickle.loads(setup)).handle)
