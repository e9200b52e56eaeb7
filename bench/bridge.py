"""What `tokend http` costs, beside the socket of the same daemon: first tokens, eight streams, and memory.

usage: bin/bench bridge [PART...] [--model M] [--threads N] [--scale F]

The parts are first, streams and flood. Exits 1 if a figure misses its goal.

The client shares the daemon's cores, so it is one thread on bare sockets that parses nothing while the clock runs.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import socket
import statistics
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from engine import Figure, percentile
from shell import TOKEND, command, seconds

from tokend.daemon import link
from tokend.models.fetch import resolve_model

Fields = dict[str, Any]

PARTS = ("first", "streams", "flood")
STREAMS, STREAM_TOKENS, CONNECTIONS = 8, 32, 200
CHAT = "/v1/chat/completions"
ROUTES = (CHAT, "/v1/responses", "/v1/messages", "/v1/completions", "/infill")
LAST_CHUNK = b"\r\n0\r\n\r\n"
DONE = b'{"event":"done"'


def request(route: str, turns: Sequence[str], tokens: int) -> tuple[Fields, Fields]:
    """A body for the route, and the command that means the same."""
    messages = [{"role": "assistant" if n % 2 else "user", "content": text} for n, text in enumerate(turns)]
    text = "\n".join(turns)
    bodies: dict[str, tuple[Fields, Fields]] = {
        CHAT: ({"messages": messages, "max_tokens": tokens}, {"messages": messages}),
        "/v1/responses": ({"input": messages, "max_output_tokens": tokens}, {"messages": messages}),
        "/v1/messages": ({"messages": messages, "max_tokens": tokens}, {"messages": messages}),
        "/v1/completions": ({"prompt": text, "max_tokens": tokens}, {"text": text}),
        "/infill": ({"input_prefix": text, "input_suffix": "", "n_predict": tokens}, {"infill": {"prefix": text}}),
    }
    body, same = bodies[route]
    return {"model": "any", "stream": True, "temperature": 0, **body}, {"op": "generate", "max_tokens": tokens, **same}


def post(connection: socket.socket, route: str, body: Fields) -> socket.socket:
    data = json.dumps(body).encode()
    head = f"POST {route} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
    connection.sendall(f"{head}\r\n\r\n".encode() + data)
    return connection


def submit(pipe: socket.socket, fields: Fields) -> socket.socket:
    pipe.sendall(json.dumps(fields).encode() + b"\n")
    return pipe


def read_until(connection: socket.socket, marker: bytes, times: int = 1) -> bytes:
    data = b""
    while times > 0:
        searched, more = len(data), connection.recv(1 << 16)
        data += more
        if not more or b'"error":{' in more or b'"event":"error"' in more:
            raise SystemExit(f"a request failed: {data[-1000:]!r}")
        times -= data.count(marker, max(0, searched - len(marker) + 1))
    return data


def paired(ours: Callable[[], float], base: Callable[[], float], count: int) -> list[tuple[float, float]]:
    """Each goes first in every other pair, so that a drift in the machine's speed falls on both."""
    ours()  # the first time warms the bridge, and attaches it to the daemon
    pairs = []
    for turn in range(count):
        results = {side: side() for side in ((ours, base) if turn % 2 else (base, ours))}
        pairs.append((results[ours], results[base]))
    return pairs


def median_error(values: Sequence[float]) -> float:
    """By the bootstrap."""
    draw = random.Random(0)
    return statistics.stdev(statistics.median(draw.choices(values, k=len(values))) for _ in range(1000))


def resident_mb(bridge: int, daemon: int) -> dict[str, float]:
    """The daemon's includes that of its workers, which are its children."""
    table = subprocess.run(["ps", "-A", "-o", "pid=,ppid=,rss="], capture_output=True, check=True).stdout
    rows = [[int(word) for word in row.split()] for row in table.splitlines()]
    return {
        "bridge": sum(size for pid, _, size in rows if pid == bridge) / 1024,
        "daemon": sum(size for *ids, size in rows if daemon in ids) / 1024,
    }


