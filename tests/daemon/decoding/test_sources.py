"""`--drafts`, and what the drafter promises to every source."""

import pytest
from decoding_driver import Run, noise, reciting, tokenizer_of
from tiny_models import VOCAB

from tokend.daemon.decoding.decoder import Decoders
from tokend.daemon.decoding.speculation.context import ContextSource
from tokend.daemon.decoding.speculation.source import Guess, Proposer, Source
from tokend.kernels.errors import TokendError


class Counting(Source):
    """Guesses that each token is one more than the last."""

    name = "head"

    def __init__(self):
        self.batches, self.seen = [], []

    def open(self, processor, command, costs):
        proposer = Proposer()
        proposer.context, proposer.observe = processor.context, self.seen.append
        return proposer

    def guess(self, asks):
        self.batches.append(len(asks))
        return [Guess([*ask.proposer.context, *ask.draft][-1] + 1, 0.99) for ask in asks]


def counting_runs(tiny_model, count):
    decoders = Decoders(tokenizer_of(tiny_model()), [source := Counting()])
    runs = [Run(decoders, reciting([0, 1, 2, 3, 9, 10], VOCAB), [0]) for _ in range(count)]
    for run in runs:
        run.tick()
    return decoders, source, runs


def test_a_source_guesses_for_the_whole_batch_at_once(tiny_model):
    decoders, source, runs = counting_runs(tiny_model, 3)
    drafts = decoders.draft({run.decoder: room for run, room in zip(runs, (1, 3, 2), strict=True)}, 3)
    assert list(drafts.values()) == [[2], [2, 3, 4], [2, 3]] and source.batches == [3, 2, 1]


def test_a_source_sees_every_row_and_which_were_kept(tiny_model):
    _, source, [run] = counting_runs(tiny_model, 1)
    run.tick(room=4)
    seen = [(rows.position, list(rows.draft), len(rows.picks), rows.num_kept) for rows in source.seen]
    assert seen == [(0, [], 1, 1), (1, [2, 3, 4, 5], 5, 3)]


def test_a_fault_in_one_draft_spares_the_others(tiny_model):
    decoders, source, runs = counting_runs(tiny_model, 2)
    fault = TokendError("broken")

    def follow():
        raise fault

    runs[0].decoder.proposers[source].follow = follow
    assert list(decoders.draft({run.decoder: 2 for run in runs}, 2).values()) == [fault, [2, 3]]


def test_without_the_context_a_prediction_is_still_followed(tiny_model):
    tokenizer, text = tokenizer_of(tiny_model()), noise(60)
    decoders = Decoders(tokenizer, [ContextSource(tokenizer, copies=False)])
    accepted = [
        Run(decoders, reciting(text, VOCAB), text, max_tokens=150, prediction=prediction).finish().accepted
        for prediction in (None, [300], text)
    ]
    assert accepted[:2] == [0, 0] and accepted[2] >= 50


@pytest.mark.parametrize("row", [-7, -1, VOCAB, 2**31 - 1])
def test_an_images_rows_are_never_copied(tiny_model, row):
    text = noise(30)
    context = [*text, row, row, row, *text[:10]]
    run = Run(
        Decoders(tokenizer_of(tiny_model())), reciting([*context, *text[10:], *text], VOCAB), context, max_tokens=40
    )
    assert run.finish().accepted >= 15
    assert all(0 <= token < VOCAB for draft, _ in run.ticks for token in draft)
