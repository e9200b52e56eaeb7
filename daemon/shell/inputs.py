"""Text from stdin and from files, however it was saved, and images."""

import codecs
import contextlib
import io
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from tokend.daemon.protocol.limits import IMAGE_BYTES, LINE_BYTES, MIB
from tokend.daemon.shell.console import remark
from tokend.kernels.errors import BadRequest, IOFailure, NotFound, TooLarge

STDIN = "-"  # in place of a file's name

_CHUNK_BYTES = 1 << 16
_HEAD_BYTES = 16  # by which an image is told from a text
_QUOTED_CHARS = 4096  # of a question that is searched for names in quotes, which takes quadratic time
_CONVERT = "UTF-8 and UTF-16 are read; convert other encodings first, as with `iconv -f WINDOWS-1252 -t UTF-8`"
_BINARY = "zero bytes mark a binary file, so take its text out first, or remove them with `tr -d '\\0'`"
_IMAGE = rb"(?s)\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*|....ftyp(avif|hei[cx]|mif1)"
_PDF = rb"%PDF-\d"


class Document(Struct, frozen=True):
    text: str
    name: str | None = None  # stdin has none
    image: str | None = None  # in place of a text, as a data: URL, so that no daemon or later turn needs the file


def read_documents(paths: Sequence[str], earlier: Iterable[Document] = (), *, images: bool = False) -> list[Document]:
    """Each with LF line ends, and without its last ones. With the `earlier` ones, they are held to one limit."""
    documents, length = [], sum(len(document.image or document.text) for document in earlier)
    for path in paths:
        text, name = io.StringIO(), None if path == STDIN else os.fsencode(path).decode(errors="replace")
        with _opened(path) as descriptor:
            what = _named(path)
            head = _read_at_least(descriptor, what, _HEAD_BYTES)
            if images and (url := _image_url(head, descriptor, what)):
                _check_length(length := length + len(url), f"with {what}, the input")
                documents.append(Document("", name, url))
                continue
            for chunk in _decoded_chunks(descriptor, what, translate=True, data=head) if head else ():
                length += text.write(chunk)
                _check_length(length, f"with {what}, the text")
        if path == STDIN:
            documents.append(Document(text.getvalue().rstrip("\n")))
            # Unlike an empty pipe, a file was surely meant to hold text.
            if not text.tell() and _identity(0):
                remark("the file on stdin is empty")
        else:
            documents.append(Document(_without_blank_end(text.getvalue()), name))
            if not documents[-1].text:
                remark(f"{path} is empty")
    return documents


def read_text(path: str, max_bytes: int = LINE_BYTES) -> str:
    """With its lines numbered as `grep -n` would number them."""
    with _opened(path) as descriptor:
        if os.fstat(descriptor).st_size > max_bytes:
            raise TooLarge(f"{path} is over {max_bytes // MIB} MiB")
        text = io.StringIO()
        for chunk in _decoded_chunks(descriptor, _named(path), translate=False):
            _check_length(text.tell() + text.write(chunk), _named(path))
        return text.getvalue()


def stdin_is_piped() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


def read_lines(path: str = STDIN) -> Iterator[str]:
    """Each line as soon as it is whole. As for `wc` and `paste`, only LF ends one."""
    partial = ""
    with _opened(path) as descriptor:
        for chunk in _decoded_chunks(descriptor, _named(path), translate=False):
            *lines, partial = (partial + chunk).split("\n")
            yield from (line.removesuffix("\r") for line in lines)
            _check_length(len(partial), "a line on stdin" if path == STDIN else f"a line of {path}")
    if partial:
        yield partial.removesuffix("\r")


def files_named_in(phrases: Iterable[str], given: Iterable[str]) -> list[str]:
    """The files that a question names, and whose text a model would have to invent since they are not `given`."""
    candidates: list[str] = []
    for phrase in phrases:
        quoted = re.findall(r"""(?<!\w)["'`](.+?)["'`](?!\w)""", phrase) if len(phrase) < _QUOTED_CHARS else []
        for word in [phrase, *quoted, *phrase.split()]:
            bare = word.lstrip("\"'`“‘([<@").rstrip("\"'`”’)]>.,;:!?")
            candidates += word, bare.removesuffix("'s").partition(":")[0]
    known_names = {os.path.basename(path) for path in given}
    known = {_identity(0), *(_identity(path) for path in given), None}
    found = []
    for word in dict.fromkeys(candidates):
        if word not in known_names and (identity := _identity(word)) not in known:
            known.add(identity)
            found.append(word)
    return found


