"""A conversation as tokens, through the model's own template.

Only the template may write a control token, or an image's marker. Wherever the input spells one, its first character is
swapped for a mask before rendering, and swapped back once the template's own have been picked out. The text between
them is then tokenized whole, so the tokens are those of the plain rendering in every other respect.
"""

import heapq
import io
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, count, groupby
from typing import Any

import msgspec

from tokend.kernels.errors import BadRequest, Unsupported
from tokend.models.cancellation import check_cancelled
from tokend.models.gguf_file import GGUFFile
from tokend.models.text.added_tokens import AddedTokens
from tokend.models.text.messages import JsonObject, check_continuation, check_tools, prepare_messages
from tokend.models.text.template import TemplateRenderer, unmask
from tokend.models.text.tokenizer import Tokenizer

_TEMPLATE_KEY = "tokenizer.chat_template"
_FIRST_MASK = 0x20000  # rare ideographs: printable and caseless, so templates' filters leave them alone
_SCANNED_CHARS = 1 << 18  # in one call, which holds the GIL
_IMAGE = -1  # an image's marker, among tokens
_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


class Rendered(msgspec.Struct, frozen=True):
    tokens: list[int]
    omitted: list[str]  # what the template shows in no form, such as "tools" or "messages[2]"
    image_order: list[int] = []  # the images as they come in `tokens`, by their places among those of the messages


class ImageLayouts(msgspec.Struct, frozen=True):
    marker: str  # what the template writes for an image
    layouts: Sequence[Sequence[str | int]]  # the text and ids that replace it, for each image part of the messages


class Chat:
    """Costs nothing until it is used, so a missing or broken template disables nothing else. Thread-safe."""

    def __init__(self, file: GGUFFile, tokenizer: Tokenizer) -> None:
        self._metadata = file.metadata
        self._tokenizer = tokenizer
        self._renderer = TemplateRenderer()
        self._reserved_by_marker: dict[str, _Reserved] = {}

    def encode(
        self,
        messages: Sequence[JsonObject],
        tools: Sequence[JsonObject] | None = None,
        template_args: JsonObject | None = None,
        limit: int | None = None,
    ) -> list[int]:
        return self.render(messages, tools, template_args, limit).tokens

    def render(
        self,
        messages: Sequence[JsonObject],
        tools: Sequence[JsonObject] | None = None,
        template_args: JsonObject | None = None,
        limit: int | None = None,
        images: ImageLayouts | None = None,
    ) -> Rendered:
        """A whole context, BOS included, with the assistant's turn opened. `limit` is as for `Tokenizer.encode`."""
        check_tools(tools or ())
        prepared = prepare_messages(messages)
        check_continuation(template_args or {}, prepared[-1])
        given = {"messages": prepared, "tools": list(tools) if tools else None}
        for name in given.keys() & (template_args or {}).keys():
            raise BadRequest(f"`template_args.{name}` is not allowed. Give `{name}` as a field of the command.")
        given |= template_args or {}
        source = self._source(with_tools=bool(tools))
        marker = images.marker if images else ""
        reserved = self._reserved(marker)
        opens_turn = not given.get("continue_final_message")
        variables = {"add_generation_prompt": opens_turn, "documents": None, **self._named_tokens}
        try:
            as_json = msgspec.json.encode(given).decode()
            if (
                limit is not None
                and len(as_json) > _SCANNED_CHARS
                and self._tokenizer.fewest_tokens(len(as_json)) > limit
            ):
                # Masking so much is slow. It most likely overflows, but only the template knows what it leaves out.
                self._tokenizer.require_room(len(self._renderer.render(source, variables | given, {}).text), limit)
            masks = reserved.choose_masks(source + as_json)
            variables |= reserved.masked(given, masks)
        except RecursionError:
            raise BadRequest("The `arguments` of a tool call in `messages` nest too deeply. Flatten them.") from None
        rendering = self._renderer.render(source, variables, masks, marker)
        text, order = rendering.text, rendering.images
        parts: Iterator[str | int]
        parts = (part if isinstance(part, int) else unmask(part, masks) for part in reserved.tokens.split(text))
        if len(order) != len(images.layouts if images else ()):
            raise BadRequest("The conversation has lost its images. Send all the `messages` again, without `append`.")
        if images:
            if (num_markers := (listed := list(parts)).count(_IMAGE)) != len(order):
                raise BadRequest(
                    f"`messages` has {len(order)} image(s), but the model's chat template wrote {marker} "
                    f"{num_markers} time(s). It must write one for each image."
                )
            parts = _with_images(listed, [images.layouts[number] for number in order])
        tokens = self._tokenizer.encode_parts(parts, limit=limit, num_chars=len(text))
        return Rendered(self._tokenizer.with_bos(tokens), rendering.omitted, order)

    def _source(self, with_tools: bool) -> str:
        source = (with_tools and self._metadata.get(f"{_TEMPLATE_KEY}.tool_use")) or self._metadata.get(_TEMPLATE_KEY)
        if not source or not isinstance(source, str):
            raise Unsupported(
                "This model has no chat template. Send `text` instead of `messages`, or use a chat model."
            )
        return source

    @cached_property
    def _named_tokens(self) -> dict[str, str]:
        vocabulary = self._tokenizer.vocabulary
        tokens = {name: vocabulary.named(job) for name, job in _NAMED_TOKENS.items()}
        return {name: vocabulary.spellings[token] for name, token in tokens.items() if token is not None}

    def _reserved(self, image_marker: str) -> "_Reserved":
        if image_marker not in self._reserved_by_marker:
            controls = self._tokenizer.controls
            tokens = AddedTokens({**controls.ids, image_marker: _IMAGE}) if image_marker else controls
            self._reserved_by_marker[image_marker] = _Reserved(tokens)
        return self._reserved_by_marker[image_marker]


