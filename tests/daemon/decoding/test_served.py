"""Decoding through a real daemon's pipes."""

import json

import jsonschema
import pytest
from decoding_driver import noise
from wire import Daemon, pipe

SAMPLED = {"temperature": 1.0, "seed": 9, "repeat_penalty": 1.2, "max_tokens": 70, "ignore_eos": True}
SCHEMA = {
    "type": "object",
    "additionalProperties": False,
    "required": ["capital_city", "is_coastal"],
    "properties": {"capital_city": {"type": "string", "maxLength": 12}, "is_coastal": {"type": "boolean"}},
}


@pytest.fixture(scope="module")
def daemon(smol):
    with Daemon(smol) as running:
        yield running


def flawed(tokens, every):
    return [token ^ (index % every == every - 1) for index, token in enumerate(tokens)]


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen35"])
def test_a_batch_with_rejected_drafts_ends_in_the_plain_state(tiny_model, family):
    requests = [
        {"session": "free", "tokens": noise(40), **SAMPLED},
        {"session": "bound", "tokens": noise(7, seed=1), "regex": "([a-z]{3}, or else )+", **SAMPLED},
        {"session": "stopped", "tokens": noise(31, seed=2), "regex": "[a-z]{30}X[a-z]{30}", "stop": "X", **SAMPLED},
    ]
    with Daemon(tiny_model(family)) as plain, Daemon(tiny_model(family)) as drafting:
        expected = [plain.call("generate", speculate=False, **request) for request in requests]
        predictions = [flawed(done["tokens"], every=13) for done in expected]
        ids = [drafting.send("generate", prediction=p, **r) for r, p in zip(requests, predictions, strict=True)]
        dones = [drafting.wait(id) for id in ids]
        assert sum(done["drafted"] for done in dones) > sum(done["accepted"] for done in dones) > 0
        for request, done, wanted in zip(requests, dones, expected, strict=True):
            assert all(done[field] == wanted[field] for field in ("tokens", "text", "finish", "state"))
            assert drafting.bits(session=request["session"]) == plain.bits(session=request["session"])


def test_a_repeat_is_mostly_drafted_and_streams_the_same_events(daemon):
    verse = "The ferry leaves at dawn, with forty sheep, a piano and the post, and is back before the tide turns.\n"
    request = {"text": verse * 3 + "The ferry", "max_tokens": 20, "logprobs": 1}
    plain, drafted = (daemon.call("generate", speculate=speculate, **request) for speculate in (False, True))
    assert plain["drafted"] == 0 and drafted["accepted"] >= 10
    events = [[event | {"id": 0} for event in daemon.sent_for("token", done["id"])] for done in (plain, drafted)]
    assert events[0] == events[1]


def test_a_schema_cut_short_carries_on_in_another_process(daemon, smol, tmp_path):
    sampling = {"json_schema": SCHEMA, "temperature": 1.0, "seed": 1}
    whole = daemon.call("generate", text="Norway, as JSON:\n", **sampling)
    jsonschema.validate(json.loads(whole["text"]), SCHEMA)
    first = daemon.call("generate", session="json", text="Norway, as JSON:\n", max_tokens=7, **sampling)
    daemon.call("snapshot", session="json", path=str(tmp_path / "cut"))
    with Daemon(smol) as fresh:
        fresh.call("restore", path=str(tmp_path / "cut"))
        rest = fresh.call("decode", constraint_from=first["position"] - 7, **sampling)
    assert (first["finish"], rest["finish"], whole["finish"]) == ("length", "eos", "eos")
    assert (first["text"] + rest["text"], rest["state"]) == (whole["text"], whole["state"])


def test_a_refused_constraint_leaves_the_session_as_it_was(daemon):
    state = daemon.call("prefill", session="kept", text="Hello")["state"]
    error = daemon.refusal("generate", session="kept", text="Other", json_schema={"$ref": "#/$defs/absent"})
    assert error["code"] == "bad_request" and not daemon.sent_for("token", error["id"])
    assert daemon.call("logits", session="kept")["state"] == state


def test_healing_replaces_the_last_token(daemon):
    typed = daemon.call("prefill", session="heal", text="import numpy as np\nfor i in rang")
    done = daemon.call("decode", session="heal", heal=True, max_tokens=2)
    assert (done["text"], done["healed"], done["position"]) == ("e(", 1, typed["position"] + 1)
    assert done["state"] == daemon.call("prefill", session="whole", text="import numpy as np\nfor i in range(")["state"]


def test_a_cut_character_survives_a_restore(tiny_model):
    def forcing(byte):
        return {"max_tokens": 1, "logit_bias": {str(byte): 1000}}

    with Daemon(tiny_model()) as daemon:
        assert daemon.call("generate", session="a", text="caf", **forcing(0xC3))["text"] == ""
        daemon.call("snapshot", session="a", name="cut")
        daemon.call("restore", session="b", name="cut")
        assert daemon.call("decode", session="b", **forcing(0xA9))["text"] == "é"
        assert daemon.call("decode", session="a", **forcing(ord("e")))["text"] == "\ufffde"


def test_a_draft_model_changes_no_token(tiny_model):
    request = {"tokens": noise(20), **SAMPLED}
    with Daemon(tiny_model(), "--draft-model", tiny_model(kind="Q8_0")) as daemon:
        plain, drafted = (daemon.call("generate", speculate=speculate, **request) for speculate in (False, True))
    assert drafted["tokens"] == plain["tokens"] and plain["drafted"] == 0 < drafted["accepted"]


def test_a_draft_model_with_another_vocabulary_stops_the_start(tiny_model):
    run, [error] = pipe(tiny_model(), [], "--draft-model", tiny_model(vocab=320))
    assert (run.returncode, error["code"]) == (2, "model_mismatch") and "320 tokens" in error["message"]


@pytest.mark.parametrize(
    "names, code, cause",
    [
        ("context,head", "unsupported", "no prediction head"),
        ("model", "unsupported", "no --draft-model"),
        ("contexts", "bad_request", "context,memory,head,model"),
        ("", "bad_request", "context,memory,head,model"),
    ],
)
def test_a_source_of_drafts_that_is_not_at_hand_stops_the_start(tiny_model, names, code, cause):
    run, [error] = pipe(tiny_model(), [], "--drafts", names)
    assert run.returncode and error["code"] == code and "--drafts" in error["message"] and cause in error["message"]


def test_a_draft_model_that_is_left_out_is_not_loaded(tiny_model):
    with Daemon(tiny_model(), "--draft-model", tiny_model(vocab=320), "--drafts", "context") as daemon:
        assert "draft_model" not in daemon.ready["features"]
