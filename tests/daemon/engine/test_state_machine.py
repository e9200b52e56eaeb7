"""Every command in any order, under tight budgets, against a model that keeps only token lists."""

import os
import tempfile
from pathlib import Path

import pytest
from engine_rig import KINDS_OF_STATE, Rig, bits, decode, generate, noise, prefill
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from image_rig import KINDS_OF_SIGHT, SeeingRig, png, turn
from msgspec.structs import replace

from tokend.daemon.protocol import limits
from tokend.daemon.protocol.commands import Decode, Drop, Generate, Logits, Prefill, Restore, Rewind, Score, Snapshot
from tokend.kernels.state import Pool

# For a longer hunt: MACHINE_SEED=7 MACHINE_EXAMPLES=500 pytest tests/daemon/engine/test_state_machine.py
SEED = int(os.environ.get("MACHINE_SEED", 0))
EXAMPLES = int(os.environ.get("MACHINE_EXAMPLES", 30))

# A few texts that part from one another at awkward places.
TEXTS = [noise(0, cut) + noise(1 + cut, 330 - cut) for cut in (0, 31, 32, 100, 257, 330)]
SESSIONS = st.sampled_from("abc")
NAMES = st.sampled_from([Path("x.snap"), "x", "y"])
TOKENS = st.builds(
    lambda text, length: text[:length],
    st.sampled_from(TEXTS),
    st.sampled_from([1, 32, 33, 64, 101, 256, 257, 330]) | st.integers(0, 330),
)
TAILS = st.builds(noise, st.integers(0, 2), st.integers(1, 40))
MANNERS = st.fixed_dictionaries(
    {
        "priority": st.sampled_from(["interactive", "normal", "background"]),
        "supersede": st.sampled_from([False] * 7 + [True]),
    }
)
TURNS = st.integers(0, 3)
# Prompts that part from one another before, between and after their pictures.
WIDE, TALL = png(0, (70, 20)), png(1, (25, 70))
CHATS = [
    [turn(WIDE, "What is it?")],
    [turn(WIDE, "Where is it? " * 9)],
    [turn(TALL, "What is it?")],
    [turn(WIDE, TALL, "Compare.")],
    [turn("First some words. " * 2, WIDE, "and", WIDE)],
]


