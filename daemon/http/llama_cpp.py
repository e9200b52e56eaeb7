"""`/infill`, llama.cpp's route for completing code at a cursor."""

# ruff: noqa: RUF012 (a Body is a Struct, which gives each instance its own empty defaults)

import time
from collections.abc import Mapping, Sequence
from typing import ClassVar

from msgspec import Struct

from tokend.daemon.async_client import AsyncClient
from tokend.daemon.http.answers import Answer, Choice, data_event
from tokend.daemon.http.bodies import NumChoices
from tokend.daemon.http.sampling import SamplingBody
from tokend.daemon.protocol.commands import Count, Generate, Infill, InfillFile, JsonObject
from tokend.daemon.protocol.events import Timings, Token


class Extra(Struct):
    text: str
    filename: str = "tmp"  # as llama.cpp calls a chunk with no name


class InfillBody(SamplingBody, kw_only=True):
    NAMES: ClassVar[Mapping[str, str]] = {"files": "input_extra", "max_tokens": "n_predict"}

    input_prefix: str
    input_suffix: str
    input_extra: list[Extra] = []
    prompt: str = ""
    n_indent: Count = 0
    n_cmpl: NumChoices = 1
    n: NumChoices = 1
    t_max_predict_ms: float = 0
    response_fields: list[str] = []
    return_tokens: bool = False
    heal: bool = False

    @property
    def num_copies(self) -> int:
        return max(self.n_cmpl, self.n)


async def translate(body: InfillBody, model: str, client: AsyncClient) -> Answer:
    if body.input_suffix and "infill" not in client.ready.features:
        body.warnings.append("this model has no fill-in-the-middle tokens, so it did not see `input_suffix`")
    files = [InfillFile(extra.filename, extra.text) for extra in body.input_extra]
    commands = body.commands(
        client.ready,
        infill=Infill(prefix=body.input_prefix, suffix=body.input_suffix, typed=body.prompt, files=files),
        min_indent=body.n_indent or None,
        heal=body.heal,
        disk_cache=False,  # each keystroke is a prompt
        priority="background" if body.n_predict == 0 else "interactive",  # asking for no tokens only warms the cache
    )
    return InfillAnswer(body, model, commands)


class InfillAnswer(Answer):
    def __init__(self, body: InfillBody, model: str, commands: Sequence[Generate]) -> None:
        super().__init__(body, model, commands)
        self._body = body
        self._texts: list[list[str]] = [[] for _ in commands]
        self._first_token_times: dict[int, float] = {}

    def piece(self, choice: Choice, token: Token) -> bytes:
        now = time.monotonic()
        elapsed_ms = 1000 * (now - self._first_token_times.setdefault(choice.index, now))
        # As in llama.cpp, the time counts from the first token, and a line that has begun is finished.
        choice.wants_no_more = "\n" in token.text and 0 < self._body.t_max_predict_ms < elapsed_ms
        self._texts[choice.index].append(token.text)
        return data_event({"index": choice.index, "content": token.text, "tokens": [token.token], "stop": False})

    def ending(self, choice: Choice) -> bytes:
        return data_event(self._result(choice, ""))

    def whole(self) -> object:
        results = [self._result(choice, "".join(self._texts[choice.index])) for choice in self.choices]
        return results if len(results) > 1 else results[0]

    def _result(self, choice: Choice, content: str) -> JsonObject:
        done = choice.done
        ms = done.ms or Timings(0, 0, 0)
        timings = {"cache_n": choice.num_cached_tokens}
        timings |= _speed("prompt", choice.num_prompt_tokens - choice.num_cached_tokens, ms.prefill)
        timings |= _speed("predicted", choice.num_tokens, ms.decode)
        result = {
            "index": choice.index,
            "content": content,
            "tokens": (done.tokens or [])[: choice.num_tokens] if self._body.return_tokens else [],
            "stop": True,
            "model": self.model,
            "tokens_predicted": choice.num_tokens,
            "tokens_evaluated": choice.num_prompt_tokens,
            "tokens_cached": choice.num_prompt_tokens + choice.num_tokens,
            "has_new_line": any("\n" in text for text in self._texts[choice.index]),
            "truncated": done.finish == "context",
            "stop_type": _stop_type(choice),
            "stopping_word": done.stop if _stop_type(choice) == "word" else "",
            "timings": timings,
        }
        if paths := self._body.response_fields:
            by_path = result | {f"timings/{name}": value for name, value in timings.items()}
            result = {path: by_path[path] for path in paths if path in by_path}
        return result | self.remarks()


def _stop_type(choice: Choice) -> str:
    if choice.wants_no_more:
        return "limit"
    if choice.done.stop is not None:
        return "word"
    return "eos" if choice.done.finish == "eos" else "limit"


def _speed(stage: str, count: int, ms: float) -> JsonObject:
    return {
        f"{stage}_n": count,
        f"{stage}_ms": ms,
        f"{stage}_per_token_ms": ms / count if count else 0.0,
        f"{stage}_per_second": 1000 * count / ms if ms else 0.0,
    }
