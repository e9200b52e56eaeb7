"""What is reused, what is evicted, and that neither changes an answer."""

import time

import pytest
from engine_rig import KINDS_OF_STATE, Call, Rig, decode, generate, noise, prefill

from tokend.daemon.engine.memory.cache import MOST_SCRAPS
from tokend.daemon.engine.scheduling import queues
from tokend.daemon.protocol.commands import Drop, Generate, Prefill, Restore, Rewind, Snapshot
from tokend.kernels.state import Pool

each_kind = pytest.mark.parametrize("family", KINDS_OF_STATE)


def test_a_prefix_is_reused_to_the_token_from_any_session(tiny_model):
    rig, text = Rig(tiny_model()), noise(1, 300)
    rig.call(generate(text, 0), None)
    for index, cut in enumerate([299, 211, 64, 63, 1]):
        edited = [*text[:cut], text[cut] ^ 1, 5]
        done = rig.call(prefill(edited), str(index))
        assert (done.cached, done.computed, done.replayed) == (cut, 2, 0)
        rig.assert_exact(str(index), edited)
    assert rig.call(prefill(text)).computed == 0


@each_kind
def test_requests_that_arrive_together_compute_what_they_share_once(tiny_model, family):
    rig, shared = Rig(tiny_model(family)), noise(1, 333)
    prompts = [[*shared, index, *noise(index, 9)] for index in range(8)] + [shared] * 2
    calls = [rig.send(generate(prompt, 1), None) for prompt in prompts]
    rig.wait(*calls)
    assert sum(call.done.computed for call in calls) == rig.tokens_run() == 333 + 8 * 10
    assert all(rig.cold.would_draw(prompt, call.tokens) for prompt, call in zip(prompts, calls, strict=True))


def test_followers_go_on_when_their_leader_is_cancelled(tiny_model):
    rig, text = Rig(tiny_model()), noise(1, 600)
    leader, follower = rig.send(prefill(text), "a"), rig.send(prefill(text), "b")
    rig.engine.step()
    rig.engine.cancel(leader.request)
    assert rig.wait(follower).done.cached == 256
    rig.assert_exact("b", text)


def test_a_fork_copies_one_page_and_only_when_it_writes(tiny_model):
    rig, text = Rig(tiny_model()), noise(1, 300)
    rig.call(prefill(text))
    used = rig.engine.stats().memory.used
    assert rig.call(Snapshot(name="x")).bytes == used == 10 * rig.sizes[Pool.FULL]
    for name in "ab":
        rig.call(Restore(name="x"), name)
    assert rig.engine.stats().memory.used == used
    rig.call(prefill([1], append=True), "a")
    assert rig.engine.stats().memory.used == used + rig.sizes[Pool.FULL]
    rig.assert_exact("a", [*text, 1])
    assert rig.assert_exact("b", text) == 0


@each_kind
def test_appending_token_by_token_leaves_no_litter(tiny_model, family):
    rig, text = Rig(tiny_model(family)), noise(1, 60)
    for token in text:
        rig.call(prefill([token], append=True))
    assert rig.engine.cache.pools.used[Pool.FULL] == 2 and rig.engine.cache.pools.used[Pool.RECURRENT] <= 4
    assert rig.tokens_run() == 60 and rig.assert_exact("s", text) == 0


def test_unowned_prefixes_go_first_then_idle_sessions_by_priority(tiny_model):
    rig, texts = Rig(tiny_model(), room=400), [noise(seed, 96) for seed in range(7)]
    rig.call(prefill(texts[0]), "normal")
    rig.call(prefill(texts[1]), "background", priority="background")
    rig.call(generate(texts[2], 0), None)
    rig.call(prefill(texts[3] + texts[4]), "a")
    assert rig.engine.stats().counters.evicted_sessions == 0 < rig.engine.stats().counters.evictions
    rig.call(prefill(texts[5] + texts[6][:32]), "b")
    assert rig.assert_exact("normal", texts[0]) == 0
    assert rig.assert_exact("background", texts[1]) == 96


def test_a_sessions_own_old_context_goes_before_other_sessions(tiny_model):
    rig = Rig(tiny_model(), room=400)
    rig.call(prefill(noise(1, 192)), "idle")
    for seed in (2, 3):
        rig.call(prefill(noise(seed, 192)))
    assert rig.assert_exact("idle", noise(1, 192)) == 0


@each_kind
def test_a_bulk_job_cannot_flush_an_editors_buffer(tiny_model, family):
    rig, buffer = Rig(tiny_model(family), room=900), noise(1, 200)
    rig.call(prefill(buffer), "editor", priority="interactive")
    calls = [rig.send(generate(noise(seed, 150), 20), str(seed)) for seed in range(2, 22)]
    rig.wait(*calls)
    assert all(call.done for call in calls) and rig.engine.stats().counters.evicted_sessions
    assert rig.assert_exact("editor", buffer) == 0


