"""Snapshot files. docs/snapshots.md defines the format."""

import errno
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, zip_longest
from pathlib import Path
from typing import Self

import msgspec
import numpy as np

from tokend.daemon.protocol.limits import CONVERSATION_BYTES, FIRST_IMAGE_ID, HELD_IMAGE_BYTES, IMAGE_BYTES, IMAGES
from tokend.daemon.storage.private_files import open_regular, replacing
from tokend.daemon.storage.state import Extent, Origin, StateLocation
from tokend.daemon.storage.tensor_file import Array, Damaged, Spec, Stream, TensorFile, encode_header, write_tensors
from tokend.kernels.errors import BadRequest, BadSnapshot, IOFailure, ModelMismatch, NotFound, TooLarge
from tokend.kernels.state import PageTables
from tokend.kernels.weights import Floats

NEWEST_FORMAT = 2  # written only for a session with images, so that earlier releases open all others
KIND = "tokend.snapshot"
MAX_TOKENS = 1 << 24
_MAX_NAME = 200
_FIELDS = ("checksum", "format", "model", "family", "fingerprint", "arithmetic")


class SavedImages(msgspec.Struct, frozen=True):
    """Each sequence has an item for each image, in the order of the conversation."""

    encoder: str  # its fingerprint
    files: Sequence[bytes]
    rows: Sequence[int]  # how many tokens the whole image has
    order: Sequence[int]  # the images' indexes, as they come among the tokens

    def tensors(self) -> dict[str, Array]:
        """A file that comes several times is stored once."""
        numbers = {file: number for number, file in enumerate(dict.fromkeys(self.files))}
        table = np.array([[numbers[file] for file in self.files], self.rows, self.order], "<i4")
        return {"images": table} | {
            f"image.{number}": np.frombuffer(file, np.uint8) for file, number in numbers.items()
        }


class Context(msgspec.Struct, frozen=True):
    """All that a session is. Its model state is only a cache of this."""

    tokens: Sequence[int]
    conversation: bytes | None = None  # JSON
    images: SavedImages | None = None


def snapshot_path(path: str | Path) -> Path:
    """The one spelling of a file: absolute, with `~` expanded and links followed."""
    try:
        return Path(os.path.realpath(os.path.expanduser(path)))
    except ValueError as error:
        raise BadRequest(f"`path` cannot name a file: {error}") from None


def write_snapshot(origin: Origin, path: str | Path, context: Context, checkpoint: StateLocation) -> int:
    """Saves the context, whose end `checkpoint` is. Returns the file's size."""
    assert checkpoint.position == len(context.tokens) and checkpoint.hidden is not None
    conversation = context.conversation or b""
    images = context.images.tensors() if context.images else {}
    if len(context.tokens) > MAX_TOKENS or len(conversation) > CONVERSATION_BYTES:
        raise TooLarge(f"a snapshot file holds {MAX_TOKENS} tokens and {CONVERSATION_BYTES} bytes of messages")
    target = snapshot_path(path)
    chunks = chain(
        [np.asarray(context.tokens, "<i4"), np.asarray(checkpoint.hidden, "<f4")],
        _extent(origin, checkpoint.position).export(origin.store, checkpoint.pages, checkpoint.slot),
        [np.frombuffer(conversation, np.uint8), *images.values()],
    )
    try:
        _check_target(origin, target)
        with replacing(target, durable=True) as descriptor:
            header = encode_header(_metadata(origin, context.images), _tensors(origin, context))
            return write_tensors(descriptor, header, chunks)
    except OSError as error:
        cause = f"its folder {target.parent} does not exist" if error.errno == errno.ENOENT else error.strerror
        raise IOFailure(f"cannot write the snapshot {path}: {cause}; choose another `path`") from None


def _check_target(origin: Origin, target: Path) -> None:
    """A rename would replace a device or the model as readily as an old snapshot."""
    try:
        found = target.stat()
    except FileNotFoundError:
        return
    if not stat.S_ISREG(found.st_mode):
        raise OSError(errno.EEXIST, "it is a folder" if stat.S_ISDIR(found.st_mode) else "it is not a regular file")
    if any(os.path.samestat(found, os.fstat(part)) for part in origin.model.file.descriptors):
        raise OSError(errno.EEXIST, "it is the model's own file")


