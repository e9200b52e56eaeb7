"""Images in each dialect, through its makers' own client."""

import base64

import anthropic
import openai
import pytest
from http_server import HttpServer
from image_rig import data_url, image_part, png, turn

A, B = png(0), png(1)
LETTERS = {"logit_bias": {str(token): 100 for token in range(ord("a"), ord("z") + 1)}}


@pytest.fixture(scope="module")
def server(seeing_model):
    with HttpServer("--model", seeing_model("qwen3vl")) as running:
        yield running
        assert "Traceback" not in running.stderr()


@pytest.fixture(scope="module")
def expected(server):
    """The answer, and the length of its prompt."""

    def generate(*messages):
        done = daemon.call("generate", messages=messages, max_tokens=16, **LETTERS)
        return done["content"], done["position"] - 16

    with server.daemon() as daemon:
        yield generate


def block(data):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def chat(server, *parts, **fields):
    create = server.openai().chat.completions.create
    return create(model="m", messages=[turn(*parts)], max_tokens=16, extra_body=LETTERS, **fields)


def respond(server, items, **fields):
    return server.openai().responses.create(model="m", input=items, max_output_tokens=16, extra_body=LETTERS, **fields)


def message(server, *turns, **fields):
    return server.anthropic().messages.create(model="m", messages=turns, max_tokens=16, extra_body=LETTERS, **fields)


def test_chat_completions(server, expected):
    parts = "One ", "and ", A, B, "What?"
    answer = chat(server, *parts)
    assert (answer.choices[0].message.content, answer.usage.prompt_tokens) == expected(turn(*parts))
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chat(server, *parts, stream=True))
    assert streamed == answer.choices[0].message.content
    with server.daemon() as daemon:
        daemon.call("generate", messages=[turn(*parts)], max_tokens=1, logprobs=0, **LETTERS)
        [token] = daemon.sent_for("token", 1)
    assert chat(server, *parts, logprobs=True).choices[0].logprobs.content[0].logprob == token["logprob"]
    again = chat(server, *parts[:-1], "Why?").usage
    assert again.prompt_tokens - again.prompt_tokens_details.cached_tokens < 20


def test_low_detail_is_a_warning(server):
    def warnings(detail):
        return getattr(chat(server, image_part(data_url(A), detail=detail)), "warnings", None)

    assert not warnings("auto") and "`detail`" in warnings("low")[0]


def test_a_stored_response_keeps_its_image(server, expected):
    image = {"type": "input_image", "image_url": data_url(A), "detail": "auto"}
    first = respond(server, [{"role": "user", "content": [image, text("What?", "input_text")]}])
    assert (first.output_text, first.usage.input_tokens) == expected(turn(A, "What?"))
    second = respond(server, "Why?", previous_response_id=first.id)
    history = turn(A, "What?"), turn(first.output_text, role="assistant"), turn("Why?")
    assert (second.output_text, second.usage.input_tokens) == expected(*history)


def test_messages(server, expected):
    asked = {"role": "user", "content": [block(A), text("What?")]}
    answer = message(server, asked)
    count = server.anthropic().messages.count_tokens(model="m", messages=[asked]).input_tokens
    assert (answer.content[0].text, count) == expected(turn(A, "What?"))


def test_a_tool_may_return_an_image(server, expected):
    call = {"id": "c1", "type": "function", "function": {"name": "shoot", "arguments": "{}"}}
    history = turn("Look."), {"role": "assistant", "tool_calls": [call]}
    answer, _ = expected(*history, turn(A, role="tool") | {"tool_call_id": "c1"})
    assert answer != expected(*history, turn(B, role="tool") | {"tool_call_id": "c1"})[0]

    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "shoot", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": [block(A)]}]}
    assert message(server, turn("Look."), use, result).content[0].text == answer
    items = [
        {"role": "user", "content": "Look."},
        {"type": "function_call", "call_id": "c1", "name": "shoot", "arguments": "{}"},
        {
            "type": "function_call_output",
            "call_id": "c1",
            "output": [{"type": "input_image", "image_url": data_url(A)}],
        },
    ]
    assert respond(server, items).output_text == answer


def test_no_request_opens_a_file_or_a_url(server, tmp_path):
    (path := tmp_path / "private.png").write_bytes(png(2))
    server.fetch("/v1/chat/completions", {"messages": [turn(A)], "max_tokens": 1})
    for url in str(path), path.as_uri(), f"{server.url}/health", f" data:,{path}", f"data:{path}", f"data:,{path}":
        parts = [
            image_part(url),
            {"type": "image_url", "image_url": url},
            {"type": "input_image", "image_url": url},
            {"type": "image", "image_url": url},
            {"type": "image", "source": {"type": "url", "url": url}},
            {"type": "image", "source": {"type": "base64", "data": url}},
            {"type": "image", "source": {"type": "file", "file_id": url}},
            {"type": "tool_result", "tool_use_id": "c1", "content": [image_part(url)]},
        ]
        for route, field in ("chat/completions", "messages"), ("responses", "input"), ("messages", "messages"):
            for part in parts:
                for role in "user", "assistant":
                    status, body = server.fetch(f"/v1/{route}", {field: [turn(part, role=role)], "max_tokens": 1})
                    assert status == 400, (route, part, body)


def test_a_bad_image_is_named_as_the_request_has_it(server):
    with pytest.raises(openai.BadRequestError, match="damaged PNG") as refusal:
        chat(server, "One ", "and ", A, A[:-40], stream=True)
    assert refusal.value.param == "messages[0].content[3]"
    status, body = server.fetch("/v1/chat/completions", {"messages": [turn("As in ollama.") | {"images": ["AAAA"]}]})
    assert (status, body["error"]["param"]) == (400, "messages[0].images")
    output = [text("Here.", "input_text"), {"type": "input_image", "image_url": data_url(b"words")}]
    with pytest.raises(openai.BadRequestError, match="not a PNG") as refusal:
        respond(server, [{"type": "function_call_output", "call_id": "c1", "output": output}], instructions="Be brief.")
    assert refusal.value.param == "input[0].output[1]"
    with pytest.raises(anthropic.BadRequestError, match=r"`messages\[0\].content\[2\]`: The image is a damaged"):
        message(server, {"role": "user", "content": [text("a"), text("b"), block(A[:-40])]}, system="Be brief.")
