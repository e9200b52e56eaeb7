"""Draws tokens from logits that stay on the GPU. Only ids and the log-probabilities asked for come back."""

import math
import struct
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
from msgspec.structs import replace
from torch import Tensor

from tokend.kernels.gpu.device import Device
from tokend.kernels.gpu.launch import launch
from tokend.kernels.gpu.ops import sampling as kernels
from tokend.kernels.sampling import LOGPROB_FLOOR, Draw, Pick, Sampling
from tokend.kernels.weights import Floats

_SETTINGS = struct.Struct("<qQqq6d")  # in the order of the kernels' columns
_EDIT = struct.Struct("<3qd")
_DRAWS_AT_ONCE = 32  # each takes 16 bytes for every token of the vocabulary
_WIDE_BLOCK = 1024  # for kernels with many programs for a row
_LONG_BLOCK = 4096  # and for those with one
_MAX_COLDNESS = 1e200  # which leaves only the best scores, yet never makes a NaN of them


def _mix(bits: int) -> int:
    for shift, mixer in (30, kernels.FIRST_MIXER), (27, kernels.SECOND_MIXER):
        bits = (bits ^ bits >> shift) * mixer.value % 2**64
    return bits ^ bits >> 31


def _settings(draw: Draw, mask: int, top_k: int) -> bytes:
    sampling = draw.sampling
    return _SETTINGS.pack(
        draw.row,
        _mix(sampling.seed ^ _mix((draw.position + kernels.GOLDEN.value) % 2**64)),
        mask,
        top_k,
        min(1 / sampling.temperature, _MAX_COLDNESS) if sampling.temperature else 0.0,
        sampling.top_p,
        math.log(sampling.min_p) if sampling.min_p else -math.inf,
        sampling.repeat_penalty,
        sampling.presence_penalty,
        sampling.frequency_penalty,
    )


