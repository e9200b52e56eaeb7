"""Prediction heads in a real engine: every guess is compared with transformers, and every answer with a cold run."""

import functools
from array import array
from typing import NamedTuple

import numpy as np
import pytest
from engine_rig import Rig, decode, generate, noise, prefill
from forward import relative_errors
from msgspec.structs import replace
from tiny_heads import WITH_NEXTN, AssistantOracle, NextnOracle, write_assistant, write_with_head
from tiny_models import VOCAB

from tokend.daemon.decoding.speculation import drafter, head_guesses, head_state
from tokend.daemon.decoding.speculation.head_guesses import HeadSource
from tokend.daemon.decoding.speculation.head_state import Slot
from tokend.daemon.protocol.commands import Generate, Restore, Rewind, Snapshot
from tokend.models.heads import nextn

TOLERANCE = 0.01
DEPTH = 3
HOT = {"temperature": 5.0}  # at which the shared noise makes many of a random head's guesses right, and many not


class Guessed(NamedTuple):
    context: list[int]
    draft: list[int]
    origin: int  # the position of the first row in the head's own cache
    logits: np.ndarray
    lanes: int  # in its step


@pytest.fixture
def guessed(monkeypatch):
    """All the head's logits. Each draft is as long as it may be, whatever the steps' times."""
    found, step = [], HeadSource._step

    def noting_step(source, asks):
        lanes = [ask.proposer.lane(ask.draft) for ask in asks]
        logits = step(source, asks)
        for row, (ask, lane) in enumerate(zip(asks, lanes, strict=True)):
            if lane.logits:
                context, draft = ask.proposer._processor.context.tolist(), list(ask.draft)
                origin = len(context) + len(draft) - lane.start - len(lane.tokens)
                found.append(Guessed(context, draft, origin, logits.read(row), len(asks)))
        return logits

    monkeypatch.setattr(HeadSource, "_step", noting_step)
    monkeypatch.setattr(HeadSource, "price", lambda *_: 1e-9)
    monkeypatch.setattr(drafter.DraftGain, "pays", lambda *_: True)
    monkeypatch.setattr(head_guesses, "MAX_GUESSES", DEPTH)
    return found


@pytest.fixture(scope="session")
def with_head(tmp_path_factory):
    @functools.cache
    def make(variant):
        folder = tmp_path_factory.mktemp("head")
        return write_with_head(folder / "model.gguf", variant), NextnOracle(folder, variant)

    return make


def assert_right(guessed, oracle, origins, every=1, **options):
    """Empties the list."""
    assert {each.origin for each in guessed} == set(origins)
    for each in guessed[::-every]:
        expected = oracle.logits(each.context, each.draft, each.origin, **options)
        assert relative_errors(each.logits, expected) < TOLERANCE, (len(each.context), each.draft)
    guessed.clear()


def hot(command, **fields):
    return replace(command, **HOT, **fields)


def assert_plain(path, command, done):
    assert done.tokens == Rig(path).call(replace(command, speculate=False)).tokens


@pytest.mark.parametrize("variant", WITH_NEXTN)
def test_a_head_matches_transformers_after_right_and_wrong_drafts(with_head, guessed, variant):
    path, oracle = with_head(variant)
    rig, command = Rig(path, drafts=["head"], chunk_tokens=16), hot(generate(noise(0, 40), 16))
    done = rig.call(command)
    assert 0 < done.accepted < done.drafted and max(len(each.draft) for each in guessed) == DEPTH - 1
    last = guessed[-1]
    assert relative_errors(last.logits, oracle.logits(last.context, last.draft, origin=8)) > 2 * TOLERANCE
    assert_right(guessed, oracle, [1], every=2)
    assert_plain(path, command, done)
    rig.assert_exact("s", command.tokens + done.tokens)


@pytest.mark.parametrize("variant", ["qwen35", "deepseek2"])
def test_the_head_keeps_what_it_can_of_a_session(with_head, guessed, variant, tmp_path):
    path, oracle = with_head(variant)
    rig, prompt, file = Rig(path, drafts=["head"]), noise(1, 30), str(tmp_path / "s.snap")
    rig.call(prefill(prompt))
    rig.call(hot(decode(6)))
    assert_right(guessed, oracle, [30])  # a prefill keeps only its last hidden row
    rig.call(hot(decode(6)))
    rig.call(hot(generate(noise(2, 9), 6), append=True))
    assert_right(guessed, oracle, [30], every=2)

    rig.call(Snapshot(name="fork"))
    rig.call(Snapshot(path=file))
    rig.call(Restore(name="fork"), "other")
    rig.wait(*(rig.send(hot(decode(6, seed=seed)), name) for seed, name in enumerate(["s", "other"])))
    assert_right(guessed, oracle, [30, 57], every=3)

    rig.call(Rewind(position=40))
    rig.call(hot(decode(6, seed=9)))
    assert_right(guessed, oracle, [30], every=2)
    rig.assert_exact("s", rig.tokens_of("s"))

    restored = Rig(path, drafts=["head"])
    restored.call(Restore(path=file))
    restored.call(hot(decode(6)))
    assert_right(guessed, oracle, [57], every=2)


def test_a_prompt_that_parts_from_a_cached_one_keeps_no_row_of_its_ending(with_head, guessed):
    path, oracle = with_head("deepseek2")
    rig, shared = Rig(path, drafts=["head"]), noise(3, 40)
    for prompt, origin in (shared, 1), (shared + noise(4, 5), 1), (shared, 1), (shared[:20] + noise(5, 9), 21):
        rig.call(hot(generate(prompt, 6)), None)
        assert_right(guessed, oracle, [origin], every=2)


