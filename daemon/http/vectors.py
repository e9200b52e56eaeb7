"""The encoders' routes: OpenAI's embeddings, and the reranking that llama.cpp, vLLM, Jina and Cohere share."""

import base64
import math
import struct
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from tokend.daemon.async_client import AsyncClient
from tokend.daemon.http.answers import Answer, WholeAnswer
from tokend.daemon.http.bodies import Body, convert
from tokend.daemon.http.errors import Refusal
from tokend.daemon.protocol.commands import Embed, JsonObject, Rerank
from tokend.daemon.protocol.events import Done
from tokend.kernels.errors import ContextOverflow

Positive = Annotated[int, Meta(ge=1)]


class EmbeddingsBody(Body, kw_only=True):
    IGNORED: ClassVar[frozenset[str]] = frozenset({"user"})

    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
    truncate: bool = False


class Document(Struct):
    text: str


class RerankBody(Body, kw_only=True):
    IGNORED: ClassVar[frozenset[str]] = frozenset({"user"})

    query: str
    documents: list[str | Document]
    top_n: Positive | None = None
    return_documents: bool = False
    truncate: bool = False


async def embed(body: EmbeddingsBody, model: str, client: AsyncClient) -> Answer:
    body.names["inputs"] = "input"
    if (width := client.ready.model.width) and (body.dimensions or 0) > width:
        raise Refusal(f"`dimensions` is {body.dimensions}, but this model's vectors have only {width}")
    is_one = isinstance(body.input, str) or (body.input and isinstance(body.input[0], int))
    inputs = convert([body.input] if is_one else body.input, list[str | list[int]], "input")
    done = await _call(Embed(inputs=inputs, truncate=body.truncate), body, client)
    data = [
        {"object": "embedding", "index": index, "embedding": _written(vector, body)}
        for index, vector in enumerate(done.embeddings or ())
    ]
    return WholeAnswer(body, {"object": "list", "model": model, "data": data, "usage": _usage(done)})


async def rerank(body: RerankBody, model: str, client: AsyncClient) -> Answer:
    texts = [one if isinstance(one, str) else one.text for one in body.documents]
    done = await _call(Rerank(query=body.query, documents=texts, truncate=body.truncate), body, client)
    ranked = sorted(enumerate(done.relevance or ()), key=lambda pair: -pair[1])[: body.top_n]
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index, score in ranked
    ]
    return WholeAnswer(body, {"object": "list", "model": model, "results": results, "usage": _usage(done)})


async def _call(command: Embed | Rerank, body: Body, client: AsyncClient) -> Done:
    try:
        done = await client.call(command)
    except ContextOverflow as error:  # in the daemon's words, which say which input it is
        raise Refusal(error.message.replace("`inputs", "`input"), code="context_length_exceeded") from None
    if done.truncated:
        body.warnings.append(f"{len(done.truncated)} of the inputs were cut, the first at index {done.truncated[0]}")
    return done


def _written(vector: list[float], body: EmbeddingsBody) -> list[float] | str:
    if body.dimensions and body.dimensions < len(vector):
        vector = vector[: body.dimensions]
        length = math.sqrt(math.fsum(number * number for number in vector)) or 1.0
        vector = [number / length for number in vector]
    if body.encoding_format == "float":
        return vector
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def _usage(done: Done) -> JsonObject:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(done.token_counts or ()))
