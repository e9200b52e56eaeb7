"""A real engine on a real model, turned by hand on the test's thread so that every interleaving can be chosen."""

import functools
import random
import time

import numpy as np
from msgspec.structs import replace

from tokend.daemon.decoding.options import DecodeOptions
from tokend.daemon.engine.engine import Engine
from tokend.daemon.engine.requests import Context, Decode, Generate, Prefill, Prompt, ReadLogits, Request
from tokend.daemon.engine.settings import Settings
from tokend.kernels.backend import Lane
from tokend.kernels.cpu.backend import CpuShard
from tokend.kernels.sampling import Draw, Sampling
from tokend.kernels.state import PAGE_TOKENS, PageTables, Pool
from tokend.models.gguf_file import open_gguf
from tokend.models.load import load_model
from tokend.models.text.tokenizer import Tokenizer

KINDS_OF_STATE = ["llama", "gpt-oss", "mistral", "qwen35"]  # full, full and window, window alone, recurrent
PATIENCE = 60


def noise(seed, count):
    rng = random.Random(seed)
    return [rng.randrange(256) for _ in range(count)]


def prefill(tokens, *, append=False, progress=False):
    def prompt(context):
        kept = list(context.tokens) if append else []
        return Prompt(Context(kept + list(tokens)), len(kept))

    return Prefill(prompt, progress)


def decode(count, *, seed=1, **options):
    return Decode(DecodeOptions(Sampling(temperature=1.0, seed=seed), count, ignore_eos=True, **options))


def generate(tokens, count, **options):
    return Generate(prefill(tokens), decode(count, **options))


@functools.cache
def _load(path):
    file = open_gguf(path)
    return load_model(file), Tokenizer(file)


def _backend(model):
    return CpuShard(model.graph, range(len(model.graph.layers)), 1)


class Cold:
    """The oracle: each context in one lane, on a backend that no engine has touched."""

    def __init__(self, path):
        model, _ = _load(path)
        self._backend = _backend(model)
        layout = self._backend.state.layout
        self._backend.state.reserve(256 * max(map(layout.unit_bytes, Pool)))
        self._recurrent = bool(layout.blocks)

    def _run(self, tokens, rows):
        pages = list(range(-(-len(tokens) // PAGE_TOKENS)))
        outputs = list(range(len(tokens) - rows, len(tokens)))
        saves = [(len(tokens) - 1, 0)] if self._recurrent else []
        lane = Lane(list(tokens), 0, PageTables(pages, pages), outputs, rows, None, saves)
        return self._backend.start([lane]).run().logits

    def bits(self, tokens):
        return self._run(tokens, 1).read(0).tobytes()

    def scores(self, context, continuation):
        count = len(continuation)
        return self._run([*context, *continuation[:-1]], count).score(range(count), continuation)

    def would_draw(self, context, tokens, seed=1):
        """Whether decoding from `context` gives `tokens`."""
        logits = self._run([*context, *tokens[:-1]], len(tokens))
        draws = [Draw(row, len(context) + row, Sampling(temperature=1.0, seed=seed)) for row in range(len(tokens))]
        return [pick.token for pick in logits.sample(draws)] == list(tokens)


cold = functools.cache(Cold)


class Watched:
    """Passes everything on to a backend, noting each batch and letting a test act as a step begins to run."""

    def __init__(self, backend, chunk_tokens, capacity):
        self._backend = backend
        self.chunk_tokens = chunk_tokens
        self.batches = []
        self.before_run = None  # called once, with the lanes
        if capacity:
            reserve = backend.state.reserve
            backend.state.reserve = lambda budget: {**reserve(budget), **capacity}

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def start(self, lanes):
        step, watched = self._backend.start(lanes), self
        self.batches.append(lanes)

        class Step:
            def run(self, interrupt):
                hook, watched.before_run = watched.before_run, None
                if hook:
                    hook(lanes)
                return step.run(interrupt)

        return Step()


class Call:
    """A request and its listener."""

    def __init__(self):
        self.request = self.outcome = self.error = None
        self.tokens, self.progressed = [], []
        self.endings = 0
        self.slow = False

    def progress(self, done, total):
        self.progressed.append((done, total))

    def token(self, emitted):
        assert not self.endings
        self.tokens.append(emitted.token)

    def finished(self, outcome):
        self.outcome = outcome
        self.endings += 1

    def failed(self, error):
        self.error = error
        self.endings += 1

    def congested(self):
        return self.slow


class Rig:
    """`room` is a budget in tokens: what one context of that length needs."""

    def __init__(self, path, *, room=None, chunk_tokens=256, capacity=None, arithmetic=None, **settings):
        model, tokenizer = _load(path)
        self.cold = cold(path)
        self.backend = Watched(_backend(model), chunk_tokens, capacity)
        self.backend.arithmetic = arithmetic or self.backend.arithmetic
        layout = self.backend.state.layout
        self.sizes = [layout.unit_bytes(pool) for pool in Pool]
        settings = Settings(**{"cache_bytes": 64 << 20} | settings)
        if room:
            pages = room // PAGE_TOKENS + 1
            units = pages, 3 if self.sizes[Pool.FULL] else pages, 2
            settings = replace(settings, cache_bytes=int(np.dot(units, self.sizes)))
        self.engine = Engine(model, tokenizer, self.backend, settings)
        self.calls = []

    def send(self, action, session="s", **fields):
        call = Call()
        call.request = Request(action, session, call, time.monotonic(), **fields)
        self.calls.append(call)
        self.engine.submit(call.request)
        return call

    def until(self, condition):
        give_up = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < give_up, "the engine is stuck"
            if not self.engine.turn():
                time.sleep(0.001)  # for a worker thread

    def wait(self, *calls):
        self.until(lambda: all(call.endings for call in calls))
        self.engine.check()
        return calls[0]

    def call(self, action, session="s", **fields):
        call = self.wait(self.send(action, session, **fields))
        assert call.error is None, call.error
        return call.outcome

    def refusal(self, action, session="s", **fields):
        call = self.wait(self.send(action, session, **fields))
        assert call.error is not None
        return call.error

    def assert_exact(self, session, tokens):
        """Returns how many tokens were replayed."""
        outcome = self.call(ReadLogits(1, True), session)
        assert list(outcome.context.tokens) == list(tokens)
        assert outcome.logits.tobytes() == self.cold.bits(tokens)
        return outcome.replayed

    def tokens_run(self):
        return sum(len(lane.tokens) for lanes in self.backend.batches for lane in lanes)

    def drain(self):
        self.engine.drain()
        self.engine.run()
        self.engine.check()
        assert [call.endings for call in self.calls] == [1] * len(self.calls)
