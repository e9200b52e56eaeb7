"""`/v1/completions`."""

from collections.abc import Sequence

from tokend.daemon.async_client import AsyncClient
from tokend.daemon.http import limits
from tokend.daemon.http.answers import Answer, Choice
from tokend.daemon.http.bodies import NumAlternatives
from tokend.daemon.http.counting import unused_session
from tokend.daemon.http.errors import Refusal, unsupported
from tokend.daemon.http.openai.common import ChoicesAnswer, ChoicesBody
from tokend.daemon.protocol.commands import Detokenize, Generate, Infill, JsonObject
from tokend.daemon.protocol.events import PromptToken, Token

Prompt = str | list[int]


class CompletionsBody(ChoicesBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    suffix: str = ""
    echo: bool = False
    logprobs: NumAlternatives | bool = False
    best_of: int | None = None

    def prompts(self) -> list[Prompt]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        tokens = [each for each in self.prompt if isinstance(each, int)]
        prompts = [each for each in self.prompt if not isinstance(each, int)]
        if bool(tokens) == bool(prompts):
            raise Refusal("`prompt` must be a string, a list of token ids, or a list of either, and cannot be empty")
        if len(prompts) * self.n > limits.CHOICES:
            raise Refusal(f"`prompt` and `n` ask for more than {limits.CHOICES} choices; ask for fewer at once")
        return prompts or [tokens]


async def translate(body: CompletionsBody, model: str, client: AsyncClient) -> Answer:
    if body.best_of not in (None, body.n):
        raise unsupported("best_of", "leave it out, and rank `n` choices by their `logprobs`")
    if body.suffix and "infill" not in client.ready.features:
        raise unsupported("suffix", "this model has no fill-in-the-middle tokens, so leave it out or use another")
    logprobs = None if body.logprobs is False else int(body.logprobs)
    fields: JsonObject = {
        "json_schema": body.schema(),
        "logprobs": logprobs,
        "prompt_logprobs": logprobs if body.echo else None,
    }
    commands: list[Generate] = []
    echoes: list[str] = []
    for prompt in body.prompts():
        commands += body.commands(client.ready, **_input(prompt, body), **fields)
        if not body.echo:
            echo = ""
        elif isinstance(prompt, str):
            echo = prompt
        else:
            echo = (await client.call(Detokenize(session=unused_session(), tokens=prompt))).text or ""
        echoes += [echo] * body.n
    return CompletionAnswer(body, model, commands, echoes)


def _input(prompt: Prompt, body: CompletionsBody) -> JsonObject:
    if not body.suffix:
        # Editors lay out fill-in-the-middle prompts themselves, and spell the control tokens.
        return {"text": prompt, "special": True} if isinstance(prompt, str) else {"tokens": prompt}
    if body.echo or not isinstance(prompt, str):
        raise Refusal("`suffix` needs a `prompt` that is text, and cannot be used with `echo`")
    return {"infill": Infill(prefix=prompt, suffix=body.suffix)}


class CompletionAnswer(ChoicesAnswer):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: ChoicesBody, model: str, commands: Sequence[Generate], echoes: Sequence[str]) -> None:
        super().__init__(body, model, commands)
        self._echoes = echoes
        self._offsets = [len(echo) for echo in echoes]  # of each choice's next token

    def admitted(self, choice: Choice) -> bytes:
        echo = self._echoes[choice.index]
        return self.chunk(choice, {"text": echo, "logprobs": None}) if echo and not _waits(choice) else b""

    def piece(self, choice: Choice, token: Token) -> bytes:
        if _waits(choice) or (token.logprob is None and not token.text):
            return b""
        logprobs = None if token.logprob is None else _logprobs([token], self._offsets[choice.index])
        self._offsets[choice.index] += len(token.text)
        return self.chunk(choice, {"text": token.text, "logprobs": logprobs})

    def ending(self, choice: Choice) -> bytes:
        fields = self.whole_choice(choice) if _waits(choice) else {"text": "", "logprobs": None}
        return self.chunk(choice, fields, _finish_reason(choice))

    def whole_choice(self, choice: Choice) -> JsonObject:
        echo, prompt = self._echoes[choice.index], choice.done.prompt_logprobs or []
        # The prompt's tokens may spell more than was sent: a BOS, or the space that SentencePiece puts first.
        start = len(echo) - sum(len(token.text) for token in prompt)
        logprobs = None if choice.command.logprobs is None else _logprobs([*prompt, *choice.scored_tokens], start)
        return {"text": echo + (choice.done.text or ""), "logprobs": logprobs, "finish_reason": _finish_reason(choice)}


def _waits(choice: Choice) -> bool:
    """The prompt's log-probabilities come in `done`, and nothing may be streamed ahead of them."""
    return choice.command.prompt_logprobs is not None


def _finish_reason(choice: Choice) -> str:
    return "length" if choice.cut_short else "stop"


def _logprobs(tokens: Sequence[Token | PromptToken], offset: int) -> JsonObject:
    offsets = []
    for token in tokens:
        offsets.append(max(offset, 0))
        offset += len(token.text)
    return {
        "tokens": [_name(token.text, token.bytes) for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [_alternatives(token) for token in tokens],
        "text_offset": offsets,
    }


def _alternatives(token: Token | PromptToken) -> dict[str, float] | None:
    """The likeliest tokens and the one that came, by their names. Of two with one name, the likelier stands."""
    if token.logprob is None:
        return None
    named: dict[str, float] = {}
    for alternative in token.top or ():
        named.setdefault(_name(alternative.text, alternative.bytes), alternative.logprob)
    named.setdefault(_name(token.text, token.bytes), token.logprob)
    return named


def _name(text: str, data: list[int] | None) -> str:
    """A token's own text, or OpenAI's spelling of one that is not whole characters."""
    try:
        return text if data is None else bytes(data).decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data or ())
