"""The engine's goals, measured through a daemon's pipes: cancelling, priorities, restoring, floods and isolation.

usage: bin/bench engine [PART...] [--model M] [--flood-model M] [--threads N] [--scale F]

The parts are cancel, priority, restore, flood, costly and step. Exits 1 if a figure misses its goal.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace
from random_models import random_model

from tokend.daemon.client import SERVE, Client, Reply
from tokend.daemon.protocol.commands import Command, Generate, Prefill, Restore, Snapshot
from tokend.kernels.errors import TokendError

INSTRUCTION = "Say whether this order number is odd or even.\nOrder:"
CHAIN = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"} if i < 3000 else True} for i in range(3001)}
COSTLY = {
    "a chain of 3,000 $refs": Generate(text="x", json_schema={"$ref": "#/$defs/d0", "$defs": CHAIN}),
    "the regex (a{1000}){1000}": Generate(text="x", regex="(a{1000}){1000}"),
    "the same, nine characters in": Generate(text="x", regex="[xy]{9}(a{1000}){1000}"),
    "3 MB of runs of spaces": Generate(text=(" " * 30_000 + "x") * 100),
    "a message of 20 MB": Generate(messages=[{"role": "user", "content": "<|im_end|>" * 2_000_000}]),
}


class Figure(Struct):
    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def missed(self) -> bool:
        return self.value < (self.at_least or self.value) or self.value > (self.at_most or self.value)

    def __str__(self) -> str:
        goal = f">= {self.at_least:g}" if self.at_least else f"<= {self.at_most:g}" if self.at_most else ""
        return f"{self.name:62} {self.value:9.2f} {goal:>8}{'  missed' if self.missed else ''}"


class Bench:
    def __init__(self, model: str, flood_model: str, flags: Sequence[str], scale: float) -> None:
        self._model, self._flood_model, self._flags, self._scale = model, flood_model, flags, scale
        self._random = random.Random(0)

    def cancel(self) -> Iterator[Figure]:
        delays = []
        with self._spawn() as client:
            for _ in range(self._scaled(40)):
                prefill = self._begin_long_prefill(client)
                start = time.perf_counter()
                prefill.cancel()
                if prefill.result().finish != "cancelled":
                    raise SystemExit("the prefill ended before it was cancelled; use a larger model")
                delays.append(1000 * (time.perf_counter() - start))
        yield Figure("cancel during a long prefill, 95th percentile (ms)", percentile(delays, 95), at_most=100)

    def priority(self) -> Iterator[Figure]:
        alone, beside = [], []
        with self._spawn() as client:
            for _ in range(self._scaled(20)):
                alone.append(self._first_token_ms(client))
                with self._begin_long_prefill(client):
                    beside.append(self._first_token_ms(client))
            turns = [
                [
                    seconds(client, Prefill(tokens=self._noise(client, self._scaled(1024)), priority=priority))
                    for priority in ("normal", "background")
                ]
                for _ in range(3)
            ]
        usual = statistics.median(alone)
        normal, background = map(min, zip(*turns, strict=True))
        yield Figure("interactive first token, alone (ms)", usual)
        yield Figure(
            "  delay by a background prefill, 95th percentile (ms)", percentile(beside, 95) - usual, at_most=100
        )
        yield Figure("background prefill's speed when left alone, over a normal one's", normal / background, 0.85)

    def restore(self) -> Iterator[Figure]:
        count, restores = self._scaled(2000), []
        with tempfile.TemporaryDirectory() as folder:
            path = str(Path(folder, "context.snap"))
            with self._spawn() as client:
                computing = seconds(client, Prefill(tokens=self._noise(client, count)))
                client.call(Snapshot(path=path))
            for _ in range(3):
                with self._spawn() as client:  # a new daemon, whose memory holds none of it
                    restores.append(seconds(client, Restore(path=path)))
        yield Figure(f"restoring a file of {count:,} tokens (ms)", 1000 * min(restores))
        yield Figure("  times faster than computing them", computing / min(restores), at_least=30)

    def flood(self) -> Iterator[Figure]:
        few, many = self._scaled(1000), self._scaled(10_000)
        (few_ms, few_mb), (many_ms, many_mb) = self._pipe(few), self._pipe(many)
        yield Figure(f"{few:,} piped requests: time for each (ms)", few_ms)
        yield Figure(f"  with {many:,}, over that", many_ms / few_ms, at_most=1.1)
        yield Figure(f"{few:,} piped requests: peak memory (MB)", few_mb)
        yield Figure(f"  with {many:,}, over that", many_mb / few_mb, at_most=1.1)

    def costly(self) -> Iterator[Figure]:
        """How long a command takes to be refused, and how long others' first tokens take meanwhile."""
        with Client.spawn(self._flood_model, self._flags) as client:
            client.call(Generate(messages=[{"role": "user", "content": "Hello"}], regex="a"))  # starts the workers
            yield Figure("interactive first token, alone (ms)", min(self._first_token_ms(client) for _ in range(9)))
            for name, command in COSTLY.items():
                start, waits = time.perf_counter(), []
                reply = client.submit(command)
                while not is_refused(reply):
                    waits.append(self._first_token_ms(client))
                yield Figure(f"{name}: refused after (s)", time.perf_counter() - start)
                yield Figure("  the slowest first token beside it (ms)", max(waits, default=0), at_most=500)

    def step(self) -> Iterator[Figure]:
        """A model of one tiny layer leaves nothing of a step but Python, the sampler and the pipe."""
        decode = Generate(tokens=[1], max_tokens=self._scaled(500), ignore_eos=True, speculate=False)
        with Client.spawn(random_model("tiny", "Q8_0"), ["--threads", "1"]) as client:
            best = min(seconds(client, replace(decode, tokens=[turn])) for turn in range(9))
        yield Figure("a decode step, less its kernels (us)", 1e6 * best / decode.max_tokens)

    def _pipe(self, count: int) -> tuple[float, float]:
        """Milliseconds a request once the model is loaded, and the daemon's peak megabytes."""
        with tempfile.TemporaryFile("w+") as script:
            for number in self._random.sample(range(100_000, 1_000_000), count):
                print(json.dumps({"op": "generate", "text": f"{INSTRUCTION} {number}", "max_tokens": 2}), file=script)
            script.seek(0)
            command = [*SERVE, "--model", self._flood_model, *self._flags]
            with subprocess.Popen(command, stdin=script, stdout=subprocess.PIPE) as daemon:
                assert daemon.stdout
                daemon.stdout.readline()
                start = time.perf_counter()
                answered = sum(json.loads(line)["event"] == "done" for line in daemon.stdout)
                elapsed = time.perf_counter() - start
                usage = os.wait4(daemon.pid, 0)[2]
        if answered != count:
            raise SystemExit(f"only {answered} of {count} requests were answered")
        return 1000 * elapsed / count, usage.ru_maxrss / 1024

    def _begin_long_prefill(self, client: Client) -> Reply:
        """Returns at a random moment within one of its chunks."""
        tokens = self._noise(client, min(4000, client.ready.model.context))
        start = time.perf_counter()
        prefill = client.submit(Prefill(session="long", tokens=tokens, priority="background", progress=True))
        next(prefill.events())
        time.sleep(self._random.uniform(0, time.perf_counter() - start))
        return prefill

    def _first_token_ms(self, client: Client) -> float:
        keystroke = Generate(session="editor", tokens=self._noise(client, 8), max_tokens=1, priority="interactive")
        return 1000 * seconds(client, keystroke)

    def _noise(self, client: Client, count: int) -> list[int]:
        """Tokens that no cache has seen."""
        return self._random.choices(range(20, client.ready.model.vocab), k=count)

    def _scaled(self, count: int) -> int:
        return max(2, round(count * self._scale))

    def _spawn(self) -> Client:
        return Client.spawn(self._model, self._flags)


def seconds(client: Client, command: Command) -> float:
    start = time.perf_counter()
    client.call(command)
    return time.perf_counter() - start


def is_refused(reply: Reply) -> bool:
    try:
        reply.result(timeout=0.02)
    except TimeoutError:
        return False
    except TokendError:
        return True
    raise SystemExit("a costly command was not refused")


def percentile(values: Sequence[float], rank: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[rank - 1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0")
    parser.add_argument("--flood-model", default="HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0")
    parser.add_argument("--threads")
    parser.add_argument("--scale", type=float, default=1.0, help="shrinks every size, for a quick trial")
    args = parser.parse_args()
    bench = Bench(args.model, args.flood_model, ["--threads", args.threads] if args.threads else [], args.scale)
    parts = {
        part.__name__: part
        for part in (bench.cancel, bench.priority, bench.restore, bench.flood, bench.costly, bench.step)
    }
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part called {unknown.pop()}")
    missed = False
    for name in args.parts or parts:
        for figure in parts[name]():
            print(figure, flush=True)
            missed |= figure.missed
    return missed


if __name__ == "__main__":
    raise SystemExit(main())
