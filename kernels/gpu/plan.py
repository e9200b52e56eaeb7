"""A program placed in scratch memory, which all of a shard's plans share, and replayed as CUDA graphs."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain

from torch import Tensor

from tokend.kernels.gpu.device import Device
from tokend.kernels.gpu.launch import Buffer, Launch, Value, View, run_all
from tokend.kernels.gpu.lowering import Program

_ALIGNMENT = 256
_MAX_UNBROKEN_ROWS = 64  # such a batch takes about as long as one token, so it runs as a single graph


class BufferLayout:
    """Offsets for a program's buffers. Two overlap only if no launch falls within the lives of both."""

    def __init__(self, program: Program) -> None:
        self.program = program
        launches = list(chain(*program.layers))
        described = [buffer for buffer in (program.batch.buffer, program.batch.embeddings) if buffer is not None]
        ends = [*described, *(value.view.buffer for value in (*program.takes, *program.gives))]
        self.born = dict.fromkeys(ends[: len(described) + len(program.takes)], -1)
        self.last_used = dict(self.born)
        for index, call in enumerate(launches):
            for buffer in call.buffers():
                self.born.setdefault(buffer, index)
                self.last_used[buffer] = index
        self.last_used |= dict.fromkeys(ends, len(launches))

        self.spans: dict[Buffer, tuple[int, int]] = {}
        live: list[Buffer] = []
        for buffer, born in self.born.items():
            live = [other for other in live if self.last_used[other] >= born]
            size, start = buffer.size * buffer.dtype.itemsize, 0
            for other_start, other_stop in sorted(self.spans[other] for other in live):
                if start + size <= other_start:
                    break
                start = -(-other_stop // _ALIGNMENT) * _ALIGNMENT
            self.spans[buffer] = start, start + size
            live.append(buffer)
        self.nbytes = max(stop for _, stop in self.spans.values())

    def tensors(self, scratch: Tensor) -> dict[Buffer, Tensor]:
        return {buffer: scratch[start:stop].view(buffer.dtype) for buffer, (start, stop) in self.spans.items()}


def bind(call: Launch, tensors: Mapping[Buffer, Tensor]) -> Launch:
    def resolve(argument: object) -> object:
        if isinstance(argument, View):
            return tensors[argument.buffer][argument.start :]
        return tensors[argument] if isinstance(argument, Buffer) else argument

    return Launch(call.kernel, call.grid, {name: resolve(argument) for name, argument in call.arguments.items()})


class Plan:
    """Runs in segments, between which a step can be set aside."""

    def __init__(self, layout: BufferLayout, scratch: Tensor, device: Device) -> None:
        self.program = layout.program
        self._layout = layout
        self._device = device
        self.scratch = scratch
        self._tensors = layout.tensors(scratch)
        layers = [[bind(call, self._tensors) for call in layer] for layer in self.program.layers]
        self.segments = layers if self.program.batch.shape.rows > _MAX_UNBROKEN_ROWS else [list(chain(*layers))]
        self._runs: list[Callable[[], None]] = [partial(run_all, launches) for launches in self.segments]
        self.is_captured = False

    def capture(self) -> None:
        """Until then it runs launch by launch. Its kernels must have been prepared."""
        for index, launches in enumerate(self.segments):
            if launches:
                self._runs[index] = self._device.record(self._runs[index])
        self.is_captured = True

    def run(self, segment: int) -> None:
        self._runs[segment]()

    def load(self, contents: Mapping[Buffer, Tensor]) -> None:
        """Fill the start of each buffer, from any device."""
        for buffer, tensor in contents.items():
            self._device.upload(tensor.reshape(-1), self._tensors[buffer][: tensor.numel()])

    def save(self, segment: int) -> dict[Buffer, Tensor]:
        """A copy of all that `segment` and those after it need, for other plans will use the same memory."""
        cut = sum(map(len, self.segments[:segment]))
        born, last_used = self._layout.born, self._layout.last_used
        return {
            buffer: data.clone() for buffer, data in self._tensors.items() if born[buffer] < cut <= last_used[buffer]
        }

    def rows(self, value: Value, count: int) -> Tensor:
        return self.field(value.view, count * value.width).view(count, value.width)

    def field(self, view: View, count: int) -> Tensor:
        return self._tensors[view.buffer][view.start : view.start + count]
