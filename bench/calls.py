"""What it costs to parse a tool call and hold it to its schema, with 50 tools offered.

usage: bin/bench calls [--model M] [--turns N] [options of `tokend serve`]

The same prompt as bare tokens is no conversation, so its reply is neither parsed nor held: that is the free decode.
A shared machine's speed drifts by more than the cost within seconds. So the two take turns of a few tokens, and the
cost comes with a 95% interval. The control compares two free decodes in the same way, and should include zero.
"""

import argparse
import math
import statistics
from collections.abc import Sequence
from typing import Any

from tokend.daemon.client import Client
from tokend.daemon.protocol.commands import Decode, Generate, Prefill, Tokenize
from tokend.daemon.protocol.events import Done, Timings

QUESTION = (
    "Create a ticket titled 'Printer jam', with high priority, due in 3 days, and these details: 'The printer on "
    "the second floor jams on every duplex job, and the tray sensor reports that it is empty when it is full.'"
)
PIECE_TOKENS = 9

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


def in_pieces(client: Client, prompts: dict[str, Fields], reply: list[int], turns: int) -> dict[str, list[Done]]:
    """Decodes the reply to each prompt, a piece of each in turn. Their order rotates."""
    names = list(prompts)
    pieces: dict[str, list[Done]] = {name: [] for name in names}
    for _ in range(turns):
        for name, prompt in prompts.items():
            client.call(Prefill(session=name, **prompt))
        for start in range(0, len(reply) - 1, PIECE_TOKENS):
            for name in (names := [*names[1:], names[0]]):
                done = client.call(Decode(session=name, max_tokens=PIECE_TOKENS, speculate=False))
                if done.tokens != reply[start : start + PIECE_TOKENS]:
                    raise SystemExit("holding the call changed its tokens, so the times cannot be compared")
                pieces[name].append(done)
    return pieces


def report(name: str, free: Sequence[Done], other: Sequence[Done]) -> None:
    """Sums and not medians, so that a cost which falls on few tokens counts in full."""
    steps = sum(len(done.tokens or ()) - 1 for done in free)  # a first token comes from the logits that were there
    before, after = ([timings(done).decode for done in dones] for dones in (free, other))
    extra = [second - first for first, second in zip(before, after, strict=True)]
    margin = 1.96 * statistics.stdev(extra) * math.sqrt(len(extra)) / sum(before)
    rates = " ".join(f"{1000 * steps / sum(times):7.1f}" for times in (before, after))
    print(f"{name:12} {len(extra):6} {rates} {sum(extra) / sum(before):+7.1%} ± {margin:.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--turns", type=int, default=20)
    args, options = parser.parse_known_args()
    with Client.spawn(args.model, options) as client:
        held: Fields = {"messages": [{"role": "user", "content": QUESTION}], "tools": fifty_tools()}
        free: Fields = {"tokens": client.call(Tokenize(**held)).tokens}
        client.call(Prefill(**free))
        first, again = (client.call(Generate(**held, speculate=False)) for _ in range(2))
        if not (first.tokens and first.tool_calls) or first.unenforced_tools:
            raise SystemExit(f"the model made no call that could be held: {first.text!r}")
        print(f"A call of {len(first.tokens)} tokens, after a prompt of {len(free['tokens']):,}. Tokens a second:")
        print(f"{'':12} {'pairs':>6} {'free':>7} {'other':>7} {'cost':>7}")
        pieces = in_pieces(client, {"free": free, "held": held, "control": free}, first.tokens, args.turns)
        report("held", pieces["free"], pieces["held"])
        report("control", pieces["free"], pieces["control"])
        whole = [[client.call(Generate(**each)) for each in (free, held)] for _ in range(2 + args.turns // 5)]
        report("speculating", *zip(*whole, strict=True))
    starts = {name: statistics.median(timings(done).prefill for done in dones) for name, dones in pieces.items()}
    print(f"A `decode` that goes on with the reply starts {starts['held'] - starts['free']:.1f} ms later.")
    print(f"A daemon's first call adds {timings(first).decode - timings(again).decode:.0f} ms.")


if __name__ == "__main__":
    main()
