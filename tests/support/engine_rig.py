"""A real engine on a real model, turned by hand on the test's thread so that every interleaving can be chosen."""

import base64
import functools
import random
import time

import numpy as np
from msgspec.structs import asdict, replace

from tokend.daemon.config import Config
from tokend.daemon.engine.executor import Executor
from tokend.daemon.protocol.commands import Decode, Generate, Logits, Prefill
from tokend.daemon.protocol.events import Done, Progress, Token
from tokend.daemon.service import Service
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


def prefill(tokens, **fields):
    return Prefill(tokens=list(tokens), **fields)


def decode(count, *, seed=1, **fields):
    return Decode(max_tokens=count, temperature=1.0, seed=seed, ignore_eos=True, **fields)


def generate(tokens, count, **fields):
    return Generate(tokens=list(tokens), **asdict(decode(count, **fields)))


def bits(done):
    return base64.b64decode(done.logits)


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


class HandExecutor(Executor):
    """Makes each call at once on the test's thread, or keeps it until `release` while `holding`."""

    def __init__(self):
        super().__init__()
        self.holding = False
        self.held = []

    def _add_thread(self):
        pass

    def submit(self, task):
        self.held.append(task)
        if not self.holding:
            self.release()

    def release(self):
        while self.held:
            self._run(self.held.pop(0))


class Call:
    """A command, and the sink for its events."""

    def __init__(self, command):
        self.command = command
        self.request = self.done = self.error = None
        self.context = None  # its session's tokens as it ended
        self.tokens, self.events, self.progressed = [], [], []
        self.endings = 0
        self.slow = self.corked = False

    def send(self, event):
        assert not self.endings
        if isinstance(event, Progress):
            self.progressed.append((event.done, event.total))
        elif isinstance(event, Token):
            self.tokens.append(event.token)
            self.events.append(event)
        elif isinstance(event, Done):
            self.done, self.context, self.endings = event, list(self.request.session.tokens), 1
        else:
            self.error, self.endings = event, 1

    def send_tokens(self, tokens):
        for token in tokens:
            self.send(token)

    def cork(self):
        self.corked = True

    def uncork(self):
        self.corked = False

    def congested(self):
        return self.slow


class Rig:
    """`room` is a budget in tokens: what one context of that length needs."""

    def __init__(self, path, *, room=None, chunk_tokens=256, capacity=None, arithmetic=None, **config):
        model, tokenizer = _load(path)
        self.cold = cold(path)
        self.backend = Watched(_backend(model), chunk_tokens, capacity)
        self.backend.arithmetic = arithmetic or self.backend.arithmetic
        layout = self.backend.state.layout
        self.sizes = [layout.unit_bytes(pool) for pool in Pool]
        config = Config(**{"cache_bytes": 64 << 20} | config)
        if room:
            pages = room // PAGE_TOKENS + 1
            units = pages, 3 if self.sizes[Pool.FULL] else pages, 2
            config = replace(config, cache_bytes=int(np.dot(units, self.sizes)))
        self.executor = HandExecutor()
        self.service = Service(config, model, tokenizer, self.backend, self.executor)
        self.engine = self.service.engine
        self.calls = []

    def send(self, command, session="s", **fields):
        call = Call(replace(command, session=session, **fields))
        self.calls.append(call)
        call.request = self.service.submit(call.command, call, time.monotonic())
        return call

    def tokens_of(self, session="s"):
        return list(self.engine.registry.session(session).tokens)

    def until(self, condition):
        give_up = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < give_up, "the engine is stuck"
            if not self.engine.step():
                time.sleep(0.001)  # for a deadline, a worker process or a quiet moment
            assert not any(call.corked for call in self.calls), "tokens could wait for ever"

    def wait(self, *calls):
        self.until(lambda: all(call.endings for call in calls))
        self.engine.check()
        return calls[0]

    def call(self, command, session="s", **fields):
        call = self.wait(self.send(command, session, **fields))
        assert call.error is None, call.error
        return call.done

    def refusal(self, command, session="s", **fields):
        call = self.wait(self.send(command, session, **fields))
        assert call.error is not None
        return call.error

    def assert_exact(self, session, tokens):
        """Returns how many tokens were replayed."""
        done = self.call(Logits(full=True), session)
        assert self.tokens_of(session) == list(tokens)
        assert bits(done) == self.cold.bits(tokens)
        return done.replayed

    def tokens_run(self):
        return sum(len(lane.tokens) for lanes in self.backend.batches for lane in lanes)

    def drain(self):
        self.engine.drain()
        self.engine.run()
        self.engine.check()
        assert [call.endings for call in self.calls] == [1] * len(self.calls)
