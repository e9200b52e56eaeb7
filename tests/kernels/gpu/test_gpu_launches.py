"""What a step asks of the GPU: how many launches, how wide, how many waits, and nothing compiled or captured late."""

import functools
from collections import Counter
from math import prod

import engine_rig
import numpy as np
import pytest
import torch
from gpu_compile import CARDS, MODELS, llama_8b, one_layer, plan_launches
from op_cases import Maker, assert_close, assert_same_bits, run_contexts
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from tokend.kernels.backend import Lane
from tokend.kernels.gpu.backend import CudaShard
from tokend.kernels.gpu.batch import Shape, usual_shapes
from tokend.kernels.gpu.device import Device
from tokend.kernels.gpu.launch import Card, Launch
from tokend.kernels.gpu.ops.sampling import LAST_ID, choose
from tokend.kernels.graph import Activation
from tokend.kernels.reference.backend import ReferenceShard
from tokend.kernels.sampling import Draw, Sampling
from tokend.kernels.state import PAGE_TOKENS, PageTables
from tokend.kernels.weights import WeightType
from tokend.models.gguf_file import open_gguf
from tokend.models.load import load_model

H100 = CARDS[90]
OPTIONS = [
    {"sampling": Sampling()},
    {"sampling": Sampling(0.8, top_k=40, top_p=0.9, repeat_penalty=1.1), "recent": [1, 2]},
    {"sampling": Sampling(1.0, bias={3: 2.0}), "mask": np.full(64, 0xFF, np.uint32), "ranked": 8},
    {"sampling": Sampling(), "alternatives": 5},
    {"sampling": Sampling(), "ranked": 20},
]


@functools.cache
def binder(kernel):
    function = kernel if isinstance(kernel, JITFunction) else JITFunction(kernel.fn, **kernel.kwargs)
    return create_function_from_signature(function.signature, function.params, make_backend(GPUTarget("cuda", 90, 32)))


def compile_key(call):
    """What Triton tells one compiled kernel from another by."""
    _, specialization, options = binder(call.kernel)(**call.arguments)
    return call.kernel.__name__, *specialization, *options.items()


class Recorder:
    """Stands in for an H100 that runs nothing, and counts what it is asked."""

    def __init__(self, monkeypatch):
        self.prepared, self.counts, self._replaying = set(), Counter(), False
        monkeypatch.setattr(Device, "card", property(lambda _: H100, lambda *_: None), raising=False)
        monkeypatch.setattr(Device, "prepare", lambda _, launches: self.prepared.update(map(compile_key, launches)))
        monkeypatch.setattr(Device, "record", lambda _, work: self._record(work))
        monkeypatch.setattr(Launch, "run", lambda call: self._run(call))
        wait = Device.wait
        monkeypatch.setattr(Device, "wait", lambda device: (self.counts.update(["waits"]), wait(device)))
        for name in ("cpu", "item", "tolist", "nonzero"):  # each of which would wait unseen
            monkeypatch.setattr(torch.Tensor, name, None, raising=False)

    def _record(self, work):
        self.counts["captures"] += 1

        def replay():
            self.counts["replays"] += 1
            self._replaying = True
            work()
            self._replaying = False

        return replay

    def _run(self, call):
        assert compile_key(call) in self.prepared, f"{call.kernel.__name__} would be compiled now"
        self.counts.update([] if self._replaying else ["loose launches"])
        for result in call.arguments.keys() & {"chosen", "totals"}:  # which the host reads
            call.arguments[result].fill_(1)
        if call.kernel is choose:  # after each token come its runners-up as keys, which may become drafts
            call.arguments["chosen"][:, 1:] = 1 ^ LAST_ID.value

    def take(self):
        counts, self.counts = self.counts, Counter()
        return dict(counts)


@pytest.fixture
def recorder(monkeypatch):
    return Recorder(monkeypatch)


def warm_shard(path):
    graph = load_model(open_gguf(path)).graph
    shard = CudaShard(graph, range(len(graph.layers)), 0, warm=True)
    shard.state.reserve(1 << 22)
    return shard


