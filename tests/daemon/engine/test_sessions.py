"""What each action does to its session, and in which order."""

import time

import pytest
from engine_rig import KINDS_OF_STATE, Rig, decode, generate, noise, prefill

from tokend.daemon.engine import sessions
from tokend.daemon.engine.requests import (
    Context,
    Decode,
    DropSession,
    DropSnapshot,
    Inspect,
    Prefill,
    Prompt,
    ReadLogits,
    Restore,
    Rewind,
    Score,
    Snapshot,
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
        rig.send(Snapshot("x"), "a"),
        rig.send(Snapshot(tmp_path / "x.snap"), "a"),
        rig.send(Restore("x"), "b"),
        rig.send(Restore(tmp_path / "link/x.snap"), "c"),
        rig.send(prefill(second), "d"),
        rig.send(Snapshot("x"), "d"),
        rig.send(Restore("x"), "e"),
        rig.send(DropSnapshot("x"), None),
    ]
    rig.wait(*calls)
    for session, tokens in zip("bce", (first, first, second), strict=True):
        assert rig.assert_exact(session, tokens) == 0
    assert rig.refusal(Restore("x")).code == "not_found"


def test_the_state_is_a_digest_of_the_tokens_alone(rig):
    state = rig.call(prefill([1, 2, 3])).state
    rig.call(prefill([1, 2]), "other")
    assert rig.refusal(prefill([3], append=True), "other", expect=state).code == "stale_state"
    assert rig.call(prefill([3], append=True), "other").state == rig.call(Inspect(), expect=state).state == state


@pytest.mark.parametrize("action", [decode(1), ReadLogits(1, False), Score([[1]]), Snapshot("x")])
def test_an_empty_session_is_refused_with_a_hint(rig, action):
    rig.call(generate([1, 2], 2), None)
    error = rig.refusal(action)
    assert error.code == "bad_request" and "generate" in error.message
    assert rig.engine.stats().sessions == {}


def test_nothing_is_cut_to_fit(tiny_model):
    rig = Rig(tiny_model(), ctx=40)
    rig.call(prefill(noise(1, 35)))
    for action in (prefill(noise(2, 6), append=True), Score([[1], noise(2, 6)])):
        error = rig.refusal(action)
        assert (error.code, error.details) == ("context_overflow", {"needed": 41, "available": 40})
    outcome = rig.call(decode(99))
    assert (outcome.decoded.finish, len(outcome.context.tokens)) == ("context", 40)
    assert rig.call(decode(99)).decoded.tokens == []
    rig.assert_exact("s", outcome.context.tokens)


def test_settings_that_cannot_work_are_refused(tiny_model):
    with pytest.raises(OutOfMemory, match="--cache-bytes"):
        Rig(tiny_model(), cache_bytes=100)
    with pytest.raises(BadRequest, match="--ctx"):
        Rig(tiny_model("gpt2", context=64), ctx=65)


@pytest.mark.parametrize("family", KINDS_OF_STATE)
def test_a_decodes_last_token_runs_once_when_it_is_needed(tiny_model, family):
    rig = Rig(tiny_model(family))
    tokens = rig.call(generate(noise(1, 50), 20, speculate=False)).context.tokens
    assert rig.tokens_run() == 69
    assert rig.call(Snapshot("x")).replayed == 0
    rig.call(Restore("x"), "fork")
    assert rig.assert_exact("fork", tokens) == rig.assert_exact("s", tokens) == 0
    assert rig.tokens_run() == 70


@pytest.mark.parametrize("family", KINDS_OF_STATE)
def test_drafts_that_fail_leave_no_trace(tiny_model, family):
    prompt = noise(1, 230)
    plain = Rig(tiny_model(family)).call(generate(prompt, 90, speculate=False)).decoded.tokens
    rig = Rig(tiny_model(family))
    flawed = [(token + 1) % 256 if i % 11 == 10 else token for i, token in enumerate(plain)]
    decoded = rig.call(generate(prompt, 90, prediction=flawed)).decoded
    assert decoded.tokens == plain and decoded.drafted > decoded.accepted > 0
    assert rig.assert_exact("s", prompt + plain) == 0
    rig.call(Rewind(260))
    assert rig.assert_exact("s", (prompt + plain)[:260]) <= 4


