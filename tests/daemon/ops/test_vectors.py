"""`embed` and `rerank` through real daemons and both clients, on the trained MiniLM and its cross-encoder."""

import asyncio
import random
import time
from pathlib import Path

import numpy as np
import pytest
from encoder_folders import expected_scores, expected_vectors
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer
from vocabularies import hard_texts
from wire import Daemon

from tokend.daemon import AsyncClient, Client, commands, errors
from tokend.models.default import DEFAULT_EMBEDDER

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How long should I boil an egg?"
TEXTS = ["Six minutes, for a soft yolk.", "Hens lay in spring.", "Où est la gare ? 한국어 中文", "", "a [SEP] b"]
LONG = "The ferry leaves at dawn, and the crossing takes an hour. " * 60


def original(repository):
    return Path(snapshot_download(repository, allow_patterns=["*.json", "model.safetensors"]))


@pytest.fixture(scope="module")
def embedder(hub_model):
    with Daemon(hub_model(DEFAULT_EMBEDDER)) as daemon:
        yield daemon


def test_vectors_are_those_of_transformers(embedder):
    done = embedder.call("embed", inputs=[*TEXTS, LONG], truncate=True)
    expected = expected_vectors(original(DEFAULT_EMBEDDER), [*TEXTS, LONG], longest=256)
    assert (expected * done["embeddings"]).sum(axis=1).min() > 0.998
    assert done["truncated"] == [5] and done["token_counts"][3::2] == [2, 256]
    assert (embedder.ready["model"]["width"], embedder.ready["features"]) == (384, ["batching", "embed"])


def test_wordpiece_is_that_of_transformers(embedder):
    tokenizer = AutoTokenizer.from_pretrained(original(DEFAULT_EMBEDDER))
    texts = [*hard_texts(200), "각 한국어", "İstanbul ΟΔΟΣ ß ﬁne", "a\xadb ▁x ##ing", "x" * 100, "x" * 101, "é " * 3000]
    for text in texts:
        assert embedder.call("tokenize", text=text)["tokens"] == tokenizer(text).input_ids, text


def test_a_vector_has_the_same_bits_in_any_batch_on_any_threads_and_from_ids(embedder, hub_model):
    rng = random.Random(0)
    texts = [LONG[rng.randrange(50) :][: rng.randrange(300)] for _ in range(30)]
    together = embedder.call("embed", inputs=texts)["embeddings"]
    ids = [embedder.call("tokenize", text=text)["tokens"] for text in texts]
    with Daemon(hub_model(DEFAULT_EMBEDDER), "--threads", 3) as other:
        sent = [other.send("embed", inputs=[one]) for one in ids]
        assert [other.wait(id)["embeddings"][0] for id in sent] == together


@pytest.mark.parametrize(
    "op, fields, code, cause",
    [
        ("embed", {"inputs": ["a", LONG]}, "context_overflow", "`inputs[1]` needs 782 tokens"),
        ("embed", {"inputs": [[101] * 257]}, "context_overflow", "`inputs[0]` needs 257 tokens"),
        ("embed", {"inputs": ["a", []]}, "bad_request", "`inputs[1]` has no tokens"),
        ("embed", {"inputs": [[30522]]}, "bad_request", "inputs[0]"),
        ("embed", {"inputs": "a"}, "bad_request", "inputs"),
        ("embed", {"inputs": ["a"] * 11_000}, "too_large", "10,922 vectors"),
        ("rerank", {"query": "a", "documents": ["b"]}, "unsupported", "`embed`"),
        ("generate", {"text": "a"}, "unsupported", "`embed`"),
        ("snapshot", {"path": "a"}, "unsupported", "`embed`"),
    ],
)
def test_a_fault_is_named_and_spoils_nothing(embedder, op, fields, code, cause):
    error = embedder.refusal(op, **fields)
    assert error["code"] == code and cause in error["message"]
    assert embedder.call("embed", inputs=[])["embeddings"] == []


def test_a_short_command_overtakes_a_long_one_which_can_be_cancelled(embedder):
    alone = embedder.call("embed", inputs=TEXTS)["embeddings"]
    long = embedder.send("embed", inputs=[[2000] * 200] * 2000)
    time.sleep(0.3)
    assert embedder.call("embed", inputs=TEXTS)["embeddings"] == alone
    assert embedder.call("cancel", target=long)["found"]
    assert embedder.wait(long)["finish"] == "cancelled" and "embeddings" not in embedder.wait(long)


def test_the_blocking_client_embeds(embedder, hub_model):
    with Client.spawn(hub_model(DEFAULT_EMBEDDER), ["--threads", "1"]) as client:
        assert (
            client.call(commands.Embed(inputs=TEXTS)).embeddings == embedder.call("embed", inputs=TEXTS)["embeddings"]
        )
        with pytest.raises(errors.ContextOverflow) as raised:
            client.call(commands.Embed(inputs=[LONG]))
    assert raised.value.details == {"needed": 782, "available": 256}


def test_the_async_client_reranks_as_transformers_does(hub_model):
    async def ask():
        async with await AsyncClient.spawn(hub_model(RERANKER), ["--threads", "1"]) as client:
            with pytest.raises(errors.ContextOverflow, match=r"documents\[5\]"):
                await client.call(commands.Rerank(query=QUERY, documents=documents))
            with pytest.raises(errors.Unsupported, match="`rerank`"):
                await client.call(commands.Embed(inputs=TEXTS))
            asked = [commands.Rerank(query=QUERY, documents=some, truncate=True) for some in (documents, TEXTS[1:2])]
            return await asyncio.gather(*map(client.call, asked))

    documents = [*TEXTS[:3], "An egg.", TEXTS[4], LONG]
    every, one = asyncio.run(ask())
    assert np.allclose(every.relevance, expected_scores(original(RERANKER), QUERY, documents, 512), atol=0.25)
    assert every.truncated == [5] and one.relevance == every.relevance[1:2]
