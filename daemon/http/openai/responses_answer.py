"""What `/v1/responses` sends back: output items, and the events that build them."""

from tokend.daemon.http.answers import Answer, Choice, named_event
from tokend.daemon.http.conversation import is_whole, seal_thought
from tokend.daemon.http.errors import Overflow, Refusal
from tokend.daemon.http.openai.common import qualified, token_logprob
from tokend.daemon.http.openai.responses_request import ResponsesBody
from tokend.daemon.http.openai.store import ResponseStore, item_id
from tokend.daemon.protocol.commands import JsonObject
from tokend.daemon.protocol.events import Ready, Token, ToolCallPiece


class ResponseAnswer(Answer):
    def __init__(self, body: ResponsesBody, model: str, ready: Ready, store: ResponseStore) -> None:
        self._items = body.items(store)
        super().__init__(body, model, [body.command(ready, self._items)])
        self._body, self._store = body, store
        # A client that asks for a summary shows nothing else of a thought, so it gets the thought as its summary.
        self._summarizes = bool(body.reasoning and (body.reasoning.summary or body.reasoning.generate_summary))
        self._num_events = 0
        self._output: list[JsonObject] = []  # the items that are done
        self._open: JsonObject | None = None  # the item that is growing
        self._texts: list[str] = []  # of the open item
        self._logprobs: list[JsonObject] = []  # likewise
        self._final: JsonObject = {}

    def opening(self) -> bytes:
        return self._event("response.created", response=self._response("in_progress")) + self.heartbeat()

    def heartbeat(self) -> bytes:
        """A real event, as some clients' timeouts do not count comments."""
        if not self._num_events:
            return super().heartbeat()
        return self._event("response.in_progress", response=self._response("in_progress"))

    def piece(self, choice: Choice, token: Token) -> bytes:
        events = b""
        if token.reasoning:
            events += self._begin("reasoning") + self._thought_event("delta", delta=token.reasoning)
            self._texts.append(token.reasoning)
        if token.content:
            events += self._begin("message")
            logprobs = [] if token.logprob is None else [token_logprob(token)]
            events += self._item_event("output_text.delta", content_index=0, delta=token.content, logprobs=logprobs)
            self._texts.append(token.content)
            self._logprobs += logprobs
        return events

    def call_piece(self, choice: Choice, piece: ToolCallPiece) -> bytes:
        events = b""
        if piece.id is not None:
            item = {"type": "function_call", "call_id": piece.id, "name": piece.name, "arguments": ""}
            for namespace, function in self._body.functions():
                if namespace and qualified(namespace, function.name) == piece.name:
                    item |= {"name": function.name, "namespace": namespace}
            events = self._end("completed") + self._add_item("fc", item)
        self._texts.append(piece.arguments)
        return events + self._item_event("function_call_arguments.delta", delta=piece.arguments)

    def ending(self, choice: Choice) -> bytes:
        status = "incomplete" if choice.cut_short else "completed"
        events = (b"" if self._open else self._begin("message")) + self._end(status)
        usage = {
            "input_tokens": choice.num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": choice.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": choice.num_tokens,
            "output_tokens_details": {"reasoning_tokens": choice.num_reasoning_tokens},
            "total_tokens": choice.num_prompt_tokens + choice.num_tokens,
        }
        why = {"reason": "max_output_tokens"} if choice.cut_short else None
        self._final = self._response(status) | {"usage": usage, "incomplete_details": why} | self.remarks()
        if self._body.store:
            self._store.put([item for _, item in self._items], self._final)
        return events + self._event(f"response.{status}", response=self._final)

    def whole(self) -> object:
        return self._final

    def failure(self, refusal: Refusal, error: JsonObject) -> bytes:
        other = "server_error" if refusal.status >= 500 else "invalid_prompt"
        reason = {"code": refusal.code if isinstance(refusal, Overflow) else other, "message": refusal.message}
        opening = b"" if self._num_events else self.opening()
        return opening + self._event("response.failed", response=self._response("failed") | {"error": reason})

    def _response(self, status: str) -> JsonObject:
        body, command = self._body, self.choices[0].command
        echoed = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id")
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "status": status,
            "model": self.model,
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **{name: getattr(body, name) for name in (*echoed, "reasoning", "store", "tool_choice", "tools")},
            "temperature": command.temperature,
            "top_p": command.top_p,
            "text": {"format": {"type": "text"}} | body.text,
            "truncation": "disabled",
        }

    def _begin(self, kind: str) -> bytes:
        """Opens a message or a thought, unless one of that kind is open."""
        if self._open is not None and self._open["type"] == kind:
            return b""
        events = self._end("completed")
        if kind == "message":
            events += self._add_item("msg", {"type": kind, "role": "assistant", "content": []})
        else:
            events += self._add_item("rs", {"type": kind, "summary": [], "content": []})
        return events + self._part_event("added", "")

    def _end(self, status: str) -> bytes:
        if (item := self._open) is None:
            return b""
        text = "".join(self._texts)
        if item["type"] == "function_call":
            return self._end_call(item, text)
        if item["type"] == "message":
            events = self._item_event("output_text.done", content_index=0, text=text, logprobs=self._logprobs)
            item["content"] = [self._part(text)]
        else:
            events = self._thought_event("done", text=text)
            item["content"] = [{"type": "reasoning_text", "text": text}]
            item["summary"] = [self._part(text)] if self._summarizes else []
            if "reasoning.encrypted_content" in self._body.include:
                item["encrypted_content"] = seal_thought(text)
        return events + self._part_event("done", text) + self._finish_item(status)

    def _end_call(self, item: JsonObject, arguments: str) -> bytes:
        item["arguments"] = arguments
        events = self._item_event("function_call_arguments.done", name=item["name"], arguments=arguments)
        return events + self._finish_item("completed" if is_whole(arguments) else "incomplete")

    def _add_item(self, prefix: str, item: JsonObject) -> bytes:
        item |= {"id": item_id(prefix, self.id, len(self._output)), "status": "in_progress"}
        self._open, self._texts, self._logprobs = item, [], []
        return self._event("response.output_item.added", output_index=len(self._output), item=item)

    def _finish_item(self, status: str) -> bytes:
        assert self._open is not None
        item, self._open = self._open | {"status": status}, None
        self._output.append(item)
        return self._event("response.output_item.done", output_index=len(self._output) - 1, item=item)

    def _part(self, text: str) -> JsonObject:
        assert self._open is not None
        if self._open["type"] == "message":
            return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}
        return {"type": "summary_text" if self._summarizes else "reasoning_text", "text": text}

    def _part_event(self, stage: str, text: str) -> bytes:
        if (part := self._part(text))["type"] == "summary_text":
            return self._item_event(f"reasoning_summary_part.{stage}", summary_index=0, part=part)
        return self._item_event(f"content_part.{stage}", content_index=0, part=part)

    def _thought_event(self, stage: str, **fields: object) -> bytes:
        if self._summarizes:
            return self._item_event(f"reasoning_summary_text.{stage}", summary_index=0, **fields)
        return self._item_event(f"reasoning_text.{stage}", content_index=0, **fields)

    def _item_event(self, name: str, /, **fields: object) -> bytes:
        assert self._open is not None
        return self._event(f"response.{name}", item_id=self._open["id"], output_index=len(self._output), **fields)

    def _event(self, kind: str, /, **fields: object) -> bytes:
        self._num_events += 1
        return named_event({"type": kind, "sequence_number": self._num_events - 1, **fields})
