"""One function for each op, from its command to its `done`.

An op is a generator, and yields what it waits for:

1. Up to its first yield it runs on the thread that submitted it, and may only check the command.
2. It yields its `Turn`. From there it runs on the engine's thread, so each stretch between two yields must be short.
3. It yields sequences for the engine to run, and makes slow calls with `off_thread`.

A cancel or a deadline is raised in it as `Cancelled`, and `request.done` is then sent as it stands. An op changes its
session only in its last lines, so one that fails or is stopped has changed nothing.

`cancel`, `stats` and `shutdown` take no turn, so the client's connection answers them.
"""

from collections.abc import Callable
from typing import Any

from tokend.daemon.engine.request import Op, Request
from tokend.daemon.ops import generation, scoring, sessions, text
from tokend.daemon.protocol import commands

# Each function takes its command, its request and its service's runtime.
OpTable = dict[type[commands.BaseCommand], Callable[[Any, Request, Any], Op[None]]]

# A language model's. An encoder's are in `vectors`.
OPS: OpTable = {
    commands.Prefill: generation.prefill,
    commands.Decode: generation.decode,
    commands.Generate: generation.generate,
    commands.Logits: scoring.logits,
    commands.Score: scoring.score,
    commands.Snapshot: sessions.snapshot,
    commands.Restore: sessions.restore,
    commands.Rewind: sessions.rewind,
    commands.Drop: sessions.drop,
    commands.Tokenize: text.tokenize,
    commands.Detokenize: text.detokenize,
}
