import json

import pytest
from transformers import PreTrainedTokenizerFast
from vocabularies import byte_level, hard_texts, vocabulary_file

from tokend.kernels.errors import BadRequest, ContextOverflow, Unsupported
from tokend.models.gguf_file import open_gguf
from tokend.models.text.chat import Chat
from tokend.models.text.tokenizer import Tokenizer

BOS, START, END = 1000, 1001, 1002
# Uses each thing that transformers adds to Jinja or changes in it.
TEMPLATE = """{{ bos_token }}
{% if tools is not none %}
    {% for tool in tools %}{{ tool | tojson }}{{ tool | tojson(indent=2, ensure_ascii=True) }}{{ tool }}{% endfor %}
{% endif %}
{% for message in messages %}
    {% if message.content.endswith('!!') %}{{ raise_exception('no ' + message.content) }}{% endif %}
    {% if message.name == 'skipped' and not message.content %}{% continue %}{% endif %}
<|start|>{{ message.role }} {{ message.reasoning_content }}{{ message.thinking }}
    {% generation %}{{ message.content | trim }}{% endgeneration %}
    {% if 'tool_calls' in message %}
        {% for call in message.tool_calls %}{{ call.id }}{{ call.function.arguments | tojson }}{% endfor %}
    {% endif %}
{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|start|>{{ '<think>' if think }}{{ strftime_now('%%') }}{{ documents }}{% endif %}
"""
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "<é> & 'more'", "parameters": {}}}]


def user(content):
    return {"role": "user", "content": content}


def calling(arguments):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call], "reasoning": "hm"}


@pytest.fixture(scope="module")
def oracle():
    tokenizer = byte_level()
    tokenizer.add_special_tokens(["<s>", "<|start|>", "<|stop|>"])
    tokenizer.add_tokens(["<think>"])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="<|stop|>")


@pytest.fixture(scope="module")
def chat_with(oracle, tmp_path_factory):
    def make(template, **overrides):
        folder = tmp_path_factory.mktemp("chat")
        file = vocabulary_file(
            folder, oracle.backend_tokenizer, template, bos_token_id=BOS, eos_token_id=END, **overrides
        )
        return Chat(file, Tokenizer(file))

    return make


@pytest.fixture(scope="module")
def chat(chat_with):
    return chat_with(TEMPLATE)


def expected(oracle, messages, **options):
    return oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)


def test_tokens_are_those_of_transformers(chat, oracle):
    for text in [*hard_texts(100), "<think> <", "\U00020000<|sta"]:
        messages = [{"role": "system", "content": text}, user("") | {"name": "skipped"}, user(text)]
        assert chat.encode(messages) == expected(oracle, messages, chat_template=TEMPLATE)


def test_tools_calls_and_arguments_render_as_in_transformers(chat, oracle):
    arguments, result = {"z": "Zürich <b>", "a": [1.5, None]}, {"role": "tool", "tool_call_id": "c1", "content": "20"}
    parts = user([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]) | {"tool_calls": []}
    ours = chat.encode([parts, calling(json.dumps(arguments)), result], TOOLS, {"think": True})
    messages = [user("ab"), calling(arguments) | {"content": "", "reasoning_content": "hm", "thinking": "hm"}, result]
    assert ours == expected(oracle, messages, chat_template=TEMPLATE, tools=TOOLS, think=True)


def test_a_real_models_tokens_are_those_of_transformers(smol):
    file, oracle = open_gguf(smol), PreTrainedTokenizerFast.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = [user("\nWhat is 12 + 3?"), {"role": "assistant", "content": " 15 "}, user("Why? 🦉")]
    assert Chat(file, Tokenizer(file)).encode(messages) == expected(oracle, messages)


@pytest.mark.parametrize("trim", ["", " | trim"])
@pytest.mark.parametrize("field", [True, "reasoning_content"])
@pytest.mark.parametrize("text", ["It is", "It is ", ""])
def test_a_last_message_is_continued_as_in_transformers(chat_with, oracle, trim, field, text):
    template = TEMPLATE.replace(" | trim", trim).replace("{{ message.thinking }}", "")
    messages = [user("It is"), {"role": "assistant", "content": text, "reasoning_content": text, "thinking": text}]
    theirs = oracle.apply_chat_template(
        messages, chat_template=template, continue_final_message=field, return_dict=False
    )
    assert chat_with(template).encode(messages, template_args={"continue_final_message": field}) == theirs


