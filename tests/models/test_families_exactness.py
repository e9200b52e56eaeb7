"""The exactness promise, for every adapter, through a real daemon: however it got there, the same bits."""

import itertools
import random

import pytest
from msgspec import Struct
from tiny_models import FAMILIES
from wire import Daemon

from tokend.kernels.state import PAGE_TOKENS, Pool
from tokend.models.gguf_file import open_gguf
from tokend.models.load import load_model

DRAWING = {"max_tokens": 40, "ignore_eos": True, "temperature": 0.8, "seed": 5}
LENGTH, EDIT = 600, 555


def noise(count, seed):
    return random.Random(seed).choices(range(256), k=count)


PROMPT, TAIL = noise(LENGTH, 0), noise(3, 1)


class Cold(Struct):
    """What a daemon with nothing cached and one thread gives."""

    file: str  # a snapshot after the prompt
    bits: str
    answer: list[int]
    bits_after: str
    edited_bits: str


@pytest.fixture(scope="module", params=[*FAMILIES, "mistral"])
def model(request, tiny_model):
    return tiny_model(request.param, kind="Q8_0")


@pytest.fixture(scope="module")
def cold(model, tmp_path_factory):
    file = str(tmp_path_factory.mktemp("snapshot") / "prompt.snap")
    with Daemon(model) as daemon:
        assert daemon.call("prefill", tokens=PROMPT)["cached"] == 0
        daemon.call("snapshot", path=file)
        bits, answer = daemon.bits(), daemon.call("decode", speculate=False, **DRAWING)["tokens"]
        bits_after = daemon.bits()
    with Daemon(model) as daemon:
        daemon.call("prefill", tokens=PROMPT[:EDIT] + TAIL)
        return Cold(file, bits, answer, bits_after, daemon.bits())


def assert_goes_on_as_cold(daemon, cold, session="default", **options):
    assert daemon.bits(session=session) == cold.bits
    done = daemon.call("decode", session=session, **DRAWING, **options)
    assert done["tokens"] == cold.answer
    assert daemon.bits(session=session) == cold.bits_after
    return done


def test_in_chunks_beside_other_sessions_on_more_threads(model, cold):
    with Daemon(model, "--threads", 3) as daemon:
        others = [daemon.send("generate", tokens=noise(30 * n, n), **DRAWING) for n in range(2, 6)]
        cuts = [0, 1, 2, 31, 32, 33, 97, 380, *range(LENGTH - 8, LENGTH + 1)]
        for start, stop in itertools.pairwise(cuts):
            daemon.send("prefill", tokens=PROMPT[start:stop], append=True)
        others += [daemon.send("generate", tokens=noise(200, n), **DRAWING) for n in range(6, 9)]
        assert_goes_on_as_cold(daemon, cold)
        assert [daemon.wait(other)["finish"] for other in others] == ["length"] * 7


def test_from_the_cache_after_a_rewind_and_with_flawed_predictions(model, cold):
    with Daemon(model) as daemon:
        daemon.call("prefill", tokens=PROMPT + noise(70, 2))
        assert daemon.call("rewind", position=LENGTH)["replayed"] <= 256
        flawed = [(token + 1) % 256 if index % 7 == 4 else token for index, token in enumerate(cold.answer)]
        done = assert_goes_on_as_cold(daemon, cold, prediction=flawed)
        assert 0 < done["accepted"] < done["drafted"]

        done = daemon.call("prefill", session="edit", tokens=PROMPT[:EDIT] + TAIL)
        assert done["computed"] + done["replayed"] <= 256 + len(TAIL)
        assert daemon.bits(session="edit") == cold.edited_bits

        assert daemon.call("prefill", session="again", tokens=PROMPT)["cached"] >= LENGTH - 256
        assert_goes_on_as_cold(daemon, cold, "again", prediction=cold.answer)


def test_after_a_restore_from_a_file_or_from_memory(model, cold):
    with Daemon(model) as daemon:
        assert daemon.call("restore", path=cold.file)["replayed"] == 0
        daemon.call("snapshot", name="kept")
        assert assert_goes_on_as_cold(daemon, cold)["replayed"] == 0

        daemon.call("rewind", position=EDIT)
        daemon.call("prefill", tokens=TAIL, append=True)
        assert daemon.bits() == cold.edited_bits

        assert daemon.call("restore", name="kept")["replayed"] == 0
        assert assert_goes_on_as_cold(daemon, cold)["replayed"] == 0


def test_after_an_eviction(model, cold):
    layout = load_model(open_gguf(model)).graph.state
    full, window, slot = (layout.unit_bytes(pool) for pool in Pool)
    pages = (LENGTH + 100) // PAGE_TOKENS
    with Daemon(model, "--cache-bytes", pages * (full + window) + 6 * slot) as daemon:
        daemon.call("prefill", tokens=PROMPT)
        for number in range(2, 26):
            daemon.call("prefill", session=str(number), tokens=noise(LENGTH if number == 2 else 40, number))
        assert daemon.call("logits")["replayed"] > 0
        assert_goes_on_as_cold(daemon, cold)


def test_a_snapshot_made_with_other_rope_factors_is_rebuilt(tiny_model, tmp_path):
    model, file, tokens = tiny_model("phi3"), str(tmp_path / "long.snap"), PROMPT[:100]
    with Daemon(model) as daemon:
        daemon.call("prefill", tokens=tokens)
        daemon.call("snapshot", path=file)
        long_bits = daemon.bits()
    with Daemon(model, "--ctx", 256) as daemon:
        daemon.call("prefill", tokens=tokens)
        short_bits = daemon.bits()
    with Daemon(model, "--ctx", 256) as daemon:
        assert daemon.call("restore", path=file)["replayed"] == len(tokens)
        assert daemon.bits() == short_bits != long_bits
