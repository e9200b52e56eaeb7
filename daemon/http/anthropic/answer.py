"""What `/v1/messages` sends back: content blocks, and the events that build them."""

import msgspec

from tokend.daemon.http.answers import Answer, Choice, named_event
from tokend.daemon.http.anthropic.request import MessagesBody
from tokend.daemon.http.conversation import seal_thought
from tokend.daemon.http.errors import Refusal
from tokend.daemon.protocol.commands import JsonObject
from tokend.daemon.protocol.events import Ready, Token

_STOP_REASONS = {"eos": "end_turn", "stop": "stop_sequence", "context": "model_context_window_exceeded"}


class MessageAnswer(Answer):
    def __init__(self, body: MessagesBody, model: str, ready: Ready) -> None:
        super().__init__(body, model, [body.command(ready)])
        self._hides_thoughts = body.thinking is not None and body.thinking.display == "omitted"
        self._blocks: list[JsonObject] = []  # those that are done
        self._open: str | None = None  # the type of the block that is growing: "thinking" or "text"
        self._texts: list[str] = []  # of that block

    def admitted(self, choice: Choice) -> bytes:
        return named_event({"type": "message_start", "message": self._message(choice)})

    def heartbeat(self) -> bytes:
        return named_event({"type": "ping"})

    def piece(self, choice: Choice, token: Token) -> bytes:
        events = self._add("thinking", token.reasoning) if token.reasoning else b""
        return events + self._add("text", token.content) if token.content else events

    def ending(self, choice: Choice) -> bytes:
        events = b"" if self._open or choice.calls else self._begin("text")
        events += self._end()
        for call in choice.calls:
            arguments = call["function"]["arguments"]
            block = {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": {}}
            events += self._event("start", content_block=block)
            events += self._event("delta", delta={"type": "input_json_delta", "partial_json": arguments})
            events += self._event("stop")
            self._blocks.append(block | {"input": msgspec.json.decode(arguments)})
        delta = {"type": "message_delta", "delta": _stop(choice), "usage": _usage(choice), **self.remarks()}
        return events + named_event(delta) + named_event({"type": "message_stop"})

    def whole(self) -> object:
        return self._message(self.choices[0]) | _stop(self.choices[0]) | self.remarks()

    def failure(self, refusal: Refusal, error: JsonObject) -> bytes:
        return named_event(error)

    def _message(self, choice: Choice) -> JsonObject:
        message: JsonObject = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.model}
        return message | {"content": self._blocks, "stop_reason": None, "stop_sequence": None, "usage": _usage(choice)}

    def _add(self, kind: str, text: str) -> bytes:
        events = b"" if self._open == kind else self._end() + self._begin(kind)
        self._texts.append(text)
        if kind == "thinking" and self._hides_thoughts:
            return events
        return events + self._event("delta", delta={"type": f"{kind}_delta", kind: text})

    def _begin(self, kind: str) -> bytes:
        self._open, self._texts = kind, []
        signature = {"signature": ""} if kind == "thinking" else {}
        return self._event("start", content_block={"type": kind, kind: "", **signature})

    def _end(self) -> bytes:
        if (kind := self._open) is None:
            return b""
        events, text = b"", "".join(self._texts)
        block = {"type": kind, kind: text}
        if kind == "thinking":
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
