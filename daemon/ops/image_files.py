"""The bytes of an image, from the `url` of its part. Nothing is fetched."""

import binascii
import os
import re
from urllib.parse import unquote_to_bytes, urlsplit

from tokend.daemon.protocol.limits import IMAGE_BYTES, MIB
from tokend.daemon.storage.private_files import open_regular
from tokend.kernels.errors import BadRequest, IOFailure, NotFound, TooLarge

_DATA_URL = re.compile(r"data:([^,]{0,1024}),", re.IGNORECASE)
_OTHER_URL = re.compile(r"data:|[a-z][a-z0-9+.-]{0,31}://", re.IGNORECASE)
_WANTED = "give a data: URL in base64, a file: URL or a path"


def read_image(url: str) -> bytes:
    if found := _DATA_URL.match(url):
        data = _decode(url[found.end() :], found[1])
    elif url[:5].lower() == "file:":
        data = _read(_path_of(url))
    elif _OTHER_URL.match(url):
        raise BadRequest(f"the daemon does not fetch {url[:80]!r}; {_WANTED}")
    else:
        data = _read(os.path.expanduser(url))
    if len(data) > IMAGE_BYTES:
        raise TooLarge(f"the image has over {IMAGE_BYTES // MIB} MiB, which is the limit; scale it down")
    return data


def _decode(text: str, media_type: str) -> bytes:
    if not media_type.lower().endswith(";base64"):
        raise BadRequest(f"the data: URL is not in base64; {_WANTED}")
    try:
        # Encoders may break lines, and may leave out the padding.
        digits = text.encode("ascii").translate(None, b" \t\r\n")
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except ValueError as error:
        raise BadRequest(f"the data: URL's base64 is damaged ({error})") from None


def _path_of(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise BadRequest(f"{url[:80]!r} is not a sound URL ({error})") from None
    if parts.netloc not in ("", "localhost"):
        raise BadRequest(f"{url[:80]!r} names the host {parts.netloc[:80]!r}; a local file's URL begins with file:///")
    return os.fsdecode(unquote_to_bytes(parts.path))


def _read(path: str) -> bytes:
    try:
        if (descriptor := open_regular(path)) is None:
            raise BadRequest(f"{path[:200]} is not a regular file")
        with open(descriptor, "rb") as file:
            return file.read(IMAGE_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        raise NotFound(f"there is no file {path[:200]}; a relative path starts from the daemon's folder") from None
    except OSError as error:
        raise IOFailure(f"cannot read {path[:200]}: {error.strerror}; {_WANTED}") from None
    except ValueError as error:
        raise BadRequest(f"the path cannot name a file ({error}); {_WANTED}") from None
