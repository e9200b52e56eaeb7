"""Text to tokens and back, as a GGUF file's metadata defines them. Safe to share between threads."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache

from tokend.kernels.errors import BadRequest, ContextOverflow, TooLarge
from tokend.models.gguf_file import GGUFFile
from tokend.models.text.added_tokens import AddedTokens
from tokend.models.text.schemes import Gemma4, SentencePiece, open_scheme
from tokend.models.text.vocabulary import TokenKind, Vocabulary

MAX_WORD_CHARS = 1 << 21  # bounds the time and memory of merging

_CACHED_WORDS = 1 << 15
_CACHED_WORD_CHARS = 96
_COUNTED_PAST_LIMIT = 1 << 15  # tokens by which a text may overflow and still be told its exact length


class Tokenizer:
    def __init__(self, file: GGUFFile) -> None:
        self.vocabulary = Vocabulary(file)
        self.size = len(self.vocabulary.spellings)
        self.end_tokens = self.vocabulary.end_tokens
        self.controls = AddedTokens(self.vocabulary.of_kind(TokenKind.CONTROL, TokenKind.UNKNOWN))
        self._user_defined = AddedTokens(self.vocabulary.of_kind(TokenKind.USER_DEFINED))
        self._scheme = open_scheme(self.vocabulary)
        self._encode_short_word = lru_cache(_CACHED_WORDS)(self._scheme.encode_word)
        self.bos = self._wanted_bos()  # None where the model asks for none

    def encode(
        self, text: str, special: bool = False, *, continuation: bool = False, limit: int | None = None
    ) -> list[int]:
        """The tokens of a text, with no BOS. Control tokens' spellings stay text unless `special` is set.

        A `continuation` follows other tokens, so it does not get the space that SentencePiece puts before a text.
        A text far past `limit` tokens raises ContextOverflow, with `needed` as a lower bound, before most of it has
        been read. One that is a little past it is returned whole, for the caller to refuse with the exact count.
        """
        return self.encode_parts(self.controls.split(text) if special else [text], continuation, limit)

    def encode_parts(
        self, parts: Iterable[str | int], continuation: bool = False, limit: int | None = None
    ) -> list[int]:
        """As `encode`, for literal texts with tokens between them."""
        tokens: list[int] = []
        for word in self._words(parts, continuation):
            if isinstance(word, int):
                tokens.append(word)
            elif len(word) <= _CACHED_WORD_CHARS:
                tokens += self._encode_short_word(word)
            else:
                if limit is not None and len(word) > _COUNTED_PAST_LIMIT:  # too slow to merge only to be refused
                    _check_room(len(tokens) + self._fewest_tokens(word), limit, slack=0)
                if len(word) > MAX_WORD_CHARS:
                    raise TooLarge(f"The text has over {MAX_WORD_CHARS} characters in a row with no break. Split it.")
                tokens += self._scheme.encode_word(word)
            _check_room(len(tokens), limit, slack=_COUNTED_PAST_LIMIT)
        return tokens

    def with_bos(self, tokens: list[int]) -> list[int]:
        """The start of a context: with BOS first, once, where the model asks for it."""
        return tokens if self.bos is None or tokens[:1] == [self.bos] else [self.bos, *tokens]

    def piece(self, token: int) -> bytes:
        """A token's share of the text, which need not be whole characters. Control tokens have none."""
        return self._scheme.piece(token)

    @cached_property
    def pieces(self) -> list[bytes]:
        return [self._scheme.piece(token) for token in range(self.size)]

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of some tokens. Where they start with BOS, the space that `encode` put first is taken off again."""
        pieces = {token: self.piece(token) for token in set(tokens)}
        text = b"".join(map(pieces.__getitem__, tokens)).decode(errors="replace")
        starts_text = self.bos is None or (len(tokens) > 0 and tokens[0] == self.bos)
        return text.removeprefix(" ") if self._scheme.space_prefix and starts_text else text

    def _words(self, parts: Iterable[str | int], continuation: bool) -> Iterator[str | int]:
        starts_text = not continuation
        for outer in parts:
            for part in [outer] if isinstance(outer, int) else self._user_defined.split(outer):
                if isinstance(part, int):
                    yield part
                else:
                    _check_characters(part)
                    yield from self._scheme.words(" " + part if starts_text and self._scheme.space_prefix else part)
                starts_text = isinstance(part, int)

    def _fewest_tokens(self, word: str) -> int:
        """No token of a word is longer than the longest that can be written with the word's bytes."""
        alphabet = "".join({*word, " "}).encode()  # a word may hold spaces in SentencePiece's spelling
        return len(word) // max([1, *(len(piece) for piece in self.pieces if not piece.strip(alphabet))])

    def _wanted_bos(self) -> int | None:
        wanted = self.vocabulary.setting("add_bos_token", bool)
        # Gemma 4 needs BOS, though files made from its first release say that it does not.
        if wanted is None or isinstance(self._scheme, Gemma4):
            wanted = self._scheme.adds_bos
        if wanted and self.vocabulary.bos is None and isinstance(self._scheme, SentencePiece):
            return self.controls.ids.get("<s>")
        return self.vocabulary.bos if wanted else None


def _check_room(at_least: int, limit: int | None, slack: int) -> None:
    if limit is not None and at_least > limit + slack:
        raise ContextOverflow(
            f"The input needs at least {at_least} tokens, and the context holds {limit}. Shorten it, or raise --ctx.",
            needed=at_least,
            available=limit,
        )


def _check_characters(text: str) -> None:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        raise BadRequest("The text holds half of a surrogate pair. Send whole Unicode characters.") from None
