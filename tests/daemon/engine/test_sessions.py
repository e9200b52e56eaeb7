"""What each op does to its session, and in which order."""

import json

import pytest
from engine_rig import KINDS_OF_STATE, Rig, decode, generate, noise, prefill

from tokend.daemon.protocol import limits
from tokend.daemon.protocol.commands import (
    Drop,
    Generate,
    Infill,
    Logits,
    Prefill,
    Restore,
    Rewind,
    Score,
    Snapshot,
    Tokenize,
)
from tokend.kernels.errors import BadRequest, OutOfMemory


@pytest.fixture
def rig(tiny_model):
    return Rig(tiny_model())


def test_a_script_sent_at_once_takes_effect_in_order_across_sessions(rig, tmp_path):
    first, second = noise(1, 600), noise(2, 5)
    (tmp_path / "link").symlink_to(tmp_path)
    calls = [
        rig.send(prefill(first), "a"),
        rig.send(Snapshot(name="x"), "a"),
        rig.send(Snapshot(path=str(tmp_path / "x.snap")), "a"),
        rig.send(Restore(name="x"), "b"),
        rig.send(Restore(path=str(tmp_path / "link/x.snap")), "c"),
        rig.send(prefill(second), "d"),
        rig.send(Snapshot(name="x"), "d"),
        rig.send(Restore(name="x"), "e"),
        rig.send(Drop(name="x"), None),
    ]
    rig.wait(*calls)
    for session, tokens in zip("bce", (first, first, second), strict=True):
        assert rig.assert_exact(session, tokens) == 0
    assert rig.refusal(Restore(name="x")).code == "not_found"


def test_the_state_is_a_digest_of_the_tokens_alone(rig):
    state = rig.call(prefill([1, 2, 3])).state
    rig.call(prefill([1, 2]), "other")
    assert rig.refusal(prefill([3], append=True), "other", expect=state).code == "stale_state"
    assert rig.call(prefill([3], append=True), "other").state == rig.call(Logits(), expect=state).state == state


@pytest.mark.parametrize("command", [decode(1), Logits(top=1), Score(continuations=[[1]]), Snapshot(name="x")])
def test_an_empty_session_is_refused_with_a_hint(rig, command):
    rig.call(generate([1, 2], 2), None)
    error = rig.refusal(command)
    assert error.code == "bad_request" and "generate" in error.message
    assert rig.engine.stats().sessions == {}


def test_nothing_is_cut_to_fit(tiny_model):
    rig = Rig(tiny_model(), ctx=40)
    rig.call(prefill(noise(1, 35)))
    for command in (prefill(noise(2, 6), append=True), Score(continuations=[[1], noise(2, 6)])):
        error = rig.refusal(command)
        assert (error.code, error.needed, error.available) == ("context_overflow", 41, 40)
    done = rig.call(decode(99))
    assert (done.finish, done.position) == ("context", 40)
    assert rig.call(decode(99)).tokens == []
    rig.assert_exact("s", noise(1, 35) + done.tokens)


def test_settings_that_cannot_work_are_refused(tiny_model):
    with pytest.raises(OutOfMemory, match="--cache-bytes"):
        Rig(tiny_model(), cache_bytes=100)
    with pytest.raises(BadRequest, match="--ctx"):
        Rig(tiny_model("gpt2", context=64), ctx=65)


@pytest.mark.parametrize("family", KINDS_OF_STATE)
def test_a_decodes_last_token_runs_once_when_it_is_needed(tiny_model, family):
    rig = Rig(tiny_model(family))
    tokens = noise(1, 50) + rig.call(generate(noise(1, 50), 20, speculate=False)).tokens
    assert rig.tokens_run() == 69
    assert rig.call(Snapshot(name="x")).replayed == 0
    rig.call(Restore(name="x"), "fork")
    assert rig.assert_exact("fork", tokens) == rig.assert_exact("s", tokens) == 0
    assert rig.tokens_run() == 70


@pytest.mark.parametrize("family", KINDS_OF_STATE)
def test_drafts_that_fail_leave_no_trace(tiny_model, family):
    prompt = noise(1, 230)
    plain = Rig(tiny_model(family)).call(generate(prompt, 90, speculate=False)).tokens
    rig = Rig(tiny_model(family))
    flawed = [(token + 1) % 256 if i % 11 == 10 else token for i, token in enumerate(plain)]
    decoded = rig.call(generate(prompt, 90, prediction=flawed))
    assert decoded.tokens == plain and decoded.drafted > decoded.accepted > 0
    assert rig.assert_exact("s", prompt + plain) == 0
    rig.call(Rewind(position=260))
    assert rig.assert_exact("s", (prompt + plain)[:260]) <= 4


def test_healing_takes_tokens_back_only_if_the_decode_happens(rig):
    prompt = list(b"in t")
    rig.call(prefill(prompt))
    late = rig.call(decode(5, heal=True), deadline_ms=0)
    assert (rig.tokens_of(), late.healed) == (prompt, 0)
    done = rig.call(decode(5, heal=True))
    assert done.healed > 0
    rig.assert_exact("s", prompt[: -done.healed] + done.tokens)


