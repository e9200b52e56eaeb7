"""What an editor may set, in `initializationOptions` or its configuration."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from tokend.daemon.lsp.window import Limits
from tokend.kernels.errors import BadRequest

REWRITES = {
    "Add documentation": "Add a short documentation comment, and change nothing else.",
    "Add types": "Add type annotations, and change nothing else.",
    "Fix mistakes": "Fix any mistakes.",
    "Simplify": "Make it simpler, without changing what it does.",
}

_Lines = Annotated[int, Meta(ge=0, le=100_000)]


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    max_tokens: Annotated[int, Meta(ge=1, le=100_000)] = Limits().max_tokens
    max_lines: Annotated[int, Meta(ge=1, le=100_000)] = 8
    lines_before: _Lines = Limits().lines_before
    lines_after: _Lines = Limits().lines_after
    recent_files: Annotated[int, Meta(ge=0, le=16)] = 2
    warm: bool = True
    completion_items: bool | None = None  # by default, for editors that have no inline completion
    rewrites: Annotated[dict[str, str], Meta(max_length=64)] = field(default_factory=REWRITES.copy)

    def updated(self, given: object) -> "Settings":
        """Editors send the settings either bare or under the server's name."""
        if isinstance(given, dict):
            given = given.get("tokend", given)
        if not given:  # Lua's empty table arrives as a list
            return self
        try:
            return msgspec.convert({**msgspec.structs.asdict(self), **msgspec.convert(given, dict)}, Settings)
        except msgspec.ValidationError as error:
            raise BadRequest(f"the settings were not changed: {error}") from None

    def limits(self, context: int = Limits().context) -> Limits:
        return Limits(
            lines_before=self.lines_before, lines_after=self.lines_after, context=context, max_tokens=self.max_tokens
        )
