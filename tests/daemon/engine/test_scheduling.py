"""Ticks: who runs when, what interrupts a step, and what a fault or a slow reader does to the others."""

import gc
import json
import threading
import time
import weakref
from array import array

import numpy as np
import pytest
from engine_rig import KINDS_OF_STATE, PATIENCE, Rig, bits, decode, generate, noise, prefill
from tiny_models import VOCAB, write_tiny_model

from tokend.daemon.decoding.constraints import constraint
from tokend.daemon.engine.scheduling import sequences
from tokend.daemon.engine.scheduling.scheduler import Scheduler
from tokend.daemon.protocol.commands import Decode, Generate, Logits, Score, Tokenize
from tokend.daemon.protocol.limits import RUNNING_COMMANDS
from tokend.models.sandbox.pool import Worker

INTERACTIVE, BACKGROUND = {"priority": "interactive"}, {"priority": "background"}


@pytest.fixture
def rig(tiny_model):
    return Rig(tiny_model())


def lengths(rig):
    return [[len(lane.tokens) for lane in lanes] for lanes in rig.backend.batches]


def mid_step(rig, act):
    """Turns the engine once, and calls `act` in its step, if there is one. Returns its result."""
    results = []
    rig.backend.before_run = lambda _: results.append(act())
    rig.engine.step()
    rig.backend.before_run = None
    return results[0] if results else None


def test_sessions_decode_in_one_batch(rig):
    prompts = [noise(seed, 5 + seed) for seed in range(8)]
    calls = [rig.send(generate(prompt, 6, speculate=False), None) for prompt in prompts]
    rig.wait(*calls)
    assert lengths(rig)[1:] == [[1] * 8] * 5
    assert all(rig.cold.would_draw(prompt, call.tokens) for prompt, call in zip(prompts, calls, strict=True))


def test_progress_comes_at_least_every_256_tokens_whatever_the_chunk(tiny_model):
    rig = Rig(tiny_model(), chunk_tokens=2048)
    rig.call(prefill(noise(1, 10)))
    call = rig.wait(rig.send(prefill(noise(2, 600), append=True, progress=True)))
    assert call.progressed == [(256, 600), (512, 600), (600, 600)]


@pytest.mark.parametrize("family", KINDS_OF_STATE)
def test_a_cancel_stops_a_prefill_in_mid_step_and_keeps_the_work(tiny_model, family):
    rig, before, long = Rig(tiny_model(family)), noise(1, 40), noise(2, 900)
    rig.call(prefill(before))
    call = rig.send(prefill(long))
    rig.engine.step()
    assert mid_step(rig, lambda: rig.engine.cancel(call.request))
    done = rig.wait(call).done
    assert (done.finish, done.computed, rig.engine.stats().counters.dropped_ticks) == ("cancelled", 256, 1)
    assert not rig.engine.cancel(call.request)
    assert rig.assert_exact("s", before) == 0
    assert rig.call(prefill(long)).cached == 256
    rig.assert_exact("s", long)


@pytest.mark.parametrize("family", KINDS_OF_STATE)
def test_a_cancelled_decode_keeps_what_it_sent_and_the_step_goes_on_for_the_others(tiny_model, family):
    rig, prompt, long = Rig(tiny_model(family)), noise(1, 40), noise(2, 250)
    call = rig.send(generate(prompt, 999))
    rig.until(lambda: len(call.tokens) > 3)
    other = rig.send(prefill(long), "other")
    mid_step(rig, lambda: rig.engine.cancel(call.request))
    following = rig.send(Logits(full=True))
    rig.wait(call, other, following)
    assert call.done.finish == "cancelled" and rig.engine.stats().counters.dropped_ticks == 0
    assert bits(following.done) == rig.cold.bits(prompt + call.tokens)
    assert following.done.replayed == rig.assert_exact("other", long) == 0


def test_a_deadline_ends_running_and_queued_requests_in_mid_step(rig):
    running, queued = rig.send(prefill(noise(1, 900)), deadline_ms=1000), rig.send(decode(5), deadline_ms=1000)
    rig.backend.before_run = lambda _: time.sleep(1.2)
    rig.wait(running, queued)
    assert (running.done.finish, queued.done.finish) == ("deadline", "deadline")
    assert not running.context


