"""What `/v1/messages` sends back: content blocks, and the events that build them."""

import msgspec

from tokend.daemon.http.answers import Answer, Choice, named_event
from tokend.daemon.http.anthropic.request import MessagesBody
from tokend.daemon.http.conversation import seal_thought
from tokend.daemon.http.errors import Refusal
from tokend.daemon.protocol.commands import JsonObject
from tokend.daemon.protocol.events import Ready, Token, ToolCallPiece

_STOP_REASONS = {"eos": "end_turn", "stop": "stop_sequence", "context": "model_context_window_exceeded"}


class MessageAnswer(Answer):
    def __init__(self, body: MessagesBody, model: str, ready: Ready) -> None:
        super().__init__(body, model, [body.command(ready)])
        self._hides_thoughts = body.thinking is not None and body.thinking.display == "omitted"
        self._started = False
        self._blocks: list[JsonObject] = []  # those that are done
        self._open: JsonObject | None = None  # the block that is growing, as it began
        self._texts: list[str] = []  # of that block

    def admitted(self, choice: Choice) -> bytes:
        self._started = True
        return named_event({"type": "message_start", "message": self._message(choice)})

    def heartbeat(self) -> bytes:
        return named_event({"type": "ping"}) if self._started else super().heartbeat()

    def piece(self, choice: Choice, token: Token) -> bytes:
        events = self._add("thinking", token.reasoning) if token.reasoning else b""
        return events + self._add("text", token.content) if token.content else events

    def call_piece(self, choice: Choice, piece: ToolCallPiece) -> bytes:
        events = self._begin({"type": "tool_use", "id": piece.id, "name": piece.name, "input": {}}) if piece.id else b""
        return events + self._event("delta", delta={"type": "input_json_delta", "partial_json": piece.arguments})

    def ending(self, choice: Choice) -> bytes:
        events = b"" if self._open else self._begin({"type": "text", "text": ""})
        delta = {"type": "message_delta", "delta": _stop(choice), "usage": _usage(choice), **self.remarks()}
        return events + self._end() + named_event(delta) + named_event({"type": "message_stop"})

    def whole(self) -> object:
        [choice] = self.choices
        inputs = {call["id"]: msgspec.json.decode(call["function"]["arguments"]) for call in choice.calls}
        content: list[JsonObject] = []
        for block in self._blocks:
            if block["type"] == "tool_use":
                content += [block | {"input": inputs[block["id"]]}] if block["id"] in inputs else []
            elif block["type"] == "text" and content and content[-1]["type"] == "text":
                content[-1]["text"] += block["text"]  # that of a call that was cut short
            else:
                content.append(block)
        return self._message(choice) | {"content": content} | _stop(choice) | self.remarks()

    def failure(self, refusal: Refusal, error: JsonObject) -> bytes:
        return named_event(error)

    def _message(self, choice: Choice) -> JsonObject:
        message: JsonObject = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.model}
        return message | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(choice)}

    def _add(self, kind: str, text: str) -> bytes:
        """`kind` is "thinking" or "text"."""
        events = b""
        if self._open is None or self._open["type"] != kind:
            events = self._begin({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
        self._texts.append(text)
        if kind == "thinking" and self._hides_thoughts:
            return events
        return events + self._event("delta", delta={"type": f"{kind}_delta", kind: text})

    def _begin(self, block: JsonObject) -> bytes:
        events = self._end()
        self._open, self._texts = block, []
        return events + self._event("start", content_block=block)

    def _end(self) -> bytes:
        if (block := self._open) is None:
            return b""
        events, text = b"", "".join(self._texts)
        if block["type"] == "text":
            block["text"] = text
        elif block["type"] == "thinking":
            shown, hidden = ("", text) if self._hides_thoughts else (text, "")
            block |= {"thinking": shown, "signature": seal_thought(hidden)}
            events = self._event("delta", delta={"type": "signature_delta", "signature": block["signature"]})
        events += self._event("stop")
        self._blocks.append(block)
        self._open = None
        return events

    def _event(self, stage: str, **fields: object) -> bytes:
        return named_event({"type": f"content_block_{stage}", "index": len(self._blocks), **fields})


def _stop(choice: Choice) -> JsonObject:
    if choice.calls and not choice.cut_short:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    return {"stop_reason": _STOP_REASONS.get(choice.done.finish or "", "max_tokens"), "stop_sequence": choice.done.stop}


def _usage(choice: Choice) -> JsonObject:
    """Here `input_tokens` leaves out those that were cached."""
    return {
        "input_tokens": choice.num_prompt_tokens - choice.num_cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": choice.num_cached_tokens,
        "output_tokens": choice.num_tokens,
        "output_tokens_details": {"thinking_tokens": choice.num_reasoning_tokens},
    }
