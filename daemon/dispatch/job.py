"""A command, made ready for the engine."""

from collections.abc import Callable

from msgspec import Struct

from tokend.daemon.engine.requests import Action, Listener, Outcome, Priority, Request
from tokend.daemon.protocol.commands import BaseCommand
from tokend.daemon.protocol.events import Done, Timings

Describe = Callable[[Outcome, Done], None]


class Job(Struct, frozen=True):
    command: BaseCommand
    action: Action
    session: str | None  # None for a throw-away one
    describe: Describe | None = None  # adds the fields that are this op's own
    concerns_session: bool = True
    deferrable: bool = False  # `describe` does the work, so for a large command it should leave the engine's thread

    def request(self, listener: Listener, received: float) -> Request:
        command = self.command
        return Request(
            self.action,
            self.session,
            listener,
            received,
            priority=Priority[command.priority.upper()],
            expect=command.expect,
            supersede=command.supersede,
            deadline=None if command.deadline_ms is None else received + command.deadline_ms / 1000,
        )

    def report(self, outcome: Outcome, done: Done) -> None:
        done.finish = outcome.cut_short
        done.cached = outcome.cached
        done.computed = outcome.computed
        done.bytes = outcome.snapshot_bytes
        if self.concerns_session:
            done.position = len(outcome.context.tokens)
            done.state = outcome.state
            done.replayed = outcome.replayed
            done.ms = Timings(round(outcome.queue_ms, 3), round(outcome.prefill_ms, 3), round(outcome.decode_ms, 3))
        if self.describe is not None:
            self.describe(outcome, done)