def test_supersede_cancels_its_own_session_alone(rig):
    stale = [rig.send(prefill(noise(1, 900))), rig.send(decode(5))]
    other = rig.send(prefill(noise(2, 600)), "other")
    fresh = mid_step(rig, lambda: rig.send(prefill([1, 2]), supersede=True))
    rig.wait(*stale, other, fresh)
    assert [call.done.finish for call in (*stale, other, fresh)] == ["cancelled", "cancelled", None, None]


def test_an_ordinary_arrival_does_not_interrupt(rig):
    first = rig.send(prefill(noise(1, 600)))
    second = mid_step(rig, lambda: rig.send(prefill([1]), "other"))
    rig.wait(first, second)
    assert rig.engine.stats().counters.interrupted_ticks == 0


def test_a_step_is_set_aside_for_a_short_urgent_request_and_loses_nothing(rig):
    long = noise(1, 512)
    background = rig.send(prefill(long, progress=True), "index", **BACKGROUND)
    urgent = mid_step(rig, lambda: rig.send(generate([1, 2, 3], 2), **INTERACTIVE))
    rig.until(lambda: urgent.endings)
    assert lengths(rig)[:3] == [[256], [3], [1]] and background.progressed in ([], [(256, 512)])
    rig.wait(background)
    assert rig.tokens_run() == 512 + 4 and rig.assert_exact("index", long) == 0


def test_background_prefill_creeps_on_beside_a_long_interactive_decode(rig):
    long = noise(1, 300)
    background = rig.send(prefill(long, progress=True), "index", **BACKGROUND)
    urgent = mid_step(rig, lambda: rig.send(generate([1, 2, 3], 200, speculate=False), **INTERACTIVE))
    rig.until(lambda: background.endings)
    assert not urgent.endings
    assert np.diff([0, *(done for done, _ in background.progressed)]).max() == 16
    rig.assert_exact("index", long)


@pytest.mark.parametrize("family", KINDS_OF_STATE)
def test_a_short_request_overtakes_a_long_prefill_of_its_own_priority(tiny_model, family):
    rig, long, question = Rig(tiny_model(family)), noise(1, 900), noise(2, 100)
    reading = rig.send(prefill(long), "long")
    command = Generate(text=bytes(65 + token % 26 for token in question).decode(), max_tokens=30, ignore_eos=True)
    rig.executor.holding = True
    short = rig.send(command, speculate=False)
    mid_step(rig, lambda: (setattr(rig.executor, "holding", False), rig.executor.release()))
    rig.until(lambda: len(short.tokens) == 30)
    assert not reading.endings and lengths(rig)[0] == [256]
    assert max(map(sum, lengths(rig)[2:])) < 40 and sum(map(sum, lengths(rig)[2:])) <= 5 * 30
    rig.wait(reading, short)
    assert rig.assert_exact("long", long) == 0


def test_a_long_prefill_goes_on_though_each_of_its_own_steps_is_cut_short(rig):
    """A client asks again as soon as it is answered, so the prefill never has the time for a whole tick."""
    long = noise(1, 400)
    reading = rig.send(prefill(long), "long")

    def ask():
        rig.engine.cancel(rig.send(prefill([1]), "gone").request)  # to stop the step, as tokenizing would
        return rig.send(generate(noise(len(rig.calls), 3), 5, speculate=False))

    while not reading.endings:
        assert len(rig.calls) < 600, "it starves"
        if short := mid_step(rig, ask):
            rig.until(lambda: len(short.tokens) == 5)
    assert rig.assert_exact("long", long) == 0