def lane(count, start=0, logits=1, **fields):
    """No kernel runs, so all may use one page and one slot."""
    pages = [0] * -(-(start + count) // PAGE_TOKENS)
    outputs = range(count - max(logits, 1), count)
    return Lane([1] * count, start, PageTables(pages, pages), outputs, logits, 0 if start else None, **fields)


def step(shard, lanes, options=OPTIONS[:1]):
    """In the engine's order."""
    result, rows = shard.start(lanes).run(), range(sum(lane.logits for lane in lanes))
    result.logits.sample([Draw(row, 0, **options[row % len(options)]) for row in rows])
    assert len(result.hidden) == sum(len(lane.outputs) for lane in lanes)


@pytest.mark.parametrize("family", ["qwen35moe", "nemotron_h"])
def test_a_stream_meets_only_graphs_that_were_captured_at_load(tiny_model, recorder, family):
    shard = warm_shard(tiny_model(family))
    assert recorder.take().keys() == {"captures"}
    for start in (1, 255, 1024, 5000, 300_000):
        for lanes in (1, 2, 5, 32):
            step(shard, [lane(1, start)] * lanes, OPTIONS[:3])
            assert recorder.take() == {"replays": 3, "waits": 1}  # the layers, the head and the sampler
    for lanes in [[lane(5, 9, logits=5)], [lane(1, 7)] * 200, [lane(1000), lane(1, 70)], [lane(300, logits=0)]]:
        step(shard, lanes)
        counts = recorder.take()
        assert counts.keys() == {"replays", "waits"} and counts["waits"] == 1
    assert shard.counters()["plan_misses"] == 0


def test_rarer_work_compiles_and_captures_nothing_and_waits_once(tiny_model, recorder):
    shard = warm_shard(tiny_model("llama"))
    recorder.take()
    image = lane(1500, spans=[(0, 1500)], embeddings=[(0, np.zeros((1500, shard._graph.embedding_width), "f4"))])
    for lanes in [[lane(1, 3)] * 40, [image], [lane(1100, logits=1100)], [lane(1, 3)]]:
        step(shard, lanes, OPTIONS)
        counts = recorder.take()
        assert "captures" not in counts and counts["waits"] == 1
    shard.start([lane(3, logits=3)]).run().logits.score([0, 2, 2], [1, 2, 3])
    assert recorder.take() == {"replays": 2, "loose launches": 1, "waits": 1}


def test_the_engine_waits_once_a_step(tiny_model, recorder, monkeypatch):
    path = tiny_model("llama")
    engine_rig.cold(path)  # which keeps the CPU's backend
    monkeypatch.setattr(
        engine_rig, "_backend", lambda model: CudaShard(model.graph, range(len(model.graph.layers)), 0, warm=True)
    )
    rig = engine_rig.Rig(path)
    recorder.take()
    rig.call(engine_rig.generate(engine_rig.noise(0, 20), 30))
    counts = recorder.take()
    assert counts.keys() == {"replays", "waits"} and rig.backend.counters()["plan_misses"] == 0
    assert counts["waits"] == len(rig.backend.batches) + 1  # the first token is drawn from the prompt's hidden row


def test_plans_follow_new_pools(tiny_model):
    shard, pages = CudaShard(load_model(open_gguf(tiny_model("llama"))).graph, range(1), 0, warm=False), PageTables([0])
    written = []
    for _ in range(2):
        shard.state.reserve(1 << 20)
        for pool in shard.state.pools.whole.values():
            pool.zero_()
        shard.start([Lane([1], 0, pages)]).run()
        written.append(shard.state.read_kv(shard.state.layout.caches[0], pages, 0, 1)[0])
    assert written[0].any() and np.array_equal(*written)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model[2].__name__)
def test_the_usual_shapes_have_every_kernel_of_larger_ones(model):
    def keys(shapes):
        return {compile_key(call) for shape in shapes for call in plan_launches(one_layer(*model[:3]), shape, H100)}

    assert keys([Shape(1152), Shape(8192), Shape(1, pages=1 << 21)]) <= keys([Shape(1), usual_shapes()[-1]])


def layer_of_8b(rows):
    return plan_launches(one_layer(4096, WeightType.Q4_K, llama_8b), Shape(rows), H100)[1:-1]


def test_every_launch_of_a_decode_layer_is_shared_among_multiprocessors():
    assert [(call.kernel.__name__, prod(call.grid)) for call in layer_of_8b(1)] == [
        ("_start_norm", 8),
        ("_multiply", 768),
        ("_rope_and_store", 10),
        ("_attend", 528),
        ("_finish", 8),
        ("_multiply", 512),
        ("_start_norm", 8),
        ("_multiply", 448),
        ("_pointwise", 8),
        ("_multiply", 512),
    ]


def test_a_prefill_leaves_no_partial_products_in_memory():
    launches = plan_launches(one_layer(4096, WeightType.Q4_K, llama_8b), Shape(640), H100)
    assert len(launches) == 11 and {call.arguments.get("OUT_PARTS", 1) for call in launches} == {1}


@pytest.mark.parametrize("kind", [WeightType.F16, WeightType.Q8_0])
def test_parts_give_the_same_bits_in_one_program_as_in_many(monkeypatch, kind):
    """The last of the three parts is short, and they differ in size by far more than float16 could span."""
    make, width = Maker(), 1664
    table, gain = make.linear(9, width), make.vector(width) * np.repeat(np.float32([1e-9, 1, 1e4]), 640)[:width]

    def layer(ops, x, _):
        first, second = (make.linear(32, width, kind, bias=True) for _ in range(2))
        inner = ops.gated(ops.rms_norm(x, gain, 1e-6), first, second, Activation.SILU)
        return ops.linear_add(x, make.linear(32, width, kind, bias=True), residual=ops.scale(inner, 1e-7))

    graph = make.ops.record(lambda ops: ops.embed(table.weight), layer, lambda _, x: make.project(x, 9)[0], 1)
    results, parts, run = [], [], Launch.run
    monkeypatch.setattr(Launch, "run", lambda call: (parts[-1].add(call.arguments.get("OUT_PARTS", 1)), run(call)))
    for processors in (0, 1000):
        card = Card(CARDS[86].shared_bytes, processors)
        monkeypatch.setattr(Device, "card", property(lambda _, card=card: card, lambda *_: None), raising=False)
        parts.append(set())
        results.append(run_contexts(CudaShard(graph, range(1), 0, warm=False), [[1, 5, 8]]))
    assert parts == [{1}, {1, 3}]
    assert_same_bits(*results)
    assert_close(results[0], run_contexts(ReferenceShard(graph, range(1)), [[1, 5, 8]]), 4e-3)


def test_hidden_rows_may_be_read_after_later_steps(tiny_model):
    graph = load_model(open_gguf(tiny_model("llama"))).graph
    shard = CudaShard(graph, range(len(graph.layers)), 0, warm=False)
    shard.state.reserve(1 << 20)
    first, other, again = (shard.start([Lane([token], 0, PageTables([0]), [0], 1)]).run() for token in (1, 2, 1))
    assert np.array_equal(first.hidden, again.hidden) and not np.array_equal(first.hidden, other.hidden)
