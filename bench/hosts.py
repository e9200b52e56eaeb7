"""A long prefill over two ranks of one thread each, beside one such process. The ranks talk over loopback.

usage: bin/bench hosts [--model M] [--tokens N] [--turns N]
"""

import argparse
import os
import random
import socket
import statistics
import subprocess
import time
from contextlib import ExitStack
from unittest.mock import patch

from tokend.daemon.client import SERVE, Client
from tokend.daemon.protocol.commands import Generate, Logits
from tokend.models.fetch import resolve_model

FLAGS = ["--device", "cpu", "--threads", "1"]


def two_ranks(model: str, stack: ExitStack) -> Client:
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    worker = subprocess.Popen([*SERVE, "--model", model, *FLAGS], env=os.environ | shared | {"RANK": "1"})
    stack.callback(worker.kill)
    with patch.dict(os.environ, shared | {"RANK": "0"}):
        return stack.enter_context(Client.spawn(model, FLAGS))


def rate(client: Client, tokens: list[int]) -> float:
    start = time.perf_counter()
    client.call(Generate(session="default", tokens=tokens, max_tokens=1))
    return len(tokens) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    model = str(resolve_model(options.model))
    with ExitStack() as stack:
        sides = stack.enter_context(Client.spawn(model, FLAGS)), two_ranks(model, stack)
        turns = []
        for _ in range(options.turns):
            tokens = random.choices(range(sides[0].ready.model.vocab), k=options.tokens)
            turns.append([rate(side, tokens) for side in sides])
            if len({side.call(Logits(full=True)).logits for side in sides}) > 1:
                raise SystemExit("the two ranks gave other logits than the one")
    one, two = map(statistics.median, zip(*turns, strict=True))
    print(f"tokens a second: {one:.1f} on one rank, {two:.1f} on two, which is {two / one:.2f} times (goal: 1.5)")


if __name__ == "__main__":
    main()
