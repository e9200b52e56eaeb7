"""The latest responses, kept in memory so that a request can go on from one."""

import msgspec
from msgspec import Struct

from tokend.daemon.http import limits
from tokend.daemon.http.bodies import quoted
from tokend.daemon.http.errors import Refusal
from tokend.daemon.protocol.commands import JsonObject


class _Stored(Struct):
    """As JSON, so that its size is known."""

    response: bytes
    given: bytes  # its input items, after those of the responses before it
    output: dict[str, bytes]  # by the items' ids

    @property
    def num_bytes(self) -> int:
        return len(self.response) + len(self.given) + sum(map(len, self.output.values()))


class ResponseStore:
    """The least recently used are forgotten first. `where` is the field that names an id, for a refusal to quote."""

    def __init__(self) -> None:
        self._stored: dict[str, _Stored] = {}
        self._num_bytes = 0

    def put(self, given: list[JsonObject], response: JsonObject) -> None:
        encode = msgspec.json.encode
        stored = _Stored(encode(response), encode(given), {item["id"]: encode(item) for item in response["output"]})
        self._stored[response["id"]] = stored
        self._num_bytes += stored.num_bytes
        while len(self._stored) > limits.STORED_RESPONSES or self._num_bytes > limits.STORED_BYTES:
            self.delete(next(iter(self._stored)))

    def response(self, id: str) -> bytes:
        return self._get(id).response

    def delete(self, id: str) -> None:
        self._num_bytes -= self._get(id).num_bytes
        del self._stored[id]

    def conversation(self, id: str, where: str) -> list[JsonObject]:
        stored = self._get(id, where)
        return [*msgspec.json.decode(stored.given), *map(msgspec.json.decode, stored.output.values())]

    def item(self, id: str, where: str) -> bytes:
        """An output item, whose id is made by `item_id`."""
        output = self._get(f"resp_{id.partition('_')[2].partition('_')[0]}", where).output
        if id not in output:
            raise Refusal(f"{where} names the item {quoted(id)}, which its response does not have")
        return output[id]

    def _get(self, id: str, where: str | None = None) -> _Stored:
        if id not in self._stored:
            raise Refusal(
                f"{where or 'the URL'} names the response {quoted(id)}, which is not stored: this server keeps the "
                f"last {limits.STORED_RESPONSES}, until it stops; send the whole conversation",
                400 if where else 404,
                "previous_response_not_found",
            )
        stored = self._stored[id] = self._stored.pop(id)
        return stored


def item_id(prefix: str, response: str, index: int) -> str:
    return f"{prefix}_{response}_{index}"