def test_healing_takes_tokens_back_only_if_the_decode_happens(rig):
    prompt = list(b"in t")
    rig.call(prefill(prompt))
    late = rig.call(decode(5, heal=True), deadline=time.monotonic())
    assert (list(late.context.tokens), late.decoded.healed) == (prompt, 0)
    outcome = rig.call(decode(5, heal=True))
    assert outcome.decoded.healed > 0
    rig.assert_exact("s", prompt[: -outcome.decoded.healed] + outcome.decoded.tokens)


def test_continuations_are_scored_in_one_batch_over_the_prefix(rig):
    context, continuations = noise(1, 100), [[], [7], *(noise(seed, 6) for seed in range(10))]
    state = rig.call(prefill(context)).state
    outcome = rig.call(Score(continuations))
    assert outcome.scores == [[], *(rig.cold.scores(context, tokens) for tokens in continuations[1:])]
    assert (outcome.state, len(rig.backend.batches), rig.tokens_run()) == (state, 2, 150)


def test_many_continuations_fit_a_small_budget(tiny_model):
    rig, context, continuations = Rig(tiny_model(), room=128), noise(1, 70), [noise(s, 30) for s in range(70)]
    rig.call(prefill(context))
    assert rig.call(Score(continuations)).scores == [rig.cold.scores(context, tokens) for tokens in continuations]


def test_the_conversation_follows_the_tokens_until_a_rewind(rig):
    rig.call(Prefill(lambda _: Prompt(Context([1, 2], b"[1]"))))
    rig.call(Decode(decode(2).options, lambda context, _: b"[%d]" % len(context.tokens)))
    rig.call(Snapshot("x"))
    assert rig.call(Rewind(4)).context.conversation is None
    assert rig.call(Restore("x")).context.conversation == b"[4]"


def test_sessions_and_snapshots_have_limits(rig, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SESSIONS", 2)
    monkeypatch.setattr(sessions, "MAX_SNAPSHOTS", 1)
    rig.call(prefill([1]), "a")
    rig.call(prefill([2]), "b")
    rig.call(Snapshot("x"), "a")
    assert rig.refusal(Restore("x"), "c").code == rig.refusal(Snapshot("y"), "a").code == "too_large"
    rig.call(Snapshot("x"), "b")
    rig.call(DropSession(), "a")
    assert rig.refusal(DropSession(), "a").code == "not_found"
    assert list(rig.call(Restore("x"), "c").context.tokens) == [2]


def test_fail_fast_finishes_what_came_before_an_error_and_nothing_after(tiny_model):
    rig = Rig(tiny_model(), fail_fast=True)
    calls = [
        rig.send(generate(noise(1, 9), 30), None),
        rig.send(prefill([1])),
        rig.send(Rewind(5)),
        rig.send(decode(3)),
        rig.send(generate(noise(2, 9), 30), "other"),
    ]
    rig.wait(*calls)
    assert [call.error and call.error.code for call in calls] == [None, None, "bad_request", *["shutting_down"] * 2]
    assert rig.engine.halted and rig.refusal(Inspect()).code == "shutting_down"
    assert list(rig.engine.stats().sessions) == ["s"]


def test_draining_finishes_what_was_accepted_and_refuses_the_rest(rig):
    accepted = rig.send(generate(noise(1, 300), 10))
    rig.engine.drain()
    during = rig.send(Inspect())
    rig.drain()
    after = rig.send(Inspect())
    assert len(accepted.tokens) == 10 and during.error.code == after.error.code == "shutting_down"
