"""What `ask` shows of a reply."""

from tokend.daemon.protocol.events import Done, ModelInfo
from tokend.daemon.shell import console

_REASONING_TAGS = ("<think>", "[THINK]")


class Printer:
    """Streams the answer, unless reasoning comes first: only the finished reply tells the two apart."""

    def __init__(self, model: ModelInfo, whole: bool) -> None:
        self._model = model
        self._whole = whole
        self._held: str | None = ""  # None once it streams

    @property
    def has_printed(self) -> bool:
        return self._held is None

    def add(self, text: str) -> None:
        if self._held is not None:
            self._held += text
            if self._whole or _may_open_with_reasoning(self._held, self._model):
                return
            text, self._held = self._held, None
        console.write(text)

    def finish(self, done: Done) -> None:
        if self._held is not None:
            console.write(answer_in(done, self._model).removesuffix("\n") + "\n")
        elif not (done.text or "").endswith("\n"):
            console.write("\n")


def answer_in(done: Done, model: ModelInfo) -> str:
    """Without any reasoning that led to it."""
    text = done.text or ""
    reasoned = done.reasoning is not None or _may_open_with_reasoning(text, model)
    return done.content if reasoned and done.content is not None else text


def shortfall(done: Done) -> str | None:
    """What to tell the user if the answer is not whole."""
    match done.finish:
        case "eos" | "stop":
            return None
        case "length":
            return f"the answer was cut short at {len(done.tokens or ())} tokens; raise --max-tokens"
        case "context":
            return "the answer was cut short because the model's context is full; send less text"
        case finish:
            return f"the answer was cut short: {finish}"


def _may_open_with_reasoning(text: str, model: ModelInfo) -> bool:
    """gpt-oss marks its reasoning with control tokens, which leave no trace in the text."""
    start = text.lstrip()
    return model.family == "gpt-oss" or any(tag.startswith(start[: len(tag)]) for tag in _REASONING_TAGS)