def _metadata(origin: Origin, images: SavedImages | None) -> dict[str, str]:
    return {
        "kind": KIND,
        "format": "2" if images else "1",
        "model": origin.model.name[:_MAX_NAME].encode(errors="replace").decode(),
        "family": origin.model.family,
        "fingerprint": origin.fingerprint.value(),
        "arithmetic": origin.arithmetic,
    } | ({"encoder": images.encoder} if images else {})


def _extent(origin: Origin, length: int) -> Extent:
    return Extent(range(length), range(origin.window_start(length), length), recurrent=True)


def _tensors(origin: Origin, context: Context) -> dict[str, Spec]:
    length = len(context.tokens)
    tensors = {"tokens": Spec("I32", (length,)), "hidden": origin.hidden_row}
    tensors |= _extent(origin, length).tensors(origin.store)
    if context.conversation:
        tensors["conversation"] = Spec("U8", (len(context.conversation),))
    for name, data in context.images.tensors().items() if context.images else ():
        tensors[name] = Spec("I32" if name == "images" else "U8", data.shape)
    return tensors


@contextmanager
def _explaining(path: str | Path) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        raise BadSnapshot(f"{path} is not a sound snapshot: {error}; prefill its text again instead") from None
    except (FileNotFoundError, NotADirectoryError):
        raise NotFound(f"there is no snapshot file {path}; check `path`") from None
    except OSError as error:
        raise IOFailure(f"cannot read the snapshot {path}: {error.strerror}") from None


class SnapshotFile:
    """An open snapshot, checked as far as that can be done without its model."""

    def __init__(self, path: str | Path) -> None:
        self.path = path
        with _explaining(path), ExitStack() as on_failure:
            descriptor = open_regular(snapshot_path(path))
            if descriptor is None:
                raise BadSnapshot(f"{path} is not a regular file; give the `path` that a `snapshot` wrote")
            on_failure.callback(os.close, descriptor)
            self.file = TensorFile(descriptor)
            self.format = self._check_format(self.file.metadata)
            self.tensors = self.file.tensors()
            self.tokens, self.conversation, self.images = self._read_context()
            self._closing = on_failure.pop_all()

    def close(self) -> None:
        self._closing.close()

    def _check_format(self, metadata: Mapping[str, str]) -> int:
        if metadata.get("kind") != KIND:
            raise Damaged("its header is not that of a tokend snapshot")
        version = metadata.get("format", "")[:9]
        if version.isdecimal() and int(version) > NEWEST_FORMAT:
            raise BadSnapshot(
                f"{self.path} is in snapshot format {version}, which is newer than format {NEWEST_FORMAT}; "
                "upgrade tokend"
            )
        if version not in ("1", "2"):
            raise Damaged(f"its format is {version!r}")
        for field in _FIELDS if version == "1" else (*_FIELDS, "encoder"):
            if field not in metadata:
                raise Damaged(f"its header has no {field}")
        return int(version)

    def _read_context(self) -> tuple[Array, bytes | None, SavedImages | None]:
        """Reads the whole file, for the checksum."""
        limits = {"tokens": ("I32", MAX_TOKENS), "conversation": ("U8", CONVERSATION_BYTES)}
        if self.format == 2:
            limits |= {"images": ("I32", IMAGES)} | {f"image.{number}": ("U8", IMAGE_BYTES) for number in range(IMAGES)}
            if sum(spec.size for name, spec in self.tensors.items() if name.startswith("image.")) > HELD_IMAGE_BYTES:
                raise Damaged(f"its images have over {HELD_IMAGE_BYTES} bytes")
        stream, kept = Stream(self.file), {}
        for name, spec in self.tensors.items():
            if name not in limits:
                stream.skip(spec.size)
                continue
            (dtype, most), rows = limits[name], (3,) if name == "images" else ()
            if spec.dtype != dtype or not spec.shape or spec.shape[:-1] != rows or not 0 < spec.shape[-1] <= most:
                raise Damaged(f"its tensor {name!r} is not 1 to {most} values of {dtype}")
            kept[name] = stream.read(spec)
        stream.finish()
        if "tokens" not in kept:
            raise Damaged("it has no tokens")
        conversation = kept["conversation"].tobytes() if "conversation" in kept else None
        try:
            msgspec.json.decode(conversation or b"null")
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise Damaged("its conversation is not JSON") from None
        return kept["tokens"], conversation, self._images(kept) if self.format == 2 else None

    def _images(self, kept: dict[str, Array]) -> SavedImages:
        if "images" not in kept:
            raise Damaged("it has no table of images")
        numbers, rows, order = kept["images"].tolist()
        files = {number: kept.pop(name).tobytes() for number in set(numbers) if (name := f"image.{number}") in kept}
        if len(files) < len(set(numbers)) or sorted(order) != list(range(len(order))):
            raise Damaged("its table of images does not match them")
        return SavedImages(self.file.metadata["encoder"], [files[number] for number in numbers], rows, order)


