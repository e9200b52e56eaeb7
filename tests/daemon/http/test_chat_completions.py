"""`/v1/chat/completions`, through OpenAI's library."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from http_models import CALLING, CALLS, CONTEXT, EAGER, FUNCTIONS, PORT, SNORING, USER, saying
from openai.types.chat import ChatCompletion, ChatCompletionChunk

TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
NO_THOUGHT = {"reasoning_effort": "none"}


@pytest.fixture(scope="module")
def client(server):
    return server.openai()


@pytest.fixture(scope="module")
def ask(server):
    """Asks both ways, and returns the whole answer once the stream is seen to join to it."""

    def ask(**fields):
        body = {"model": "any", "messages": USER, **fields}
        status, whole = server.fetch("/v1/chat/completions", body)
        assert status == 200, whole
        _, chunks = server.fetch(
            "/v1/chat/completions", body | {"stream": True, "stream_options": {"include_usage": True}}
        )
        for chunk in chunks:
            ChatCompletionChunk.model_validate(chunk)
        for choice in whole["choices"]:
            parts = [part for chunk in chunks for part in chunk["choices"] if part["index"] == choice["index"]]
            deltas, message = [part["delta"] for part in parts], choice["message"]
            assert deltas[0]["role"] == "assistant"
            for field in ("content", "reasoning_content"):
                assert "".join(delta.get(field, "") for delta in deltas) == (message.get(field) or "")
            calls = {}
            for piece in (piece for delta in deltas for piece in delta.get("tool_calls", [])):
                if call := calls.get(index := piece.pop("index")):
                    call["function"]["arguments"] += piece["function"]["arguments"]
                else:
                    calls[index] = piece
            whole_calls = message.get("tool_calls", [])
            assert list(calls.values())[: len(whole_calls)] == whole_calls
            assert len(calls) <= len(whole_calls) + (choice["finish_reason"] == "length")
            scores = [score for part in parts if "logprobs" in part for score in part["logprobs"]["content"]]
            assert scores == (choice["logprobs"] or {"content": []})["content"]
            assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [choice["finish_reason"]]
        assert chunks[-1]["usage"] | {"prompt_tokens_details": None} == whole["usage"] | {"prompt_tokens_details": None}
        return ChatCompletion.model_validate(whole)

    return ask


def test_the_answer_is_the_daemons_under_any_load(ask, client, daemon):
    fields = {"temperature": 1.5, "top_p": 0.9, "presence_penalty": 0.5, "seed": 7, "max_tokens": 40}
    expected = daemon.call("generate", messages=USER, **fields)
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: client.chat.completions.create(model="m", messages=USER, **fields), range(8)))
    for answer in [*answers, ask(**fields)]:
        assert answer.choices[0].message.reasoning_content == expected["reasoning"]
        assert answer.usage.completion_tokens == len(expected["tokens"])
        assert (
            answer.usage.prompt_tokens
            == answer.usage.prompt_tokens_details.cached_tokens
            == expected["cached"] + expected["computed"]
        )


def texts(answer):
    return [choice.message.content for choice in answer.choices]


def test_choices_differ_and_each_is_the_answer_of_its_seed(ask):
    fields = {"temperature": 3, "max_tokens": 20, "ignore_eos": True, **NO_THOUGHT}
    three, singles = ask(n=3, seed=5, **fields), [ask(seed=seed, **fields) for seed in (5, 6, 7)]
    assert texts(three) == [texts(single)[0] for single in singles] and len(set(texts(three))) == 3
    assert (three.usage.prompt_tokens, three.usage.completion_tokens) == (singles[0].usage.prompt_tokens, 60)


def test_a_request_with_no_seed_repeats_unless_it_asks_for_a_drawn_one(client):
    def sample(**fields):
        fields |= {"temperature": 3, "max_tokens": 20, "extra_body": {"ignore_eos": True}, **NO_THOUGHT}
        return texts(client.chat.completions.create(model="m", messages=USER, n=2, **fields))

    assert sample() == sample() and len({*sample(), *sample(seed=-1), *sample(seed=-1)}) == 6


def test_with_no_limit_the_answer_runs_until_the_context_is_full(ask):
    answer = ask(**SNORING, **NO_THOUGHT)
    assert (answer.choices[0].finish_reason, answer.usage.total_tokens) == ("length", CONTEXT)
    assert texts(ask(max_completion_tokens=3, max_tokens=9, **SNORING, **NO_THOUGHT)) == ["zzz"]


def test_a_stop_string_ends_the_answer(ask):
    [choice] = ask(stop=["", "ebb"], **saying("Flood, ebb")).choices
    assert (choice.message.content, choice.finish_reason) == ("Flood, ", "stop")


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_budget": 6},
        {"reasoning_budget_tokens": 6},
        {"reasoning": {"max_tokens": 6}},
        {"thinking": {"type": "enabled", "budget_tokens": 6}},
    ],
)
def test_a_thought_comes_apart_from_the_answer(ask, fields):
    answer = ask(**fields, **saying("Yes."))
    assert (answer.choices[0].message.reasoning_content, texts(answer)) == ("zzzzzz", ["Yes."])
    assert answer.usage.completion_tokens_details.reasoning_tokens == 6


def test_an_effort_reaches_the_template_and_bounds_the_thought(ask):
    minimal, none = (ask(reasoning_effort=effort, **saying("Yes.")) for effort in ("minimal", "none"))
    assert minimal.choices[0].message.reasoning_content == "z" * 512
    assert "reasoning_content" not in none.choices[0].message.to_dict()
    assert none.usage.prompt_tokens - minimal.usage.prompt_tokens == len("</think>") - 2 - len("low")


def test_calls_and_their_results_go_round_and_hit_the_cache(ask, client):
    fields = {"tools": TOOLS, "reasoning_budget_tokens": 4, **saying(CALLING)}
    first = ask(**fields)
    [choice] = first.choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me look.")
    assert [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls] == CALLS

    # The library's own accumulated message has more fields, which must not change the prompt.
    with client.chat.completions.stream(model="m", messages=USER, extra_body=fields) as stream:
        message = stream.get_final_completion().choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "4.2"} for call in message.tool_calls]
    second = ask(messages=[*USER, message.model_dump(), *results], **fields | saying("High."))
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    assert (texts(second), second.choices[0].finish_reason) == (["High."], "stop")


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "function": {"name": "wind"}},
        {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "required", "tools": [{"type": "function", "function": {"name": "wind"}}]},
        },
    ],
)
def test_a_chosen_tool_is_called(ask, choice):
    [call] = ask(tools=TOOLS, tool_choice=choice, parallel_tool_calls=False).choices[0].message.tool_calls
    assert call.function.name == "wind" and json.loads(call.function.arguments)["port"] in ("Brest", "Cork")


def test_a_call_that_is_cut_short_is_text_in_the_whole_answer(ask):
    whole = ask(tools=TOOLS, **saying(CALLING))
    [choice] = ask(tools=TOOLS, max_tokens=whole.usage.completion_tokens - 20, **saying(CALLING)).choices
    assert choice.finish_reason == "length" and [call.function.name for call in choice.message.tool_calls] == ["tide"]
    assert '"wind"' in choice.message.content


def test_a_cut_call_that_is_sent_back_is_shown_as_text(ask):
    cut = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "tide", "arguments": '{"po'}}]}
    as_text = {"role": "assistant", "content": 'tide {"po'}
    counts = {
        ask(messages=[*USER, each, *USER], max_tokens=1).usage.prompt_tokens for each in (cut, as_text, cut | as_text)
    }
    assert len(counts) == 1


def test_a_calls_arguments_stream_in_pieces(client):
    fields = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    chunks = client.chat.completions.create(model="m", messages=USER, stream=True, **fields)
    pieces = [piece for chunk in chunks for piece in chunk.choices[0].delta.tool_calls or ()]
    assert len(pieces) > 5 and [piece.id is not None for piece in pieces] == [True] + [False] * (len(pieces) - 1)


def test_a_tool_whose_schema_cannot_be_enforced_is_a_warning(ask):
    odd = {
        "name": "odd",
        "parameters": {"type": "object", "properties": {"a": {"$ref": "#/nowhere"}}, "required": ["a"]},
    }
    answer = ask(tools=[{"type": "function", "function": odd}], tool_choice="required", max_tokens=30)
    assert answer.warnings == ["the schemas of these tools could not be enforced: odd"]


def test_a_response_format_holds_the_answer(ask):
    [text] = texts(ask(response_format={"type": "json_schema", "json_schema": {"name": "p", "schema": PORT}}))
    assert json.loads(text)["port"] in ("Brest", "Cork")
    assert texts(ask(response_format={"type": "json_object"}, logit_bias={str(ord("}")): 100})) == ["{}"]


def test_with_tools_and_a_format_the_model_chooses_between_them(ask):
    fields = {"tools": TOOLS, "response_format": {"type": "json_schema", "json_schema": {"schema": PORT}}, **NO_THOUGHT}
    calling = ask(messages=[{"role": "user", "content": "Unseen " * 9}], **fields, **EAGER)
    assert (calling.choices[0].finish_reason, texts(calling)) == ("tool_calls", [None])
    assert calling.usage.prompt_tokens_details.cached_tokens < calling.usage.prompt_tokens - 40
    assert json.loads(texts(ask(**fields, **SNORING))[0])["port"] in ("Brest", "Cork")
    assert ask(tool_choice="required", parallel_tool_calls=False, **fields).choices[0].finish_reason == "tool_calls"


def test_log_probabilities_are_the_daemons_with_each_tokens_bytes(ask, daemon):
    fields = saying("é☃!")
    scores = ask(logprobs=True, top_logprobs=3, **fields).choices[0].logprobs.content
    events = daemon.sent_for("token", daemon.call("generate", messages=USER, logprobs=3, **fields)["id"])
    assert bytes(byte for score in scores for byte in score.bytes).decode() == "é☃!"
    assert [[each.logprob for each in [score, *score.top_logprobs]] for score in scores] == [
        [each["logprob"] for each in [event, *event["top"]]] for event in events
    ]


def test_the_last_message_is_continued_only_on_request(ask):
    begun, fields = {"role": "assistant", "content": "It is"}, {"max_tokens": 1, **SNORING}
    continued = ask(messages=[*USER, begun | {"prefix": True}], **fields)
    assert texts(continued) == ["z"]
    assert (
        ask(messages=[*USER, begun], continue_final_message=True, **fields).usage.total_tokens
        == continued.usage.total_tokens
    )
    assert ask(messages=[*USER, begun], **fields).usage.prompt_tokens > continued.usage.prompt_tokens


def test_fields_that_cannot_change_the_answer_are_ignored_and_unknown_ones_are_named(ask):
    harmless = {
        "user": "me",
        "store": True,
        "metadata": {"a": "b"},
        "modalities": ["text"],
        "audio": None,
        "mirostat": 0,
    }
    answer = ask(max_tokens=2.0, prediction={"type": "content", "content": "zz"}, colour="blue", **harmless, **SNORING)
    assert answer.usage.completion_tokens == 2 and answer.warnings == ["unknown fields were ignored: `colour`"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"functions": FUNCTIONS}, "functions"),
        ({"mirostat": 2}, "mirostat"),
        ({"regex": "a+"}, "regex"),
        ({"enable_thinking": False}, "enable_thinking"),
        ({"max_output_tokens": 5}, "max_output_tokens"),
        ({"system": "Be brief."}, "system"),
        ({"options": {"num_ctx": 5}}, "options"),
        ({"n": 129}, "n"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"tools": [{"type": "custom", "custom": {"name": "x"}}]}, "tools[0]"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "rain"}}}, "tool_choice"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/no"}}}}, "response_format"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "pilot", "content": "x"}]}, "messages[0].role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]},
            "messages[0].content[0]",
        ),
    ],
)
def test_what_cannot_be_honoured_is_a_400_that_names_it(client, fields, param, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model="m", messages=USER, stream=stream, extra_body=fields)
    assert refusal.value.param == param and refusal.value.type == "invalid_request_error"


def test_an_overflow_has_the_words_that_agents_look_for(client):
    with pytest.raises(
        openai.BadRequestError, match=f"This model's maximum context length is {CONTEXT} tokens"
    ) as error:
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": "z" * CONTEXT}], stream=True)
    assert error.value.code == "context_length_exceeded"
