"""The `llm` command, and the examples for the makers' libraries, set up as docs/clients.md says."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from http_server import HttpServer
from wire import PATIENCE

MANUAL = (Path(__file__).parents[3] / "docs/clients.md").read_text(encoding="utf-8")
COLOUR = [{"role": "user", "content": "Name a colour."}]


def example(heading, server):
    """The first block under a heading, with this server's address."""
    block = re.search(rf"^## {heading}\n.*?```\w+\n(.*?)```", MANUAL, re.DOTALL | re.MULTILINE)[1]
    assert "http://127.0.0.1:8012" in block
    return block.replace("http://127.0.0.1:8012", server.url)


def run(*arguments, **env):
    env = {**os.environ, "no_proxy": "127.0.0.1", **env}
    done = subprocess.run(
        [sys.executable, "-P", *arguments], env=env, input="", capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def granite(hub_model):
    with HttpServer("--model", hub_model("ibm-granite/granite-4.0-350m")) as server:
        yield server
        assert "Traceback" not in server.stderr() and "unknown fields" not in server.stderr()


@pytest.fixture(scope="module")
def answer(granite):
    """What the daemon itself says to a conversation."""
    with granite.daemon() as daemon:
        yield lambda messages, **fields: daemon.call("generate", messages=messages, **fields)["content"]


@pytest.fixture(params=["", "  responses: true\n"], ids=["chat", "responses"])
def llm(request, granite, tmp_path):
    (tmp_path / "extra-openai-models.yaml").write_text(example("llm", granite) + request.param)
    return lambda *arguments: run("-m", "llm", *arguments, LLM_USER_PATH=str(tmp_path))


@pytest.mark.parametrize("library", ["openai", "anthropic"])
def test_a_librarys_example_prints_the_daemons_answer(granite, answer, library):
    assert run("-c", example(library, granite)) == answer(COLOUR, max_tokens=20) + "\n"


def test_a_conversation_goes_on_to_a_schema(llm, answer):
    first = answer(COLOUR, max_tokens=20)
    assert llm("-m", "tokend", "-o", "max_tokens", "20", "Name a colour.") == first + "\n"

    schema = {"type": "object", "properties": {"warm": {"type": "boolean"}}, "required": ["warm"]}
    schema["additionalProperties"] = False
    second = llm("-c", "--no-stream", "--schema", json.dumps(schema), "Is it warm?")
    turns = [*COLOUR, {"role": "assistant", "content": first}, {"role": "user", "content": "Is it warm?"}]
    assert second == answer(turns, json_schema=schema) + "\n" and list(json.loads(second)) == ["warm"]


def test_a_function_is_called_and_its_result_is_used(llm):
    function = (
        'def get_temperature(city: str):\n    "The temperature in a city"\n    return f"{len(city) + 32} degrees"'
    )
    assert "37" in llm("-m", "tokend", "--functions", function, "What is the temperature in Paris?")
