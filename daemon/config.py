"""How a daemon is set up: the flags of `serve`, under their own names."""

from pathlib import Path

from msgspec import Struct

from tokend.kernels.device_names import is_auto
from tokend.kernels.errors import BadRequest


class Config(Struct, frozen=True, kw_only=True):
    """None leaves the choice to the daemon."""

    model: str | None = None
    lora: list[tuple[Path, float]] | None = None
    mmproj: Path | None = None
    draft_model: str | None = None
    drafts: list[str] | None = None
    device: str = "auto"
    threads: int | None = None
    split: list[float] | None = None
    peer_copy: bool = True
    ctx: int | None = None
    cache_bytes: int | None = None
    cache_dir: Path | None = None
    cache_dir_bytes: int | None = None
    weight_cache: bool = True
    weight_cache_bytes: int | None = None
    trace: Path | None = None
    fail_fast: bool = False
    listen: Path | None = None
    idle_exit: float | None = None

    @property
    def auto_device(self) -> bool:
        return is_auto(self.device)

    def check(self) -> None:
        if self.idle_exit is not None and self.listen is None:
            raise BadRequest("--idle-exit needs --listen; on stdio the daemon exits at the end of its input")
        if self.cache_dir_bytes is not None and self.cache_dir is None:
            raise BadRequest("--cache-dir-bytes needs --cache-dir, which turns the disk cache on")
