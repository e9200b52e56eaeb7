"""A range of layers on one GPU."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from tokend.kernels.backend import Backend, Interrupt, Lane, StepResult
from tokend.kernels.gpu.batch import Batch, Shape, padded_rows
from tokend.kernels.gpu.device import Device
from tokend.kernels.gpu.launch import Buffer
from tokend.kernels.gpu.lowering import Lowering, Section
from tokend.kernels.gpu.parameters import Parameters
from tokend.kernels.gpu.plan import Placement, Plan
from tokend.kernels.gpu.sampler import DeviceLogits
from tokend.kernels.gpu.store import CudaStore, Pools
from tokend.kernels.graph import Graph
from tokend.kernels.lanes import LaneChecker
from tokend.kernels.weights import Floats

Outcome = StepResult | Sequence[object]

_MAX_PLANS = 128
_USUAL_LOGIT_ROWS = 64


def sections(graph: Graph, layers: range) -> tuple[Section, Section]:
    """The body, and the head, which has no nodes unless the last layer is here."""
    stage = graph.stage(layers)
    parts = [graph.embed + graph.layers[0], *graph.layers[1:]]
    body = Section([parts[index] for index in layers], stage.takes, stage.gives)
    if layers.stop < len(graph.layers):
        return body, Section([], [], [])
    return body, Section([graph.head], [graph.hidden], [graph.logits])


def place(section: Section, shape: Shape, parameters: Parameters, pools: Pools, shared_bytes: int) -> Placement:
    return Placement(Lowering(section, Batch(shape, section.tile_tokens), parameters, pools, shared_bytes).program())


def _head_shape(rows: int) -> Shape:
    return Shape(padded_rows(rows), lanes=1, context=0)


class CudaStep:
    def __init__(self, plan: Plan, device: Device, inputs: Mapping[Buffer, Tensor], finish: Callable[[], Outcome]):
        self._plan = plan
        self._device = device
        self._held = inputs
        self._finish = finish
        self._segment = 0

    def run(self, interrupt: Interrupt | None = None) -> Outcome | None:
        with self._device.working():
            self._plan.load(self._held)
            while True:
                self._plan.run(self._segment)
                self._segment += 1
                if self._segment == len(self._plan.segments):
                    return self._finish()
                if interrupt is not None:
                    self._device.wait()  # or every layer would be queued before the flag could stop one
                    if interrupt.is_set():
                        self._held = self._plan.save(self._segment)
                        return None


class CudaShard:
    chunk_tokens = 1024

    def __init__(self, graph: Graph, layers: range, index: int, beside: "CudaShard | None" = None) -> None:
        self._graph, self._index = graph, index
        self._device = Device(index)
        self.device = self._device.name
        self.arithmetic = self._device.arithmetic
        self.state: CudaStore = (
            beside.state if beside and graph.borrowed else CudaStore(graph.stage(layers).state, self._device)
        )
        self._checker = LaneChecker(graph, self.state.layout)
        self._body, self._head = sections(graph, layers)
        self._plans: OrderedDict[tuple[Section, Shape], Plan] = OrderedDict()
        self._counters = {"plan_hits": 0, "plan_misses": 0}

        # Lowering loads the weights that it meets. A dry run tells what they will need before any is read.
        shared: Parameters | None = None if beside is None else beside._parameters
        sized = Parameters(torch.device("meta"), shared)
        scratch_bytes = self._lower_largest(sized)
        what = f"the weights and working memory of {len(layers)} layers"
        with self._device.allocating(what, sized.nbytes + scratch_bytes, "use a smaller quantization"):
            self._parameters: Parameters = Parameters(self._device.place, shared)
            self._lower_largest(self._parameters)
            self._device.release()
            self._scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=self._device.place)

    def start(self, lanes: Sequence[Lane], taken: Sequence[object] = ()) -> CudaStep:
        self._checker.check(lanes, self.state.capacity)
        plan = self._plan(self._body, Shape.of(lanes))
        batch, tokens = plan.program.batch, sum(len(lane.tokens) for lane in lanes)
        inputs = batch.contents(lanes)
        for value, given in zip(plan.program.takes, taken, strict=True):
            tensor = given if isinstance(given, Tensor) else torch.tensor(given)
            if tensor.shape != (tokens, value.width):
                raise ValueError(f"a shard was given {list(tensor.shape)} for {tokens} rows of {value.width}")
            inputs[value.view.buffer] = tensor
        return CudaStep(plan, self._device, inputs, partial(self._finish, plan, lanes, tokens))

    def head(self, hidden: Floats) -> DeviceLogits:
        with self._device.working():
            return self._run_head(torch.tensor(hidden))

    def beside(self, graph: Graph) -> Backend:
        return cast(Backend, CudaShard(graph, range(len(graph.layers)), self._index, self))

    def counters(self) -> Mapping[str, int]:
        return dict(self._counters)

    def close(self) -> None:
        self._plans.clear()
        self._parameters = Parameters(self._device.place)
        self._scratch = self._scratch.new_empty(0)
        if not self._graph.borrowed:
            self.state.reserve(0)
        self._device.release()

    def _lower_largest(self, parameters: Parameters) -> int:
        """Returns the scratch memory that usual batches need."""
        usual = {self._body: Shape(self.chunk_tokens, 64, 1 << 15), self._head: _head_shape(_USUAL_LOGIT_ROWS)}
        return max(
            place(section, shape, parameters, self.state.pools, self._device.shared_bytes).nbytes
            for section, shape in usual.items()
        )

    def _plan(self, section: Section, shape: Shape) -> Plan:
        key = section, shape
        if key in self._plans:
            self._counters["plan_hits"] += 1
            self._plans.move_to_end(key)
            return self._plans[key]
        self._counters["plan_misses"] += 1
        placement = place(section, shape, self._parameters, self.state.pools, self._device.shared_bytes)
        if placement.nbytes > len(self._scratch):
            with self._device.allocating(f"a batch of {shape.rows} tokens", placement.nbytes, "lower --cache-bytes"):
                self._scratch = self._scratch.new_empty(placement.nbytes)
            self._plans.clear()  # they would keep the smaller scratch alive
        if len(self._plans) == _MAX_PLANS:
            self._plans.popitem(last=False)
        plan = self._plans[key] = Plan(placement, self._scratch, self._device)
        return plan

    def _finish(self, plan: Plan, lanes: Sequence[Lane], tokens: int) -> Outcome:
        gives = [plan.rows(value, tokens) for value in plan.program.gives]
        if not self._head.layers:
            return [rows.clone() for rows in gives]
        wanted = np.concatenate([np.arange(len(lane.outputs)) >= len(lane.outputs) - lane.logits for lane in lanes])
        hidden = gives[0].index_select(0, plan.field(plan.program.batch["outputs"], len(wanted)))
        # The head is queued before the hidden rows are fetched, so that the GPU does not wait for the host.
        logits = self._run_head(hidden if wanted.all() else hidden[torch.from_numpy(np.flatnonzero(wanted))])
        return StepResult(hidden.cpu().numpy(), logits)

    def _run_head(self, hidden: Tensor) -> DeviceLogits:
        if not len(hidden):
            return DeviceLogits(torch.empty(0, self._graph.vocab), self._device)
        plan = self._plan(self._head, _head_shape(len(hidden)))
        plan.load({plan.program.takes[0].view.buffer: hidden})
        plan.run(0)
        return DeviceLogits(plan.rows(plan.program.gives[0], len(hidden)), self._device)