def _without_blank_end(text: str) -> str:
    """Drops the last lines if they hold only spaces. Stdin keeps those, since --raw may go on from an indent."""
    end = len(text.rstrip())
    return text[:end] + text[end:].partition("\n")[0] if end else ""


def _identity(file: str | int) -> tuple[int, int] | None:
    """None for what is not a regular file."""
    try:
        status = os.stat(os.path.expanduser(file) if isinstance(file, str) else file)
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def _named(path: str) -> str:
    return "stdin" if path == STDIN else path


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    try:
        file = open(0 if path == STDIN else path, "rb", buffering=0, closefd=path != STDIN)  # noqa: SIM115
    except IsADirectoryError:
        raise BadRequest(f"{_named(path)} is a folder; name the files in it, one by one") from None
    except (FileNotFoundError, ValueError):
        raise NotFound(f"there is no file {path!r}") from None
    except OSError as error:
        raise IOFailure(f"cannot read {_named(path)}: {error.strerror}") from None
    with file:
        yield file.fileno()


def _check_length(length: int, what: str) -> None:
    if length > LINE_BYTES:
        raise TooLarge(f"{what} is over {LINE_BYTES // MIB} MiB, far more than a model can read; send a part of it")


def _read_at_least(descriptor: int, what: str, size: int) -> bytes:
    """Less only at the end."""
    data = bytearray()
    while len(data) < size and (more := _read(descriptor, what)):
        data += more
    return bytes(data)


def _image_url(head: bytes, descriptor: int, what: str) -> str | None:
    """Reads the rest, unless it is no image. A text may begin with the letters that a GIF or a WebP file does."""
    if head[:1].isascii() and b"\0" not in head:
        return None
    import binascii

    from tokend.models.vision.pictures import picture_format

    if (format := picture_format(head)) is None:
        return None
    data = head + _read_at_least(descriptor, what, IMAGE_BYTES + 1 - len(head))
    if len(data) > IMAGE_BYTES:
        raise TooLarge(f"{what} is an image of over {IMAGE_BYTES // MIB} MiB, which is the limit; scale it down")
    return f"data:image/{format.lower()};base64,{binascii.b2a_base64(data, newline=False).decode()}"


def _decoded_chunks(descriptor: int, what: str, *, translate: bool, data: bytes = b"") -> Iterator[str]:
    """If asked to `translate`, every kind of line end becomes LF. What comes before a fault is given first.

    `data` is what has been read already.
    """
    while len(data) < 4 and not data.endswith(b"\n") and (more := _read(descriptor, what)):
        data += more
    if not data:
        return
    import json

    head = data
    encoding = json.detect_encoding(data)  # by the byte-order mark or the place of zero bytes, so it suits any text
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape" if encoding.startswith("utf-8") else "strict")
    newlines = io.IncrementalNewlineDecoder(decoder, translate=translate)
    line = 1
    while True:
        try:
            text = newlines.decode(data, final=not data)
        except UnicodeError:
            fault = f"{what} begins as {encoding.upper()} but is not valid as that"
            raise _not_text(what, head, fault, is_binary=encoding.endswith(("-le", "-be"))) from None
        good = text[: _first_fault(text)]
        yield good
        line += good.count("\n")
        if good != text:
            fault = f"line {line} of {what} is not UTF-8 text (byte 0x{ord(text[len(good)]) & 0xFF:02X})"
            raise _not_text(what, head, fault, is_binary="\0" in text)
        if not data:
            return
        data = _read(descriptor, what)


def _not_text(what: str, head: bytes, fault: str, *, is_binary: bool) -> BadRequest:
    from tokend.models.vision.pictures import picture_format

    if re.match(_IMAGE, head):
        if picture_format(head):
            return BadRequest(f"{what} is an image, and only text can be read here")
        return BadRequest(f"{what} is an image in a format that is not read; convert it to PNG, JPEG, WebP or GIF")
    if re.match(_PDF, head):
        return BadRequest(f"{what} is a PDF; take its text out first, as with `pdftotext FILE -`")
    return BadRequest(f"{fault}; {_BINARY if is_binary else _CONVERT}")


def _first_fault(text: str) -> int:
    """Where the first NUL or escaped byte is, or the text's length."""
    before_nul = text.partition("\0")[0]
    try:
        before_nul.encode()
    except UnicodeEncodeError as error:
        return error.start
    return len(before_nul)


def _read(descriptor: int, what: str) -> bytes:
    """Unbuffered, so that a thread left waiting here holds no lock when the interpreter exits."""
    try:
        return os.read(descriptor, _CHUNK_BYTES)
    except OSError as error:
        raise IOFailure(f"cannot read {what}: {error.strerror}") from None
