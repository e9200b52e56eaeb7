"""The flags of `serve`."""

from pathlib import Path

from msgspec import Struct

from tokend.kernels.errors import BadRequest


class ServeOptions(Struct, frozen=True, kw_only=True):
    model: str | None
    draft_model: str | None
    device: str
    threads: int | None
    split: list[float] | None
    peer_copy: bool
    ctx: int | None
    cache_bytes: int | None
    cache_dir: Path | None
    cache_dir_bytes: int | None
    trace: Path | None
    fail_fast: bool
    listen: Path | None
    idle_exit: float | None

    def check(self) -> None:
        if self.idle_exit is not None and self.listen is None:
            raise BadRequest("--idle-exit needs --listen; on stdio the daemon exits at the end of its input")
        if self.cache_dir_bytes is not None and self.cache_dir is None:
            raise BadRequest("--cache-dir-bytes needs --cache-dir, which turns the disk cache on")
