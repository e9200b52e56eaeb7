"""Text to tokens and back, as a GGUF file's metadata defines them. Safe to share between threads."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from types import SimpleNamespace

from tokend.kernels.errors import BadRequest, ContextOverflow, TooLarge
from tokend.models.cancellation import check_cancelled
from tokend.models.gguf_file import GGUFFile
from tokend.models.text.added_tokens import AddedTokens
from tokend.models.text.schemes import Gemma4, SentencePiece, open_scheme
from tokend.models.text.vocabulary import TokenKind, Vocabulary

MAX_WORD_CHARS = 1 << 21  # bounds the time and memory of merging

_CACHED_WORDS = 1 << 15
_CACHED_WORD_CHARS = 96
_WORDS_PER_CHECK = 64  # for cancellation and for the limit
# A text that overflows is told its exact length only while that is quick to find:
_COUNTED_PAST_LIMIT = 1 << 15  # it overflows by at most so many tokens,
_MERGED_PAST_LIMIT = 1 << 15  # and at most so many of its characters are in words too long to be cached


class Tokenizer:
    def __init__(self, file: GGUFFile) -> None:
        self._file = file
        self.vocabulary = Vocabulary(file)
        self.size = len(self.vocabulary.spellings)
        self.end_tokens = self.vocabulary.end_tokens
        self.controls = AddedTokens(self.vocabulary.of_kind(TokenKind.CONTROL, TokenKind.UNKNOWN))
        self._scheme = open_scheme(self.vocabulary)
        self._user_defined = AddedTokens(self._scheme.added_tokens())
        self._encode_short_word = lru_cache(_CACHED_WORDS)(self._scheme.encode_word)
        self.bos = self._wanted_bos()  # None where the model asks for none

    def __reduce__(self) -> tuple[object, ...]:
        """Pickled as the file's path and metadata, which are all that another process needs to build it."""
        return Tokenizer, (SimpleNamespace(path=self._file.path, metadata=self._file.metadata),)

    def encode(
        self, text: str, special: bool = False, *, continuation: bool = False, limit: int | None = None
    ) -> list[int]:
        """The tokens of a text, with no BOS. Control tokens' spellings stay text unless `special` is set.

        A `continuation` follows other tokens, so it does not get the space that SentencePiece puts before a text.
        A text far past `limit` tokens raises ContextOverflow, with `needed` as a lower bound, before most of it has
        been read. One that is a little past it is returned whole, for the caller to refuse with the exact count.
        """
        return self.encode_parts(self.controls.split(text) if special else [text], continuation, limit, len(text))

    def encode_parts(
        self, parts: Iterable[str | int], continuation: bool = False, limit: int | None = None, num_chars: int = 0
    ) -> list[int]:
        """As `encode`, for literal texts with tokens between them. Knowing `num_chars` makes a refusal quicker."""
        tokens: list[int] = []
        num_merged_chars = 0
        if num_chars > _COUNTED_PAST_LIMIT:
            _check_room(self.fewest_tokens(num_chars), limit, slack=_COUNTED_PAST_LIMIT)
        for index, word in enumerate(self._words(parts, continuation)):
            if isinstance(word, int):
                tokens.append(word)
            elif len(word) <= _CACHED_WORD_CHARS:
                tokens += self._encode_short_word(word)
            else:
                num_merged_chars += len(word)
                if limit is not None and num_merged_chars > _MERGED_PAST_LIMIT:
                    at_least = max(len(tokens) + self._fewest_tokens_of(word), self.fewest_tokens(num_chars))
                    _check_room(at_least, limit)
                tokens += self._encode_long_word(word)
            if not index % _WORDS_PER_CHECK:
                check_cancelled()
                _check_room(len(tokens), limit, slack=_COUNTED_PAST_LIMIT)
        return tokens

    def encode_start(self, text: str, enough: int, *, continuation: bool = False) -> list[int]:
        """As `encode`, but it stops at the end of the word that brings it to `enough` tokens."""
        tokens: list[int] = []
        for index, word in enumerate(self._words([text], continuation)):
            if isinstance(word, int):
                tokens.append(word)
            else:
                tokens += (self._encode_short_word if len(word) <= _CACHED_WORD_CHARS else self._encode_long_word)(word)
            if len(tokens) >= enough:
                break
            if not index % _WORDS_PER_CHECK:
                check_cancelled()
        return tokens

    def fewest_tokens(self, num_chars: int) -> int:
        """A lower bound for any text of this length."""
        return num_chars // self._longest_spelling if self._scheme.keeps_length else 0

    def require_room(self, num_chars: int, limit: int) -> None:
        """Raises ContextOverflow if no text of this length fits in `limit` tokens."""
        _check_room(self.fewest_tokens(num_chars), limit)

    def with_bos(self, tokens: list[int]) -> list[int]:
        """The start of a context: with BOS first, once, where the model asks for it."""
        return tokens if self.bos is None or tokens[:1] == [self.bos] else [self.bos, *tokens]

    def piece(self, token: int) -> bytes:
        """A token's share of the text, which need not be whole characters. Control tokens have none."""
        return self._scheme.piece(token)

    @cached_property
    def pieces(self) -> list[bytes]:
        self.vocabulary.spellings.strings()  # all at once is quicker
        return [self._scheme.piece(token) for token in range(self.size)]

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of some tokens. Where they start with BOS, the space that `encode` put first is taken off again."""
        pieces = {token: self.piece(token) for token in set(tokens)}
        text = b"".join(map(pieces.__getitem__, tokens)).decode(errors="replace")
        starts_text = self.bos is None or (len(tokens) > 0 and tokens[0] == self.bos)
        return text.removeprefix(" ") if self._scheme.space_prefix and starts_text else text

    def _words(self, parts: Iterable[str | int], continuation: bool) -> Iterator[str | int]:
        starts_text, strips_space = not continuation, False
        for outer in parts:
            for part in [outer] if isinstance(outer, int) else self._user_defined.split(outer):
                if isinstance(part, int):
                    yield part
                    starts_text, strips_space = True, part in self.vocabulary.space_stripping
                elif not strips_space or (part := part.lstrip()):
                    _check_characters(part)
                    yield from self._scheme.words(" " + part if starts_text and self._scheme.space_prefix else part)
                    starts_text = strips_space = False

    def _encode_long_word(self, word: str) -> list[int]:
        if len(word) > MAX_WORD_CHARS:
            raise TooLarge(f"The text has over {MAX_WORD_CHARS} characters in a row with no break. Split it.")
        return self._scheme.encode_word(word)

    @cached_property
    def _longest_spelling(self) -> int:
        return max(map(len, self.vocabulary.spellings))

    def _fewest_tokens_of(self, word: str) -> int:
        """No token of a word is longer than the longest that can be written with the word's bytes."""
        if not self._scheme.keeps_length:
            return 0
        if len(word) <= _MERGED_PAST_LIMIT:  # merging it is quicker than searching the vocabulary
            return 1
        alphabet = "".join({*word[:MAX_WORD_CHARS], " "}).encode()  # a word may hold spaces in SentencePiece's spelling
        return min(len(word), MAX_WORD_CHARS) // max(
            [1, *(len(piece) for piece in self.pieces if not piece.strip(alphabet))]
        )

    def _wanted_bos(self) -> int | None:
        wanted = self.vocabulary.setting("add_bos_token", bool)
        # Gemma 4 needs BOS, though files made from its first release say that it does not.
        if wanted is None or isinstance(self._scheme, Gemma4):
            wanted = self._scheme.adds_bos
        if wanted and self.vocabulary.bos is None and isinstance(self._scheme, SentencePiece):
            return self.controls.ids.get("<s>")
        return self.vocabulary.bos if wanted else None


def _check_room(at_least: int, limit: int | None, slack: int = 0) -> None:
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
