"""What each command does to a real, tiny model."""

import numpy as np
import pytest
from tiny_models import CONTROL, VOCAB, write_tiny_model
from wire import Daemon

from tokend.daemon.protocol import limits

SAMPLED = {"max_tokens": 12, "temperature": 2, "ignore_eos": True}


@pytest.fixture(scope="module")
def daemon(tiny_model):
    with Daemon(tiny_model(), "--ctx", 200) as running:
        yield running


@pytest.fixture
def session(request):
    return request.node.name


def test_ready_describes_the_model(daemon):
    assert daemon.ready["model"] == {"name": "tiny-llama", "family": "llama", "vocab": VOCAB, "context": 200}
    assert (daemon.ready["protocol"], daemon.ready["device"], daemon.ready["pid"]) == (1, "cpu", daemon.process.pid)
    assert {"chat", "infill"} <= set(daemon.ready["features"]) and "disk_cache" not in daemon.ready["features"]


def test_a_drawn_seed_is_reported_and_repeats_the_answer(daemon):
    first, second = (daemon.call("generate", text="x", **SAMPLED) for _ in range(2))
    assert first["seed"] != second["seed"] and max(first["seed"], second["seed"]) < 2**53
    assert daemon.call("generate", text="x", seed=first["seed"], **SAMPLED)["tokens"] == first["tokens"]
    assert daemon.call("generate", text="x", seed=2**64 - 1, **SAMPLED)["seed"] == 2**64 - 1


def test_token_events_add_up_to_done(daemon):
    done = daemon.call("generate", text="x", seed=1, logprobs=2, **SAMPLED)
    events = daemon.sent_for("token", done["id"])
    assert [event["token"] for event in events] == done["tokens"]
    assert "".join(event["text"] for event in events) == done["text"]
    assert all(len(event["top"]) == 2 and event["logprob"] <= event["top"][0]["logprob"] for event in events)
    assert (done["position"], done["cached"] + done["computed"]) == (13, 1)
    assert set(done["ms"]) == {"queue", "prefill", "decode"} and "content" not in done


def test_only_a_named_or_appending_generate_leaves_a_session(daemon):
    daemon.call("generate", text="x", max_tokens=1)
    assert "generate" in daemon.refusal("decode")["message"]
    appended = daemon.call("generate", text="x", append=True, max_tokens=1, ignore_eos=True)
    assert daemon.call("logits", session="default")["state"] == appended["state"]
    daemon.call("drop")
    assert daemon.refusal("logits")["code"] == "bad_request"


def test_logits_top_and_full_agree(daemon, session):
    daemon.call("prefill", session=session, text="x")
    logits = daemon.logits(session=session).astype(float)
    top = daemon.call("logits", session=session, top=10**9)["top"]
    assert [entry["token"] for entry in top] == np.argsort(-logits, kind="stable").tolist()
    assert top[0]["logprob"] == pytest.approx(logits.max() - np.logaddexp.reduce(logits), abs=1e-4)
    assert daemon.call("logits", session=session)["top"] == top[:10]
    assert "top" not in daemon.call("logits", session=session, full=True)
    assert {entry["token"]: entry["text"] for entry in top}[ord("q")] == "q"


def test_a_score_is_the_same_for_text_and_tokens(daemon, session):
    state = daemon.call("prefill", session=session, text="x")["state"]
    done = daemon.call("score", session=session, continuations=["qz", [ord("q"), ord("z")]])
    text, tokens = done["scores"]
    assert text == tokens and text["logprob"] == pytest.approx(sum(text["logprobs"])) and done["state"] == state


@pytest.mark.parametrize(
    ("op", "fields", "named"),
    [
        ("prefill", {"tokens": [1, VOCAB]}, "`tokens`"),
        ("prefill", {"tokens": [10**30]}, "`tokens`"),
        ("tokenize", {"tokens": [VOCAB]}, "`tokens`"),
        ("detokenize", {"tokens": [VOCAB]}, "`tokens`"),
        ("decode", {"logit_bias": {str(VOCAB): 1}}, "`logit_bias`"),
        ("decode", {"prediction": [VOCAB]}, "`prediction`"),
        ("score", {"continuations": [[1], [VOCAB]]}, "`continuations[1]`"),
        ("score", {"continuations": ["a", ""]}, "`continuations[1]`"),
    ],
)
def test_what_the_model_cannot_take_is_refused(daemon, session, op, fields, named):
    state = daemon.call("prefill", session=session, text="x")["state"]
    error = daemon.refusal(op, session=session, **fields)
    assert error["code"] == "bad_request" and named in error["message"]
    assert daemon.call("logits", session=session)["state"] == state


