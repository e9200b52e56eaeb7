"""How the ranks find each other. Rank 0 gets a gloo group of two with each other rank.

One group for all would not do: when a wait times out, gloo closes all of that group's connections, and every rank
would seem lost.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed

from tokend.kernels.errors import IOFailure

JOIN_S = 600

dist: Any = torch.distributed  # whose annotations leave out most of what is used here
Store = Any
Pair = Any  # a ProcessGroupGloo, in which rank 0 is member 0 and the other rank is member 1


def meet_workers() -> dict[int, Pair]:
    """By rank. It waits for all of them."""
    store, _, ranks = _rendezvous()
    pairs = {}
    for rank in range(1, ranks):
        with _failing(f"rank {rank} did not arrive within {JOIN_S} s", "start it with the same address and port"):
            address = store.get(f"address {rank}").decode()
        pairs[rank] = _pair(store, rank, 0, address)
    return pairs


def meet_leader() -> Pair:
    store, rank, _ = _rendezvous()
    leader = os.environ["MASTER_ADDR"]
    with _failing(f"there is no route to rank 0 at {leader}", "check --master-addr"):
        store.set(f"address {rank}", _address_towards(leader))
    return _pair(store, rank, 1, leader)


def _rendezvous() -> tuple[Store, int, int]:
    """The store through which ranks swap addresses, this process's rank, and the number of ranks."""
    where = f"{os.environ['MASTER_ADDR']}:{os.environ.get('MASTER_PORT')}"
    with _failing(f"the ranks could not meet at {where}", "check torchrun's address and port"):
        store, rank, ranks = next(dist.rendezvous("env://", timeout=timedelta(seconds=JOIN_S)))
    # torchrun keeps its store when it restarts the ranks.
    return dist.PrefixStore(f"tokend {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store), rank, ranks


def _pair(store: Store, worker: int, member: int, other_address: str) -> Pair:
    gloo = dist.ProcessGroupGloo
    other, interface = 0 if member else worker, os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    advice = "let the hosts reach each other on any port, or choose the interface with GLOO_SOCKET_IFNAME"
    with _failing(f"rank {other}, at {other_address}, could not be joined", advice):
        # Left to itself, gloo listens where the host's own name points. On Debian that is 127.0.1.1.
        place = {"interface": interface} if interface else {"hostname": _address_towards(other_address)}
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(**place)], timedelta(seconds=JOIN_S)
        return gloo(dist.PrefixStore(f"pair {worker}", store), member, 2, options)


def _address_towards(host: str) -> str:
    """The address of this host that the other would see. Connecting a datagram socket sends nothing."""
    family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


@contextmanager
def _failing(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise IOFailure(f"{what} ({cause}); {advice}") from None
