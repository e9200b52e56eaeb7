import pytest
from http_models import CONTEXT, TEMPLATE
from http_server import HttpServer
from tiny_models import write_tiny_model


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    """A tiny model whose template has tools and thoughts."""
    path = tmp_path_factory.mktemp("model") / "thinker.gguf"
    return write_tiny_model(path, "llama", metadata={"tokenizer.chat_template": TEMPLATE})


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
