"""The daemon's errors, in the words of the command that the user ran.

The daemon speaks of the protocol's fields and of `serve`'s flags, and advice to change those is no use to someone who
has only `ask` or `chat`.
"""

import re
from collections.abc import Collection, Sequence

from tokend.daemon.protocol.commands import JsonObject
from tokend.daemon.protocol.events import Ready
from tokend.daemon.shell.console import harmless
from tokend.daemon.shell.questions import has_images
from tokend.kernels.errors import ContextOverflow, TokendError, Unsupported

SEEING_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

_FLAG_OF_FIELD = {"json_schema": "--schema"}
_SERVE_FLAGS = (
    r"(?<![\w/-])--(cache-bytes|cache-dir-bytes|cache-dir|draft-model|drafts|mmproj|split|no-peer-copy|trace)\b"
)
_SEND_TEXT = r"Send `text`.*"  # ends what is said of a chat template that is missing or broken


def no_template() -> Unsupported:
    return Unsupported("This model has no chat template. Send `text` instead.")


def with_settings(message: str) -> str:
    """A background daemon gets the flags that only `serve` has from the configuration file."""
    return re.sub(_SERVE_FLAGS, r"`\1` in the configuration file", message)


def about_images(error: TokendError, messages: Sequence[JsonObject], ready: Ready) -> TokendError:
    """The daemon names an image by its place in the messages, and knows of no model but its own."""
    if not any(map(has_images, messages)):
        return error
    if isinstance(error, Unsupported) and "images" not in ready.features:
        return Unsupported(f"{error.message} Or use a model that reads images, such as {SEEING_MODEL}.")

    def name(field: re.Match[str]) -> str:
        return str(messages[int(field[1])]["content"][int(field[2])].get("filename", "the image"))

    return type(error)(re.sub(r"^`messages\[(\d+)\]\.content\[(\d+)\]`(?=:)", name, error.message), **error.details)


def reworded(error: TokendError, flags: Collection[str], too_long: str = "send less text") -> TokendError:
    """`flags` are the command's own, and `too_long` is its advice for an input that the context cannot hold."""

    def as_flag(field: re.Match[str]) -> str:
        flag = _FLAG_OF_FIELD.get(field[1], f"--{field[1].replace('_', '-')}")
        return flag if flag in flags else "messages" if field[1] == "messages" else field[0]

    if isinstance(error, ContextOverflow) and {"needed", "available"} <= error.details.keys():
        needed, available = error.details["needed"], error.details["available"]
        message = f"the input takes at least {needed} tokens, and the model's context holds {available}; {too_long}"
    else:
        raw = "Add --raw to have it continue your text, or choose" if "--raw" in flags else "Choose"
        message = re.sub(_SEND_TEXT, f"{raw} a chat model with --model.", error.message)
        message = re.sub(r"`([a-z_]+)(?:\[[^`]*\])?`(?=:| cannot| must| holds| applies)", as_flag, message)
    return type(error)(harmless(with_settings(message)), **error.details)
