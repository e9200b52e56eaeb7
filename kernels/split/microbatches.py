"""Cuts a batch into smaller ones which, run in order, give the same results and leave the same state."""

from collections.abc import Iterator, Sequence

from tokend.kernels.backend import Lane


def microbatches(lanes: Sequence[Lane], size: int, recurrent: bool) -> list[list[Lane]]:
    """Of about `size` tokens each, where the lanes can be cut. They ask for the lanes' outputs, but for no logits."""
    total = sum(len(lane.tokens) for lane in lanes)
    even = -(-total // -(-total // size))
    batches: list[list[Lane]] = []
    room = 0
    for lane in lanes:
        start = 0
        while start < len(lane.tokens):
            if room <= 0:
                batches.append([])
                room = even
            stop = next(_cuts(lane, start + room, recurrent), len(lane.tokens))
            batches[-1].append(_piece(lane, start, stop))
            room, start = room - (stop - start), stop
    return batches


def _cuts(lane: Lane, first: int, recurrent: bool) -> Iterator[int]:
    """From `first` on. Recurrent state can be handed on only where the lane saves it, and a span is never cut."""
    places = [index + 1 for index, _ in lane.saves] if recurrent else range(first, len(lane.tokens))
    return (at for at in places if at >= first and not any(start < at < stop for start, stop in lane.spans))


def _piece(lane: Lane, start: int, stop: int) -> Lane:
    embeddings = [(index, rows) for index, rows in lane.embeddings if index < stop and index + len(rows) > start]
    return Lane(
        lane.tokens[start:stop],
        lane.start + start,
        lane.pages,
        [index - start for index in lane.outputs if start <= index < stop],
        resume=dict(lane.saves).get(start - 1) if start else lane.resume,
        saves=[(index - start, slot) for index, slot in lane.saves if start <= index < stop],
        embeddings=[(max(0, index - start), rows[max(0, start - index) : stop - index]) for index, rows in embeddings],
        positions=None if lane.positions is None else lane.positions[start:stop],
        spans=[(first - start, end - start) for first, end in lane.spans if start <= first < stop],
    )
