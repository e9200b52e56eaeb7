"""Frames between two ranks, over torch.distributed."""

import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import msgspec
import torch
import torch.distributed as dist

from tokend.kernels.errors import IOFailure
from tokend.kernels.split.meeting import Pair
from tokend.kernels.split.messages import Frame, Goodbye, Heartbeat, decode, encode

# A process that dies closes its connections, and is missed at once. Heartbeats are for a host that goes silent.
HEARTBEAT_S = 3.0
SILENCE_S = 30.0
_GOODBYE_S = 0.5
# A receiver must know a tensor's size, and each tensor costs a handshake. So a frame opens with a block of fixed size,
# which has its length and, for most frames, all of its bytes.
_BLOCK_BYTES = 4096
_LENGTH_BYTES = 4


class Link:
    """Any thread may send. A thread of the link's own waits for frames, without using the CPU.

    It calls `on_frame` for each, then `on_end` once: with the cause if the peer was lost, or None after a goodbye.
    """

    def __init__(
        self, peer: int, pair: Pair, on_frame: Callable[[Frame], None], on_end: Callable[[IOFailure | None], None]
    ) -> None:
        self.peer, self._pair = peer, pair
        self._on_frame, self._on_end = on_frame, on_end
        self._sending = threading.Lock()
        self._closing = threading.Event()
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._listen, self._beat)]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def send(self, frame: Frame) -> None:
        """Never fails: a lost peer is reported by `on_end`."""
        body = encode(frame)
        data = memoryview(bytearray(len(body).to_bytes(_LENGTH_BYTES, "little") + body).ljust(_BLOCK_BYTES))
        with self._sending, suppress(RuntimeError):
            if self._closing.is_set():
                return
            if isinstance(frame, Goodbye):
                self._closing.set()
            self._transfer(self._pair.send, data[:_BLOCK_BYTES])
            self._transfer(self._pair.send, data[_BLOCK_BYTES:])

    def close(self) -> None:
        self.send(Goodbye())
        for thread in self._threads:
            thread.join(_GOODBYE_S)

    def _listen(self) -> None:
        try:
            while not isinstance(frame := self._receive(), Goodbye):
                if not isinstance(frame, Heartbeat):
                    self._on_frame(frame)
        except msgspec.DecodeError as error:
            self._end(f"sent a message that cannot be read ({error}); run the same version of tokend on every host")
        except RuntimeError as error:
            cause = f"said nothing for {SILENCE_S:g} s" if "Timed out" in str(error) else "closed its connection"
            self._end(f"{cause}; see its log, then start all the ranks again")
        else:
            self.send(Goodbye())
            self._on_end(None)

    def _end(self, cause: str) -> None:
        self._closing.set()
        self._on_end(IOFailure(f"rank {self.peer} {cause}", rank=self.peer))

    def _receive(self) -> Frame:
        block = memoryview(bytearray(_BLOCK_BYTES))
        self._transfer(self._pair.recv, block)
        end = _LENGTH_BYTES + int.from_bytes(block[:_LENGTH_BYTES], "little")
        data = memoryview(bytearray(block).ljust(end))
        self._transfer(self._pair.recv, data[_BLOCK_BYTES:])
        frame: Frame = decode(data[_LENGTH_BYTES:end], Frame)
        return frame

    def _transfer(self, begin: Callable[[list[torch.Tensor], int, int], dist.Work], data: memoryview) -> None:
        if data:
            work = begin([torch.frombuffer(data, dtype=torch.uint8)], min(self.peer, 1), 0)
            work.wait(timedelta(seconds=SILENCE_S))

    def _beat(self) -> None:
        while not self._closing.wait(HEARTBEAT_S):
            self.send(Heartbeat())
