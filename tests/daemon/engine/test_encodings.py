"""The `Encode` wait, on a real encoder beside a real model."""

import time
from types import SimpleNamespace

import pytest
from engine_rig import Call, Rig, generate, noise
from lane_cases import encoder_graphs

from tokend.daemon.engine.inbox import Inbox
from tokend.daemon.engine.request import Encode, Priority, Request, Turn
from tokend.daemon.engine.scheduling import slices
from tokend.daemon.protocol.commands import BaseCommand
from tokend.kernels.encoder import EncoderInput, open_encoder
from tokend.kernels.errors import BadRequest


class WatchedEncoder:
    chunk_tokens = 64

    def __init__(self):
        self.real = open_encoder(encoder_graphs()[0], None, "cpu", 1)
        self.steps = []
        self.before_run = None

    def start(self, inputs):
        step = self.real.start(inputs)
        self.steps.append(inputs)

        def run(interrupt):
            hook, self.before_run = self.before_run, None
            if hook:
                hook()
            return step.run(interrupt)

        return SimpleNamespace(run=run)

    def alone(self, inputs):
        return [self.real.start([one]).run()[0].tobytes() for one in inputs]


@pytest.fixture
def rig(tiny_model, monkeypatch):
    monkeypatch.setattr(slices, "SLICE_SECONDS", 1000)
    return Rig(tiny_model())


@pytest.fixture
def encoder():
    return WatchedEncoder()


def inputs_of(*lengths):
    return [EncoderInput([token % 16 for token in noise(length, length)]) for length in lengths]


def encode(rig, encoder, inputs, key=None, **fields):
    def op():
        yield Turn(None)
        call.rows = [rows.tobytes() for rows in (yield Encode(encoder, inputs, call.progressed.append, key))]

    call = Call(BaseCommand(**fields))
    call.request = request = Request(call.command, call, time.monotonic())
    request.op = op()
    request.turn = next(request.op)
    rig.engine.submit(request)
    return call


def test_inputs_are_packed_and_commands_take_turns(rig, encoder):
    bulk, short = inputs_of(30, 31, 32, 29, 100, 5), inputs_of(7)
    calls = encode(rig, encoder, bulk), encode(rig, encoder, short), encode(rig, encoder, [])
    rig.wait(*calls)
    assert [call.rows for call in calls] == [encoder.alone(bulk), encoder.alone(short), []]
    assert [list(map(len, step)) for step in encoder.steps] == [[30, 31], [7, 32], [29], [100], [5]]
    assert calls[0].progressed == [2, 3, 4, 5, 6]
    assert rig.engine.stats().counters.encoded_rows == 234


def test_a_step_is_set_aside_for_urgent_work_and_then_resumed(rig, encoder):
    inputs, urgent = inputs_of(200), []
    encoder.before_run = lambda: urgent.append(rig.send(generate(noise(0, 20), 30), priority="interactive"))
    call = encode(rig, encoder, inputs, priority="background")
    rig.until(lambda: urgent and urgent[0].endings)
    assert not call.endings and len(urgent[0].tokens) == 30
    assert rig.wait(call).rows == encoder.alone(inputs) and len(encoder.steps) == 1


def test_a_cancel_or_a_deadline_stops_it_in_mid_step(rig, encoder):
    call = encode(rig, encoder, inputs_of(200, 200))
    encoder.before_run = lambda: rig.engine.cancel(call.request)
    assert rig.wait(call).done.finish == "cancelled"
    assert rig.wait(encode(rig, encoder, inputs_of(200), deadline_ms=0)).done.finish == "deadline"
    assert not rig.engine.step() and rig.engine.stats().counters.encoded_rows == 0


def test_waits_with_one_key_share_the_work_even_if_the_first_is_cancelled(rig, encoder):
    inputs = inputs_of(70, 80)
    first, second = (encode(rig, encoder, inputs, "key", priority=each) for each in ("background", "interactive"))
    encoder.before_run = lambda: rig.engine.cancel(first.request)
    rig.wait(first, second)
    assert first.done.finish == "cancelled" and second.rows == encoder.alone(inputs) and len(encoder.steps) == 2


def test_a_fault_fails_only_the_command_that_caused_it(rig, encoder):
    def refuse(rows):
        raise BadRequest("no")

    good = inputs_of(9)
    calls = encode(rig, encoder, [EncoderInput([1, 2], pool=refuse)]), encode(rig, encoder, good)
    rig.wait(*calls)
    assert calls[0].error.code == "bad_request" and calls[1].rows == encoder.alone(good)


def test_time_is_shared_by_priority_and_a_newcomer_has_no_arrears():
    shares = slices.TimeShares()
    works = [SimpleNamespace(priority=each, line=line) for line, each in enumerate([*Priority, Priority.NORMAL])]

    def turns(works, count):
        chosen = []
        for _ in range(count):
            chosen.append(shares.choose(works).line)
            shares.charge(slices.SLICE_SECONDS)
        return [chosen.count(work.line) for work in works]

    assert turns(works[1:2], 100) == [100]
    assert turns(works, 2890) == pytest.approx([2560, 160, 10, 160], abs=2)


def test_a_slice_ends_by_itself():
    inbox = Inbox()
    interrupt, give_up = inbox.begin_step(Priority.INTERACTIVE, time.monotonic() + 0.001), time.monotonic() + 60
    while not interrupt.is_set() and time.monotonic() < give_up:
        time.sleep(0.001)
    assert interrupt.is_set() and not inbox.begin_step(Priority.INTERACTIVE).is_set()
    inbox.close_if_empty()