def test_a_bulk_job_cannot_flush_the_checkpoint_that_keystrokes_resume_from(tiny_model):
    rig, buffer, costs = Rig(tiny_model("qwen35"), room=2000), noise(1, 200), []
    for key in range(6):
        costs.append(rig.call(generate([*buffer, key], 2), "editor", priority="interactive"))
        rig.wait(*(rig.send(generate(noise(10 * key + line, 300), 2), None) for line in range(2, 10)))
    assert rig.engine.stats().counters.evictions and [done.computed + done.replayed for done in costs[2:]] == [1] * 4


def test_a_request_that_needs_the_protected_share_gets_it_rather_than_wait_for_ever(tiny_model):
    rig = Rig(tiny_model(), room=400)
    rig.call(prefill(noise(1, 150)), "editor", priority="interactive")
    rig.call(prefill(noise(2, 380)))
    assert rig.assert_exact("editor", noise(1, 150)) > 0


def test_urgent_work_takes_memory_from_running_work(tiny_model):
    rig, prompt = Rig(tiny_model(), room=400), noise(1, 300)
    bulk = rig.send(generate(prompt, 60, speculate=False), None)
    rig.until(lambda: bulk.tokens)
    rig.call(prefill(noise(2, 300)), priority="interactive")
    assert not bulk.endings
    assert rig.wait(bulk).done.replayed > 0 and rig.cold.would_draw(prompt, bulk.tokens)


