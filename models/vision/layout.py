"""What stands for a picture in a prompt."""

from msgspec import Struct


class Tile(Struct, frozen=True):
    """The rows that one input of the image encoder becomes.

    With a `grid` of (height, width), rope positions follow it: if the tile starts at position p, its row (r, c) has
    the position (p, p + r, p + c), and the token after it has p + max(grid).
    """

    rows: int
    grid: tuple[int, int] | None = None


# Plain text, which is tokenized together with the text around it; token ids; and tiles.
Layout = list[str | int | Tile]
