"""The methods beyond LSP, for plugins that draw suggestions and previews themselves. docs/lsp.md describes them."""

from typing import Any

import attrs
from cattrs import transform_error
from lsprotocol import types
from pygls.exceptions import JsonRpcException, JsonRpcInvalidParams
from pygls.protocol import LanguageServerProtocol

SUGGEST = "tokend/suggest"
CURSOR = "tokend/cursor"
REWRITE = "tokend/rewrite"
PARTIAL = "tokend/partial"
STATUS = "tokend/status"


@attrs.define
class File:
    name: str
    text: str


@attrs.define
class CursorParams:
    text_document: types.TextDocumentIdentifier
    position: types.Position
    files: list[File] | None = None
    explicit: bool = False
    token: int | str | None = None


@attrs.define
class RewriteParams:
    text_document: types.TextDocumentIdentifier
    range: types.Range
    instruction: str
    token: int | str | None = None


def _message(params: type, *, request: bool) -> type:
    fields: dict[str, Any] = {"params": params, "method": str, "jsonrpc": str, **({"id": int | str} if request else {})}
    return attrs.make_class("Message", {name: attrs.field(type=kind) for name, kind in fields.items()})


_MESSAGES = {
    SUGGEST: _message(CursorParams, request=True),
    CURSOR: _message(CursorParams, request=False),
    REWRITE: _message(RewriteParams, request=True),
}


class Protocol(LanguageServerProtocol):
    """Knows the extensions' types, and refuses a malformed request, which pygls would leave unanswered."""

    def get_message_type(self, method: str) -> type[Any] | None:
        return _MESSAGES.get(method) or super().get_message_type(method)

    def structure_message(self, data: dict[str, Any]) -> Any:
        if data.get("method") == STATUS:
            data["params"] = None  # which pygls needs, and a client may leave out
        try:
            return super().structure_message(data)
        except JsonRpcException as error:
            faults = "; ".join(transform_error(error.__cause__ or error))
            refusal = JsonRpcInvalidParams(f"malformed `{data.get('method')}`: {faults}")
            if "id" in data and "method" in data:
                self._send_response(data["id"], error=refusal.to_response_error())
            raise refusal from None