class Clock:
    """Stands in for the `time` module."""

    now = 1000.0

    def monotonic(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(queues, "QUIET_SECONDS", 1.0)
    monkeypatch.setattr(queues, "time", Clock())
    return queues.time


def type_beside(rig, clock, long, keystrokes, pause):
    """The editor's buffer takes 300 tokens of a budget of 1,000, and the long prompt gets one tick in each pause."""
    buffer, calls = noise(1, 300), []
    for index in range(keystrokes):
        calls.append(rig.send(generate([*buffer, index % 256], 2), "editor", priority="interactive"))
        rig.wait(calls[-1])
        long = long if isinstance(long, Call) else rig.send(prefill(long))
        clock.now += pause
        rig.engine.step()
    assert all(call.done for call in calls)
    return long


@each_kind
@pytest.mark.parametrize("pause", [0.2, 3.0])
def test_typing_and_a_prompt_that_does_not_fit_beside_it_run_little_twice(tiny_model, family, clock, pause):
    rig, prompt = Rig(tiny_model(family), room=1000, chunk_tokens=128), noise(2, 950)
    long = type_beside(rig, clock, prompt, 100, pause)
    clock.now += 1000
    assert rig.wait(long).done and rig.tokens_run() < 2 * (300 + 950 + 2 * 100)
    rig.assert_exact("s", prompt)


def test_a_prompt_makes_way_for_typing_but_not_for_ever_and_holds_up_no_smaller_one(tiny_model, clock):
    rig = Rig(tiny_model(), room=1000)
    long = type_beside(rig, clock, noise(2, 950), 20, 0.5)
    rig.call(prefill(noise(3, 100)), "small")
    assert not long.endings and rig.tokens_run() < 500
    assert type_beside(rig, clock, long, int(2 * queues.MOST_YIELDED_SECONDS), 0.5).done


def test_decodes_that_outgrow_memory_take_turns(tiny_model):
    rig = Rig(tiny_model(), room=800)
    calls = [rig.send(generate([seed], 500), None) for seed in range(2)]
    rig.wait(*calls)
    assert rig.engine.stats().counters.preemptions == 1
    assert all(len(call.tokens) == 500 and rig.cold.would_draw([seed], call.tokens) for seed, call in enumerate(calls))


def test_snapshots_are_pinned_until_dropped_or_expired(tiny_model):
    rig, text = Rig(tiny_model(), room=400), noise(1, 300)
    rig.call(prefill(text))
    rig.call(Snapshot(name="x"))
    error = rig.refusal(prefill(noise(2, 200)))
    assert error.code == "out_of_memory" and "snapshots" in error.message
    assert rig.refusal(generate([1], 200), None).code == "out_of_memory"
    assert rig.assert_exact("s", text) == 0
    rig.call(Snapshot(name="y", ttl_s=0.05))
    rig.call(Drop(name="x"), None)
    time.sleep(0.06)
    rig.call(prefill(noise(2, 200)))
    assert rig.refusal(Restore(name="y")).code == "not_found" and rig.engine.stats().memory.pinned == 0


@pytest.mark.parametrize("family", ["llama", "qwen35"])
def test_a_flood_of_short_requests_leaves_a_bounded_amount_behind(tiny_model, family):
    rig, instruction, document = Rig(tiny_model(family)), noise(1, 100), noise(2, 700)
    rig.call(generate(document, 0), None)
    used = []
    for wave in range(3):
        rig.wait(*(rig.send(generate([*instruction, wave, line], 2), None) for line in range(MOST_SCRAPS + 10)))
        used.append(rig.engine.stats().memory.used)
    assert used[2] <= 1.02 * used[0]
    assert rig.call(generate(document, 0), None).computed == 0


@pytest.mark.parametrize("family", ["gpt-oss", "qwen35"])
def test_an_edit_near_the_end_replays_little(tiny_model, family):
    text = noise(1, 2100)
    for back in (1, 200, 1024):
        rig = Rig(tiny_model(family))
        rig.call(prefill(text[:1990]))
        tokens = text[:1990] + rig.call(decode(110)).tokens
        edited = [*tokens[:-back], tokens[-back] ^ 1]
        done = rig.call(prefill(edited))
        assert done.computed == 1 and done.replayed < 256
    rig.assert_exact("s", edited)


def test_window_layers_need_memory_only_for_their_window(tiny_model):
    rig, text = Rig(tiny_model("mistral"), room=100), noise(1, 1000)
    rig.call(prefill(text))
    assert rig.assert_exact("s", text) == 0
    rig.call(Rewind(position=500))
    assert rig.assert_exact("s", text[:500]) == 500


def test_recurrent_checkpoints_are_thinned_with_age(tiny_model):
    rig = Rig(tiny_model("qwen35"))
    for turn in range(40):
        rig.call(prefill(noise(turn, 100), append=True))
    assert rig.engine.cache.pools.used[Pool.RECURRENT] <= 13


def test_a_recurrent_model_learns_where_prompts_part(tiny_model):
    rig, instruction = Rig(tiny_model("qwen35")), noise(1, 100)
    assert [rig.call(generate([*instruction, line, 0], 0), None).cached for line in range(3)] == [0, 0, 100]


@each_kind
def test_a_file_restores_without_replay_and_mends_when_rewound(tiny_model, family, tmp_path):
    first, second, text = Rig(tiny_model(family)), Rig(tiny_model(family)), noise(1, 330)
    first.call(prefill(text))
    first.call(Snapshot(path=str(tmp_path / "a.snap")))
    second.call(Restore(path=str(tmp_path / "a.snap")))
    second.call(Snapshot(name="x"))
    assert second.assert_exact("s", text) == second.tokens_run() == 0
    second.call(Rewind(position=325))
    second.assert_exact("s", text[:325])
    second.call(prefill(text + noise(2, 60)))
    second.call(Restore(name="x"))
    assert second.call(prefill([1], append=True)).replayed == 0
    second.assert_exact("s", [*text, 1])


def test_a_file_from_other_arithmetic_is_rebuilt_from_its_tokens(tiny_model, tmp_path):
    first, text = Rig(tiny_model(), arithmetic="another"), noise(1, 70)
    first.call(prefill(text))
    first.call(Snapshot(path=str(tmp_path / "a.snap")))
    second = Rig(tiny_model())
    assert second.call(Restore(path=str(tmp_path / "a.snap"))).replayed == 70
    assert second.assert_exact("s", text) == 0


@each_kind
def test_the_disk_cache_serves_a_second_question_once_to_all_who_ask(tiny_model, family, tmp_path):
    first, document = Rig(tiny_model(family), cache_dir=tmp_path), noise(1, 700)
    first.send(generate(document + noise(2, 20), 3), None)
    first.drain()
    second = Rig(tiny_model(family), cache_dir=tmp_path)
    prompts = [[*document, index, *noise(3, 20)] for index in range(4)]
    calls = [second.send(prefill(prompt), str(index)) for index, prompt in enumerate(prompts)]
    second.wait(*calls)
    assert all(call.done.cached >= 700 - 64 for call in calls) and second.engine.stats().counters.disk_hits == 1
    second.assert_exact("3", prompts[3])
    second.drain()


@pytest.mark.parametrize("disk_cache", [True, False])
def test_a_prompt_can_be_kept_off_the_disk(tiny_model, tmp_path, disk_cache):
    first, prompts = Rig(tiny_model(), cache_dir=tmp_path), [noise(1, 200), noise(2, 200)]
    first.call(Prefill(tokens=prompts[0], disk_cache=disk_cache))
    first.call(Generate(tokens=prompts[1], max_tokens=1, disk_cache=disk_cache))
    first.drain()
    second = Rig(tiny_model(), cache_dir=tmp_path)
    for prompt in prompts:
        second.call(prefill(prompt))
    assert second.engine.stats().counters.disk_hits == 2 * disk_cache
    second.drain()


def test_a_file_needs_pages_of_its_own_though_a_running_context_begins_alike(tiny_model, tmp_path):
    first, text = Rig(tiny_model()), noise(1, 330)
    first.call(prefill(text))
    first.call(Snapshot(path=str(tmp_path / "a.snap")))
    rig = Rig(tiny_model(), room=500)
    paused = rig.send(generate(text[:290], 25, speculate=False), None)
    rig.until(lambda: paused.tokens)
    paused.slow = True
    rig.call(Restore(path=str(tmp_path / "a.snap")))
    assert rig.assert_exact("s", text) == 0 and rig.engine.stats().counters.preemptions == 1
