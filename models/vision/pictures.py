"""From a picture file's bytes to upright RGB pixels. Pillow is imported at the first picture."""

from __future__ import annotations

import io
import re
import struct
import warnings
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from tokend.kernels.errors import BadRequest, TooLarge
from tokend.models.cancellation import Cancelled, check_cancelled

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

MAX_BYTES = 64 << 20
MAX_PIXELS = 1 << 26  # enough for a photo of 64 megapixels
MAX_SIDE = 65535  # resizing needs memory for each row and column, however few the pixels
MAX_SCANS = 100  # of a progressive JPEG, which usually has ten. Each may be a few bytes, and a pass over all pixels

_SIGNATURES = {"PNG": rb"\x89PNG\r\n\x1a\n", "JPEG": rb"\xff\xd8\xff", "WebP": rb"RIFF.{4}WEBP", "GIF": rb"GIF8[79]a"}
_JPEG_SCAN = rb"\xff\xda\x00(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)"  # its marker, header length and count of colours
_MAX_READS = 300_000  # a PNG with a chunk for each of MAX_SIDE rows takes three for each
_STRIP_PIXELS = 1 << 20

# It warns of odd EXIF data, which is ignored, and of sizes that are refused anyway.
warnings.filterwarnings("ignore", module=r"PIL\.(TiffImagePlugin|Image)$")


class Picture(Struct, frozen=True, eq=False):
    image: Image  # RGB
    digest: bytes  # SHA-256 of its size and pixels, so the same for any file that shows it

    @property
    def width(self) -> int:
        return self.image.width

    @property
    def height(self) -> int:
        return self.image.height


def picture_format(start: bytes) -> str | None:
    """Going by a file's first 12 bytes. None for anything but the formats that `open_picture` reads."""
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, start, re.DOTALL)), None)


def open_picture(data: bytes) -> Picture:
    """An animation gives its first frame. What is transparent lies on white."""
    if len(data) > MAX_BYTES:
        raise TooLarge(f"The image has {len(data)} bytes, and the limit is {MAX_BYTES}. Scale it down.")
    if (name := picture_format(data)) is None:
        raise BadRequest("The image is not a PNG, JPEG, WebP or GIF file. Convert it to one of those.")
    from PIL.Image import DecompressionBombError

    try:
        image = _decode(data, name)
    except (TooLarge, Cancelled):
        raise
    except DecompressionBombError:  # from a GIF's frame, which may be larger than the file says at first
        raise TooLarge(f"The image has over {MAX_PIXELS} pixels, which is the limit. Scale it down.") from None
    except Exception as error:  # Pillow's readers raise errors of many kinds
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise BadRequest(f"The image is a damaged {name} file: {cause}. Save it again.") from None
    return Picture(image, _digest(image))


class _Reader(io.BytesIO):
    """Pillow reads a block at a time, which is when decoding can be cancelled.

    It walks through junk byte by byte and keeps every segment of a header, so counting reads bounds time and memory.
    """

    _reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        check_cancelled()
        self._reads += 1
        if self._reads > _MAX_READS:
            raise RuntimeError("it is in more pieces than any picture needs")
        return super().read(size)


def _decode(data: bytes, name: str) -> Image:
    from PIL.GifImagePlugin import GifImageFile
    from PIL.JpegImagePlugin import JpegImageFile
    from PIL.PngImagePlugin import PngImageFile
    from PIL.WebPImagePlugin import WebPImageFile

    # Not `Image.open`, which warns of large pictures by a limit of its own, and does not say why a header is bad.
    readers: dict[str, Callable[[_Reader], ImageFile]]
    readers = {"PNG": PngImageFile, "JPEG": JpegImageFile, "WebP": WebPImageFile, "GIF": GifImageFile}
    file = readers[name](_Reader(data))
    if max(file.size) > MAX_SIDE or file.width * file.height > MAX_PIXELS:
        raise TooLarge(
            f"The image is {file.width} by {file.height}, and the limit is {MAX_PIXELS} pixels, "
            f"with at most {MAX_SIDE} on a side. Scale it down."
        )
    if name == "JPEG" and next(islice(re.finditer(_JPEG_SCAN, data), MAX_SCANS, None), None):
        raise TooLarge(f"The image has over {MAX_SCANS} scans, which is the limit. Save it again.")
    readers[name](_Reader(data)).verify()  # a PNG's checksums, which decoding skips
    if name == "PNG" and "transparency" in file.info:
        file.info["transparency"] = _decoded_colour(file.info["transparency"], depth=data[24], mode=file.mode)
    file.load()
    orientation = None
    with suppress(SyntaxError, ValueError, struct.error):  # viewers too show a picture whose EXIF is unreadable
        orientation = file.getexif().get(0x0112)
    return _upright(_as_rgb(file), orientation)


def _decoded_colour(transparent: Any, depth: int, mode: str) -> Any:
    """Pillow brings a PNG's pixels to 8 bits, but not the colour that it names as transparent."""
    if mode == "L":
        return transparent * 255 // ((1 << depth) - 1)
    return tuple(part >> depth - 8 for part in transparent) if mode == "RGB" else transparent


def _as_rgb(image: Image) -> Image:
    from PIL.Image import new

    if image.mode == "I;16":
        image = _as_8_bits(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    page = new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page


def _as_8_bits(grey: Image) -> Image:
    """Pillow would clip the values at 255, and so turn nearly all of them white."""
    import numpy as np
    from PIL.Image import fromarray

    values = np.asarray(grey)
    image = fromarray((values >> 8).astype(np.uint8))
    if "transparency" in grey.info:
        image.putalpha(fromarray(values != grey.info["transparency"]))
    return image


def _upright(image: Image, orientation: object) -> Image:
    """Not `ImageOps.exif_transpose`, which writes the other tags back and fails on those that it cannot write."""
    from PIL.Image import Transpose

    turns: dict[object, Transpose] = {
        2: Transpose.FLIP_LEFT_RIGHT,
        3: Transpose.ROTATE_180,
        4: Transpose.FLIP_TOP_BOTTOM,
        5: Transpose.TRANSPOSE,
        6: Transpose.ROTATE_270,
        7: Transpose.TRANSVERSE,
        8: Transpose.ROTATE_90,
    }
    return image.transpose(turns[orientation]) if orientation in turns else image


def _digest(image: Image) -> bytes:
    import hashlib

    digest, step = hashlib.sha256(struct.pack("<II", *image.size)), _STRIP_PIXELS // image.width
    for top in range(0, image.height, step):
        check_cancelled()
        digest.update(image.crop((0, top, image.width, min(top + step, image.height))).tobytes())
    return digest.digest()
