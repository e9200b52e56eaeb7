import io
import random
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from tokend.kernels.errors import BadRequest, TooLarge
from tokend.models.cancellation import Cancelled, cancellation_check
from tokend.models.vision.pictures import MAX_BYTES, MAX_SCANS, MAX_SIDE, open_picture, picture_format

FORMATS = ["PNG", "JPEG", "WebP", "GIF"]
NOISE = np.random.RandomState(0).randint(0, 256, (24, 40, 3), np.uint8)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels(image, kind="PNG", **options):
    return np.asarray(open_picture(saved(image, kind, **options)).image)


def chunk(kind, content=b""):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def png(width, height, depth, colour_type, *chunks):
    header = chunk(b"IHDR", struct.pack(">IIBB3x", width, height, depth, colour_type))
    return b"\x89PNG\r\n\x1a\n" + header + b"".join(chunks) + chunk(b"IEND")


def png_claiming(width, height):
    return png(width, height, 8, 0, chunk(b"IDAT", zlib.compress(bytes(2))))


def test_the_digest_is_of_the_pixels_and_their_shape():
    changed = NOISE.copy()
    changed[-1, -1, -1] ^= 1
    files = [saved(Image.fromarray(values)) for values in (NOISE, changed, NOISE.reshape(40, 24, 3))]
    first, *others = (open_picture(file).digest for file in files)
    assert first not in others
    same = open_picture(saved(Image.fromarray(NOISE), "WebP", lossless=True))
    assert (same.digest, same.width, same.height) == (first, 40, 24)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WebP"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_photo_is_turned_upright(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(Image.fromarray(NOISE), kind, exif=exif)
    picture = open_picture(data)
    assert np.array_equal(picture.image, ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert picture.width == (24 if 5 <= orientation <= 8 else 40)


def test_unreadable_exif_is_no_reason_to_refuse():
    assert np.array_equal(pixels(Image.fromarray(NOISE), exif=b"Exif\0\0not a TIFF"), NOISE)


def test_what_is_transparent_lies_on_white():
    rgba = Image.fromarray(np.array([[[10, 20, 30, 255], [10, 20, 30, 0], [0, 0, 0, 128]]], np.uint8))
    expected = [[[10, 20, 30], [255] * 3, [127] * 3]]
    assert pixels(rgba).tolist() == pixels(rgba, "WebP", lossless=True).tolist() == expected
    assert pixels(rgba.convert("LA")).tolist() == [[[18] * 3, [255] * 3, [127] * 3]]
    palette = Image.frombytes("P", (3, 1), bytes([0, 1, 2]))
    palette.putpalette([10, 20, 30, 40, 50, 60, 0, 0, 0])
    assert pixels(palette, transparency=bytes([255, 0, 128])).tolist() == expected
    assert pixels(palette, "GIF", transparency=1).tolist() == [[[10, 20, 30], [255] * 3, [0] * 3]]
    assert pixels(palette.convert("RGB"), transparency=(40, 50, 60))[0, 1].tolist() == [255] * 3


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "transparent", "other"),
    [
        (1, 0, "80", "0001", 0),
        (2, 0, "60", "0001", 170),
        (4, 0, "35", "0003", 85),
        (8, 0, "0305", "0003", 5),
        (16, 0, "03010502", "0301", 5),
        (8, 2, "010203 050505", "000100020003", 5),
        (16, 2, "c80164023203 050005000500", "c80164023203", 5),
    ],
)
def test_a_transparent_colour_has_the_files_own_depth(depth, colour_type, row, transparent, other):
    chunks = chunk(b"tRNS", bytes.fromhex(transparent)), chunk(b"IDAT", zlib.compress(bytes.fromhex("00" + row)))
    found = np.asarray(open_picture(png(2, 1, depth, colour_type, *chunks)).image)
    assert found.tolist() == [[[255] * 3, [other] * 3]]


