import functools

import pytest
from tiny_vision import write_seeing_model


@pytest.fixture(scope="session")
def seeing_model(tmp_path_factory):
    """`seeing_model("gemma3")` is the path of a shared tiny model, with its image encoder beside it."""
    return functools.cache(lambda kind: write_seeing_model(tmp_path_factory.mktemp(kind), kind)[0])