class Machine(RuleBasedStateMachine):
    """Commands overlap. Replaying them in the order sent, on lists, must explain every answer."""

    path = None
    make_rig = Rig
    least_window_pages = 3

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.rig = None
        self.sent = []

    @initialize(
        room=st.sampled_from([352, 500, 900, 4000]),
        chunk=st.sampled_from([24, 100, 256]),
        disk=st.booleans(),
        fixed_pools=st.booleans(),
    )
    def start(self, room, chunk, disk, fixed_pools):
        least = {Pool.FULL: 12, Pool.WINDOW: self.least_window_pages, Pool.RECURRENT: 2}
        cache_dir = Path(self.folder.name, "cache") if disk else None
        options = {"room": room, "chunk_tokens": chunk, "capacity": least if fixed_pools else None}
        self.rig = self.make_rig(self.path, **options, cache_dir=cache_dir, ctx=352)
        self.begin()

    def begin(self):
        # So that few commands are wasted on what does not exist.
        for session, name, length in ("a", "x", 33), ("b", Path("x.snap"), 270):
            self.set(session, TEXTS[3][:length], {}, 0)
            self.snapshot(session, name, {}, 0)
        self.turn(8)

    def send(self, command, session, manner, turns, *details):
        self.sent.append((self.rig.send(command, session, **manner), *details))
        self.turn(turns)

    def locate(self, name):
        return {"path": str(Path(self.folder.name, name))} if isinstance(name, Path) else {"name": name}

    @rule(turns=TURNS)
    def turn(self, turns):
        for _ in range(turns):
            self.rig.engine.step()
            self.rig.engine.check()

    @rule(session=SESSIONS, tokens=TOKENS, manner=MANNERS, turns=TURNS)
    def set(self, session, tokens, manner, turns):
        self.send(prefill(tokens, progress=True), session, manner, turns, tokens, False)

    @rule(session=SESSIONS, tokens=TAILS, manner=MANNERS, turns=TURNS)
    def append(self, session, tokens, manner, turns):
        self.send(prefill(tokens, append=True), session, manner, turns, tokens, True)

    @rule(session=SESSIONS, count=st.integers(0, 70), manner=MANNERS, turns=TURNS)
    def decode(self, session, count, manner, turns):
        self.send(decode(count, prediction=TEXTS[0][:20]), session, manner, turns)

    @rule(session=SESSIONS | st.none(), tokens=TOKENS, count=st.integers(1, 40), manner=MANNERS, turns=TURNS)
    def generate(self, session, tokens, count, manner, turns):
        """Predicts what an earlier decode of the same prompt gave, with a flaw, so that some drafts are kept."""
        earlier = [call.tokens for call, *details in self.sent if details == [tokens, False] and call.tokens]
        prediction = [token ^ (i == 9) for i, token in enumerate(earlier[0])] if earlier else []
        command = generate(tokens, count, prediction=[min(t, 255) for t in prediction])
        self.send(command, session, manner, turns, tokens, False)

    @rule(session=SESSIONS, name=NAMES, manner=MANNERS, turns=TURNS)
    def snapshot(self, session, name, manner, turns):
        self.send(Snapshot(**self.locate(name)), session, manner, turns)

    @rule(session=SESSIONS, name=NAMES, manner=MANNERS, turns=TURNS)
    def restore(self, session, name, manner, turns):
        self.send(Restore(**self.locate(name)), session, manner, turns)

    @rule(session=SESSIONS, position=st.sampled_from([0, 1, 31, 32, 99, 256, 300]), manner=MANNERS, turns=TURNS)
    def rewind(self, session, position, manner, turns):
        self.send(Rewind(position=position), session, manner, turns)

    @rule(session=SESSIONS, manner=MANNERS, turns=TURNS)
    def logits(self, session, manner, turns):
        self.send(Logits(full=True), session, manner, turns)

    @rule(session=SESSIONS, continuations=st.lists(TAILS, min_size=1, max_size=4), manner=MANNERS, turns=TURNS)
    def score(self, session, continuations, manner, turns):
        self.send(Score(continuations=continuations), session, manner, turns)

    @rule(session=SESSIONS, turns=TURNS)
    def drop_session(self, session, turns):
        self.send(Drop(), session, {}, turns)

    @rule(name=st.sampled_from("xy"), turns=TURNS)
    def drop_snapshot(self, name, turns):
        self.send(Drop(name=name), None, {}, turns)

    @rule(session=SESSIONS, tokens=TOKENS)
    def miss_a_deadline(self, session, tokens):
        self.send(prefill(tokens), session, {"deadline_ms": 0}, 0, tokens, False)

    @rule(which=st.integers(0, 5), mid_step=st.booleans(), turns=TURNS)
    def cancel(self, which, mid_step, turns):
        if unfinished := [call for call, *_ in self.sent if not call.endings]:
            request = unfinished[which % len(unfinished)].request
            if mid_step:
                self.rig.backend.before_run = lambda _: self.rig.engine.cancel(request)
            else:
                assert self.rig.engine.cancel(request)
        self.turn(turns)

    @rule(tokens=TOKENS, count=st.integers(1, 12), turns=TURNS)
    def interrupt(self, tokens, count, turns):
        command, manner = generate(tokens, count), {"priority": "interactive"}
        self.rig.backend.before_run = lambda _: self.send(command, None, manner, 0, tokens, False)
        self.turn(turns)

    @rule(which=st.integers(0, 5), turns=TURNS)
    def read_slowly(self, which, turns):
        if unfinished := [call for call, *_ in self.sent if not call.endings]:
            unfinished[which % len(unfinished)].slow ^= True
            self.rig.engine.wake()
        self.turn(turns)

    @rule(turns=TURNS)
    def hold_or_release_calls(self, turns):
        self.rig.executor.holding ^= True
        self.rig.executor.release()
        self.turn(turns)

    @invariant()
    def memory_is_within_its_budget(self):
        memory = self.rig.engine.stats().memory
        assert memory.pinned + memory.evictable == memory.used <= memory.budget

    def teardown(self):
        with self.folder:
            if self.rig:
                self.finish()

    def finish(self):
        rig = self.rig
        rig.backend.before_run = None
        rig.executor.holding = False
        rig.executor.release()
        for call, *_ in self.sent:
            call.slow = False
        rig.engine.wake()
        rig.until(lambda: all(call.endings for call in rig.calls))
        sessions, snapshots = {}, {}
        for call, *details in self.sent:
            self.explain(call, details, sessions, snapshots)
        for name in rig.engine.stats().snapshots:
            assert rig.call(Restore(name=name), "check").replayed == 0
            assert rig.assert_exact("check", snapshots[name]) == 0
        for name in rig.engine.stats().snapshots:
            rig.call(Drop(name=name), None)
        for name, tokens in sessions.items():
            if tokens:
                rig.assert_exact(name, tokens)
        rig.drain()
        assert rig.engine.stats().memory.pinned == 0

    def explain(self, call, details, sessions, snapshots):
        command, name, done, cold = call.command, call.command.session, call.done, self.rig.cold
        tokens = sessions.get(name, [])
        if details:
            tokens = tokens * details[1] + details[0]
        if call.error:
            assert call.error.code in self.excuses(call.error, command, name, tokens, sessions, snapshots), call.error
            return
        if done.finish in ("cancelled", "deadline") and not call.tokens:
            return
        if details:
            assert done.cached + done.computed == len(details[0])
        match command:
            case Decode() | Generate():
                assert done.tokens == call.tokens
                assert not call.tokens or cold.would_draw(tokens, call.tokens)
                tokens = tokens + call.tokens
            case Snapshot():
                snapshots[command.name or command.path] = tokens
            case Restore():
                tokens = snapshots[command.name or command.path]
                assert done.replayed == 0
            case Rewind():
                tokens = tokens[: command.position]
            case Logits():
                assert bits(done) == cold.bits(tokens)
            case Score():
                assert [each.logprobs for each in done.scores] == [
                    cold.scores(tokens, each) for each in command.continuations
                ]
            case Drop(name=None):
                tokens = []
            case Drop():
                del snapshots[command.name]
        assert call.context == tokens
        if name:
            sessions[name] = tokens

    def excuses(self, error, command, name, tokens, sessions, snapshots):
        """The errors that a command may end in."""
        if "named snapshots pin" in error.message:
            yield "out_of_memory"
        if not tokens or (isinstance(command, Rewind) and command.position > len(tokens)):
            yield "bad_request"
        if len(tokens) + max(map(len, getattr(command, "continuations", [()]))) > self.rig.engine.context:
            yield "context_overflow"
        match command:
            case Restore() | Drop(name=str()) if (command.name or command.path) not in snapshots:
                yield "not_found"
            case Drop(name=None) if not sessions.get(name):
                yield "not_found"


