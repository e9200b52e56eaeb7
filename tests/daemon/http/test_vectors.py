"""The encoders' routes, against the daemon's own answers."""

import numpy as np
import openai
import pytest
from http_server import HttpServer

from tokend.models.default import DEFAULT_EMBEDDER

TEXTS = ["The ferry leaves at dawn.", "Boil an egg for six minutes.", "Hens lay in spring."]


@pytest.fixture(scope="module")
def embedder(hub_model):
    with HttpServer("--model", hub_model(DEFAULT_EMBEDDER)) as running:
        yield running


def test_embeddings_have_the_protocols_bits_in_every_form(embedder):
    create = embedder.openai().embeddings.create
    answer = create(model="any", input=TEXTS)  # which asks for base64
    with embedder.daemon() as daemon:
        done = daemon.call("embed", inputs=TEXTS)
        ids = [101, 7592, 102]
        [of_ids] = daemon.call("embed", inputs=[ids])["embeddings"]
    assert [(one.index, one.embedding) for one in answer.data] == list(enumerate(done["embeddings"]))
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == sum(done["token_counts"])
    assert create(model="any", input=TEXTS[1], encoding_format="float").data[0].embedding == done["embeddings"][1]
    assert [create(model="any", input=given).data[0].embedding for given in (ids, [ids])] == [of_ids] * 2
    short = np.array(done["embeddings"][0][:32])
    assert np.allclose(
        create(model="any", input=TEXTS[0], dimensions=32).data[0].embedding, short / np.linalg.norm(short)
    )


def test_a_long_input_is_refused_by_its_index_or_cut_on_request(embedder):
    inputs = ["short", "word " * 600]
    with pytest.raises(openai.BadRequestError, match=r"input\[1\]") as raised:
        embedder.openai().embeddings.create(model="any", input=inputs)
    assert raised.value.code == "context_length_exceeded"
    status, answer = embedder.fetch("/embeddings", {"input": inputs, "truncate": True})
    assert status == 200 and len(answer["data"]) == 2 and "index 1" in answer["warnings"][0]


@pytest.mark.parametrize(
    "path, body, cause",
    [
        ("/v1/embeddings", {}, "`input` is missing"),
        ("/v1/embeddings", {"input": ["a", 5]}, "`input[1]`"),
        ("/v1/embeddings", {"input": [10**6]}, "`input[0]"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "only 384"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "`encoding_format`"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "embed"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}, "embed"),
        ("/v1/completions", {"prompt": "Hi"}, "embed"),
    ],
)
def test_a_fault_is_named(embedder, path, body, cause):
    status, answer = embedder.fetch(path, body)
    assert status == 400 and cause in answer["error"]["message"]


def test_a_language_model_gives_no_vectors(server):
    status, answer = server.fetch("/v1/embeddings", {"input": "x"})
    assert (status, answer["error"]["code"]) == (400, "unsupported")


def test_embeddings_that_name_no_model_want_the_default_embedder():
    with HttpServer() as server:
        status, answer = server.fetch("/v1/embeddings", {"input": "x"})
    assert status == 404 and answer["error"]["message"].startswith(DEFAULT_EMBEDDER)


def test_a_rerank_puts_the_best_first(hub_model):
    query = "How long should I cook an egg?"
    with HttpServer("--model", hub_model("cross-encoder/ms-marco-MiniLM-L6-v2")) as server:
        everything = server.fetch("/v1/rerank", {"query": query, "documents": TEXTS})[1]["results"]
        body = {"query": query, "documents": [{"text": text} for text in TEXTS], "top_n": 1, "return_documents": True}
        best = server.fetch("/v2/rerank", body)[1]["results"]
        with server.daemon() as daemon:
            scores = daemon.call("rerank", query=query, documents=TEXTS)["relevance"]
    assert everything == [{"index": int(at), "relevance_score": scores[at]} for at in np.argsort(scores)[::-1]]
    assert best == [{"index": 1, "relevance_score": scores[1], "document": {"text": TEXTS[1]}}]
