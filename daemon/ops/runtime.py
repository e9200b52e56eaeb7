"""What ops work with, and the steps that several of them take."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import cast

from tokend.daemon.decoding.decoder import Decoders
from tokend.daemon.engine.engine import Engine
from tokend.daemon.engine.request import Offload, Op, Request, Result
from tokend.daemon.engine.scheduling.sequences import LoadSequence, Sequence
from tokend.daemon.ops.conversations import Conversations
from tokend.daemon.ops.vision import Vision
from tokend.daemon.protocol.commands import BaseCommand
from tokend.daemon.protocol.limits import FIRST_IMAGE_ID
from tokend.kernels.errors import BadRequest, ContextOverflow
from tokend.kernels.state import PAGE_TOKENS
from tokend.kernels.weights import Floats
from tokend.models.text.infill import encode_infill
from tokend.models.text.tokenizer import Tokenizer

DEFAULT_SESSION = "default"


def session_of(command: BaseCommand) -> str:
    return command.session or DEFAULT_SESSION


def off_thread(function: Callable[[], Result], *, cancellable: bool = True) -> Op[Result]:
    return cast(Result, (yield Offload(function, cancellable)))


def require_tokens(request: Request, op: str) -> None:
    if not request.session.tokens:
        raise BadRequest(
            f"`{op}` needs a context, and the session {request.turn.session!r} is empty; `prefill` it first "
            "(a `generate` that names no `session` leaves nothing behind)"
        )


class BaseRuntime:
    """What the ops of every kind of model have."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def is_image_id(self, token: int) -> bool:
        return False

    def check_ids(self, tokens: Iterable[int], field: str) -> None:
        if self.is_image_id(highest := max(tokens, default=0)):
            raise BadRequest(
                f"`{field}` holds the id {highest}, which stands for a row of an image and does not carry it; "
                "give images in `messages`"
            )
        if highest >= self.tokenizer.size:
            raise BadRequest(
                f"`{field}` holds the id {highest}, but this model's ids run from 0 to {self.tokenizer.size - 1}"
            )


class Runtime(BaseRuntime):
    def __init__(
        self, engine: Engine, tokenizer: Tokenizer, decoders: Decoders, conversations: Conversations, vision: Vision
    ) -> None:
        super().__init__(tokenizer)
        self.engine = engine
        self.decoders = decoders
        self.conversations = conversations
        self.vision = vision
        self.can_infill = not encode_infill(tokenizer, "", "").prefix_only

    def is_image_id(self, token: int) -> bool:
        return self.vision.available and FIRST_IMAGE_ID <= token < 2**31

    def require_room(self, needed: int, what: str) -> None:
        if needed > self.engine.context:
            raise ContextOverflow(
                f"{what} takes the context to {needed} tokens, and a session holds {self.engine.context}; shorten "
                "it, or raise --ctx and --cache-bytes",
                needed=needed,
                available=self.engine.context,
            )

    def run(self, sequence: Sequence) -> Op[None]:
        """Runs a sequence, from the longest prefix that memory or the disk cache has."""
        if self.engine.disk and len(sequence.tokens) >= PAGE_TOKENS:
            yield from self._load_from_disk(sequence)
        if sequence.tokens:
            yield from self.go_on(sequence)

    def go_on(self, sequence: Sequence) -> Op[None]:
        """Runs a sequence from where it stands."""
        yield [sequence]
        yield from self.pass_images(sequence)

    def pass_images(self, sequence: Sequence) -> Op[None]:
        """Runs a sequence on to its end, if it has stopped at an image. It stops at each, for the image's rows."""
        while sequence.missing_tiles():
            yield from self.vision.supply(sequence)
            yield [sequence]

    def last_hidden_row(self, request: Request) -> Op[Floats]:
        """Computes whatever the session's state lacks. It stays pinned until the op runs another sequence."""
        session = request.session
        sequence = Sequence(request, session.tokens, session.images, session.num_computed_tokens)
        yield from self.run(sequence)
        session.num_computed_tokens = len(session.tokens)
        assert sequence.block_table.checkpoint
        return sequence.block_table.checkpoint.hidden

    def _load_from_disk(self, sequence: Sequence) -> Op[None]:
        assert self.engine.disk
        files, tokens = self.engine.disk.files, sequence.tokens
        num_in_memory = self.engine.cache.tree.find(tokens).position
        if num_in_memory == len(tokens):
            return
        if hit := (yield from off_thread(partial(files.find, tokens, num_in_memory, sequence.images.digests()))):
            loading = LoadSequence(sequence.request, tokens, hit.length, hit.window_start, partial=True)
            yield [loading]
            if target := loading.target():
                load = partial(files.load, hit, *target, loading.block_table.position)
                if loaded := (yield from off_thread(load)):
                    self.engine.meter.counters.disk_hits += 1
                    loading.filled(loaded.hidden)
