"""The real daemon on the GPU, through its pipes."""

import numpy as np
import pytest
from wire import Daemon

from tokend.kernels.gpu.device import INTERPRETED

ON_GPU = "--device", "cuda", "--cache-bytes", "64M"
PROMPT = np.random.default_rng(0).integers(256, size=5 if INTERPRETED else 300).tolist()


def test_it_answers_as_the_cpu_does(tiny_model):
    logits = []
    for flags in (ON_GPU, ()):
        with Daemon(tiny_model(kind="Q8_0"), *flags) as daemon:
            daemon.call("prefill", tokens=PROMPT)
            logits.append(daemon.logits())
            assert daemon.call("decode", max_tokens=3, ignore_eos=True)["position"] == len(PROMPT) + 3
    assert np.linalg.norm(logits[0] - logits[1]) < 0.05 * np.linalg.norm(logits[1])


@pytest.mark.skipif(INTERPRETED, reason="only a GPU promises the same bits")
@pytest.mark.parametrize("family", ["llama", "qwen35moe"])
def test_an_answer_is_the_same_cold_cached_batched_restored_or_speculated(tiny_model, tmp_path, family):
    model, snapshot = tiny_model(family, kind="Q8_0"), str(tmp_path / "prompt.snap")
    sampled = {"max_tokens": 40, "ignore_eos": True, "temperature": 0.7, "top_p": 0.9, "seed": 1, "speculate": False}

    def outcome(daemon, session, op="generate", **fields):
        return daemon.call(op, session=session, **sampled | fields)["state"], daemon.bits(session=session)

    with Daemon(model, *ON_GPU) as daemon:
        cold = outcome(daemon, "cold", tokens=PROMPT)
        assert outcome(daemon, "cached", tokens=PROMPT) == cold
        daemon.call("prefill", session="saved", tokens=PROMPT)
        daemon.call("snapshot", session="saved", path=snapshot)
    with Daemon(model, *ON_GPU) as daemon:
        others = [daemon.send("generate", session=f"other {n}", tokens=PROMPT[n:], **sampled) for n in range(1, 6)]
        assert outcome(daemon, "batched", tokens=PROMPT) == cold
        assert [daemon.wait(other)["event"] for other in others] == ["done"] * len(others)
    with Daemon(model, *ON_GPU, "--draft-model", model) as daemon:
        daemon.call("restore", session="restored", path=snapshot)
        assert outcome(daemon, "restored", "decode") == cold
        assert outcome(daemon, "speculated", tokens=PROMPT, speculate=True) == cold
