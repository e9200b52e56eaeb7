"""Turns `--device` into a backend. A backend is imported only once chosen: torch alone takes seconds to load."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from typing import cast

from tokend.kernels.backend import Backend, Shard
from tokend.kernels.cpu.machine import available_memory
from tokend.kernels.device_names import device_names, is_auto
from tokend.kernels.errors import Unsupported
from tokend.kernels.gpu.driver import count_gpus, obstacle
from tokend.kernels.gpu.faults import GpuFailure, blaming
from tokend.kernels.graph import Graph
from tokend.kernels.split.cuts import check_shares, divide_layers, shares_by_memory

_LAUNCHERS_REFUSAL = "TOKEND_NO_GPU"  # why bin/tokend did not install the GPU's packages


def open_backend(
    graph: Graph,
    device: str,
    *,
    threads: int | None = None,
    split: Sequence[float] | None = None,
    peer_copy: bool = True,
) -> Backend:
    """`split` gives each device's share of the layers; without it, free memory decides."""
    devices = parse_devices(device)
    if split is not None:
        check_shares(split, len(devices))
    if len(devices) == 1:
        # A shard that has the last layer never stops short of a result.
        return cast(Backend, open_shard(graph, range(len(graph.layers)), devices[0], threads))
    from tokend.kernels.split.backend import Part, SplitBackend

    shares = split or shares_by_memory([(memory_of(name), free_memory(name)) for name in devices])
    parts: list[Part] = []
    with ExitStack() as on_failure:
        for name, layers in zip(devices, divide_layers(graph, shares), strict=True):
            if layers:
                shard = open_shard(graph, layers, name, threads)
                on_failure.callback(shard.close)
                parts.append(Part(shard, layers, memory_of(name), peer_copy and gpu_index(name) is not None))
        on_failure.pop_all()
    return SplitBackend(graph, ",".join(devices), parts)


def parse_devices(spec: str) -> list[str]:
    """The devices that `--device` names. `auto` is the one to try first; placement.py goes on if that fails."""
    return ["cuda" if auto_finds_gpu() else "cpu"] if is_auto(spec) else device_names(spec)


def open_shard(graph: Graph, layers: range, device: str, threads: int | None) -> Shard:
    if (index := gpu_index(device)) is not None:
        with blaming(require_gpu(index)):
            from tokend.kernels.gpu.backend import CudaShard

            return CudaShard(graph, layers, index)
    if device == "reference":
        require_packages("--device reference", "torch")
        from tokend.kernels.reference.backend import ReferenceShard

        return ReferenceShard(graph, layers)
    from tokend.kernels.cpu.backend import CpuShard

    return CpuShard(graph, layers, threads)


def memory_of(device: str) -> str:
    """Equal for devices that draw on the same memory."""
    index = gpu_index(device)
    return "host" if index is None else f"gpu {index}"


def free_memory(device: str) -> int:
    index = gpu_index(device)
    if index is not None and index < count_gpus():
        require_packages(f"--device {device}", "torch")
        import torch

        if torch.cuda.is_available():
            return torch.cuda.mem_get_info(index)[0]
    # Triton's interpreter runs in the host's memory. Any other missing GPU is refused when its shard is opened.
    return available_memory()


def require_packages(feature: str, *packages: str) -> None:
    if problem := _missing(feature, *packages):
        raise Unsupported(problem)


def _missing(feature: str, *packages: str) -> str | None:
    for package in packages:
        if find_spec(package) is None:
            return f"{feature} needs {package}; install tokend's `gpu` extra (in a clone: pip install '.[gpu]')"
    return None


def host_rank() -> int | None:
    """This process's rank, if torchrun started it as one of several."""
    rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    launched = rank.isdecimal() and ranks.isdecimal() and int(ranks) > 1 and "MASTER_ADDR" in os.environ
    if not launched:
        return None
    require_packages("running on several hosts", "torch")
    return int(rank)


def gpu_index(device: str) -> int | None:
    return int(device.partition(":")[2] or 0) if device.startswith("cuda") else None


def auto_finds_gpu() -> bool:
    """Whether there is one, fit for use or not."""
    return _LAUNCHERS_REFUSAL in os.environ or count_gpus() > 0


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def require_gpu(index: int) -> str:
    """Its name, if nothing is in the way that can be seen without importing torch."""
    name = f"cuda:{index}" if index else "cuda"
    cause = os.environ.get(_LAUNCHERS_REFUSAL)
    if cause is None and not interpreting():
        cause = obstacle(index)
    if cause := cause or _missing("it", "torch", "triton"):
        raise GpuFailure(name, cause)
    return name