def test_grey_16_bits_and_cmyk():
    deep = Image.fromarray(np.array([[0, 0x1234, 0x8000, 0xFFFF]], np.uint16))
    assert pixels(deep).tolist() == [[[value] * 3 for value in (0, 0x12, 0x80, 0xFF)]]
    assert pixels(deep, transparency=0x1234)[0, :, 0].tolist() == [0, 255, 0x80, 0xFF]
    assert np.array_equal(pixels(Image.fromarray(NOISE[..., 0])), NOISE[..., [0, 0, 0]])
    assert np.array_equal(pixels(Image.fromarray(NOISE[..., 0] > 127)), 255 * (NOISE[..., [0, 0, 0]] > 127))
    assert pixels(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", quality=100)[0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize("kind", ["PNG", "WebP", "GIF"])
def test_an_animation_gives_its_first_frame(kind):
    red, blue = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    assert np.array_equal(pixels(red, kind, save_all=True, append_images=[blue], lossless=True), red)


@pytest.mark.parametrize("data", [b"", b"<svg/>", *(saved(Image.new("L", (4, 4)), kind) for kind in ("BMP", "TIFF"))])
def test_other_formats_are_refused(data):
    assert picture_format(data) is None
    with pytest.raises(BadRequest, match="not a PNG, JPEG, WebP or GIF"):
        open_picture(data)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_cut_short_is_refused(kind):
    data = saved(Image.fromarray(NOISE), kind)
    assert picture_format(data[:12]) == kind
    for length in (12, 30, len(data) // 2, len(data) - 20):
        with pytest.raises(BadRequest, match=f"damaged {kind}"):
            open_picture(data[:length])


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.filterwarnings("ignore")
def test_a_file_with_bytes_changed_opens_or_is_refused(kind):
    rng, whole, refused = random.Random(0), saved(Image.fromarray(NOISE), kind), 0
    for _ in range(60):
        data = bytearray(whole)
        data[rng.randrange(rng.choice([40, len(data)]))] ^= 1 << rng.randrange(8)
        try:
            assert open_picture(bytes(data)).image.mode == "RGB"
        except (BadRequest, TooLarge):
            refused += 1
    assert refused >= (58 if kind == "PNG" else 1)  # only PNG has checksums


def test_too_much_is_refused_from_the_header():
    gif = saved(Image.new("L", (1, 1)), "GIF")
    frame = gif.index(b",\0\0\0\0\1\0\1\0")
    jpeg = saved(Image.new("L", (1, 1)), "JPEG")
    size = jpeg.index(b"\xff\xc0") + 5
    for data in (
        png_claiming(8193, 8192),
        png_claiming(2**31 - 1, 2**31 - 1),
        png_claiming(1, MAX_SIDE + 1),
        gif[:6] + b"\xff" * 4 + gif[10:],
        gif[: frame + 5] + b"\xff" * 4 + gif[frame + 9 :],
        jpeg[:size] + b"\xf0" * 4 + jpeg[size + 4 :],
        jpeg.ljust(MAX_BYTES + 1),
    ):
        with pytest.raises(TooLarge, match="limit"):
            open_picture(data)


def test_a_file_of_countless_pieces_is_refused():
    jpeg, gif = (saved(Image.new("L", (1, 1)), kind) for kind in ("JPEG", "GIF"))
    frame, many = gif.index(b",\0\0\0\0\1\0\1\0"), 400_000
    for data in jpeg[:2] + b"\xff\xe5\0\2" * many + jpeg[2:], gif[:frame] + bytes(many) + gif[frame:]:
        with pytest.raises(BadRequest, match="more pieces"):
            open_picture(data)


def test_a_png_may_have_a_chunk_for_each_row():
    stream = zlib.compress(b"\0\7" * MAX_SIDE, 0)
    chunks = [chunk(b"IDAT", stream[at : at + 2]) for at in range(0, len(stream), 2)]
    assert open_picture(png(1, MAX_SIDE, 8, 0, *chunks)).image.getcolors() == [(MAX_SIDE, (7, 7, 7))]


def test_a_jpeg_may_be_progressive_but_not_without_end():
    data = saved(Image.fromarray(NOISE), "JPEG", progressive=True)
    assert np.array_equal(open_picture(data + random.Random(0).randbytes(8 << 20)).image, Image.open(io.BytesIO(data)))
    with pytest.raises(TooLarge, match="scans"):
        open_picture(data[:-2] + data[data.rindex(b"\xff\xda") : -2] * MAX_SCANS + data[-2:])


def test_decoding_can_be_cancelled():
    def cancel():
        raise Cancelled

    token = cancellation_check.set(cancel)
    with pytest.raises(Cancelled):
        open_picture(saved(Image.fromarray(NOISE)))
    cancellation_check.reset(token)


def test_pillow_waits_for_the_first_picture():
    program = "import sys, tokend.models.vision.pictures; assert not {'PIL', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-P", "-c", program], check=True)
