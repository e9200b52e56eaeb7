from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from tokend.daemon.protocol.commands import Decode
from tokend.models.sampling_advice import sampling_advice


def advice(**keys):
    stored = {key: float(np.float32(value)) if isinstance(value, float) else value for key, value in keys.items()}
    metadata = {f"general.sampling.{key}": value for key, value in stored.items()}
    return sampling_advice(SimpleNamespace(metadata={"general.name": "a", **metadata}), context=512)


def test_advice_has_the_protocols_names_and_reads_as_it_was_written(caplog):
    assert advice() == {}
    assert advice(temp=0.6, top_k=20, top_p=0.95, min_p=0.01, penalty_repeat=1.05, penalty_last_n=32) == {
        "temperature": 0.6,
        "top_k": 20,
        "top_p": 0.95,
        "min_p": 0.01,
        "repeat_penalty": 1.05,
        "penalty_window": 32,
    }
    assert advice(top_k=-1, penalty_last_n=-1) == {"top_k": 0, "penalty_window": 512}
    assert not caplog.text


@pytest.mark.parametrize("key", ["temp", "top_k", "top_p", "min_p", "penalty_repeat", "penalty_last_n", "mirostat"])
def test_each_value_is_either_valid_in_a_decode_or_named_in_the_log(key, caplog):
    for value in (-2, 0, 1e-6, 1e-9, 0.5, 1, 2.0, 1e6, 1e7, 2**60, float("nan"), float("inf"), True, "1", [1]):
        caplog.clear()
        fields = advice(**{key: value})
        msgspec.convert({"op": "decode", **fields}, Decode)
        assert bool(fields) != (f"general.sampling.{key}" in caplog.text)
