"""What `ask` shows of a reply: its answer, without any reasoning that led to it."""

from tokend.daemon.protocol.events import Done, Token
from tokend.daemon.shell import console


class Printer:
    """Streams the answer, unless it is wanted `whole`. An older daemon sends no pieces, so its answers come whole."""

    def __init__(self, whole: bool) -> None:
        self._whole = whole
        self._num_printed = 0

    @property
    def has_printed(self) -> bool:
        return self._num_printed > 0

    def add(self, token: Token) -> None:
        if token.content and not self._whole:
            console.write(token.content)
            self._num_printed += len(token.content)

    def finish(self, done: Done) -> None:
        answer = answer_in(done)
        if rest := answer[self._num_printed :] + ("" if answer.endswith("\n") else "\n"):
            console.write(rest)


def answer_in(done: Done) -> str:
    return done.content or ""


def shortfall(done: Done) -> str | None:
    """What to tell the user if the answer, or what the model saw of the question, is not whole."""
    unseen = f"the model's chat template leaves out {', '.join(done.omitted)}" if done.omitted else None
    return "; ".join(filter(None, [unseen, _why_cut_short(done)])) or None


def _why_cut_short(done: Done) -> str | None:
    match done.finish:
        case "eos" | "stop":
            return None
        case "length":
            return f"the answer was cut short at {len(done.tokens or ())} tokens; raise --max-tokens"
        case "context":
            return "the answer was cut short because the model's context is full; send less text"
        case finish:
            return f"the answer was cut short: {finish}"
