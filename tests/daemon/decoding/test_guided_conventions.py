"""Every convention, steered while a model that is fond of its markers writes at random."""

import json
import random

import numpy as np
import pytest
from decoding_driver import Run, babbling
from speakers import MARKER_KINDS, PROMPT, SPEAKERS, Speakers, tool

from tokend.daemon.decoding.decoder import Decoders
from tokend.daemon.decoding.replies import ReplySetting
from tokend.models.text.template_features import shows_thoughts

TOOLS = [tool("tide", properties={"port": {"enum": ["Brest", "Cork"]}}, required=["port"], additionalProperties=False)]
LENGTH = 160


@pytest.fixture(scope="module")
def speakers(tmp_path_factory):
    return Speakers(tmp_path_factory)


@pytest.mark.parametrize("speaker", SPEAKERS)
def test_a_reply_is_bound_and_is_the_same_however_it_is_decoded(speakers, speaker):
    rng = random.Random(speaker)
    convention = speakers.get(speaker, rng.choice(MARKER_KINDS[:2]))
    assert shows_thoughts(convention.template) == convention.thinks
    tokenizer = convention.tokenizer
    decoders, prompt = Decoders(tokenizer), tokenizer.encode(PROMPT, special=True)
    fondness = np.zeros(tokenizer.size, np.float32)
    fondness[[tokenizer.vocabulary.ids[marker] for marker in SPEAKERS[speaker][1]]] = 5
    babble = babbling(tokenizer.size, spread=1.0)

    def decode(cuts, **options):
        context, setting = prompt, ReplySetting(convention, TOOLS, len(prompt), 0, resumable=True)
        for count in cuts:
            run = Run(
                decoders, lambda seen: babble(seen) + fondness, context, setting=setting, max_tokens=count, **options
            )
            done, context = run.finish(), run.context
            if done.finish != "length":
                break
        return context, done.content, done.reasoning, done.tool_calls

    one_call = {"tool_choice": "required", "parallel_tool_calls": False}
    digits = {"regex": "[0-9]{9}", "constraint_from": len(prompt)}
    budget = {"reasoning_budget": 4}
    for fields in one_call, one_call | budget, digits, digits | budget, budget, {"tool_choice": "none"}:
        options = fields | {"temperature": 1.0, "seed": rng.randrange(1000)}
        context, content, _, calls = plain = decode([LENGTH], speculate=False, **options)
        cuts = [1, 1, 1, 2, 3, *[8] * 4, 30, LENGTH - 70]
        assert decode(cuts, prediction=context[len(prompt) :], **options) == plain, fields
        if "regex" in fields:
            assert content.isdigit() and len(content) == 9, fields
        elif "parallel_tool_calls" in fields:
            [call] = calls
            assert json.loads(call["function"]["arguments"]) in ({"port": "Brest"}, {"port": "Cork"})
        elif "tool_choice" in fields:
            assert not calls and not set(convention.call_tokens) & set(context)
