"""A held call is the same whenever its masks come, and whatever runs beside it."""

import random
from itertools import product

import pytest
from engine_rig import PATIENCE, Rig, generate, noise
from msgspec.structs import replace

from tokend.daemon.decoding.constraints.constraint import ConstraintWorkers
from tokend.daemon.protocol.commands import Decode, Generate

FAMILIES = ["gpt-oss", "qwen35"]  # with windows, and recurrent
PARAMETERS = {"properties": {"x": {"pattern": "^[a-z]{3}$"}}, "required": ["x"], "additionalProperties": False}
ASKED = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"name": "f", "parameters": PARAMETERS}]}


class Masks:
    """Decides for each mask whether it comes in time, whatever the machine's load."""

    def __init__(self, monkeypatch, rng):
        self.late = 0.0
        monkeypatch.setattr(
            ConstraintWorkers,
            "wait_briefly",
            lambda _, worker: None if rng.random() < self.late else worker.poll(PATIENCE),
        )


def outcome(call):
    assert call.error is None, call.error
    done = call.done
    events = [replace(event, id=None) for event in call.events]
    return events, call.context, done.text, done.finish, done.stop, done.content, done.tool_calls, done.state


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_is_the_same_wherever_it_ends_and_whenever_its_masks_come(tiny_model, family, monkeypatch):
    rng = random.Random(family)
    rig, masks = Rig(tiny_model(family)), Masks(monkeypatch, rng)
    options = {"tool_choice": "required", "temperature": 1.0, "seed": rng.randrange(1000)}
    one_call = options | {"parallel_tool_calls": False}
    whole = rig.call(Generate(**ASKED, **one_call, speculate=False))
    assert whole.finish == "eos" and len(whole.tool_calls) == 1
    length = len(whole.tokens)
    limits = [{"max_tokens": count} for count in range(length - 3, length + 2)]
    limits += [{"stop": [whole.text[-count:]]} for count in (1, 2, 3)]
    for limit, choice in product(limits, [one_call, one_call | {"ignore_eos": True}, options]):
        fields = {"max_tokens": length + 9} | choice | limit
        command, masks.late = Generate(**ASKED, **fields), 0.0
        plain = outcome(rig.wait(rig.send(command, speculate=False)))
        masks.late = rng.choice([0.0, 0.1, 0.5, 1.0])
        calls = [rig.send(command, "a", speculate=False), rig.send(command, "b", prediction=whole.tokens)]
        rig.wait(*calls, rig.send(generate(noise(1, 20), 20), "beside"))
        assert [outcome(call) for call in calls] == [plain] * 2, (fields, masks.late)
    rig.assert_exact("b", calls[1].context)

    masks.late = 0.5
    done = rig.call(Generate(**ASKED, **one_call, max_tokens=1))
    while done.finish == "length":
        done = rig.call(Decode(**one_call, max_tokens=rng.randint(1, 6), speculate=rng.random() < 0.5))
    assert (done.state, done.finish, done.tool_calls) == (whole.state, "eos", whole.tool_calls)

    for spare in range(-2, 1):
        small = Rig(tiny_model(family), ctx=whole.position + spare)
        command, masks.late = Generate(**ASKED, **one_call), 0.0
        plain = outcome(small.wait(small.send(command, speculate=False)))
        masks.late = 0.5
        assert outcome(small.wait(small.send(command, prediction=whole.tokens))) == plain


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_that_is_cancelled_while_a_mask_is_late_goes_on_as_it_would_have(tiny_model, family, monkeypatch):
    rng = random.Random(family)
    rig, masks = Rig(tiny_model(family)), Masks(monkeypatch, rng)
    options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 1.0, "seed": 1}
    whole = rig.call(Generate(**ASKED, **options))
    masks.late = 0.5
    for _ in range(6):
        call = rig.send(Generate(**ASKED, **options, speculate=rng.random() < 0.5))
        count = rng.randint(1, len(whole.tokens) - 1)
        rig.until(lambda call=call, count=count: len(call.tokens) >= count)
        rig.engine.cancel(call.request)
        done = rig.wait(call).done
        assert call.tokens == done.tokens == whole.tokens[: len(call.tokens)]
        rig.assert_exact("s", call.context)
        done = rig.call(Decode(**options)) if done.finish == "cancelled" else done
        assert (done.state, done.tool_calls) == (whole.state, whole.tool_calls)
