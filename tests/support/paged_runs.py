"""Runs contexts on a backend with no engine: the tests of storage and of splits place the pages themselves."""

import itertools
import random
from array import array

import numpy as np
from msgspec.structs import replace

from tokend.daemon.storage.state import Origin, StateLocation
from tokend.kernels.backend import Interrupt, Lane
from tokend.kernels.devices import open_backend
from tokend.kernels.sampling import Draw, Sampling
from tokend.kernels.state import PAGE_TOKENS, PageTables, Pool
from tokend.models.gguf_file import open_gguf
from tokend.models.load import load_model

# One variant for each mix of state: full, window and full, shared KV, window alone, recurrent, blocks that lack a
# history or matrices, and latent.
STATE_KINDS = ["llama", "gpt-oss", "gemma4", "mistral", "qwen35", "nemotron_h", "deepseek2"]


def noise(count, seed=0):
    return random.Random(seed).choices(range(256), k=count)


class Runner:
    """No unit is handed out twice, so a checkpoint stays good for as long as the runner lives."""

    def __init__(self, path, device="cpu", *, opener=None, **options):
        self.model = load_model(open_gguf(path))
        self.backend = (
            opener(self.model) if opener else open_backend(self.model.graph, device, **{"threads": 1} | options)
        )
        self.layout = self.backend.state.layout
        self.capacity = self.backend.state.reserve(64 << 20)
        self.origin = Origin(self.model, self.backend)
        self._units = {pool: itertools.count() for pool in Pool}

    def fresh(self, length, window_start=0):
        """Page tables and a slot for a context of this length."""
        pages, skip = -(-length // PAGE_TOKENS), window_start // PAGE_TOKENS
        tables = PageTables(self._take(Pool.FULL, pages), self._take(Pool.WINDOW, pages - skip), skip)
        return tables, self._slot()

    def lane(self, tokens, after=None):
        """The lane that adds tokens to a checkpoint, and the checkpoint that it will make, less its hidden row."""
        after = after or StateLocation(0, PageTables())
        end = after.position + len(tokens)
        pages = replace(
            after.pages,
            full=self._extend(Pool.FULL, after.pages.full, 0, after.position, end),
            window=self._extend(Pool.WINDOW, after.pages.window, after.pages.window_skip, after.position, end),
        )
        slot, last = self._slot(), len(tokens) - 1
        lane = Lane(tokens, after.position, pages, [last], 1, after.slot, [] if slot is None else [(last, slot)])
        return lane, StateLocation(end, pages, slot, None, after.window_start)

    def run(self, tokens, after=None):
        lane, checkpoint = self.lane(tokens, after)
        return replace(checkpoint, hidden=self.backend.start([lane]).run().hidden[0])

    def bits(self, checkpoint):
        return self.backend.head(checkpoint.hidden[None]).read(0).tobytes()

    def restore(self, snapshot):
        length = len(snapshot.context.tokens)
        pages, slot = self.fresh(length, snapshot.window_start)
        snapshot.fill(pages, slot)
        return StateLocation(length, pages, slot, snapshot.hidden, snapshot.window_start)

    def _take(self, pool, count):
        return list(itertools.islice(self._units[pool], count)) if self.layout.unit_bytes(pool) else []

    def _slot(self):
        return next(iter(self._take(Pool.RECURRENT, 1)), None)

    def _extend(self, pool, table, skip, start, end):
        """The unfinished page is copied, as other runs may go on from the same checkpoint."""
        kept = list(table[: max(0, start // PAGE_TOKENS - skip)])
        added = self._take(pool, -(-end // PAGE_TOKENS) - start // PAGE_TOKENS)
        if added and start % PAGE_TOKENS:
            self.backend.state.copy(pool, table[len(kept)], added[0])
        return kept + added


def assert_like_one_device(split, whole):
    """The same tag, room and bits: in a batch, through the sampler, and in steps that are set aside or dropped."""
    assert split.backend.arithmetic == whole.backend.arithmetic and split.capacity == whole.capacity
    mask = np.full(-(-whole.model.graph.vocab // 32), 0x55555555, np.uint32)
    sampling = Sampling(temperature=1.0, seed=2**64 - 1, bias={4: 1.5}, repeat_penalty=1.2)
    draws = [Draw(0, 51, sampling, array("i", [2, 4]), mask, 3), Draw(1, 9, Sampling())]

    def answers(runner):
        lanes = [runner.lane([5], runner.run(noise(50)))[0], runner.lane(noise(9, seed=1))[0]]
        result = runner.backend.start(lanes).run()
        logits = result.logits
        picks = [(pick.token, pick.logprob, list(pick.top)) for pick in logits.sample(draws)]
        return result.hidden.tobytes(), logits.read(1).tobytes(), picks, logits.score([0, 1], [3, 4])

    assert answers(split) == answers(whole)

    interrupt = Interrupt()
    interrupt.set()
    assert split.backend.start([split.lane(noise(200, seed=2))[0]]).run(interrupt) is None
    step = split.backend.start([split.lane(noise(200))[0]])
    while (result := step.run(interrupt)) is None:
        split.run(noise(200, seed=3))
    assert result.hidden[0].tobytes() == whole.run(noise(200)).hidden.tobytes()
    assert split.backend.counters().keys() == whole.backend.counters().keys()
