"""A range of layers on one GPU."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from tokend.kernels.backend import Backend, Interrupt, Lane, StepResult
from tokend.kernels.gpu.batch import CHUNK_ROWS, Batch, Shape, padded_rows, usual_shapes
from tokend.kernels.gpu.device import INTERPRETED, Device
from tokend.kernels.gpu.launch import Buffer, Card
from tokend.kernels.gpu.lowering import Lowering, Section
from tokend.kernels.gpu.parameters import Parameters
from tokend.kernels.gpu.plan import BufferLayout, Plan
from tokend.kernels.gpu.sampler import DeviceLogits, Sampler
from tokend.kernels.gpu.store import CudaStore, Pools
from tokend.kernels.graph import Graph
from tokend.kernels.lanes import LaneChecker
from tokend.kernels.weights import Floats

Outcome = StepResult | Sequence[object]

_MAX_UNUSUAL_PLANS = 32
_USUAL_LOGITS = 1 << 24
_FEWEST_USUAL_LOGIT_ROWS = 128  # a product's largest tile of tokens


def sections(graph: Graph, layers: range) -> tuple[Section, Section]:
    """The body, and the head, which has no nodes unless the last layer is here."""
    stage = graph.stage(layers)
    parts = [graph.embed + graph.layers[0], *graph.layers[1:]]
    body = Section([parts[index] for index in layers], stage.takes, stage.gives, graph.embedding_width)
    if layers.stop < len(graph.layers):
        return body, Section([], [], [])
    return body, Section([graph.head], [graph.hidden], [graph.logits])


def place(section: Section, shape: Shape, parameters: Parameters, pools: Pools, card: Card) -> BufferLayout:
    batch = Batch(shape, section.tile_tokens, section.embedding_width)
    return BufferLayout(Lowering(section, batch, parameters, pools, card).program())


def _head_shape(rows: int) -> Shape:
    return Shape(padded_rows(rows), pages=0)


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
    chunk_tokens = CHUNK_ROWS

    def __init__(
        self, graph: Graph, layers: range, index: int, beside: "CudaShard | None" = None, warm: bool = not INTERPRETED
    ) -> None:
        """A `warm` shard compiles its kernels and captures its usual plans as soon as it has its pools.

        Any other compiles each kernel when a batch first needs it, and captures a plan when it is used again.
        """
        self._warm = warm
        self._graph, self._index = graph, index
        self._device = Device(index)
        self.device = self._device.name
        self.arithmetic = self._device.arithmetic
        self.state: CudaStore = (
            beside.state if beside and graph.borrowed else CudaStore(graph.stage(layers).state, self._device)
        )
        self._checker = LaneChecker(graph, self.state.layout)
        self._body, self._head = sections(graph, layers)
        self._captured: dict[tuple[Section, Shape], Plan] = {}
        self._plans: dict[tuple[Section, Shape], Plan] = {}  # the others, least recently used first
        self._sampler = Sampler(graph.vocab, self._device)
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
        self._overflow = self._scratch.new_empty(0)  # for batches that need more

        self.state.watch(self._replan)
        self._replan()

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
        return cast(Backend, CudaShard(graph, range(len(graph.layers)), self._index, self, self._warm))

    def counters(self) -> Mapping[str, int]:
        return dict(self._counters)

    def close(self) -> None:
        self._warm = False
        self._replan()
        self._parameters = Parameters(self._device.place)
        self._sampler = Sampler(self._graph.vocab, self._device)
        self._scratch = self._overflow = self._scratch.new_empty(0)
        if not self._graph.borrowed:
            self.state.reserve(0)
        self._device.release()

    def _lower_largest(self, parameters: Parameters) -> int:
        """Returns the scratch memory that the largest usual batches need."""
        return max(self._place(*key, parameters).nbytes for key in dict(self._usual()).items())

    def _usual(self) -> list[tuple[Section, Shape]]:
        """Every other batch launches only kernels that one of these does."""
        logit_rows = min(max(_USUAL_LOGITS // self._graph.vocab, _FEWEST_USUAL_LOGIT_ROWS), CHUNK_ROWS)
        heads = usual_shapes(logit_rows) if any(self._head.layers) else []
        return [*((self._body, shape) for shape in usual_shapes()), *((self._head, _head_shape(s.rows)) for s in heads)]

    def _place(self, section: Section, shape: Shape, parameters: Parameters) -> BufferLayout:
        return place(section, shape, parameters, self.state.pools, self._device.card)

    def _replan(self) -> None:
        self._captured.clear()
        self._plans.clear()
        layout = self.state.layout
        lacks_pools = (layout.caches or layout.blocks) and not any(self.state.capacity.values())
        if lacks_pools or not self._warm:
            return
        with self._device.working():
            layouts = {key: self._place(*key, self._parameters) for key in self._usual()}
            if (needed := max(layout.nbytes for layout in layouts.values())) > len(self._scratch):
                self._scratch = self._scratch.new_empty(0)  # freed first
                self._scratch = self._allocate("working memory", needed)
            plans = {key: Plan(layout, self._scratch, self._device) for key, layout in layouts.items()}
            self._capture(plans.values())
            if any(self._head.layers):
                self._sampler.capture()
        self._captured = plans

    def _capture(self, plans: Collection[Plan]) -> None:
        self._device.prepare([call for plan in plans for segment in plan.segments for call in segment])
        for plan in plans:
            plan.capture()

    def _allocate(self, what: str, nbytes: int) -> Tensor:
        with self._device.allocating(what, nbytes, "lower --cache-bytes"):
            return self._scratch.new_empty(nbytes)

    def _plan(self, section: Section, shape: Shape) -> Plan:
        key = section, shape
        plan = self._captured.get(key) or self._plans.pop(key, None)
        self._counters["plan_hits" if plan else "plan_misses"] += 1
        if plan is None:
            plan = self._new_plan(section, shape)
        elif not self._warm and not plan.is_captured:
            with self._device.working():
                self._capture([plan])
        if key not in self._captured:
            if len(self._plans) == _MAX_UNUSUAL_PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[key] = plan
        return plan

    def _new_plan(self, section: Section, shape: Shape) -> Plan:
        layout = self._place(section, shape, self._parameters)
        if layout.nbytes <= len(self._scratch):
            return Plan(layout, self._scratch, self._device)
        if layout.nbytes > len(self._overflow):
            self._plans = {key: plan for key, plan in self._plans.items() if plan.scratch is self._scratch}
            self._overflow = self._overflow.new_empty(0)  # freed first
            self._overflow = self._allocate(f"a batch of {shape.rows} tokens", layout.nbytes)
        return Plan(layout, self._overflow, self._device)

    def _finish(self, plan: Plan, lanes: Sequence[Lane], tokens: int) -> Outcome:
        gives = [plan.rows(value, tokens) for value in plan.program.gives]
        if not self._head.layers:
            return [rows.clone() for rows in gives]
        batch, (hidden,) = plan.program.batch, gives
        outputs = plan.field(batch["outputs"], sum(len(lane.outputs) for lane in lanes))
        scored = plan.field(batch["scored"], sum(lane.logits for lane in lanes))
        # Nothing here waits. The head, and then the caller's draws, are queued while the GPU is still in the layers.
        fetch_hidden = self._device.download(hidden.index_select(0, outputs))
        return StepResult(fetch_hidden, self._run_head(hidden.index_select(0, scored)))

    def _run_head(self, hidden: Tensor) -> DeviceLogits:
        if not len(hidden):
            return DeviceLogits(torch.empty(0, self._graph.vocab), self._sampler)
        plan = self._plan(self._head, _head_shape(len(hidden)))
        plan.load({plan.program.takes[0].view.buffer: hidden})
        plan.run(0)
        return DeviceLogits(plan.rows(plan.program.gives[0], len(hidden)), self._sampler)
