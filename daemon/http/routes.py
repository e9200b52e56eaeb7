"""The routes, each of which names a dialect's request type and its translation."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from tokend.daemon.async_client import AsyncClient
from tokend.daemon.http import llama_cpp, vectors
from tokend.daemon.http.answers import Answer
from tokend.daemon.http.anthropic.answer import MessageAnswer
from tokend.daemon.http.anthropic.request import MessagesBody
from tokend.daemon.http.bodies import BodyKind, quoted, read_body
from tokend.daemon.http.counting import count_tokens
from tokend.daemon.http.daemons import Models
from tokend.daemon.http.errors import Refusal, error_shape, refusal_for
from tokend.daemon.http.exchange import Exchange
from tokend.daemon.http.openai import chat, completions
from tokend.daemon.http.openai.responses_answer import ResponseAnswer
from tokend.daemon.http.openai.responses_request import ResponsesBody
from tokend.daemon.http.openai.store import ResponseStore
from tokend.daemon.protocol.commands import JsonObject
from tokend.daemon.protocol.events import encode_line
from tokend.daemon.selection import Available, default_embedder
from tokend.kernels.errors import TokendError

Endpoint = Callable[[Request], Awaitable[Response]]


class Routes:
    def __init__(self, models: Models, stopping: asyncio.Future[None]) -> None:
        self._models, self._stopping = models, stopping
        self._store = ResponseStore()
        embed = self._exchanging(vectors.EmbeddingsBody, vectors.embed, streams=False, default_model=default_embedder)
        rerank = self._exchanging(vectors.RerankBody, vectors.rerank, streams=False)
        openai: list[tuple[str, str, Endpoint]] = [
            ("POST", "/chat/completions", self._exchanging(chat.ChatBody, chat.translate)),
            ("POST", "/completions", self._exchanging(completions.CompletionsBody, completions.translate)),
            ("POST", "/responses", self._exchanging(ResponsesBody, self._translate_response)),
            (
                "POST",
                "/responses/input_tokens",
                self._exchanging(ResponsesBody, self._count_response_tokens, streams=False),
            ),
            ("GET", "/responses/{id}", self._get_response),
            ("DELETE", "/responses/{id}", self._delete_response),
            ("GET", "/models", self._list_models),
            ("GET", "/models/{name:path}", self._get_model),
            ("GET", "/health", _health),
            ("POST", "/embeddings", embed),
            ("POST", "/rerank", rerank),
        ]
        routes = [
            *((method, f"/v1{path}", endpoint) for method, path, endpoint in openai),
            ("POST", "/v1/messages", self._exchanging(MessagesBody, _translate_message)),
            ("POST", "/v1/messages/count_tokens", self._exchanging(MessagesBody, _count_message_tokens, streams=False)),
            ("POST", "/v2/rerank", rerank),
            ("POST", "/infill", self._exchanging(llama_cpp.InfillBody, llama_cpp.translate)),
            *openai,  # for a base URL that lacks the /v1
        ]
        self.app = Starlette(
            routes=[Route(path, endpoint, methods=[method]) for method, path, endpoint in routes],
            exception_handlers=dict.fromkeys((Refusal, TokendError, HTTPException, ClientDisconnect, 500), _refuse),
        )

    def _exchanging(
        self,
        kind: type[BodyKind],
        translate: Callable[[BodyKind, str, AsyncClient], Awaitable[Answer]],
        streams: bool = True,
        default_model: Callable[[], str | None] = lambda: None,
    ) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            body = await read_body(request, kind)
            body.stream &= streams
            model = await self._models.find(body.model or default_model())
            shape = error_shape(request.scope["path"], request.headers)
            daemon = self._models.daemon(model)
            return Exchange(daemon, lambda client: translate(body, model.name, client), body, shape, self._stopping)

        return endpoint

    async def _translate_response(self, body: ResponsesBody, model: str, client: AsyncClient) -> Answer:
        return ResponseAnswer(body, model, client.ready, self._store)

    async def _count_response_tokens(self, body: ResponsesBody, model: str, client: AsyncClient) -> Answer:
        command = body.command(client.ready, body.items(self._store))
        return await count_tokens(body, command, client, object="response.input_tokens")

    async def _get_response(self, request: Request) -> Response:
        return Response(self._store.response(request.path_params["id"]), media_type="application/json")

    async def _delete_response(self, request: Request) -> Response:
        self._store.delete(request.path_params["id"])
        return _json({"id": request.path_params["id"], "object": "response.deleted", "deleted": True})

    async def _list_models(self, request: Request) -> Response:
        models = [self._describe(model) for model in await self._models.all()]
        first, last = (models[0]["id"], models[-1]["id"]) if models else (None, None)
        return _json({"object": "list", "data": models, "has_more": False, "first_id": first, "last_id": last})

    async def _get_model(self, request: Request) -> Response:
        return _json(self._describe(await self._models.find(request.path_params["name"])))

    def _describe(self, model: Available) -> JsonObject:
        """With both OpenAI's fields and Anthropic's. The context is known once the model has been loaded."""
        created = datetime.fromtimestamp(int(model.modified), UTC).isoformat()
        fields = {"id": model.name, "object": "model", "created": int(model.modified), "owned_by": "tokend"}
        fields |= {"type": "model", "display_name": model.name, "created_at": created, "lifecycle": "active"}
        if context := self._models.daemon(model).context:
            fields |= dict.fromkeys(("max_model_len", "max_input_tokens"), context)
        return fields


async def _translate_message(body: MessagesBody, model: str, client: AsyncClient) -> Answer:
    return MessageAnswer(body, model, client.ready)


async def _count_message_tokens(body: MessagesBody, model: str, client: AsyncClient) -> Answer:
    return await count_tokens(body, body.command(client.ready), client)


async def _health(request: Request) -> Response:
    return _json({"status": "ok"})


async def _refuse(request: Request, error: Exception) -> Response:
    path, headers = request.scope["path"], None
    if isinstance(error, Refusal | TokendError):
        refusal = refusal_for(error)
    elif isinstance(error, HTTPException):
        refusal = Refusal(f"there is no route {quoted(f'{request.method} {path}')}", error.status_code, "unknown_url")
        headers = error.headers
    elif isinstance(error, ClientDisconnect):
        refusal = Refusal("the body was cut short")
    else:
        refusal = Refusal("the server has a fault, which its stderr describes", 500, "internal")
    response = _json(error_shape(path, request.headers)(refusal), refusal.status)
    response.headers.update(headers or {})
    return response


def _json(value: object, status: int = 200) -> Response:
    return Response(encode_line(value), status, media_type="application/json")