class DeviceLogits:
    def __init__(self, logits: Tensor, device: Device) -> None:
        self._logits = logits
        self._vocab = logits.shape[1]
        self._device = device

    def sample(self, draws: Sequence[Draw]) -> list[Pick]:
        self._check([draw.row for draw in draws], [])
        picks: list[Pick] = []
        with self._device.working():
            for first in range(0, len(draws), _DRAWS_AT_ONCE):
                some = draws[first : first + _DRAWS_AT_ONCE]
                picks += self._with_rankings(some, self._with_logprobs(some, self._choose(some)))
        return picks

    def score(self, rows: Sequence[int], tokens: Sequence[int]) -> list[float]:
        self._check(rows, tokens)
        if not rows:
            return []
        distinct, inverse = np.unique(rows, return_inverse=True)
        with self._device.working():
            totals = self._logits.new_empty((len(distinct), 2), dtype=torch.float64)
            arguments = {"logits": self._logits, "rows": self._upload(distinct), "totals": totals}
            self._run(kernels.softmax_totals, (len(distinct),), _LONG_BLOCK, **arguments)
            logits = self._logits[self._upload(rows), self._upload(tokens)].cpu().numpy()
            peaks, sums = totals.cpu().numpy()[inverse].T
        with np.errstate(invalid="ignore"):
            logprobs: list[float] = np.maximum(logits - peaks - np.log(sums), LOGPROB_FLOOR).tolist()
        return logprobs

    def read(self, row: int) -> Floats:
        self._check([row], [])
        return self._logits[row].to("cpu", copy=True).numpy()

    def _choose(self, draws: Sequence[Draw]) -> list[int]:
        # A greedy draw is the same with or without top-k, as is any draw whose top-k keeps every token.
        top_ks = [d.sampling.top_k if d.sampling.temperature and d.sampling.top_k < self._vocab else 0 for d in draws]
        settings, keys, noise = self._keys(draws, top_ks)
        self._edit(draws, settings, keys)
        chosen = floors = keys.new_empty(len(draws))
        if any(top_ks):
            places = (settings[:, kernels.TOP_K.value, None] - 1).clamp(min=0)
            floors = keys.topk(max(top_ks)).values.gather(1, places)
        arguments = {"settings": settings, "keys": keys, "noise": noise, "floors": floors, "chosen": chosen}
        self._run(kernels.choose, (len(draws),), _LONG_BLOCK, **arguments)
        return chosen.tolist()

    def _keys(self, draws: Sequence[Draw], top_ks: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """The draws' settings, and for each draw every token's key and noise."""
        words = triton.cdiv(self._vocab, 32)
        masks = [draw.mask[:words].view(np.int32) for draw in draws if draw.mask is not None]
        if any(len(mask) < words for mask in masks):
            raise ValueError(f"a mask does not cover {self._vocab} tokens")
        numbers = iter(range(len(masks)))
        table = [
            _settings(draw, -1 if draw.mask is None else next(numbers), top_k)
            for draw, top_k in zip(draws, top_ks, strict=True)
        ]
        settings = self._upload_records(table)
        keys = settings.new_empty((len(draws), self._vocab))
        noise = torch.empty_like(keys, dtype=torch.float64)
        allowed = torch.from_numpy(np.stack(masks)).to(keys.device) if masks else settings.view(torch.int32)
        arguments = {"logits": self._logits, "settings": settings, "masks": allowed, "keys": keys, "noise": noise}
        self._run(kernels.make_keys, (triton.cdiv(self._vocab, _WIDE_BLOCK), len(draws)), _WIDE_BLOCK, **arguments)
        return settings, keys, noise

    def _edit(self, draws: Sequence[Draw], settings: Tensor, keys: Tensor) -> None:
        edits = []
        for index, draw in enumerate(draws):
            sampling = draw.sampling
            penalized = sampling.repeat_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
            seen = Counter(draw.recent if penalized else ())
            tokens = list(seen.keys() | sampling.bias.keys())
            self._check([], tokens)
            edits += [_EDIT.pack(index, token, seen[token], sampling.bias.get(token, 0.0)) for token in tokens]
        if edits:
            arguments = {"settings": settings, "edits": self._upload_records(edits), "keys": keys, "count": len(edits)}
            self._run(kernels.edit_keys, (triton.cdiv(len(edits), _WIDE_BLOCK),), _WIDE_BLOCK, **arguments)

    def _with_logprobs(self, draws: Sequence[Draw], tokens: Sequence[int]) -> list[Pick]:
        picks = [Pick(token if token >= 0 else None) for token in tokens]
        asking = {
            i: draw.alternatives for i, draw in enumerate(draws) if draw.alternatives is not None and tokens[i] >= 0
        }
        if not asking:
            return picks
        best = self._best([draws[index].row for index in asking], max(asking.values()))
        listed = {
            index: [tokens[index], *ids[:count]] for (index, count), ids in zip(asking.items(), best, strict=True)
        }
        rows = [draws[index].row for index, ids in listed.items() for _ in ids]
        logprobs = iter(self.score(rows, [token for ids in listed.values() for token in ids]))
        for index, ids in listed.items():
            (token, logprob), *top = [(token, next(logprobs)) for token in ids]
            picks[index] = Pick(token, logprob, top)
        return picks

    def _with_rankings(self, draws: Sequence[Draw], picks: list[Pick]) -> list[Pick]:
        if asking := [index for index, draw in enumerate(draws) if draw.ranked > 0 and picks[index].token is not None]:
            rows = [draws[index].row for index in asking]
            best = self._best(rows, max(draws[index].ranked for index in asking))
            logits = self._logits[self._upload(rows)[:, None], torch.tensor(best, device=self._logits.device)]
            for index, tokens, gaps in zip(asking, best, (logits - logits[:, :1]).tolist(), strict=True):
                picks[index] = replace(
                    picks[index], ranking=list(zip(tokens, gaps, strict=True))[: draws[index].ranked]
                )
        return picks

    def _best(self, rows: Sequence[int], count: int) -> list[list[int]]:
        if not count:
            return [[] for _ in rows]
        _, keys, _ = self._keys([Draw(row, 0, Sampling()) for row in rows], [0] * len(rows))
        return keys.topk(min(count, self._vocab)).indices.tolist()

    def _run(self, kernel: Any, grid: tuple[int, ...], block: int, **arguments: object) -> None:
        launch(kernel, grid, **arguments, VOCAB=self._vocab, BLOCK=block, num_warps=block // 256).run()

    def _upload(self, integers: Any) -> Tensor:
        return torch.from_numpy(np.array(integers, np.int64)).to(self._device.place)

    def _upload_records(self, records: Sequence[bytes]) -> Tensor:
        return self._upload(np.frombuffer(b"".join(records), np.int64).reshape(len(records), -1))

    def _check(self, rows: Sequence[int], tokens: Sequence[int]) -> None:
        """A kernel that strays out of bounds takes the whole device down."""
        for indexes, limit in (rows, len(self._logits)), (tokens, self._vocab):
            if len(indexes) and not 0 <= min(indexes) <= max(indexes) < limit:
                raise IndexError(f"indexes from {min(indexes)} to {max(indexes)} are not all below {limit}")
