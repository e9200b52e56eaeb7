"""Draws tokens from logits that stay on the GPU. Only ids and the log-probabilities asked for come back."""

import math
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import triton
from msgspec import Struct
from torch import Tensor

from tokend.kernels.gpu.device import Device
from tokend.kernels.gpu.launch import Launch, launch, run_all
from tokend.kernels.gpu.ops import sampling as kernels
from tokend.kernels.sampling import LOGPROB_FLOOR, Draw, Pick, Sampling, noise_key
from tokend.kernels.weights import Floats

_SETTINGS = struct.Struct("<qQqqq6d")  # in the order of the kernels' columns
_EDIT = struct.Struct("<3qd")
_DRAWS_AT_ONCE = 32  # each takes 16 bytes for every token of the vocabulary
_RANKS = kernels.RANKS.value
_FEWEST_EDITS_AT_ONCE = 1 << 14
_EDIT_PROGRAMS = 4
_WIDE_BLOCK = 1024  # for kernels with many programs for a row
_LONG_BLOCK = 4096  # and for those with one
_MAX_COLDNESS = 1e200  # which leaves only the best scores, yet never makes a NaN of them


def _settings(draw: Draw, address: int, mask: int, vocab: int) -> bytes:
    sampling = draw.sampling
    return _SETTINGS.pack(
        address,
        noise_key(sampling.seed, draw.position),
        mask,
        sampling.top_k if sampling.top_k < vocab else 0,
        min(draw.ranked, _RANKS),
        min(1 / sampling.temperature, _MAX_COLDNESS) if sampling.temperature else 0.0,
        sampling.top_p,
        math.log(sampling.min_p) if sampling.min_p else -math.inf,
        sampling.repeat_penalty,
        sampling.presence_penalty,
        sampling.frequency_penalty,
    )


def _penalized(draw: Draw) -> Sequence[int]:
    sampling = draw.sampling
    return (
        draw.recent if sampling.repeat_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty else ()
    )


def _edits(draw: Draw) -> list[tuple[int, int, float]]:
    """Each token that is biased or penalized, how often it came lately, and its bias."""
    seen, bias = Counter(_penalized(draw)), draw.sampling.bias
    return [(token, seen[token], bias.get(token, 0.0)) for token in seen.keys() | bias.keys()]


def _table(records: Sequence[bytes]) -> Tensor:
    return torch.frombuffer(bytearray().join(records), dtype=torch.int64).view(len(records), -1)


def _check(indexes: Sequence[int], limit: int) -> None:
    """A kernel that strays out of bounds takes the whole device down."""
    if len(indexes) and not 0 <= min(indexes) <= max(indexes) < limit:
        raise IndexError(f"indexes from {min(indexes)} to {max(indexes)} are not all below {limit}")


def _logprobs(logits: np.ndarray, totals: np.ndarray) -> Any:
    with np.errstate(invalid="ignore"):
        return np.maximum(logits.astype(np.float64) - totals[..., 0] - np.log(totals[..., 1]), LOGPROB_FLOOR).tolist()


class _Memory(Struct, frozen=True):
    settings: Tensor
    masks: Tensor
    edits: Tensor
    keys: Tensor
    noise: Tensor
    leaders: Tensor
    chosen: Tensor