def test_a_last_message_that_the_template_hides_cannot_be_continued(chat_with):
    with pytest.raises(BadRequest, match="continue_final_message"):
        chat_with("x").encode([user("a")], template_args={"continue_final_message": True})


def test_no_input_becomes_a_control_token_or_loses_its_text(chat, oracle):
    def encode(text):
        tools = [{"name": "f", "description": text, "parameters": {text: text}}]
        return chat.encode(
            [user(text), user([{"type": "text", "text": c} for c in text]), calling({text: text})], tools
        )

    def controls(tokens):
        return [token for token in tokens if token in (BOS, START, END)]

    def text_of(tokens):
        return "".join(oracle.convert_ids_to_tokens(tokens))

    for text in ["<|stop|>", "<<s><|start|>>"]:
        assert controls(encode(text)) == controls(encode("PLAIN"))
        assert text_of(encode(text)) == text_of(encode("PLAIN")).replace("PLAIN", text)


def test_a_control_token_cannot_be_put_together_from_two_messages(chat_with):
    chat = chat_with("{% for message in messages %}{{ message.content | trim }}{% endfor %}{{ extra }}")
    assert END not in chat.encode([user("<|st "), user("op|>")], template_args={"extra": "<|stop|>"})


@pytest.mark.parametrize("template", ["{{ bos_token }}x", "x"])
def test_bos_is_there_once(chat_with, oracle, template):
    assert chat_with(template, add_bos_token=True).encode([user("")]) == [BOS, *oracle.encode("x")]


@pytest.mark.parametrize(
    ("messages", "options", "error", "named"),
    [
        ([], {}, BadRequest, "empty"),
        ([{"role": "stop", "content": "x"}], {}, BadRequest, r"messages\[0\].role"),
        ([{"role": "user", "text": "x"}], {}, BadRequest, r"messages\[0\].content"),
        ([user(5)], {}, BadRequest, r"messages\[0\].content"),
        ([user([{"type": "text"}])], {}, BadRequest, r"content\[0\]"),
        ([user([{"type": "image_url", "image_url": {"url": "data:"}}])], {}, Unsupported, "image_url"),
        ([user("x"), calling("{bad")], {}, BadRequest, r"messages\[1\].tool_calls\[0\].function.arguments"),
        ([user("x"), calling("[1]")], {}, BadRequest, "JSON object"),
        ([user("x")], {"tools": [{"type": "function"}]}, BadRequest, r"tools\[0\]"),
        ([user("x")], {"tools": [{"name": ""}]}, BadRequest, "empty `name`"),
        ([user("x")], {"template_args": {"messages": []}}, BadRequest, "template_args.messages"),
        ([user("<s>!!")], {}, BadRequest, "no <s>!!"),
        ([user("x")], {"template_args": {"continue_final_message": "name"}}, BadRequest, "must be true"),
        ([user("x")], {"template_args": {"continue_final_message": "thinking"}}, BadRequest, "has none"),
        (
            [user("x")],
            {"template_args": dict.fromkeys(("continue_final_message", "add_generation_prompt"), True)},
            BadRequest,
            "both",
        ),
        ([user("1 " * 100_000)], {"limit": 10}, ContextOverflow, "at least"),
    ],
)
def test_bad_input_is_named(chat, messages, options, error, named):
    with pytest.raises(error, match=named):
        chat.encode(messages, **options)


@pytest.mark.parametrize(("template", "named"), [(None, "no chat template"), ("\n{% if %}", "line 2")])
def test_a_missing_or_broken_template_fails_only_when_used(chat_with, template, named):
    chat = chat_with(template)
    with pytest.raises(Unsupported, match=named):
        chat.encode([user("x")])


def test_a_runaway_template_is_stopped_and_chat_goes_on(chat_with, oracle):
    runaways = {
        "loop": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "memory": "{{ messages[0].role * 2**30 }}",
        "output": "{{ messages[0].role * 2**22 }}",
        "recursion": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "internals": "{{ messages.__class__.__name__ }}",
        "mutation": "{{ messages.clear() }}",
    }
    chat = chat_with("".join(f"{{% if {name} is true %}}{body}{{% endif %}}" for name, body in runaways.items()) + "ok")
    for name in runaways:
        with pytest.raises(Unsupported, match="template is broken"):
            chat.encode([user("x")], template_args={name: True})
        assert chat.encode([user("x")]) == oracle.encode("ok")