class Bench:
    def __init__(self, port: int, bridge_pid: int, pipe: socket.socket, scale: float) -> None:
        self._port, self._pipe, self._scale = port, pipe, scale
        self._pids = bridge_pid, json.loads(read_until(pipe, b"\n"))["pid"]

    def first(self) -> Iterator[Figure]:
        for route in ROUTES:
            yield from self._first_token(route, route, ["Paris is the capital of"])
        turns = [f"Please remember that box {n} holds {n * 7} apples." for n in range(101)]
        yield from self._first_token(f"a chat of {len(turns)} turns", CHAT, turns)

    def streams(self) -> Iterator[Figure]:
        """From the first request to the last token. Every stream has a new seed, so none repeats an earlier one."""
        body, same = request(CHAT, ["Tell me a story."], STREAM_TOKENS)
        draws = ({"temperature": 1, "seed": seed, "ignore_eos": True} for seed in itertools.count())

        def bridged() -> None:
            for connection in [post(self._connect(), CHAT, body | next(draws)) for _ in range(STREAMS)]:
                with connection:  # the others' tokens wait in their sockets
                    read_until(connection, LAST_CHUNK)

        def direct() -> None:
            for _ in range(STREAMS):
                submit(self._pipe, same | next(draws))
            read_until(self._pipe, DONE, STREAMS)

        pairs = paired(lambda: seconds(bridged), lambda: seconds(direct), self._scaled(50))
        shares = [100 * base / ours for ours, base in pairs]
        rate = STREAMS * STREAM_TOKENS / statistics.median(base for _, base in pairs)
        yield Figure(f"{STREAMS} streams through the socket (tokens a second)", rate)
        yield Figure("  through the bridge (% of that)", statistics.median(shares), at_least=95)
        yield Figure("  that figure's standard error", median_error(shares))

    def flood(self) -> Iterator[Figure]:
        """The prompts recur, so that the prefix cache, which is meant to grow, is full by the first reading."""
        count = max(self._scaled(10_000), 10 * CONNECTIONS)
        waiting: deque[socket.socket] = deque()
        readings = []
        start = time.perf_counter()
        for number in range(1, count + 1):
            connection = waiting.popleft() if len(waiting) == CONNECTIONS else self._connect()
            if number > CONNECTIONS and number % 49:
                read_until(connection, LAST_CHUNK)
            elif number > CONNECTIONS:  # some clients hang up without their answer
                connection.close()
                connection = self._connect()
            route = ROUTES[number % len(ROUTES)]
            waiting.append(post(connection, route, request(route, [f"Is {number % 100} odd or even?"], 2)[0]))
            if number in (count // 10, count):
                readings.append(resident_mb(*self._pids))
        for connection in waiting:
            with connection:
                read_until(connection, LAST_CHUNK)
        each_ms = 1000 * (time.perf_counter() - start) / count
        yield Figure(f"{count:,} requests on {CONNECTIONS} connections: time for each (ms)", each_ms)
        early, late = readings
        for name in early:
            yield Figure(f"the {name}'s memory after a tenth of them (MB)", early[name])
            yield Figure("  at the end, over that", late[name] / early[name], at_most=1.1)

    def _first_token(self, name: str, route: str, turns: Sequence[str]) -> Iterator[Figure]:
        """The prompt is cached, and the daemon goes on decoding while the bridge passes the token on."""
        body, same = request(route, turns, 4)
        token = json.loads(read_until(submit(self._pipe, same), DONE).splitlines()[0])
        marker = b":" + json.dumps(token["text"], ensure_ascii=False).encode()

        def until_token(send: Callable[[], socket.socket], end: bytes) -> float:
            start = time.perf_counter()
            data = read_until(connection := send(), marker)
            elapsed = time.perf_counter() - start
            if end not in data:
                read_until(connection, end)
            if connection is not self._pipe:
                connection.close()
            return 1000 * elapsed

        pairs = paired(
            lambda: until_token(lambda: post(self._connect(), route, body), LAST_CHUNK),
            lambda: until_token(lambda: submit(self._pipe, same), DONE),
            self._scaled(40),
        )
        added = [ours - base for ours, base in pairs]
        yield Figure(f"{name}: first token through the socket (ms)", statistics.median(base for _, base in pairs))
        yield Figure("  the bridge adds (ms)", statistics.median(added), at_most=10)
        yield Figure("  95th percentile", percentile(added, 95))

    def _connect(self) -> socket.socket:
        return socket.create_connection(("127.0.0.1", self._port))

    def _scaled(self, count: int) -> int:
        return max(2, round(count * self._scale))


@contextlib.contextmanager
def serving(flags: Sequence[str]) -> Iterator[tuple[int, int]]:
    """The bridge's port and pid."""
    with subprocess.Popen([TOKEND, "http", "--port=0", *flags], stderr=subprocess.PIPE, text=True) as bridge:
        try:
            for line in bridge.stderr or ():
                if "listening on" in line:
                    yield int(line.rpartition(":")[2]), bridge.pid
                    return
                print(line, end="")
            raise SystemExit("the bridge did not start")
        finally:
            bridge.terminate()
            command([TOKEND, "stop"])()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0")
    parser.add_argument("--threads")
    parser.add_argument("--scale", type=float, default=1.0, help="shrinks every count, for a quick trial")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part called {unknown.pop()}")
    flags = [f"--model={resolve_model(args.model).absolute()}", "--device=cpu"]
    flags += [f"--threads={args.threads}"] if args.threads else []
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(XDG_RUNTIME_DIR=scratch, XDG_CONFIG_HOME=scratch, TOKEND_CACHE=scratch)
        with serving(flags) as (port, pid), link.dial(next(Path(scratch).rglob("*.sock"))) as pipe:
            bench = Bench(port, pid, pipe, args.scale)
            for name in args.parts or PARTS:
                for figure in getattr(bench, name)():
                    print(figure, flush=True)
                    missed |= figure.missed
    return missed


if __name__ == "__main__":
    raise SystemExit(main())