def test_continuations_are_scored_in_one_batch_over_the_prefix(rig):
    context, continuations = noise(1, 100), [[7], *(noise(seed, 6) for seed in range(10))]
    state = rig.call(prefill(context)).state
    done = rig.call(Score(continuations=continuations))
    assert [each.logprobs for each in done.scores] == [rig.cold.scores(context, tokens) for tokens in continuations]
    assert (done.state, len(rig.backend.batches), rig.tokens_run()) == (state, 2, 150)


@pytest.mark.parametrize("length", [1, 2, 70])
def test_a_score_says_whether_a_greedy_decode_writes_that_continuation(rig, length):
    context = noise(1, 100)
    greedy = rig.call(Generate(tokens=context, max_tokens=length, ignore_eos=True)).tokens
    others = [[*greedy[:at], greedy[at] ^ 1, *greedy[at + 1 :]] for at in (0, length // 2, length - 1)]
    rig.call(prefill(context))
    assert [each.greedy for each in rig.call(Score(continuations=[greedy, *others])).scores] == [True] + [False] * 3


@pytest.mark.parametrize("kind", KINDS_OF_STATE)
def test_a_keystroke_computes_no_more_than_what_was_typed(tiny_model, kind):
    rig, line = Rig(tiny_model(kind)), "    total = the(other) + 1"
    around = {"prefix": "x = 1\n" * 50, "suffix": "\ny = 2" * 50, "name": "a.py"}
    lengths = [*range(4, len(line)), *range(len(line), -1, -1)]  # typing, then deleting
    for number, length in enumerate(lengths):
        fields = {"infill": Infill(**around, typed=line[:length]), "heal": True, "max_tokens": 4, "ignore_eos": True}
        done = rig.call(Generate(session="buffer", priority="interactive", **fields))
        assert not number or done.computed + done.replayed <= length
        if length in (0, 9, len(line)):
            assert done.tokens == Rig(tiny_model(kind)).call(Generate(**fields)).tokens


def test_many_continuations_fit_a_small_budget(tiny_model):
    rig, context, continuations = Rig(tiny_model(), room=128), noise(1, 70), [noise(s, 30) for s in range(70)]
    rig.call(prefill(context))
    scores = rig.call(Score(continuations=continuations)).scores
    assert [each.logprobs for each in scores] == [rig.cold.scores(context, tokens) for tokens in continuations]


def test_the_conversation_follows_the_tokens_until_a_rewind(rig):
    rig.call(Prefill(messages=[{"role": "user", "content": "one"}]))
    reply = rig.call(decode(2)).text
    rig.call(Snapshot(name="x"))
    rig.call(Rewind(position=4))
    assert rig.engine.registry.session("s").conversation is None
    rig.call(Restore(name="x"))
    assert json.loads(rig.engine.registry.session("s").conversation)["reply_text"] == reply


def test_sessions_and_snapshots_have_limits(rig, monkeypatch):
    monkeypatch.setattr(limits, "SESSIONS", 2)
    monkeypatch.setattr(limits, "SNAPSHOTS", 1)
    rig.call(prefill([1]), "a")
    rig.call(prefill([2]), "b")
    rig.call(Snapshot(name="x"), "a")
    assert rig.refusal(Restore(name="x"), "c").code == rig.refusal(Snapshot(name="y"), "a").code == "too_large"
    rig.call(Snapshot(name="x"), "b")
    rig.call(Drop(), "a")
    assert rig.refusal(Drop(), "a").code == "not_found"
    rig.call(Restore(name="x"), "c")
    assert rig.tokens_of("c") == [2]


def test_fail_fast_finishes_what_came_before_an_error_and_nothing_after(tiny_model):
    rig = Rig(tiny_model(), fail_fast=True)
    calls = [
        rig.send(generate(noise(1, 9), 30), None),
        rig.send(prefill([1])),
        rig.send(Rewind(position=5)),
        rig.send(decode(3)),
        rig.send(generate(noise(2, 9), 30), "other"),
    ]
    rig.wait(*calls)
    assert [call.error and call.error.code for call in calls] == [None, None, "bad_request", *["shutting_down"] * 2]
    assert rig.engine.halted and rig.refusal(Tokenize(tokens=[])).code == "shutting_down"
    assert list(rig.engine.stats().sessions) == ["s"]


def test_fail_fast_starts_nothing_behind_an_input_that_is_still_being_read(tiny_model):
    rig = Rig(tiny_model(), fail_fast=True, ctx=8)
    rig.executor.holding = True
    calls = [rig.send(Generate(text="1 2 3 4 5 6"), None), rig.send(prefill([1]))]
    rig.until(lambda: not rig.engine.step())
    rig.executor.release()
    rig.wait(*calls)
    assert [call.error.code for call in calls] == ["context_overflow", "shutting_down"]


def test_slow_light_commands_hold_up_no_more_urgent_one(rig):
    rig.call(prefill([1, 2]))
    rig.executor.holding = True
    for session in range(limits.RUNNING_COMMANDS + 1):
        rig.send(Tokenize(text="x"), str(session), priority="background")
    assert rig.call(Rewind(position=1)).position == 1 and len(rig.executor.held) == limits.RUNNING_COMMANDS


def test_draining_finishes_what_was_accepted_and_refuses_the_rest(rig):
    accepted = rig.send(generate(noise(1, 300), 10))
    rig.engine.drain()
    during = rig.send(Tokenize(tokens=[]))
    rig.drain()
    after = rig.send(Tokenize(tokens=[]))
    assert len(accepted.tokens) == 10 and during.error.code == after.error.code == "shutting_down"
