import pytest
from http_models import CONTEXT, write_thinker
from http_server import HttpServer
from tiny_models import write_tiny_model


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    return write_thinker(tmp_path_factory.mktemp("model") / "thinker.gguf")


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    """Its context takes far longer to fill than any test waits."""
    path = tmp_path_factory.mktemp("model") / "endless.gguf"
    return write_tiny_model(path, "llama", metadata={"llama.context_length": 200_000})


@pytest.fixture(scope="session")
def server(thinker):
    with HttpServer("--model", thinker, "--ctx", CONTEXT) as running:
        yield running
        assert "Traceback" not in running.stderr()


@pytest.fixture(scope="session")
def daemon(server):
    """The server's own, spoken to directly: the oracle for what an answer should be."""
    with server.daemon() as peer:
        yield peer
