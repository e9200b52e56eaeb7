"""What `ask` shows of a reply: its answer, without any reasoning that led to it."""

from tokend.daemon.protocol.events import Done, Token
from tokend.daemon.shell import console


class Printer:
    """Streams the answer, unless it is wanted `whole`. An older daemon sends no pieces, so its answers come whole."""

    def __init__(self, whole: bool, raw: bool = False) -> None:
        self._whole, self._raw = whole, raw
        self._num_printed = 0

    def add(self, token: Token) -> None:
        if (piece := token.text if self._raw else token.content) and not self._whole:
            self._num_printed += len(piece)
            console.write(piece)

    def finish(self, done: Done) -> None:
        answer = answer_in(done, self._raw)
        if rest := answer[self._num_printed :] + ("" if answer.endswith("\n") else "\n"):
            console.write(rest)


def answer_in(done: Done, raw: bool = False) -> str:
    return (done.text if raw else done.content) or ""


def is_broken(done: Done, is_constrained: bool) -> bool:
    """Whether the answer ended before it had met its constraint."""
    return is_constrained and done.finish != "eos"


def shortfall(done: Done, is_constrained: bool = False) -> str | None:
    """What to tell the user if the answer, or what the model saw of the question, is not whole."""
    unseen = f"the model's chat template leaves out {', '.join(done.omitted)}" if done.omitted else None
    return "; ".join(filter(None, [unseen, _why_cut_short(done, is_constrained)])) or None


def _why_cut_short(done: Done, is_constrained: bool) -> str | None:
    match done.finish:
        case "stop" if is_constrained:
            return "the answer was cut short by --stop"
        case "eos" | "stop":
            return None
        case "length":
            return f"the answer was cut short at {len(done.tokens or ())} tokens; raise --max-tokens"
        case "context":
            return "the answer was cut short because the model's context is full; send less text"
        case finish:
            return f"the answer was cut short: {finish}"
