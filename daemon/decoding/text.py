"""Turns a decode's tokens into whole characters, and holds each token back until its text is settled."""

import codecs
from collections import deque
from collections.abc import Sequence

from tokend.daemon.decoding.stops import ControlStops, StopRule, StopStrings, stop_rules
from tokend.daemon.protocol.commands import SamplingCommand
from tokend.daemon.protocol.events import Alternative, Token
from tokend.kernels.sampling import Pick
from tokend.models.text.tokenizer import Tokenizer

_LONGEST_FRAGMENT = 3  # bytes of a character that is not yet whole


def text_pieces(tokenizer: Tokenizer) -> list[bytes]:
    """Each token's bytes, with none for an end token: one must never be chosen for its spelling."""
    return [b"" if token in tokenizer.end_tokens else piece for token, piece in enumerate(tokenizer.pieces)]


def alternatives(tokenizer: Tokenizer, pick: Pick) -> list[Alternative]:
    listed = []
    for token, logprob in pick.top:
        text = (piece := tokenizer.piece(token)).decode(errors="replace")
        listed.append(Alternative(token, text, logprob, None if text.encode() == piece else list(piece)))
    return listed


def split_characters(data: bytes) -> tuple[str, bytes]:
    """The text that is settled, and the last bytes if more could make them a character."""
    text, used = codecs.utf_8_decode(data, "replace", False)
    fragment = data[used:]
    if b"\xed\xa0" <= fragment < b"\xee":  # a surrogate, which Python waits for and then refuses
        return text + fragment.decode(errors="replace"), b""
    return text, fragment


def cut_character(tokenizer: Tokenizer, context: Sequence[int], ignore_eos: bool) -> bytes:
    """The fragment of a character that the context ends in. An end token that ended a decode has settled it."""
    data = b""
    for token in reversed(context):
        if len(data) >= _LONGEST_FRAGMENT or (token in tokenizer.end_tokens and not ignore_eos):
            break
        data = tokenizer.piece(token) + data
    return split_characters(data[-_LONGEST_FRAGMENT:])[1]


class TextStream:
    """A character belongs to the token that completes it."""

    def __init__(self, tokenizer: Tokenizer, command: SamplingCommand, fragment: bytes) -> None:
        self._tokenizer = tokenizer
        self.stopped = False
        self.stop_string: str | None = None  # that stopped it
        self._rules = stop_rules(command, tokenizer)
        self._control_stops = next((rule for rule in self._rules if isinstance(rule, ControlStops)), None)
        self._ends = frozenset() if command.ignore_eos else tokenizer.end_tokens
        self._fragment = fragment
        self._unsettled: deque[Token] = deque()
        self._sent: list[str] = []  # a text for each token released
        self._last_with_bytes: int | None = None  # a token's index, among all of this decode's
        self._sent_length = self._length = 0

    def push(self, token: int, piece: bytes, pick: Pick) -> None:
        if piece:
            self._last_with_bytes = len(self._sent) + len(self._unsettled)
        text, self._fragment = split_characters(self._fragment + piece)
        self._unsettled.append(event := Token(id=None, token=token, text=text, logprob=pick.logprob))
        if pick.logprob is not None:
            event.top, event.bytes = alternatives(self._tokenizer, pick), list(self._tokenizer.piece(token))
        self._check_stops(text)
        if self._control_stops and not self._tokenizer.piece(token) and token not in self._ends:
            cut = self._control_stops.feed_control(self._tokenizer.vocabulary.spellings[token], self._length)
            if cut is not None:
                self._cut(cut, self._control_stops)

    def give_up_fragment(self) -> None:
        """The text has ended, so bytes that still wait for the rest of their character become U+FFFD."""
        if self._fragment and self._unsettled and not self.stopped:
            index = -1 if self._last_with_bytes is None else self._last_with_bytes - len(self._sent)
            self._unsettled[index].text += "\ufffd"
            self._fragment = b""
            self._check_stops("\ufffd")

    def release(self, everything: bool) -> list[Token]:
        """The tokens whose text can no longer change; once the decode has finished, ask for `everything`."""
        safe = self._length if everything else min([rule.safe for rule in self._rules], default=self._length)
        waiting = self._last_with_bytes if self._fragment and not everything else None
        released = []
        while (
            self._unsettled and len(self._sent) != waiting and self._sent_length + len(self._unsettled[0].text) <= safe
        ):
            released.append(event := self._unsettled.popleft())
            self._sent.append(event.text)
            self._sent_length += len(event.text)
        return released

    def text(self) -> str:
        """All that has been released."""
        return "".join(self._sent)

    def _check_stops(self, text: str) -> None:
        cuts = [(cut, rule) for rule in self._rules if (cut := rule.feed(text, self._length)) is not None]
        self._length += len(text)
        if cuts:
            self._cut(*min(cuts, key=lambda pair: pair[0]))

    def _cut(self, offset: int, rule: StopRule) -> None:
        self.stopped = True
        self.stop_string = rule.matched if isinstance(rule, StopStrings | ControlStops) else None
        room = offset - self._sent_length
        for event in self._unsettled:
            event.text, room = event.text[: max(room, 0)], room - len(event.text)