class OpenSnapshot:
    """A snapshot of this model that has been checked whole."""

    def __init__(self, origin: Origin, snapshot: SnapshotFile) -> None:
        self._origin, self._snapshot = origin, snapshot
        self._check_model()
        self.context = Context(snapshot.tokens.tolist(), snapshot.conversation, snapshot.images)
        self.window_start = origin.window_start(len(snapshot.tokens))  # `fill` writes window KV from exactly here
        self.hidden: Floats | None = None  # stays None under other arithmetic: rebuild the state from the tokens
        if snapshot.file.metadata["arithmetic"] == origin.arithmetic:
            self._check_tensors()
            self.hidden = self._read_to_state()[1]

    def fill(self, pages: PageTables, slot: int | None) -> None:
        """Writes the state into fresh units, which hold nothing of use if this raises."""
        assert self.hidden is not None
        with _explaining(self._snapshot.path):
            try:
                stream, hidden = self._read_to_state()
                _extent(self._origin, len(self.context.tokens)).fill(self._origin.store, pages, slot, stream)
                stream.finish()
                intact = hidden.tobytes() == self.hidden.tobytes()
            except Damaged:
                intact = False
            if not intact:
                raise BadSnapshot(f"{self._snapshot.path} changed while it was being restored; restore it again")

    def close(self) -> None:
        self._snapshot.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_model(self) -> None:
        model, metadata = self._origin.model, self._snapshot.file.metadata
        theirs, ours = metadata["fingerprint"], self._origin.fingerprint.value()
        if theirs != ours:
            raise ModelMismatch(
                f"{self._snapshot.path} was made with other weights ({metadata['model'][:_MAX_NAME]}, fingerprint "
                f"{theirs[:12]}) than those loaded ({model.name}, {ours[:12]}); serve that model, in the same "
                "quantization and with the same --lora, or prefill the text again"
            )
        tokens = self._snapshot.tokens
        text = tokens[tokens < FIRST_IMAGE_ID] if self._snapshot.images else tokens
        if text.min(initial=0) < 0 or text.max(initial=0) >= model.graph.vocab:
            raise Damaged(f"it has tokens outside the vocabulary of {model.graph.vocab}")

    def _check_tensors(self) -> None:
        needed = _tensors(self._origin, self.context)
        for ours, theirs in zip_longest(needed.items(), self._snapshot.tensors.items()):
            if ours != theirs:
                raise Damaged(f"it has {_spell(theirs)} where this model needs {_spell(ours)}")

    def _read_to_state(self) -> tuple[Stream, Floats]:
        stream = Stream(self._snapshot.file)
        stream.skip(self._snapshot.tensors["tokens"].size)
        return stream, stream.read(self._origin.hidden_row)


def _spell(tensor: tuple[str, Spec] | None) -> str:
    return "nothing" if tensor is None else f"{tensor[0][:60]!r} ({tensor[1].dtype} {list(tensor[1].shape)})"


def open_snapshot(origin: Origin, path: str | Path) -> OpenSnapshot:
    snapshot = SnapshotFile(path)
    try:
        with _explaining(path):
            return OpenSnapshot(origin, snapshot)
    except BaseException:
        snapshot.close()
        raise
