"""Drives a decoder as the engine does, with the real sampler, over any function from a context to logits."""

import functools
import random
import zlib
from array import array

import numpy as np

from tokend.daemon.decoding.decoder import Decoders
from tokend.daemon.protocol.commands import Decode
from tokend.daemon.protocol.events import Done
from tokend.kernels.cpu.sampler import HostLogits
from tokend.models.gguf_file import open_gguf
from tokend.models.text.tokenizer import Tokenizer

ROOM = 48


@functools.cache
def tokenizer_of(path):
    return Tokenizer(open_gguf(path))


@functools.cache
def decoders_of(path):
    """Shared, because the first constraint for a vocabulary takes a while."""
    return Decoders(tokenizer_of(path))


def noise(count, seed=0):
    return random.Random(seed).choices(range(256), k=count)


def reciting(text, vocab):
    """A model that is sure of these tokens, position by position."""

    def model(context):
        logits = np.zeros(vocab, np.float32)
        logits[text[len(context) % len(text)]] = 30
        return logits

    return model


def babbling(vocab, memory=2, spread=3.0):
    """A model with random logits that depend on the last few tokens, so that it comes to repeat itself."""
    table = np.random.default_rng(0).normal(0, spread, vocab + 65536).astype(np.float32)

    def model(context):
        start = zlib.crc32(array("i", context[-memory:])) % 65536
        return table[start : start + vocab]

    return model


class Run:
    """A decode under way. `ticks` holds each one's draft and the tokens that it gave."""

    def __init__(self, decoders, model, context, limit=10**6, setting=None, **options):
        self.decoder = decoders.open(Decode(**options), context, limit, setting)
        context = [*context, *self.decoder.lead]
        self.context = context[: len(context) - self.decoder.healed]
        self.emitted, self.ticks = [], []
        self._decoders, self._model, self._start = decoders, model, len(self.context)

    def draft(self, room=ROOM, beside=0):
        draft = self._decoders.draft({self.decoder: room}, beside + 1)[self.decoder]
        if isinstance(draft, Exception):
            raise draft
        return draft

    def tick(self, room=ROOM, beside=0, keep=None):
        """`keep` cuts the draft short, as an engine may that is low on memory."""
        draft = self.draft(room, beside)[:keep] if self.ticks else ()
        rows = np.array([self._model([*self.context, *draft[:depth]]) for depth in range(len(draft) + 1)])
        if not self.decoder.draws(0, draft):
            self._note(self.decoder.unblock())
        advance = self.decoder.accept(HostLogits(rows).sample(self.decoder.draws(0, draft)), rows)
        self.ticks.append((list(draft), list(advance.tokens)))
        texts = self._note(advance)
        return texts + self._note(self.decoder.unblock()) if self.decoder.blocked else texts

    def end(self, finish):
        return self._note(self.decoder.end(finish))

    def finish(self, **tick):
        """Run to the end, and check what holds for every decode."""
        while self.decoder.finish is None:
            self.tick(**tick)
        self.decoder.report(decoded := Done(id=None))
        self.decoder.close()
        assert [emitted.token for emitted in self.emitted] == decoded.tokens == self.context[self._start :]
        assert "".join(emitted.text for emitted in self.emitted) == decoded.text
        assert decoded.accepted <= decoded.drafted == sum(len(draft) for draft, _ in self.ticks)
        return decoded

    def _note(self, advance):
        self.context += advance.tokens
        self.emitted += advance.events
        return [emitted.text for emitted in advance.events]
