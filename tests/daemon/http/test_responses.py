"""`/v1/responses`, through OpenAI's library."""

import json

import openai
import pytest
from http_models import CALLING, CALLS, FUNCTIONS, PORT, SNORING, USER, saying
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tokend.daemon.http import limits
from tokend.daemon.http.errors import Refusal
from tokend.daemon.http.openai.store import ResponseStore

TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
BRIEF = {"reasoning": {"effort": "minimal"}}


@pytest.fixture(scope="module")
def client(server):
    return server.openai()


@pytest.fixture(scope="module")
def ask(server):
    """Asks both ways, and returns the whole answer once the stream is seen to build it."""
    event_type = TypeAdapter(ResponseStreamEvent)

    def without_ids(items):
        return [item | {"id": None} for item in items]

    def ask(**fields):
        body = {"model": "any", "input": USER, **fields}
        status, whole = server.fetch("/v1/responses", body)
        assert status == 200, whole
        _, events = server.fetch("/v1/responses", body | {"stream": True})
        assert [event_type.validate_python(event).sequence_number for event in events] == list(range(len(events)))
        assert (events[0]["type"], events[-1]["type"]) == ("response.created", f"response.{whole['status']}")
        items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        assert items == events[-1]["response"]["output"] and without_ids(items) == without_ids(whole["output"])
        for item in items:
            deltas = [event["delta"] for event in events if "delta" in event and event["item_id"] == item["id"]]
            assert "".join(deltas) == (item["content"][0]["text"] if "content" in item else item["arguments"])
        return Response.model_validate(whole)

    return ask


def test_the_answer_is_the_daemons(ask, client, daemon):
    sampled = {"temperature": 2, "seed": 4, "ignore_eos": True}
    messages = [{"role": "system", "content": "Be brief."}, *USER]
    expected = daemon.call(
        "generate", messages=messages, template_args={"enable_thinking": False}, max_tokens=30, **sampled
    )
    fields = {"instructions": "Be brief.", "input": USER[0]["content"], "reasoning": {"effort": "none"}}
    answer = ask(max_output_tokens=30, **fields, **sampled)
    assert (answer.output_text, answer.usage.total_tokens) == (expected["content"], expected["position"])
    assert (answer.status, answer.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert client.responses.input_tokens.count(model="m", **fields).input_tokens == answer.usage.input_tokens


@pytest.mark.parametrize("summary", [None, "auto"])
def test_a_thought_is_an_item_before_the_message(ask, summary):
    answer = ask(reasoning={"effort": "minimal", "summary": summary}, **saying("Yes."))
    thought, _ = answer.output
    assert (thought.content[0].text, answer.output_text, answer.status) == ("z" * 512, "Yes.", "completed")
    assert [part.text for part in thought.summary] == ["z" * 512] * bool(summary)
    assert answer.usage.output_tokens_details.reasoning_tokens == 512


@pytest.mark.parametrize("way", ["items", "sealed", "references", "previous"])
def test_calls_and_their_results_go_round_and_hit_the_cache(client, way):
    question = [{"role": "user", "content": [{"type": "input_text", "text": f"Is it high tide, by {way}?"}]}]
    fields = {"model": "m", "tools": TOOLS, "include": ["reasoning.encrypted_content"], **BRIEF}
    with client.responses.stream(input=question, extra_body=saying(CALLING), **fields) as stream:
        first = stream.get_final_response()
    thought, message, *calls = first.output
    assert first.output_text == "Let me look." and [(each.name, json.loads(each.arguments)) for each in calls] == CALLS

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "4.2"} for call in calls]
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    history = {
        "items": {"input": [*question, *first.output, *results]},
        "sealed": {"input": [*question, sealed, message, *calls, *results]},
        "references": {
            "input": [*question, *({"type": "item_reference", "id": each.id} for each in first.output), *results]
        },
        "previous": {"input": results, "previous_response_id": first.id},
    }[way]
    second = client.responses.create(max_output_tokens=1, **history, **fields)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_text_after_a_call_goes_back_into_the_calls_own_turn(ask):
    first = ask(tools=TOOLS, **saying(CALLING + "Wait."))
    assert [item.type for item in first.output] == ["message", "function_call", "function_call", "message"]
    before, *calls, after = (item.to_dict() for item in first.output)
    joined = {"role": "assistant", "content": first.output_text}
    one, other = (
        ask(input=[*USER, *items], max_output_tokens=1) for items in ([before, *calls, after], [joined, *calls])
    )
    assert one.usage.input_tokens == other.usage.input_tokens == other.usage.input_tokens_details.cached_tokens


