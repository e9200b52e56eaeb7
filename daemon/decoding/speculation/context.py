"""Guesses that the text goes on as it did at some place in the context or the client's prediction."""

from array import array
from collections.abc import Iterator, Sequence

from tokend.daemon.decoding.logits_processor import LogitsProcessor
from tokend.daemon.decoding.speculation.copies import CopyFinder
from tokend.daemon.decoding.speculation.estimates import StepCosts
from tokend.daemon.decoding.speculation.source import Ask, Guess, Proposer, Source, Verified
from tokend.daemon.protocol.commands import SamplingCommand
from tokend.models.text.tokenizer import Tokenizer

_PREDICTION_TRIAL = 4  # with a prediction, so many tokens are drafted whatever they cost


class ContextProposer(Proposer):
    def __init__(self, context: "array[int]", prediction: Sequence[int], vocab: int, copies: bool) -> None:
        self._context, self._followed, self._vocab = context, len(context), vocab
        # A prediction may be long, so it is indexed now, off the engine's thread. The context alone is indexed at the
        # first draft, which a decode of one token never reaches.
        self._finder = CopyFinder(context, prediction, vocab, copies) if prediction else None
        self._untried = _PREDICTION_TRIAL if prediction else 0
        self._guesses: Iterator[Guess] = iter(())
        self._copied: list[int] = []  # from them, in this draft

    def insists(self, draft: Sequence[int]) -> bool:
        return len(draft) < self._untried

    def follow(self) -> None:
        if self._finder is None:
            self._finder = CopyFinder(self._context[: self._followed], (), self._vocab, copies=True)
        for token in self._context[self._followed :]:
            self._finder.take(token)
        self._followed = len(self._context)
        self._guesses, self._copied = self._finder.guesses(), []

    def guess(self, draft: Sequence[int]) -> Guess | None:
        for guess in self._guesses:
            self._copied.append(guess.token)
            if len(self._copied) > len(draft):
                return guess if self._copied[:-1] == draft else None
        return None

    def observe(self, rows: Verified) -> None:
        self._untried -= len(rows.draft)


class ContextSource(Source[ContextProposer]):
    name = "context"

    def __init__(self, tokenizer: Tokenizer, *, copies: bool = True) -> None:
        """Without `copies`, it still follows a prediction, which the client asked for."""
        self._tokenizer, self._copies = tokenizer, copies

    def open(self, processor: LogitsProcessor, command: SamplingCommand, costs: StepCosts) -> ContextProposer | None:
        prediction = command.prediction or ()
        if isinstance(prediction, str):
            prediction = self._tokenizer.encode(prediction, continuation=True)
        if not (prediction or self._copies):
            return None
        return ContextProposer(processor.context, prediction, self._tokenizer.size, self._copies)

    def guess(self, asks: Sequence[Ask[ContextProposer]]) -> list[Guess | None]:
        return [ask.proposer.guess(ask.draft) for ask in asks]
