"""What it costs to parse a tool call and hold it to its schema, with 50 tools offered.

usage: bin/bench calls [--model M] [--turns N] [--control] [options of `tokend serve`]

The same prompt as bare tokens is no conversation, so its reply is neither parsed nor held: that is the free decode.
A shared machine's speed drifts by more than the cost within a second. So the two take turns of a few tokens, and the
cost comes with a 95% interval. With --control both decodes are free, and the interval should include zero.
"""

import argparse
import statistics
import time
from typing import Any

import numpy as np

from tokend.daemon.client import Client
from tokend.daemon.protocol.commands import Decode, Generate, Prefill, Tokenize
from tokend.daemon.protocol.events import Done, Timings

QUESTION = (
    "Create a ticket titled 'Printer jam', with high priority, due in 3 days, and these details: 'The printer on "
    "the second floor jams on every duplex job, and the tray sensor reports that it is empty when it is full.'"
)
PIECE_TOKENS = 5
TRIMMED = 0.2  # of the pairs at each end, where the host has stalled one side or the other

Fields = dict[str, Any]


def fifty_tools() -> list[Fields]:
    properties = {
        "title": {"type": "string"},
        "details": {"type": "string"},
        "priority": {"type": "string", "enum": ["low", "normal", "high"]},
        "days": {"type": "integer", "minimum": 1},
    }
    things = ["ticket", "invoice", "meeting", "order", "report", "reminder", "contract", "survey", "trip", "budget"]
    return [
        {
            "type": "function",
            "function": {
                "name": f"{verb}_{thing}",
                "description": f"{verb.title()} a {thing}.",
                "parameters": {
                    "type": "object",
                    "properties": properties | {f"{thing}_{verb}_code": {"type": "string"}},  # so no two are alike
                    "required": list(properties),
                },
            },
        }
        for thing in things
        for verb in ("create", "update", "review", "copy", "archive")
    ]


def timings(done: Done) -> Timings:
    assert done.ms is not None
    return done.ms


def time_piece(client: Client, session: str, reply: list[int], start: int) -> tuple[float, float]:
    """The milliseconds of its steps, and those before its first token."""
    decode = client.submit(Decode(session=session, max_tokens=PIECE_TOKENS, speculate=False))
    arrivals = [time.perf_counter() for _ in decode]
    done = decode.result()
    if done.tokens != reply[start : start + PIECE_TOKENS]:
        raise SystemExit("holding the call changed its tokens, so the times cannot be compared")
    # The daemon's own time also has what an uncut decode pays once: opening the call, and recording the reply.
    is_outer = not start or start + PIECE_TOKENS >= len(reply)
    return timings(done).decode if is_outer else 1000 * (arrivals[-1] - arrivals[0]), timings(done).prefill


def compare_pieces(client: Client, prompts: dict[str, Fields], reply: list[int], turns: int) -> None:
    names, starts = list(prompts), range(0, len(reply), PIECE_TOKENS)
    pieces: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    for _ in range(turns):
        for name, prompt in prompts.items():
            client.call(Prefill(session=name, **prompt))
        for start in starts:
            names.reverse()
            for name in names:
                pieces[name].append(time_piece(client, name, reply, start))
    (free, free_waits), (held, held_waits) = (np.transpose(times) for times in pieces.values())
    steps = turns * (len(reply) - len(starts))  # a piece's first token is not timed
    print(f"Tokens a second: {1000 * steps / free.sum():.1f} free, {1000 * steps / held.sum():.1f} held.")
    samples = np.sort(np.random.default_rng(0).choice(held - free, (2000, len(free)))) / free.mean()
    for name, cut in ("mean", 0), ("trimmed mean", int(TRIMMED * len(free))):
        low, cost, high = np.percentile(samples[:, cut : len(free) - cut].mean(1), [2.5, 50, 97.5])
        print(f"Cost, as the {name} of {len(free)} pairs: {cost:.1%} ({low:.1%} to {high:.1%}).")
    print(f"A `decode` that goes on with the reply starts {np.median(held_waits - free_waits):.1f} ms later.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--turns", type=int, default=40)
    parser.add_argument("--control", action="store_true")
    args, options = parser.parse_known_args()
    with Client.spawn(args.model, [*options, "--drafts", "context"]) as client:  # the turns repeat one call
        held: Fields = {"messages": [{"role": "user", "content": QUESTION}], "tools": fifty_tools()}
        free: Fields = {"tokens": client.call(Tokenize(**held)).tokens}
        client.call(Prefill(**free))
        first, again = (client.call(Generate(**held, speculate=False)) for _ in range(2))
        if not (first.tokens and first.tool_calls) or first.unenforced_tools:
            raise SystemExit(f"the model made no call that could be held: {first.text!r}")
        print(f"A call of {len(first.tokens)} tokens, after a prompt of {len(free['tokens']):,}.")
        print(f"A daemon's first call adds {timings(first).decode - timings(again).decode:.0f} ms.", flush=True)
        # This needs another grammar, as other tools would, but the same prompt.
        anew = client.submit(Generate(**held, speculate=False, parallel_tool_calls=False))
        pause = np.diff([time.perf_counter() for _ in anew]).max()
        print(f"The first call to another 50 tools pauses for {1000 * pause:.0f} ms.", flush=True)
        compare_pieces(client, {"free": free, "held": free if args.control else held}, first.tokens, args.turns)
        pairs = [[timings(client.call(Generate(**each))).decode for each in (free, held)] for _ in range(3)]
        ratio = statistics.median(one / other for one, other in pairs)
        print(f"Speculating, a held call is {ratio:.2f} times as fast as a free one: the median of three whole pairs.")


if __name__ == "__main__":
    main()