def test_a_huge_text_is_refused_with_a_lower_bound(daemon):
    error = daemon.refusal("prefill", text="a b " * 2_000_000)
    assert (error["code"], error["available"]) == ("context_overflow", 200) and 200 < error["needed"] < 1_000_000


def test_tokenize_has_no_limit_and_detokenize_undoes_it(daemon):
    text = "naïve 🦉\u2028\r\n" * 10_000
    tokens = daemon.call("tokenize", text=text)["tokens"]
    assert len(tokens) > 100_000 and daemon.call("detokenize", tokens=tokens)["text"] == text


def test_a_long_tokenize_holds_up_nothing_and_can_be_cancelled(tiny_model):
    with Daemon(tiny_model()) as daemon:
        long = daemon.send("tokenize", text="a b " * (limits.MIB * 2))
        daemon.call("generate", text="x", max_tokens=2)
        assert daemon.call("cancel", target=long)["found"]
        assert daemon.wait(long)["finish"] == "cancelled" and "tokens" not in daemon.wait(long)


def test_tokenize_takes_its_turn_in_the_session(daemon, session):
    daemon.send("prefill", session=session, text="xy")
    assert daemon.call("tokenize", session=session, text="z", append=True)["tokens"] == list(b"xyz")
    assert daemon.refusal("tokenize", session=session, text="z", expect="other")["code"] == "stale_state"


def test_bos_comes_once_at_the_start_and_never_joins_tokens(tmp_path):
    bos = CONTROL["<|endoftext|>"]
    metadata = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": bos}
    with Daemon(write_tiny_model(tmp_path / "bos.gguf", "llama", metadata=metadata)) as daemon:

        def tokens(**given):
            return daemon.call("tokenize", **given)["tokens"]

        assert tokens(text="x") == tokens(text="x", append=True) == [bos, ord("x")]
        assert tokens(text="<|endoftext|>x", special=True) == [bos, ord("x")]
        assert tokens(tokens=[5]) == [5]
        for given in ({"messages": [{"role": "user", "content": "x"}]}, {"infill": {"prefix": "x"}}):
            assert tokens(**given)[0] == bos and tokens(**given).count(bos) == 1
        first, second = (daemon.call("prefill", text=text, append=True) for text in "xy")
        assert (first["position"], second["position"], second["cached"] + second["computed"]) == (2, 3, 1)
        assert second["state"] == daemon.call("prefill", tokens=[bos, *b"xy"])["state"]


def test_infill_says_when_the_suffix_went_unseen(daemon, smol):
    infill = {"prefix": "x", "suffix": "y"}
    done = daemon.call("tokenize", infill=infill)
    markers = [CONTROL[f"<|fim_{name}|>"] for name in ("prefix", "suffix", "middle")]
    assert done["tokens"] == [markers[0], ord("x"), markers[1], ord("y"), markers[2]] and "infill" not in done
    with Daemon(smol) as plain:
        done = plain.call("generate", infill=infill, max_tokens=0)
        assert (done["infill"], done["position"], done["finish"]) == ("prefix_only", 1, "length")
        assert "infill" not in plain.ready["features"]


def test_stops_by_line_count_and_indentation(daemon):
    def written(text, **stops):
        done = daemon.call("generate", text="x", choices=[text], **stops)
        return done["text"], done["finish"]

    assert written("a\nb\nc", max_lines=2) == ("a\nb", "stop")
    assert written("a\n  b\n\nc", min_indent=2) == ("a\n  b", "stop")


def test_a_deadline_counts_from_receipt(daemon, session):
    state = daemon.call("prefill", session=session, text="x")["state"]
    for op, fields in [("decode", {}), ("logits", {}), ("score", {"continuations": ["a"]}), ("prefill", {"text": "y"})]:
        done = daemon.call(op, session=session, deadline_ms=0, **fields)
        assert (done["finish"], done["state"]) == ("deadline", state)