def test_the_head_reads_the_end_of_a_long_prompt_through_a_window(with_head, guessed, monkeypatch):
    monkeypatch.setattr(nextn, "WINDOW", 24)
    for module in head_guesses, head_state:
        monkeypatch.setattr(module, "LOOK_BACK", 16)
    path, oracle = with_head("qwen35")
    rig = Rig(path, drafts=["head"])
    rig.call(hot(generate(noise(6, 50), 130)))  # which goes round the slot's 96 places
    assert max(len(lanes[0].outputs) for lanes in rig.backend.batches) == 16
    assert_right(guessed, oracle, [35], every=23, window=24)
    rig.call(Rewind(position=60))  # the ring has lost those rows, so it begins at the prompt's checkpoint
    rig.call(hot(decode(5)))
    assert_right(guessed, oracle, [50], every=2, window=24)


@pytest.mark.parametrize("variant", ["qwen35", "deepseek2"])
def test_the_head_keeps_its_rows_through_a_preemption(with_head, guessed, variant):
    path, oracle = with_head(variant)
    rig, command = Rig(path, drafts=["head"], room=128), hot(generate(noise(11, 40), 40))
    slow = rig.send(command, None, priority="background")
    rig.until(lambda: len(slow.tokens) > 10)
    rig.wait(rig.send(hot(generate(noise(12, 100), 6)), None), slow)
    assert rig.engine.stats().counters.preemptions
    assert_right(guessed, oracle, [1, 53], every=7)
    assert_plain(path, command, slow.done)


@pytest.mark.parametrize("fields", [{"regex": "([a-z]{3}, or else )+"}, {"heal": True}, {"repeat_penalty": 1.5}])
def test_the_head_goes_on_from_forced_copied_and_healed_tokens(with_head, guessed, fields):
    path, oracle = with_head("qwen35")
    command = Generate(text="one, or else two, or else th", max_tokens=24, seed=1, **HOT, **fields)
    done = Rig(path, drafts=["context", "head"]).call(command)
    assert done.healed or "heal" not in fields
    assert_right(guessed, oracle, [1], every=3)
    assert_plain(path, command, done)


def test_decodes_share_the_heads_steps_and_take_turns_at_its_slots(with_head, guessed, monkeypatch):
    monkeypatch.setattr(head_state, "SLOTS", 2)
    path, oracle = with_head("qwen35")
    rig = Rig(path, drafts=["head"])
    calls = [rig.send(hot(generate(noise(seed, 9), count)), None) for seed, count in enumerate([8, 8, 30])]
    rig.wait(*calls)
    origins = {each.origin for each in guessed}
    assert all(call.done.drafted for call in calls) and len(origins) == 2 and max(origins) > 9
    assert max(each.lanes for each in guessed) == 2
    assert_right(guessed, oracle, origins, every=5)


def test_the_head_begins_after_an_images_rows():
    slot, context = Slot(range(4), 24, VOCAB), array("i", [1, 2, -5, VOCAB + 9, 3, 4, 5])
    slot.adopt(context, 0)
    slot.take(0, np.arange(6, dtype=np.float32)[:, None])
    assert list(slot.backlog()) == [3, 4, 5] and np.ravel(slot.waiting).tolist() == [3, 4, 5]
    assert slot.lane(4, slot.backlog(), np.stack(slot.waiting), True).start == 0


@pytest.mark.parametrize("price, least, most", [(0.01, 100, 10**6), (50.0, 16, 26)], ids=["cheap", "dear"])
def test_by_default_a_head_drafts_where_it_pays(with_head, monkeypatch, price, least, most):
    monkeypatch.setattr(HeadSource, "price", lambda *_: price)
    monkeypatch.setattr(head_guesses.StepCosts, "observe", lambda *_: None)
    rig = Rig(with_head("qwen35")[0])
    rig.call(replace(generate(noise(7, 9), 200), temperature=100.0))
    [source] = [source for source in rig.service._runtime.decoders.sources if source.name == "head"]
    assert least <= source._steps <= most


@pytest.mark.parametrize("variant", ["gemma4", "gemma4-moe"])
def test_gemmas_assistant_matches_transformers(tiny_model, guessed, variant, tmp_path):
    path, file = tiny_model(variant), str(tmp_path / "s.snap")
    options = {"drafts": ["head"], "draft_model": str(write_assistant(tmp_path / "a.gguf", variant))}
    rig, command = Rig(path, **options), hot(generate(noise(8, 12), 44))
    calls = rig.send(command), rig.send(hot(generate(noise(9, 60), 8)), "other")
    done = rig.wait(*calls).done
    assert 0 < done.accepted < done.drafted and max(each.lanes for each in guessed) == 2
    assert_plain(path, command, done)
    rig.assert_exact("s", command.tokens + done.tokens)

    # The next token's window starts with a page, and a snapshot holds no key before it.
    rig.call(prefill(noise(10, 51)))
    rig.call(Snapshot(path=file))
    del guessed[::2]
    restored, oracle = Rig(path, **options), AssistantOracle(path, variant)
    restored.call(Restore(path=file))
    restored.call(hot(decode(5)))
    assert any(len(each.context) == 52 for each in guessed)
    errors = [relative_errors(each.logits, oracle.logits(each.context, each.draft)) for each in guessed]
    assert np.median(errors) < TOLERANCE / 2 and max(errors) < 4 * TOLERANCE  # Gemma's attention is sharp
