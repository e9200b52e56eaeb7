"""One model over the ranks that torchrun started. Rank 0 leads: it holds the first layers and calls the others."""

import os
import socket
import threading
from collections.abc import Callable, Sequence

from tokend.kernels.backend import Backend
from tokend.kernels.device_names import is_auto
from tokend.kernels.devices import free_memory, memory_of, open_shard, parse_devices
from tokend.kernels.errors import BadRequest, ModelMismatch, TokendError, Unsupported
from tokend.kernels.gpu import faults
from tokend.kernels.gpu.driver import count_gpus
from tokend.kernels.graph import Graph
from tokend.kernels.placement import Placement, open_placed
from tokend.kernels.split import messages
from tokend.kernels.split.backend import Part, SplitBackend
from tokend.kernels.split.cuts import check_shares, divide_layers, shares_by_memory
from tokend.kernels.split.meeting import meet_leader, meet_workers
from tokend.kernels.split.remote import Peer, RemoteShard, answer_of
from tokend.kernels.split.worker import Worker


def lead(
    graph: Graph,
    fingerprint: str,
    device: str,
    *,
    threads: int | None = None,
    split: Sequence[float] | None = None,
    on_lost: Callable[[TokendError], None],
) -> Backend:
    """Rank 0's backend. Once this has returned, `on_lost` is called, once and on any thread, if a rank is lost."""
    pairs = meet_workers()
    assembled, first = threading.Event(), threading.Lock()

    def report(error: TokendError) -> None:
        assembled.wait()
        if first.acquire(blocking=False):
            on_lost(error)

    peers = [Peer(rank, pair, report) for rank, pair in pairs.items()]
    try:
        return _assemble(graph, _greeting(graph, fingerprint, device, threads), peers, threads, split)
    except BaseException:
        first.acquire()  # the caller hears of it from the exception
        for peer in peers:
            peer.close()
        raise
    finally:
        assembled.set()


def follow(
    graph: Graph, fingerprint: str, device: str, *, threads: int | None = None, on_fault: Callable[[TokendError], None]
) -> None:
    """Serves rank 0 until it closes its backend. Raises if it is lost. `on_fault` hears of the loss of a GPU."""
    greeting = _greeting(graph, fingerprint, device, threads)
    faults.on_lost = on_fault
    Worker(meet_leader(), graph, greeting, threads).serve()


def _greeting(graph: Graph, fingerprint: str, spec: str, threads: int | None) -> messages.Greeting:
    """The ranks of a host have one command line, so `spec` names either one device, or one for each rank."""
    devices, ranks = parse_devices(spec), int(os.environ["WORLD_SIZE"])
    if len(devices) not in (1, ranks):
        raise BadRequest(f"--device names {len(devices)} devices for {ranks} ranks; name one, or one for each rank")
    device = devices[int(os.environ["RANK"]) % len(devices)]
    if device == "cuda":
        device = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % max(1, count_gpus())}"
    asked = Placement(spec if is_auto(spec) else device)
    device = open_placed(graph, asked, lambda placement: placement.device, threads, gpu=device)
    memory = f"{socket.gethostname()} {memory_of(device)}"
    return messages.Greeting(messages.VERSION, fingerprint, device, memory, free_memory(device))


def _assemble(
    graph: Graph, own: messages.Greeting, peers: Sequence[Peer], threads: int | None, split: Sequence[float] | None
) -> Backend:
    greetings = [own, *(_greet(peer, own) for peer in peers)]
    if split is None:
        split = shares_by_memory([(greeting.memory, greeting.free_bytes) for greeting in greetings])
    check_shares(split, len(greetings))
    ranges = divide_layers(graph, split)
    loading = []
    for peer in peers:
        if layers := ranges[peer.rank]:
            loading.append((peer, peer.submit(messages.Load(layers.start, layers.stop))))
        else:
            peer.close()
    parts = [Part(open_shard(graph, ranges[0], own.device, threads), ranges[0], own.memory)]
    for peer, answer in loading:
        layers, greeting = ranges[peer.rank], greetings[peer.rank]
        shard = RemoteShard(peer, greeting.device, graph.stage(layers).state, answer_of(answer, messages.Loaded))
        parts.append(Part(shard, layers, greeting.memory))
    return SplitBackend(graph, ",".join(greeting.device for greeting in greetings), parts, pipelined=True)


def _greet(peer: Peer, own: messages.Greeting) -> messages.Greeting:
    greeting = peer.ask(messages.Greet(), messages.Greeting)
    if greeting.version != own.version:
        raise Unsupported(f"rank {peer.rank} runs another version of tokend; install the same one on every host")
    if greeting.fingerprint != own.fingerprint:
        raise ModelMismatch(f"rank {peer.rank} has other weights than rank 0; give every rank the same --model file")
    return greeting