def test_a_function_in_a_namespace_is_called_by_both_names(ask):
    tools = [{"type": "namespace", "name": "sea", "description": "", "tools": TOOLS}]
    first = ask(tools=tools, tool_choice="required", parallel_tool_calls=False)
    [call] = first.output
    assert call.namespace == "sea" and call.name in ("tide", "wind")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": [{"type": "input_text", "text": "4"}]}
    second = ask(tools=tools, input=[*USER, call.to_dict(), result], max_output_tokens=1)
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens


def test_a_call_that_is_cut_short_is_incomplete_and_can_be_sent_back(ask):
    fields = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    cut = ask(max_output_tokens=ask(**fields).usage.output_tokens - 19, **fields)
    call, message = cut.output
    assert (cut.status, call.status) == ("incomplete", "incomplete") and call.arguments in message.content[0].text
    assert ask(previous_response_id=cut.id, input="Again.", **fields).status == "completed"


def test_an_output_needs_no_call(ask, daemon):
    output = {"type": "function_call_output", "name": "goal", "namespace": "agent", "output": "Sail."}
    expected = daemon.call("tokenize", messages=[*USER, {"role": "tool", "content": "Sail."}])["tokens"]
    assert ask(input=[*USER, output], max_output_tokens=1).usage.input_tokens == len(expected)


def test_a_format_holds_the_answer_and_its_tokens_can_be_scored(ask):
    answer = ask(text={"format": {"type": "json_schema", "name": "p", "schema": PORT}}, top_logprobs=2)
    assert json.loads(answer.output_text)["port"] in ("Brest", "Cork")
    scores = answer.output[0].content[0].logprobs
    assert "".join(score.token for score in scores) == answer.output_text and len(scores[0].top_logprobs) == 2


def test_a_response_is_kept_unless_it_is_deleted_or_was_not_to_be_stored(client):
    kept, unkept = (
        client.responses.create(model="m", input="x", max_output_tokens=2, store=store, extra_body=SNORING)
        for store in (True, False)
    )
    assert client.responses.retrieve(kept.id).to_dict() == kept.to_dict()
    client.responses.delete(kept.id)
    for id in (kept.id, unkept.id):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(id)
        with pytest.raises(openai.BadRequestError) as refusal:
            client.responses.create(model="m", input="x", previous_response_id=id)
        assert (refusal.value.param, refusal.value.code) == ("previous_response_id", "previous_response_not_found")


def test_references_cannot_make_a_body_larger_than_its_limit(server, client):
    [item] = client.responses.create(model="m", input="x", max_output_tokens=999, extra_body=SNORING).output
    assert server.fetch("/v1/responses", {"input": [{"id": item.id}] * 20_000})[0] == 413


@pytest.mark.parametrize("limit", [{"STORED_RESPONSES": 3}, {"STORED_BYTES": 3500}])
def test_the_store_forgets_the_least_recently_used(monkeypatch, limit):
    monkeypatch.setattr(limits, *limit.copy().popitem())
    store = ResponseStore()
    for id in "abcd":
        store.put([{"content": "z" * 1000}], {"id": id, "output": []})
        store.response("a")
    with pytest.raises(Refusal):
        store.response("b")
    assert [json.loads(store.response(id))["id"] for id in "acd"] == list("acd")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"prompt": {"id": "p"}}, "prompt"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"truncation": "auto"}, "truncation"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"input": []}, "input"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input[0]"),
        ({"input": [{"type": "function_call_output", "call_id": "x"}]}, "input[0].output"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file", "file_url": "a.txt"}]}]},
            "input[0].content[0]",
        ),
    ],
)
def test_what_cannot_be_honoured_is_a_400_that_names_it(client, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(model="m", input="x", stream=True, extra_body=fields)
    assert refusal.value.param == param


def test_an_error_from_the_daemon_names_the_requests_own_item(server):
    call = {"type": "function_call", "call_id": "a", "name": "tide", "arguments": "[1]"}
    status, answer = server.fetch("/v1/responses", {"instructions": "Be brief.", "input": [*USER, call]})
    assert status == 400 and answer["error"]["param"].startswith("input[1]")
