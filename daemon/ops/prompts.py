"""From a command's input to a session's tokens."""

from array import array
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from tokend.daemon.engine.images import NO_IMAGES, PromptImages
from tokend.daemon.engine.memory.tree import Tokens
from tokend.daemon.engine.request import Op, Request
from tokend.daemon.engine.sessions import Session
from tokend.daemon.ops.runtime import Runtime, off_thread
from tokend.daemon.protocol.commands import WithInput
from tokend.models.text.infill import encode_infill

FORKED_IMAGES = 4  # the last of a prompt, after which another question may come


class Prompt(Struct, frozen=True):
    """A session's whole new context."""

    tokens: Tokens
    images: PromptImages = NO_IMAGES
    conversation: bytes | None = None
    num_kept_tokens: int = 0  # leading ones that an append left in place, which count as neither cached nor computed
    omitted: list[str] = []  # what of the conversation its template does not show
    forks: tuple[int, ...] = ()  # positions at which the next prompt is likely to part from this one
    disk_cache: bool = True  # whether it, and the reply to it, may be written there


def accept_input(command: WithInput, request: Request, runtime: Runtime) -> None:
    """The checks that need no session. A text is tokenized only when its turn comes, which may be never."""
    runtime.check_ids(command.tokens or (), "tokens")
    if command.infill is not None and not runtime.can_infill:
        request.done.infill = "prefix_only"


def read_input(command: WithInput, request: Request, runtime: Runtime, limit: int | None) -> Op[Prompt]:
    """A text far past `limit` tokens is refused, unread. The caller refuses one that is only a little past."""
    build = partial(_build_prompt, command, request.session, runtime, limit)
    prompt = build() if command.tokens is not None else (yield from off_thread(build))
    request.done.omitted = prompt.omitted or None
    return prompt


def _build_prompt(command: WithInput, session: Session, runtime: Runtime, limit: int | None) -> Prompt:
    tokenizer = runtime.tokenizer
    if command.messages is not None:
        return _render(command, session, runtime, limit)
    if (infill := command.infill) is not None:
        files = [(file.name, file.text) for file in infill.files]
        laid_out = encode_infill(tokenizer, infill.prefix, infill.suffix, files, limit, infill.typed, infill.name)
        tokens = array("i", tokenizer.with_bos(laid_out.tokens))
        return Prompt(tokens, forks=(len(tokens) - laid_out.num_typed_tokens,))
    kept = session.tokens if command.append else array("i")
    if command.tokens is not None:
        added = command.tokens
    else:
        added = tokenizer.encode(command.text or "", command.special, continuation=bool(kept), limit=limit)
        if not kept:
            added = tokenizer.with_bos(added)
    return Prompt(kept + array("i", added), session.images if kept else NO_IMAGES, num_kept_tokens=len(kept))


def _render(command: WithInput, session: Session, runtime: Runtime, limit: int | None) -> Prompt:
    from tokend.models.text.chat import ImageLayouts
    from tokend.models.text.messages import take_images

    messages, parts = take_images(command.messages or [])
    images = list(session.images.images) if command.append and session.conversation else []
    layouts = None
    if images or parts:
        store = runtime.vision.store()
        images = store.read(parts, images, limit)
        layouts = ImageLayouts(store.projector.marker, [image.layout for image in images])
    earlier = session.images.plain(session.tokens), session.conversation
    rendered, conversation = runtime.conversations.render(replace(command, messages=messages), *earlier, limit, layouts)
    tokens = array("i", rendered.tokens)
    placed = PromptImages(tokens, images, rendered.image_order)
    return Prompt(tokens, placed, conversation, omitted=rendered.omitted, forks=tuple(placed.ends()[-FORKED_IMAGES:]))
