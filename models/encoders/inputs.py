"""From users' texts to an encoder's inputs: each among the model's special tokens, and cut to fit if that is wanted."""

import re
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from tokend.kernels.encoder import EncoderInput
from tokend.kernels.errors import BadRequest, ContextOverflow, Unsupported
from tokend.kernels.graph import AXES
from tokend.models.encoders.adapter import TYPE_AXIS
from tokend.models.encoders.load import TextEncoder
from tokend.models.encoders.pooling import Pooling, mean
from tokend.models.text.tokenizer import Tokenizer

PAIR_TEMPLATE_KEY = "tokenizer.chat_template.rerank"
# A text's neighbouring spaces are tokenized with it, because they may join its first and last words.
_TEMPLATE = re.compile(r"(.*?)( ?)\{query\}(\n*)(.*?)( ?)\{document\}(\n*)(.*)", re.DOTALL)
_COUNTED_PAST_LIMIT = 1 << 15  # a text that overflows by more tokens is not read to its end


class Prepared(Struct, frozen=True):
    input: EncoderInput
    truncated: bool


class _Slot(Struct, frozen=True):
    """The place of a user's text."""

    before: list[int]  # the tokens since the start, or since the last slot
    lead: str = ""  # what is put before the text, and after it
    trail: str = ""


class InputBuilder:
    """Safe to share between threads. `field` names an input in an error."""

    def __init__(self, model: TextEncoder, tokenizer: Tokenizer) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._is_wordpiece = tokenizer.vocabulary.setting("model", str) == "bert"
        self._first, self._last = self._special_tokens()
        self._slots, self._end = self._pair_layout() if model.readout.reranks else ([_Slot(self._first)], self._last)
        self._num_fixed = sum(len(slot.before) for slot in self._slots) + len(self._end)
        self._room = model.context - self._num_fixed
        if self._room < 2 * len(self._slots):
            raise BadRequest(f"inputs of {model.context} tokens leave no room beside the special ones; raise --ctx")
        self._positions = np.zeros((model.context, AXES), np.int32)
        self._positions[:, 0] = np.arange(model.context)

    def tokenize(self, text: str, special: bool) -> list[int]:
        """However many. The special tokens come once, even where the text spells them."""
        tokens = self._tokenizer.encode(text, special)
        first = [] if special and tokens[:1] == self._first else self._first
        return first + tokens + ([] if special and tokens[-1:] == self._last else self._last)

    def from_ids(self, tokens: list[int], truncate: bool, field: str) -> Prepared:
        if len(tokens) > self._model.context and not truncate:
            raise self._overflow(field, len(tokens))
        return Prepared(self._input(tokens[: self._model.context], field), len(tokens) > self._model.context)

    def from_text(self, text: str, truncate: bool, field: str) -> Prepared:
        tokens = self._read(text, self._slots[0], 1 if truncate else _COUNTED_PAST_LIMIT)
        overflows = self._overflows(len(tokens), truncate, field)
        return Prepared(self._input([*self._first, *tokens[: self._room], *self._last], field), overflows)

    def read_query(self, query: str, truncate: bool) -> list[int]:
        tokens = self._read(query, self._slots[0], _COUNTED_PAST_LIMIT)
        self._overflows(len(tokens), truncate, "`query`")
        return tokens

    def from_pair(self, query: list[int], text: str, truncate: bool, field: str) -> Prepared:
        """`query` comes from `read_query`."""
        first, second = self._slots
        # To cut them, it is enough to know which of the two is longer.
        document = self._read(text, second, max(1, len(query) - self._room) if truncate else _COUNTED_PAST_LIMIT)
        if overflows := self._overflows(len(query) + len(document), truncate, field):
            half = (self._room + (len(query) > len(document))) // 2
            query = self._cut(query, first, max(half, self._room - len(document)))
            document = self._cut(document, second, self._room - len(query))
        asked = [*first.before, *query, *second.before]
        typed = self._is_wordpiece and self._model.token_types > 1  # RoBERTa's pairs are of one type throughout
        return Prepared(self._input([*asked, *document, *self._end], field, len(asked) if typed else None), overflows)

    def _read(self, text: str, slot: _Slot, past_limit: int) -> list[int]:
        return self._tokenizer.encode_start(slot.lead + text + slot.trail, self._room + past_limit)

    def _cut(self, tokens: list[int], slot: _Slot, most: int) -> list[int]:
        if len(tokens) <= most:
            return tokens
        trail = self._tokenizer.encode(slot.trail, continuation=True)[:most]
        return tokens[: most - len(trail)] + trail

    def _overflows(self, num_tokens: int, truncate: bool, field: str) -> bool:
        if num_tokens > self._room and not truncate:
            raise self._overflow(field, num_tokens + self._num_fixed, num_tokens >= self._room + _COUNTED_PAST_LIMIT)
        return num_tokens > self._room

    def _overflow(self, field: str, needed: int, or_more: bool = False) -> ContextOverflow:
        return ContextOverflow(
            f"{field} needs {'at least ' * or_more}{needed} tokens, and an input holds {self._model.context}; "
            "shorten it, or set `truncate`",
            needed=needed,
            available=self._model.context,
        )

    def _input(self, tokens: Sequence[int], field: str, second_type_from: int | None = None) -> EncoderInput:
        if not tokens:
            raise BadRequest(f"{field} has no tokens, so it has no vector; leave it out")
        positions = self._positions[: len(tokens)]
        if second_type_from is not None:
            positions = positions.copy()
            positions[second_type_from:, TYPE_AXIS] = 1
        pooling = self._model.readout.pooling
        if pooling is Pooling.MEAN:
            return EncoderInput(tokens, positions=positions, pool=mean)
        return EncoderInput(tokens, positions=positions, outputs=[0 if pooling is Pooling.FIRST else len(tokens) - 1])

    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """Those before a text, and those after it."""
        vocabulary = self._tokenizer.vocabulary
        if self._is_wordpiece:  # whatever bos and eos say: some files took those from a config.json that is wrong
            first = vocabulary.required("cls" if "[CLS]" in vocabulary.ids else "bos", "[CLS]")
            return [first], [vocabulary.required("seperator", "[SEP]")]
        ends = vocabulary.setting("add_eos_token", bool)
        if ends is None:  # older RoBERTa files do not say
            ends = self._model.family == "bert"
        if self._model.family == "bert" and vocabulary.setting("add_bos_token", bool) is None:
            starts = [vocabulary.required("bos", "<s>")]
        else:
            starts = self._tokenizer.with_bos([])
        return starts, [vocabulary.required("eos", "</s>")] if ends else []

    def _pair_layout(self) -> tuple[list[_Slot], list[int]]:
        model, tokenizer = self._model, self._tokenizer
        template = model.file.metadata.get(PAIR_TEMPLATE_KEY)
        if template is None and self._last:
            doubled = not self._is_wordpiece and tokenizer.vocabulary.setting("add_sep_token", bool) is not False
            return [_Slot(self._first), _Slot(self._last * (1 + doubled))], self._last
        if not (isinstance(template, str) and (parts := _TEMPLATE.fullmatch(template))):
            raise Unsupported(
                f"{model.file.path} does not say how to pair a query with a document: {PAIR_TEMPLATE_KEY} must hold "
                "{query}, then {document}. Download or convert the model again."
            )
        start, between, end = (tokenizer.encode(parts[index], special=True) for index in (1, 4, 7))
        return [_Slot(start, parts[2], parts[3]), _Slot(between, parts[5], parts[6])], end
