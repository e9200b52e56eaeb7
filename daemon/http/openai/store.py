"""The latest responses, kept in memory so that a request can go on from one."""

import msgspec
from msgspec import Struct

from tokend.daemon.http import limits
from tokend.daemon.http.bodies import quoted
from tokend.daemon.http.errors import Refusal
from tokend.daemon.protocol.commands import JsonObject


class Stored(Struct):
    items: list[JsonObject]  # its whole input, with that of the responses before it
    response: JsonObject


class ResponseStore:
    """Each is kept as JSON, so that its size is known. The least recently used go first."""

    def __init__(self) -> None:
        self._stored: dict[str, bytes] = {}
        self._num_bytes = 0

    def put(self, stored: Stored) -> None:
        data = self._stored[stored.response["id"]] = msgspec.json.encode(stored)
        self._num_bytes += len(data)
        while len(self._stored) > limits.STORED_RESPONSES or self._num_bytes > limits.STORED_BYTES:
            self._num_bytes -= len(self._stored.pop(next(iter(self._stored))))

    def get(self, id: str, where: str = "the id", status: int = 400) -> Stored:
        if id not in self._stored:
            raise Refusal(
                f"{where} names the response {quoted(id)}, which is not stored: this server keeps the last "
                f"{limits.STORED_RESPONSES}, until it stops; send the whole conversation",
                status,
                "previous_response_not_found",
            )
        data = self._stored[id] = self._stored.pop(id)
        return msgspec.json.decode(data, type=Stored)

    def delete(self, id: str) -> None:
        self.get(id, status=404)
        self._num_bytes -= len(self._stored.pop(id))

    def item(self, id: str, where: str) -> JsonObject:
        """An output item, whose id is made by `item_id`."""
        response = self.get(f"resp_{id.partition('_')[2].partition('_')[0]}", where).response
        found: JsonObject | None = next((item for item in response["output"] if item["id"] == id), None)
        if found is None:
            raise Refusal(f"{where} names the item {quoted(id)}, which its response does not have")
        return found


def item_id(prefix: str, response: str, index: int) -> str:
    return f"{prefix}_{response}_{index}"