class Sampler:
    """Queues the kernels, and never waits. Its memory stays in one place, so a captured graph serves any options."""

    def __init__(self, vocab: int, device: Device) -> None:
        self.vocab, self.device = vocab, device
        self._mask_words: int = triton.cdiv(vocab, 32)
        self._edit_room = max(vocab, _FEWEST_EDITS_AT_ONCE)
        self._graphs: dict[int, Callable[[], None]] = {}  # by the count of draws

    def launches(self) -> list[Launch]:
        """One of each kernel."""
        return [*self._draw(1), self._total(self._memory.chosen[0], self._memory.noise)]

    def capture(self) -> None:
        self.device.prepare(self.launches())
        for count in range(len(self._graphs) + 1, _DRAWS_AT_ONCE + 1):
            self._graphs[count] = self.device.record(partial(run_all, self._draw(count)))

    def check(self, draw: Draw) -> None:
        _check(_penalized(draw), self.vocab)
        _check(list(draw.sampling.bias), self.vocab)
        if draw.mask is not None and len(draw.mask) < self._mask_words:
            raise ValueError(f"a mask does not cover {self.vocab} tokens")

    def choose(self, draws: Sequence[Draw], addresses: Sequence[int]) -> Iterator[tuple[Sequence[Draw], Tensor]]:
        """Runs of the draws, each with what `kernels.choose` leaves, which stays until the next run."""
        edits, first = list(map(_edits, draws)), 0
        while first < len(draws):
            stop = min(first + _DRAWS_AT_ONCE, len(draws))
            while sum(map(len, edits[first:stop])) > self._edit_room:
                stop -= 1
            self._describe(draws[first:stop], addresses[first:stop])
            listed = [_EDIT.pack(index, *edit) for index, some in enumerate(edits[first:stop]) for edit in some]
            self._fill(self._memory.edits, _table([_EDIT.pack(len(listed), 0, 0, 0.0), *listed]))
            if graph := self._graphs.get(stop - first):
                graph()
            else:
                run_all(self._draw(stop - first))
            yield draws[first:stop], self._memory.chosen[: stop - first]
            first = stop

    def best(self, addresses: Sequence[int], count: int) -> Tensor:
        """The best tokens of each row of logits, in order. There are no more rows than in a run of draws."""
        self._describe([Draw(0, 0, Sampling())] * len(addresses), addresses)
        self._draw(len(addresses))[0].run()
        return self._memory.keys[: len(addresses)].topk(count).indices

    def totals(self, addresses: Sequence[int]) -> Tensor:
        totals = torch.empty(len(addresses), 2, dtype=torch.float64, device=self.device.place)
        self._total(self.device.upload(torch.tensor(addresses)), totals).run()
        return totals

    @cached_property
    def _memory(self) -> _Memory:
        def new(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=self.device.place)

        return _Memory(
            settings=new(_DRAWS_AT_ONCE, kernels.SETTINGS.value),
            masks=new(_DRAWS_AT_ONCE, self._mask_words, dtype=torch.int32),
            edits=new(1 + self._edit_room, 4),
            keys=new(_DRAWS_AT_ONCE, self.vocab),
            noise=new(_DRAWS_AT_ONCE, self.vocab, dtype=torch.float64),
            leaders=new(_DRAWS_AT_ONCE, triton.cdiv(self.vocab, _WIDE_BLOCK), _RANKS),
            chosen=new(_DRAWS_AT_ONCE, 1 + _RANKS),
        )

    def _describe(self, draws: Sequence[Draw], addresses: Sequence[int]) -> None:
        masks = [draw.mask[: self._mask_words].view(np.int32) for draw in draws if draw.mask is not None]
        if masks:
            self._fill(self._memory.masks, torch.from_numpy(np.stack(masks)))
        numbers = iter(range(len(masks)))
        settings = [
            _settings(draw, address, -1 if draw.mask is None else next(numbers), self.vocab)
            for draw, address in zip(draws, addresses, strict=True)
        ]
        self._fill(self._memory.settings, _table(settings))

    def _fill(self, target: Tensor, rows: Tensor) -> None:
        self.device.upload(rows, target[: len(rows)])

    def _draw(self, count: int) -> list[Launch]:
        memory, blocks = self._memory, triton.cdiv(self.vocab, _WIDE_BLOCK)
        run = partial(self._launch, settings=memory.settings, keys=memory.keys)
        shared = {"noise": memory.noise, "leaders": memory.leaders}
        sizes = {"LISTS": blocks, "LEADERS": triton.next_power_of_2(blocks * _RANKS)}
        return [
            run(kernels.make_keys, (blocks, count), _WIDE_BLOCK, **shared, masks=memory.masks),
            run(kernels.edit_keys, (_EDIT_PROGRAMS,), _WIDE_BLOCK, edits=memory.edits),
            run(kernels.choose, (count,), _LONG_BLOCK, **shared, **sizes, chosen=memory.chosen),
        ]

    def _total(self, addresses: Tensor, totals: Tensor) -> Launch:
        return self._launch(kernels.softmax_totals, (len(addresses),), _LONG_BLOCK, addresses=addresses, totals=totals)

    def _launch(self, kernel: Any, grid: tuple[int, ...], block: int, **arguments: object) -> Launch:
        return launch(kernel, grid, **arguments, VOCAB=self.vocab, BLOCK=block, num_warps=block // 256)


class DeviceLogits:
    """Each call queues all its work, and then waits once."""

    def __init__(self, logits: Tensor, sampler: Sampler) -> None:
        """`logits` are contiguous float32 rows."""
        self._logits, self._sampler, self._device = logits, sampler, sampler.device

    def sample(self, draws: Sequence[Draw]) -> list[Pick]:
        addresses = self._addresses([draw.row for draw in draws])
        for draw in draws:
            self._sampler.check(draw)
        with self._device.working():
            queued = [self._queue_picks(some, chosen) for some, chosen in self._sampler.choose(draws, addresses)]
        return [pick for picks in queued for pick in picks()]

    def score(self, rows: Sequence[int], tokens: Sequence[int]) -> list[float]:
        _check(tokens, self._sampler.vocab)
        if not rows:
            return []
        distinct, inverse = np.unique(rows, return_inverse=True)
        addresses = self._addresses(distinct.tolist())
        with self._device.working():
            totals = self._device.download(self._sampler.totals(addresses))
            logits = self._device.download(self._logits[self._upload(rows), self._upload(tokens)])
        logprobs: list[float] = _logprobs(logits(), totals()[inverse])
        return logprobs

    def read(self, row: int) -> Floats:
        _check([row], len(self._logits))
        with self._device.working():
            return self._device.download(self._logits[row])()

    def _queue_picks(self, draws: Sequence[Draw], chosen: Tensor) -> Callable[[], list[Pick]]:
        download, rows = self._device.download, [draw.row for draw in draws]
        fetch_chosen = download(chosen)
        scored = any(draw.alternatives is not None for draw in draws)
        count = min(max(max(draw.alternatives or 0, draw.ranked) for draw in draws), self._sampler.vocab)
        if not scored and count <= _RANKS:
            return lambda: list(map(_ranked_pick, draws, fetch_chosen()[:, : 1 + count]))

        listed = chosen[:, :1].clamp(min=0)  # and after each draw's own token, the best ones
        if count:
            listed = torch.cat([listed, self._sampler.best(self._addresses(rows), count)], dim=1)
        fetch_listed, fetch_logits = download(listed), download(self._logits[self._upload(rows)[:, None], listed])
        fetch_totals = download(self._sampler.totals(self._addresses(rows))) if scored else None

        def picks() -> list[Pick]:
            totals = fetch_totals() if fetch_totals else [None] * len(draws)
            return list(
                map(_pick, draws, fetch_chosen()[:, 0].tolist(), fetch_listed()[:, 1:].tolist(), fetch_logits(), totals)
            )

        return picks

    def _addresses(self, rows: Sequence[int]) -> list[int]:
        _check(rows, len(self._logits))
        return [self._logits.data_ptr() + row * self._sampler.vocab * self._logits.itemsize for row in rows]

    def _upload(self, integers: Sequence[int]) -> Tensor:
        return self._device.upload(torch.from_numpy(np.array(integers, np.int64)))


def _ranked_pick(draw: Draw, chosen: np.ndarray) -> Pick:
    """From a token and its row's best keys, each of which holds a token and its logit."""
    token, keys = int(chosen[0]), chosen[1 : 1 + draw.ranked]
    if not len(keys):
        return Pick(token if token >= 0 else None)
    ordered = (keys >> 32).astype(np.int32)
    logits = np.where(ordered < 0, ordered ^ kernels.LAST_ID.value, ordered).view(np.float32)
    return _pick(draw, token, (~keys & kernels.LAST_ID.value).tolist(), np.append(logits[0], logits), None)


def _pick(draw: Draw, token: int, best: Sequence[int], logits: Floats, totals: Any) -> Pick:
    """`logits` are the token's, and then those of the best."""
    if token < 0:
        return Pick(None)
    with np.errstate(over="ignore"):
        ranking = list(zip(best, (logits[1:] - logits[1:2]).tolist(), strict=True))[: draw.ranked]
    if draw.alternatives is None:
        return Pick(token, ranking=ranking)
    logprob, *others = _logprobs(logits, totals)
    return Pick(token, logprob, list(zip(best, others, strict=True))[: draw.alternatives], ranking)