def test_a_long_prefill_does_not_make_way_for_a_decode_that_has_no_memory(tiny_model):
    rig = Rig(tiny_model(), room=1300)
    reading = rig.send(prefill(noise(1, 900)), "long")
    rig.engine.step()
    with pytest.MonkeyPatch.context() as patch:
        short = rig.send(generate([1], 9, speculate=False))
        rig.until(lambda: short.tokens)
        fit = Scheduler._fit
        patch.setattr(
            Scheduler,
            "_fit",
            lambda self, each, *rest: (0, True) if each.decoding and not reading.endings else fit(self, each, *rest),
        )
        rig.wait(reading)
    assert len(rig.wait(short).tokens) == 9


def test_work_that_an_urgent_request_waits_for_becomes_urgent(rig):
    rig.send(generate([1], 999), "bulk")
    rig.send(prefill(noise(1, 500)), **BACKGROUND)
    rig.wait(rig.send(decode(1), **INTERACTIVE))
    assert len(rig.backend.batches) <= 4


def test_a_flood_runs_a_bounded_number_at_once_and_urgent_work_passes_it(rig):
    calls = [rig.send(generate([seed % 256, seed // 256], 4), None) for seed in range(3 * RUNNING_COMMANDS)]
    rig.engine.step()
    assert (rig.engine.stats().running, rig.engine.stats().queued) == (RUNNING_COMMANDS, 2 * RUNNING_COMMANDS)
    rig.wait(rig.send(generate([9], 1), None, **INTERACTIVE))
    assert not calls[-1].tokens
    rig.wait(*calls)


def test_a_slow_reader_pauses_only_its_own_requests_and_gives_up_its_memory(tiny_model):
    rig, prompt = Rig(tiny_model(), room=320), noise(1, 200)
    slow = rig.send(generate(prompt, 40))
    rig.until(lambda: slow.tokens)
    unstarted = rig.send(Tokenize(tokens=[]), "unstarted")
    slow.slow = unstarted.slow = True
    sent = len(slow.tokens)
    rig.call(generate(noise(2, 250), 10), "other")
    assert len(slow.tokens) == sent and not unstarted.endings and not rig.engine.step()
    rig.engine.cancel(unstarted.request)
    assert rig.wait(unstarted).done.finish == "cancelled"
    slow.slow = False
    rig.engine.wake()
    assert len(rig.wait(slow).tokens) == 40 and rig.cold.would_draw(prompt, slow.tokens)


def test_logits_that_are_not_finite_end_one_request_and_roll_it_back(tmp_path):
    table = np.random.default_rng(0).normal(size=(VOCAB, 64)).astype(np.float32)
    table[200] = np.nan
    rig = Rig(write_tiny_model(tmp_path / "nan.gguf", "llama", tensors={"token_embd.weight": table}))
    rig.call(prefill([1, 2, 3]))
    poisoned = rig.send(Decode(logit_bias={"200": 1000.0}, max_tokens=9))
    bystander = rig.send(Generate(tokens=[4], logit_bias={"5": 1000.0}, max_tokens=9), None)
    rig.wait(poisoned, bystander)
    assert "not finite" in poisoned.error.message and bystander.tokens == [5] * 9
    assert rig.assert_exact("s", [1, 2, 3]) == 0
    assert "not finite" in rig.refusal(Score(continuations=[[200, 1]])).message
    rig.call(prefill([200]))
    assert "not finite" in rig.refusal(Logits(top=1)).message


def test_a_lane_that_fails_its_whole_batch_is_found(rig):
    calls = [rig.send(prefill(tokens), str(tokens)) for tokens in ([1, 2], [-1], [3])]
    rig.wait(*calls)
    assert [call.error and call.error.code for call in calls] == [None, "internal", None]
    rig.assert_exact("[3]", [3])


@pytest.mark.parametrize("command", [Generate(text="abc"), Tokenize(text="abc"), Score(continuations=["abc"])])
def test_others_run_during_a_call_and_a_cancel_reaches_it(rig, command):
    rig.call(prefill([1, 2]))
    rig.executor.holding = True
    calling = rig.send(command)
    rig.call(prefill([3, 4]), "other")
    assert not calling.endings and rig.engine.cancel(calling.request)
    rig.executor.holding = False
    rig.executor.release()
    assert rig.wait(calling).done.finish == "cancelled" and calling.context == [1, 2]


def test_a_cancel_after_the_last_token_loses_none_of_the_reply(rig):
    call = rig.send(
        Generate(messages=[{"role": "user", "content": "Hi"}], max_tokens=9, ignore_eos=True, speculate=False)
    )
    rig.until(lambda: call.tokens)
    rig.executor.holding = True
    rig.until(lambda: rig.executor.held)
    rig.engine.cancel(call.request)
    rig.engine.step()
    rig.executor.release()
    assert rig.wait(call).context[-9:] == call.tokens and call.done.content is not None


@pytest.mark.parametrize("family", KINDS_OF_STATE)
def test_a_decode_waits_aside_for_a_slow_mask(tiny_model, family, monkeypatch):
    command = generate(noise(1, 30), 99, regex="[a-z]{20}", prediction="qqqq")
    quick = Rig(tiny_model(family)).call(command)
    monkeypatch.setattr(
        Worker, "poll", lambda worker, seconds, poll=Worker.poll: poll(worker, seconds) if seconds else None
    )
    monkeypatch.setattr(constraint, "PATIENCE_SECONDS", 0)
    rig = Rig(tiny_model(family))
    call = rig.send(command)
    rig.until(lambda: call.tokens)
    rig.executor.holding = True
    rig.call(prefill(noise(2, 600)), "other")
    assert len(call.tokens) <= 2
    rig.executor.holding = False
    rig.executor.release()
    assert (rig.wait(call).tokens, call.done.finish, call.done.replayed) == (quick.tokens, "eos", 0)
    rig.assert_exact("s", noise(1, 30) + call.tokens)


@pytest.mark.parametrize("family", KINDS_OF_STATE)
def test_a_call_whose_masks_come_after_their_steps_is_the_same(tiny_model, family, monkeypatch):
    tool = {"name": "f", "parameters": {"properties": {"x": {"pattern": "^[a-z]{9}$"}}, "required": ["x"]}}
    fields = {"tool_choice": "required", "max_tokens": 40, "temperature": 1.0, "seed": 1}
    command = Generate(messages=[{"role": "user", "content": "Hi"}], tools=[tool], **fields)
    quick = Rig(tiny_model(family)).call(command)
    monkeypatch.setattr(constraint.ConstraintWorkers, "wait_briefly", lambda *_: None)
    rig = Rig(tiny_model(family))
    call = rig.wait(rig.send(command))
    assert (call.tokens, call.done.replayed) == (quick.tokens, 0) and len(call.tokens) > 20
    rig.assert_exact("s", call.context)


@pytest.mark.parametrize("fate", ["done", "error", "cancelled while queued", "cancelled while running"])
def test_nothing_of_a_finished_command_stays_in_memory(rig, fate):
    """Without the garbage collector, and with a far deadline that the engine has to remember."""

    class Ids(list):
        """Can be watched."""

    for _ in range(RUNNING_COMMANDS * (fate == "cancelled while queued")):
        rig.send(generate([1], 999), None)
    tokens = Ids(noise(1, 99_999 if fate == "error" else 600))
    watched = weakref.ref(tokens)
    gc.disable()
    try:
        call = rig.send(Generate(tokens=tokens, max_tokens=2), deadline_ms=1e9)
        rig.engine.step()
        if fate.startswith("cancelled"):
            assert rig.engine.cancel(call.request)
        assert bool(rig.wait(call).error) == (fate == "error")
        del tokens, call.command
        assert watched() is None
    finally:
        gc.enable()


def test_a_sequence_that_was_to_announce_its_admission_is_freed_if_that_never_comes(tiny_model):
    rig = Rig(tiny_model(), room=1000)
    first = rig.send(generate(noise(1, 700), 200), None)
    rig.until(lambda: first.tokens)
    gc.disable()
    try:
        call = rig.send(generate(noise(2, 700), 2), announce=True)
        rig.until(lambda: call.request.sequences)
        watched = weakref.ref(*call.request.sequences)
        rig.engine.cancel(call.request)
        assert rig.wait(call).progressed == [(0, 700)] and watched() is None
    finally:
        gc.enable()


def test_an_idle_engine_sleeps_until_it_has_work(rig):
    turns, turn, slept = [], rig.engine.step, threading.Semaphore(0)

    def counted():
        turns.append(turn())
        if not turns[-1]:
            slept.release()
        return turns[-1]

    rig.engine.step = counted
    thread = threading.Thread(target=rig.engine.run)
    call = rig.send(generate([1], 3), deadline_ms=2**53)
    thread.start()
    assert slept.acquire(timeout=PATIENCE) and call.done
    assert not slept.acquire(timeout=0.3)
    rig.engine.drain()
    thread.join(PATIENCE)
    assert not thread.is_alive()


def test_an_idle_engine_writes_ahead_the_pages_that_the_next_prompt_takes(tiny_model):
    rig, touched, enough = Rig(tiny_model()), [], threading.Event()
    rig.call(prefill(noise(0, 40)))

    def touch(pool, unit):
        touched.append(unit)
        if len(touched) == 3:
            enough.set()

    rig.engine.backend.state.touch = touch
    thread = threading.Thread(target=rig.engine.run)
    thread.start()
    assert enough.wait(PATIENCE)
    call = rig.send(prefill(tokens := noise(1, 96)))
    rig.engine.drain()
    thread.join(PATIENCE)
    assert call.done
    assert [page.unit for page in rig.engine.cache.tree.find(array("i", tokens)).pages] == touched[:3]


def test_no_tokens_are_held_while_a_lane_is_scored_or_waits_for_its_grammar(rig, monkeypatch):
    was_corked = {}

    def watch(owner, name):
        original = getattr(owner, name)

        def watched(*arguments):
            was_corked.setdefault(name, set()).add(any(call.corked for call in rig.calls))
            return original(*arguments)

        monkeypatch.setattr(owner, name, watched)

    watch(sequences, "checked_scores")
    watch(constraint.ConstraintWorkers, "wait_briefly")
    rig.call(prefill(noise(1, 5)), "scored")
    plain = rig.send(generate(noise(2, 5), 50, speculate=False), "plain")
    rig.until(lambda: plain.tokens)
    rig.call(Score(continuations=[noise(3, 5)]), "scored")
    held = rig.send(Generate(tokens=noise(4, 5), regex="[a-z]{20}", max_tokens=20, speculate=False), "held")
    rig.until(lambda: held.tokens)
    rig.wait(held, rig.send(generate(noise(5, 5), 20, speculate=False), "beside"))
    assert was_corked == {"checked_scores": {False}, "wait_briefly": {False}}


def test_a_step_sends_its_tokens_before_it_scores_another_lane(rig, monkeypatch):
    sent, checked_scores = [], sequences.checked_scores

    def watched(*arguments):
        sent.append(len(plain.tokens))
        return checked_scores(*arguments)

    monkeypatch.setattr(sequences, "checked_scores", watched)
    rig.call(prefill(noise(1, 5)), "scored")
    plain = rig.send(generate(noise(2, 5), 50, speculate=False), "plain")
    rig.until(lambda: plain.tokens)
    rig.send(Score(continuations=[noise(3, 5)]), "scored")
    rig.until(lambda: sent)
    assert sent == [len(plain.tokens)] and not plain.done


def test_the_trace_shows_each_tick_and_request(tiny_model, tmp_path):
    rig = Rig(tiny_model(), trace=tmp_path / "trace.json")
    rig.call(generate(noise(1, 300), 3, speculate=False))
    events = json.loads((tmp_path / "trace.json").read_text())
    rig.drain()
    assert json.loads((tmp_path / "trace.json").read_text()) == events
    assert [event["args"]["tokens"] for event in events if event["name"] == "tick"] == [256, 44, 1, 1]
    assert [event["ph"] for event in events if event["name"] == "Generate"] == ["b", "e"]
    stats = rig.engine.stats()
    assert (stats.ticks.count, stats.counters.computed_tokens, stats.counters.decoded_tokens) == (4, 300, 3)
