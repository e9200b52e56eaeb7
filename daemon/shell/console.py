"""Text from stdin, however it was saved, and remarks on stderr."""

import codecs
import io
import json
import os
import stat
import sys
from collections.abc import Iterator

from tokend.daemon.protocol.limits import LINE_BYTES, MIB
from tokend.kernels.errors import BadRequest, IOFailure, TooLarge

_CHUNK_BYTES = 1 << 16
_CONVERT = "ask reads UTF-8 and UTF-16 text; convert other encodings first, as with `iconv -f WINDOWS-1252 -t UTF-8`"


def remark(message: str) -> None:
    print(f"tokend: {message}", file=sys.stderr, flush=True)


def write(text: str) -> None:
    """At once, and as UTF-8 whatever the locale."""
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def read_text() -> str:
    """All of stdin, without its last line ends. A terminal is not read."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    text = io.StringIO()
    for chunk in _decoded_chunks():
        text.write(chunk)
        _check_length(text.tell(), "the text on stdin")
    if not text.tell() and stat.S_ISREG(os.fstat(0).st_mode):  # unlike an empty pipe, it was surely meant to hold text
        remark("the file on stdin is empty")
    return text.getvalue().rstrip("\n")


def read_lines() -> Iterator[str]:
    """Each line of stdin as soon as it is whole."""
    partial = ""
    for chunk in _decoded_chunks():
        *lines, partial = (partial + chunk).split("\n")
        yield from lines
        _check_length(len(partial), "a line on stdin")
    if partial:
        yield partial


def _check_length(length: int, what: str) -> None:
    if length > LINE_BYTES:
        raise TooLarge(f"{what} is over {LINE_BYTES // MIB} MiB, far more than a model can read; send a part of it")


def _decoded_chunks() -> Iterator[str]:
    """Text with LF line ends. What comes before a fault is given first."""
    data = b""
    while len(data) < 4 and not data.endswith(b"\n") and (more := _read()):
        data += more
    encoding = json.detect_encoding(data)  # by the byte-order mark or the place of zero bytes, so it suits any text
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape" if encoding.startswith("utf-8") else "strict")
    newlines = io.IncrementalNewlineDecoder(decoder, translate=True)
    line = 1
    while True:
        try:
            text = newlines.decode(data, final=not data)
        except UnicodeError:
            raise BadRequest(f"stdin begins as {encoding.upper()} but is not valid as that; {_CONVERT}") from None
        good = text[: _first_fault(text)]
        yield good
        line += good.count("\n")
        if good != text:
            byte = ord(text[len(good)]) & 0xFF
            raise BadRequest(f"line {line} of stdin is not UTF-8 text (byte 0x{byte:02X}); {_CONVERT}")
        if not data:
            return
        data = _read()


def _first_fault(text: str) -> int:
    """Where the first NUL or escaped byte is, or the text's length."""
    before_nul = text.partition("\0")[0]
    try:
        before_nul.encode()
    except UnicodeEncodeError as error:
        return error.start
    return len(before_nul)


def _read() -> bytes:
    """Unbuffered, so that a thread left waiting here holds no lock when the interpreter exits."""
    try:
        return os.read(0, _CHUNK_BYTES)
    except OSError as error:
        raise IOFailure(f"cannot read stdin: {error.strerror}") from None