def _with_images(parts: list[str | int], layouts: Sequence[Sequence[str | int]]) -> Iterator[str | int]:
    """Each marker gives way to a layout, whose text joins the text around it."""
    upcoming = iter(layouts)
    spliced = chain.from_iterable(next(upcoming) if part == _IMAGE else [part] for part in parts)
    for are_texts, run in groupby(spliced, key=lambda part: isinstance(part, str)):
        pieces = list(run)
        yield from ["".join(map(str, pieces))] if are_texts else pieces


class _Reserved:
    """The spellings that only the template may write: control tokens, and the marker of an image."""

    def __init__(self, tokens: AddedTokens) -> None:
        self.tokens = tokens

    @cached_property
    def _openings(self) -> frozenset[str]:
        """Every unfinished spelling of a control token."""
        return frozenset(spelling[:end] for spelling in self.tokens.ids for end in range(1, len(spelling)))

    @cached_property
    def _longest_opening(self) -> int:
        return max(map(len, self._openings), default=0)

    @cached_property
    def _initials(self) -> list[str]:
        return sorted({spelling[0] for spelling in self.tokens.ids})

    def choose_masks(self, everything: str) -> dict[str, str]:
        used: set[str] = set()
        for start in range(0, 0 if everything.isascii() else len(everything), _SCANNED_CHARS):
            check_cancelled()
            used.update(everything[start : start + _SCANNED_CHARS])
        unused = (mask for mask in map(chr, count(_FIRST_MASK)) if mask not in used)
        return dict(zip(self._initials, unused, strict=False))

    def masked(self, value: Any, masks: dict[str, str]) -> Any:
        if isinstance(value, dict):
            return {self.masked(key, masks): self.masked(item, masks) for key, item in value.items()}
        if isinstance(value, list):
            return [self.masked(item, masks) for item in value]
        check_cancelled()
        if not isinstance(value, str):
            return value
        masked, done = io.StringIO(), 0
        for place in self._control_starts(value):
            if place >= done:
                masked.write(value[done:place] + masks[value[place]])
                done = place + 1
        return masked.getvalue() + value[done:]

    def _control_starts(self, text: str) -> Iterator[int]:
        """Where a control token is spelled, or begun so near the end that what the template adds could finish it."""
        end = len(text.rstrip())
        begun = (at for at in range(max(0, end - self._longest_opening), end) if text[at:end] in self._openings)
        return heapq.merge(self._spelled_at(text), begun)

    def _spelled_at(self, text: str) -> Iterator[int]:
        place = 0
        while found := self.tokens.find(text, place):
            yield found[0]
            place = found[0] + 1
