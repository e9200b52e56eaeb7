import json
import sys
from pathlib import Path

import pytest
from programs import require
from terminal import Shell
from wire import pipe

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


@pytest.fixture
def model(tiny_model):
    return tiny_model("llama", context=4096)


def replies(model, *turns):
    chat = {"op": "generate", "session": "chat", "append": True}
    _, finals = pipe(model, [{**chat, "messages": [{"role": "user", "content": turn}]} for turn in turns])
    return "".join(done["text"] + "\n" for done in finals)


def test_the_coprocess_keeps_a_conversation(shell, model):
    require("jq")
    answers = shell.output(EXAMPLES / "coprocess.sh", "--model", model, "--threads", 1, stdin=b'Say "a\\b".\nWhy?')
    assert answers == replies(model, 'Say "a\\b".', "Why?")


def test_the_pipeline_gives_a_record_for_each_line(shell, smol):
    require("jq")
    text = b'Maria lives in Lisbon.\nOmar, who says "hello", lives in Cairo.\n'
    records = shell.output(EXAMPLES / "pipeline.sh", "--model", smol, "--threads", 1, stdin=text)
    assert [(record["line"], record["city"]) for record in map(json.loads, records.splitlines())] == [
        (1, "Lisbon"),
        (2, "Cairo"),
    ]


def test_the_node_client_streams_an_answer(shell, model):
    answer = shell.output(require("node"), EXAMPLES / "client.mjs", "Why?", "--model", model, "--threads", 1)
    assert answer == replies(model, "Why?")


def test_the_classifier_ranks_labels(shell, smol):
    text = b"A wonderful film, I loved it.\nTerrible, boring and a waste of money.\n"
    rows = shell.output(sys.executable, EXAMPLES / "classify.py", "positive", "negative", "--model", smol, stdin=text)
    assert [row.split("\t")[0] for row in rows.splitlines()] == ["positive", "negative"]


def test_the_agent_finishes_a_task_of_several_calls(shell, hub_model):
    task = "Count the nuts in stock, then order 50 nuts, then count them again and tell me the new total."
    granite = hub_model("ibm-granite/granite-4.0-350m")
    status, answer, calls = shell.run(sys.executable, EXAMPLES / "agent.py", task, "--model", granite)
    assert [line.split()[0] for line in calls.splitlines()] == ["count_stock", "place_order", "count_stock"]
    assert status == 0 and "62" in answer


@pytest.mark.parametrize("example", [["coprocess.sh"], ["pipeline.sh"], ["client.mjs", "Why?"]], ids=lambda e: e[0])
def test_a_missing_model_fails_with_its_name(shell, example):
    require("node" if example[0].endswith(".mjs") else "jq")
    status, _, stderr = shell.run(EXAMPLES / example[0], *example[1:], "--model", "gone.gguf", stdin=b"Why?\n")
    assert status != 0 and "gone.gguf" in stderr
