"""What a `generate` can say of its prompt, its tokens' bytes and its stop."""

import pytest
from wire import Daemon


@pytest.fixture(scope="module", params=["llama", "qwen35"])
def daemon(request, tiny_model):
    with Daemon(tiny_model(request.param), "--ctx", 700) as running:
        yield running


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_an_announcement_gives_the_counts_of_done_before_any_token(daemon, max_tokens):
    for tokens in ([5 + max_tokens] * 70, [5 + max_tokens] * 70 + [4, 3]):
        done = daemon.call("generate", tokens=tokens, max_tokens=max_tokens, announce=True)
        accepted, admitted, *rest = [event for event in daemon.events if event.get("id") == done["id"]]
        assert accepted == {"event": "progress", "id": done["id"], "done": 0, "total": len(tokens)}
        assert admitted == accepted | {"done": done["cached"], "cached": done["cached"]}
        assert "progress" not in {event["event"] for event in rest}
    assert done["cached"] == 70


def test_a_refused_input_is_not_announced(daemon):
    for fields in ({"tokens": [5] * 701}, {"text": "x", "regex": "("}):
        assert daemon.sent_for("progress", daemon.refusal("generate", announce=True, **fields)["id"]) == []


def test_a_prompts_scores_are_those_that_decoding_it_gave_and_change_no_token(daemon):
    sampled = {"temperature": 2, "seed": 1, "ignore_eos": True}
    decoded = daemon.call("generate", tokens=[9], max_tokens=600, logprobs=2, **sampled)
    expected = [(each["token"], each["logprob"], each["top"]) for each in daemon.sent_for("token", decoded["id"])]
    done = daemon.call("generate", tokens=[9, *decoded["tokens"][:590]], max_tokens=10, prompt_logprobs=2, **sampled)
    first, *scored = done["prompt_logprobs"]
    assert first == {"token": 9, "text": first["text"]}
    assert [(each["token"], each["logprob"], each["top"]) for each in scored] == expected[:590]
    assert (done["tokens"], done["cached"], done["computed"]) == (decoded["tokens"][590:], 0, 591)
    assert len(daemon.call("generate", tokens=[9], max_tokens=0, prompt_logprobs=1)["prompt_logprobs"]) == 1
    assert daemon.refusal("generate", tokens=[9] * 600, prompt_logprobs=1000)["code"] == "too_large"


def test_scoring_a_prompt_replays_what_the_session_held(daemon):
    held = list(range(10, 60))
    daemon.call("prefill", session="scored", tokens=held)
    done = daemon.call("generate", session="scored", tokens=[*held, 7, 8, 9], max_tokens=1, prompt_logprobs=0)
    assert (done["cached"], done["computed"], done["replayed"]) == (50, 3, 50)


def test_tokens_with_scores_have_their_own_bytes(daemon):
    done = daemon.call("generate", text="é☃", choices=["☃☃"], logprobs=300, prompt_logprobs=0)
    events = daemon.sent_for("token", done["id"])
    assert bytes(byte for event in events for byte in event["bytes"]) == "☃☃".encode()
    assert all(("bytes" in each) == ("\ufffd" in each["text"]) for each in events[0]["top"])
    assert any("bytes" in each for each in events[0]["top"])
    assert "".join(each["text"] for each in done["prompt_logprobs"]).endswith("é☃")


def test_done_names_the_stop_string(daemon):
    def stop(**fields):
        return daemon.call("generate", text="x", choices=["one\ntwo three"], **fields).get("stop")

    assert stop(stop=["three", "wo", "four"]) == "wo"
    assert stop(stop="four") is None and stop(stop="three", max_lines=1) is None
