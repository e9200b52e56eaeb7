"""Faults are put into the GPU's side of the trial, which otherwise runs as it does at load."""

import numpy as np
import pytest
import torch
from tiny_models import FAMILIES
from tiny_vision import KINDS, write_seeing_model

from tokend.kernels.gpu import trial
from tokend.kernels.gpu.backend import CudaShard
from tokend.kernels.gpu.device import INTERPRETED
from tokend.kernels.gpu.faults import GpuFailure
from tokend.models.gguf_file import open_gguf
from tokend.models.load import load_model
from tokend.models.text.tokenizer import Tokenizer
from tokend.models.vision.projector import load_projector


def try_gpu(path, exact=not INTERPRETED):
    trial.try_gpu(load_model(open_gguf(path)).graph, 0, 1, 6 if INTERPRETED else trial.ROWS, exact)


@pytest.fixture
def spoil(monkeypatch):
    """`spoil(change)` has `change(values)` alter what each of the GPU's steps gives."""

    def install(change):
        class Spoilt(CudaShard):
            def start(self, lanes, taken=()):
                self._step = super().start(lanes, taken)
                return self

            def run(self):
                return change([torch.as_tensor(value).cpu().clone() for value in self._step.run()])

        monkeypatch.setattr(trial, "CudaShard", Spoilt)

    return install


@pytest.mark.parametrize("family", ["gpt2", "qwen35"] if INTERPRETED else FAMILIES)
def test_sound_kernels_pass(tiny_model, spoil, family):
    rows = []
    spoil(lambda values: rows.append(len(values[0])) or values)
    try_gpu(tiny_model(family, kind="Q8_0"))
    assert rows[1:4] == [1, 1, 1] and rows[4] == rows[0] + 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda values: [values[0].roll(1, 1), *values[1:]], r"differ from the CPU's by \d+%"),  # the attention's alone
        (lambda values: [value * (1.5 if len(value) == 1 else 1) for value in values], "differ from the CPU's by 50%"),
        (lambda values: [value.index_fill(1, torch.tensor(0), torch.nan) for value in values], "are not finite"),
    ],
    ids=["attention", "one row", "nan"],
)
def test_wrong_numbers_are_found(tiny_model, spoil, change, cause):
    spoil(change)
    with pytest.raises(GpuFailure, match=cause):
        try_gpu(tiny_model())


@pytest.mark.parametrize("kind", ["gemma4"] if INTERPRETED else KINDS)
def test_an_image_encoder_is_tried_on_patches(tmp_path, spoil, kind):
    file, mmproj = map(open_gguf, write_seeing_model(tmp_path, kind))
    body, seen = load_projector(mmproj, load_model(file), Tokenizer(file)).body, []
    spoil(lambda values: seen.append(values[0]) or values)
    trial.try_gpu(body, 0, 1, 6 if INTERPRETED else trial.ROWS, not INTERPRETED)
    assert len(seen[-1].unique(dim=0)) == len(seen[-1])


def test_near_ties_in_the_single_rows_are_no_fault(tiny_model, monkeypatch):
    expected = np.ones((trial.ROWS, 4), np.float32)
    found = expected * np.where(np.arange(trial.ROWS) < trial.ROWS - 2, 1, 1.5)[:, None]
    runs = iter([[expected], [found], [found], [expected], [expected * 1.5], [expected * 1.5]])
    monkeypatch.setattr(trial, "_run", lambda *_: next(runs))
    try_gpu(tiny_model(), exact=True)
    with pytest.raises(GpuFailure, match="by 50%"):
        try_gpu(tiny_model(), exact=True)


def test_one_bit_between_a_row_and_a_batch_is_found(tiny_model, spoil):
    spoil(lambda values: [(value.view(torch.int32) + (len(value) == 1)).view(torch.float32) for value in values])
    with pytest.raises(GpuFailure, match="not the same bits"):
        try_gpu(tiny_model(), exact=True)
