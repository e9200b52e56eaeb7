"""A model's tokens as its GGUF metadata lists them: spellings, kinds, and those with a job."""

from collections.abc import Iterable, Mapping
from enum import IntEnum
from functools import cached_property
from typing import TypeVar

import numpy as np
from msgspec import Struct

from tokend.kernels.errors import BadModel
from tokend.models.gguf_file import GGUFFile
from tokend.models.string_table import StringIndex, StringTable

T = TypeVar("T")


class TokenKind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # has no text, and text becomes it only on request
    USER_DEFINED = 4  # has text, and its spelling always becomes it
    UNUSED = 5
    BYTE = 6


class InfillMarkers(Struct, frozen=True):
    prefix: int | None
    suffix: int | None
    middle: int | None
    pad: int | None
    repository: int | None
    file: int | None


# For each of InfillMarkers' fields: its metadata keys, then its well-known spellings.
_INFILL = {
    "prefix": (
        "fim_pre prefix",
        "<|fim_prefix|> <fim_prefix> <fim-prefix> <｜fim▁begin｜> ▁<PRE> <PRE> <|code_prefix|>",
    ),
    "suffix": (
        "fim_suf suffix",
        "<|fim_suffix|> <fim_suffix> <fim-suffix> <｜fim▁hole｜> ▁<SUF> <SUF> <|code_suffix|>",
    ),
    "middle": ("fim_mid middle", "<|fim_middle|> <fim_middle> <fim-middle> <｜fim▁end｜> ▁<MID> <MID> <|code_middle|>"),
    "pad": ("fim_pad", "<|fim_pad|> <fim_pad> <fim-pad>"),
    "repository": ("fim_rep", "<|repo_name|> <|fim_repo|> <repo_name> <reponame> <fim-repo>"),
    "file": ("fim_sep", "<|file_sep|> <|file_separator|> <file_sep> <filename>"),
}
# Files name one end token at most for each job, and models use more.
_END_SPELLINGS = (
    *("<|endoftext|>", "<|im_end|>", "<|end|>"),  # GPT-2, ChatML, Phi
    *("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "</s>", "▁<EOT>", "<EOT>"),  # Llama and Mistral
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
    *("<|return|>", "<|call|>"),  # gpt-oss
    *("<｜end▁of▁sentence｜>", "<|EOT|>"),  # DeepSeek
    *("[EOS]", "[EOT]"),  # Kimi
    *("<|filename|>", "<|reponame|>"),  # Granite 4. As markers of files they make its infill no better
    "<|eot|>",  # Muse, whose <|eom|> ends one message of a turn
)
_HARMONY = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")  # gpt-oss's message frame
# Some vocabularies learnt these from HTML, so they have a job only where the file calls them control tokens.
_ALSO_PLAIN_TEXT = {"</s>", "<EOT>", "[EOS]", "[EOT]", "<PRE>", "<SUF>", "<MID>", "<filename>"}


class Vocabulary:
    def __init__(self, file: GGUFFile) -> None:
        self.path = file.path
        self._metadata = file.metadata
        self.spellings = self.strings("tokens")
        if not self.spellings:
            raise self.damaged("tokens", "is empty")
        self.ids: Mapping[str, int] = StringIndex(self.spellings, last=True)
        self._kinds = self._read_kinds()
        self.bos = self.named("bos")
        self.eos = self.named("eos")
        self.infill = InfillMarkers(**{job: self._marker(*known) for job, known in _INFILL.items()})
        self.end_tokens = self._find_end_tokens()
        self.suppressed = self._read_suppressed()  # those that a decode must never draw
        # Converters often mark such tokens as user-defined, which would let a user's text end the turn.
        markers = [self.bos, self.infill.prefix, self.infill.suffix, self.infill.middle, *self._spelled(_HARMONY)]
        for token in [*markers, *self.end_tokens]:
            if token is not None and len(self.spellings[token]) > 1 and self._looks_like_markup(token):
                self._kinds[token] = TokenKind.CONTROL

    @cached_property
    def space_stripping(self) -> frozenset[int]:
        """The tokens that swallow any whitespace after them. No key says so, and Phi-3's template relies on it."""
        if (self._metadata.get("general.architecture"), self.setting("model", str)) != ("phi3", "llama"):
            return frozenset()
        added = self.of_kind(TokenKind.CONTROL, TokenKind.USER_DEFINED)
        return frozenset(token for spelling, token in added.items() if spelling not in ("<s>", "<|endoftext|>"))

    def kind(self, token: int) -> int:
        return self._kinds[token]

    def of_kind(self, *kinds: TokenKind) -> dict[str, int]:
        """Ids by spelling."""
        found = np.concatenate([np.flatnonzero(np.frombuffer(self._kinds, np.uint8) == kind) for kind in kinds])
        return {spelling: token for token in found.tolist() if (spelling := self.spellings[token])}

    def setting(self, key: str, kind: type[T]) -> T | None:
        value = self._metadata.get(f"tokenizer.ggml.{key}")
        if value is None or isinstance(value, kind):
            return value
        raise self.damaged(key, f"is not of type {kind.__name__}")

    def strings(self, key: str) -> StringTable:
        table = self._metadata.get(f"tokenizer.ggml.{key}")
        return table if isinstance(table, StringTable) else StringTable.of(self.array(key, str))

    def array(self, key: str, *kinds: type[T]) -> list[T]:
        values = self.setting(key, list)
        if values is None:
            raise self.damaged(key, "is missing")
        if values and not isinstance(values[0], kinds):
            raise self.damaged(key, f"is not a list of {kinds[0].__name__}")
        return values

    def scores(self) -> list[float]:
        scores = self.array("scores", float, int)
        if len(scores) != len(self.spellings):
            raise self.damaged("scores", f"has {len(scores)} entries for {len(self.spellings)} tokens")
        return scores

    def required(self, job: str, spelling: str) -> int:
        """The token that the metadata names for a job, or else the one with the usual spelling."""
        token = self.named(job)
        if token is None and (token := self.ids.get(spelling)) is None:
            raise self.damaged(f"{job}_token_id", f"is missing, and there is no token {spelling}")
        return token

    def named(self, job: str) -> int | None:
        """The token that the metadata names for a job, such as "bos"."""
        token = self.setting(f"{job}_token_id", int)
        if token is None or token in (-1, 2**32 - 1):
            return None
        if not 0 <= token < len(self.spellings):
            raise self.damaged(f"{job}_token_id", f"is {token}, but there are {len(self.spellings)} tokens")
        return token

    def damaged(self, key: str, problem: str) -> BadModel:
        return BadModel(f"{self.path}: tokenizer.ggml.{key} {problem}. Download or convert the model again.")

    def _read_kinds(self) -> bytearray:
        if self.setting("token_type", list) is None:
            return bytearray([TokenKind.NORMAL]) * len(self.spellings)
        try:
            kinds = bytearray(self.array("token_type", int))
        except ValueError:
            raise self.damaged("token_type", "holds an unknown type") from None
        if len(kinds) != len(self.spellings):
            raise self.damaged("token_type", f"has {len(kinds)} entries for {len(self.spellings)} tokens")
        return kinds

    def _looks_like_markup(self, token: int) -> bool:
        return self._kinds[token] != TokenKind.BYTE and self.spellings[token].endswith((">", "]"))

    def _spelled(self, spellings: Iterable[str]) -> list[int]:
        return [
            self.ids[spelling]
            for spelling in spellings
            if spelling in self.ids
            and (spelling not in _ALSO_PLAIN_TEXT or self._kinds[self.ids[spelling]] == TokenKind.CONTROL)
        ]

    def _marker(self, keys: str, spellings: str) -> int | None:
        candidates = [*map(self.named, keys.split()), *self._spelled(spellings.split())]
        return next((token for token in candidates if token is not None), None)

    def _find_end_tokens(self) -> frozenset[int]:
        ends = {self.eos, self.named("eot"), self.named("eom"), *self._spelled(_END_SPELLINGS)}
        if self.setting("eos_token_ids", list) is not None:  # ollama's files list them all
            ends.update(token for token in self.array("eos_token_ids", int) if 0 <= token < len(self.spellings))
        ends |= {self.infill.pad, self.infill.repository, self.infill.file}  # the model has left the hole
        if "<|return|>" in self.ids and "<|call|>" in self.ids:
            ends.discard(self.ids.get("<|end|>"))  # in gpt-oss it ends the reasoning, and the answer follows
        if "[gMASK]" in self.ids:
            ends.update(self._spelled(("<|user|>", "<|observation|>")))  # GLM ends its turn by opening the next
        return frozenset(token for token in ends if token is not None)

    def _read_suppressed(self) -> frozenset[int]:
        if self.setting("suppress_tokens", list) is None:
            return frozenset()
        # Converters copy the list unchecked, and an id that is no token can never be drawn anyway.
        tokens = frozenset(token for token in self.array("suppress_tokens", int) if 0 <= token < len(self.spellings))
        if len(tokens) == len(self.spellings):
            raise self.damaged("suppress_tokens", "leaves no token to draw")
        return tokens