class SeeingMachine(Machine):
    """Its sessions begin with pictures, so every other command meets them too."""

    make_rig = SeeingRig
    least_window_pages = 4  # a span is never cut to fit

    def begin(self):
        self.prompts = [self.rig.tokenize(*chat) for chat in CHATS]
        for session, name, which in ("a", "x", 0), ("b", Path("x.snap"), 3):
            self.look(session, which, 0, {}, 0)
            self.snapshot(session, name, {}, 0)
        self.turn(8)

    @rule(session=SESSIONS, which=st.integers(0, len(CHATS) - 1), count=st.integers(0, 9), manner=MANNERS, turns=TURNS)
    def look(self, session, which, count, manner, turns):
        command = replace(generate([], count), tokens=None) if count else Prefill()
        self.send(replace(command, messages=CHATS[which]), session, manner, turns, self.prompts[which], False)

    @rule(session=SESSIONS, position=st.integers(8, 150), tokens=TAILS, manner=MANNERS, turns=TURNS)
    def go_on_from_within(self, session, position, tokens, manner, turns):
        self.rewind(session, position, manner, 0)
        self.append(session, tokens, {}, turns)


def run_machine(kind, path, examples):
    machine = seed(SEED)(type("Machine", (kind,), {"path": path}))
    quick = settings(
        max_examples=examples,
        stateful_step_count=40,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=quick)


@pytest.mark.parametrize("family", KINDS_OF_STATE)
def test_any_commands_give_a_cold_runs_answers_and_leak_nothing(tiny_model, family):
    run_machine(Machine, tiny_model(family), EXAMPLES)


@pytest.mark.parametrize("kind", KINDS_OF_SIGHT[:3])
def test_so_do_any_commands_with_images(seeing_model, kind, monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_ROW_BYTES", 20_000)  # so that evicted state often needs the encoder again
    run_machine(SeeingMachine, seeing_model(kind), EXAMPLES // 8)
