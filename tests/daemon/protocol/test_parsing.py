"""Lines as they really come, and what is said about the bad ones."""

import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokend.daemon.protocol import commands, limits
from tokend.daemon.protocol.events import Done, encode_line
from tokend.daemon.protocol.parsing import Line, LineSplitter, parse_line
from tokend.kernels.errors import TokendError

PLAIN = '{"op":"generate","id":1,"text":"café \u2028","max_tokens":4}'


def parse_stream(data):
    splitter = LineSplitter()
    lines = [*splitter.feed(data), *splitter.feed(b"")]
    return [parsed for line in lines if (parsed := parse_line(line))]


def parse(line):
    return parse_line(Line(1, line if isinstance(line, bytes) else json.dumps(line).encode()))


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN + "\r\n",
        "\ufeff" + PLAIN + "\n",
        "\ufeff\r\n \t\n  " + PLAIN + "  \n\n",
        json.dumps(json.loads(PLAIN)),
        PLAIN.replace(":4", ":4.0").replace(":1,", ":1.0,"),
        PLAIN.replace(":4", ":0.4e1"),
        PLAIN.replace(":4", ':4,"stop":null,"temperature":null,"tokens":null,"priority":null,"path":null'),
    ],
)
def test_ordinary_forms_give_one_command(text):
    [parsed] = parse_stream(text.encode())
    assert parsed.result == commands.Generate(id=1, text="café \u2028", max_tokens=4)
    assert type(parsed.id) is type(parsed.result.max_tokens) is int


def test_null_and_whole_floats_inside_our_fields_but_not_inside_schemas():
    schema = {"const": None, "minimum": 1.0}
    command = parse(
        {
            "op": "generate",
            "infill": {"prefix": "a", "suffix": None, "files": None},
            "prediction": [1.0, 2],
            "logit_bias": {"3": None, "4": 1},
            "json_schema": schema,
        }
    ).result
    assert (command.infill, command.prediction, command.logit_bias) == (commands.Infill("a"), [1, 2], {"4": 1})
    assert json.dumps(command.json_schema) == json.dumps(schema)
    assert parse({"op": "score", "continuations": [[7.0], "8.0"]}).result.continuations == [[7], "8.0"]


@pytest.mark.parametrize(
    ("fields", "code", "named"),
    [
        ('"op":"decod"', "bad_request", "did you mean `decode`"),
        ('"op":"DECODE"', "bad_request", "did you mean `decode`"),
        ('"op":7', "bad_request", "`op`"),
        ('"text":"x"', "bad_request", "`op`"),
        ('"op":"decode","max_token":3', "bad_request", "`max_token` in `decode`; did you mean `max_tokens`"),
        ('"op":"decode","maxTokens":3', "bad_request", "did you mean `max_tokens`"),
        ('"op":"generate","prompt":"x"', "bad_request", "did you mean `text`"),
        ('"op":"decode","text":"x"', "bad_request", "belongs to `prefill`"),
        ('"op":"stats","zzz":1', "bad_request", "`zzz`"),
        ('"op":"prefill","infill":{"sufix":""}', "bad_request", "`sufix` in `infill`; did you mean `suffix`"),
        ('"op":"prefill","infill":{"files":[{"name":"a"}]}', "bad_request", "`text`"),
        ('"op":"rewind"', "bad_request", "`rewind` needs `position`"),
        ('"op":"prefill"', "bad_request", "one of `text`, `tokens`, `messages` or `infill`"),
        ('"op":"prefill","text":"x","tokens":[1]', "bad_request", "`text` and `tokens`"),
        ('"op":"prefill","text":"x","tools":[]', "bad_request", "`tools`"),
        ('"op":"prefill","tokens":[1],"special":true', "bad_request", "`special`"),
        ('"op":"prefill","infill":{},"append":true', "bad_request", "`append`"),
        ('"op":"prefill","messages":[]', "bad_request", "`messages`"),
        ('"op":"prefill","tokens":[1,-1]', "bad_request", "`tokens[1]`"),
        ('"op":"prefill","tokens":[1.5]', "bad_request", "`tokens[0]`: expected an integer"),
        ('"op":"prefill","tokens":[true]', "bad_request", "`tokens[0]`"),
        ('"op":"prefill","text":"a\\ud83d"', "bad_request", "`text` holds a lone surrogate"),
        ('"op":"prefill","messages":[{"content":"\\udc00"}]', "bad_request", "`messages[0].content`"),
        ('"op":"decode","max_tokens":"8"', "bad_request", "`max_tokens`: expected an integer, got a string"),
        ('"op":"decode","max_tokens":-1', "bad_request", "`max_tokens`"),
        ('"op":"decode","max_tokens":1e30', "bad_request", "`max_tokens`"),
        ('"op":"decode","top_k":' + "9" * 5000, "bad_request", "`top_k`"),
        ('"op":"decode","temperature":' + "9" * 400, "bad_request", "`temperature`"),
        ('"op":"decode","temperature":-1', "bad_request", "`temperature`"),
        ('"op":"decode","temperature":NaN', "bad_request", "`temperature`"),
        ('"op":"decode","temperature":1e999', "bad_request", "`temperature`"),
        ('"op":"decode","top_p":1.5', "bad_request", "`top_p`"),
        ('"op":"decode","repeat_penalty":0', "bad_request", "`repeat_penalty`"),
        ('"op":"decode","seed":-1', "bad_request", "`seed`"),
        (f'"op":"decode","seed":{2**64}', "bad_request", "`seed`"),
        ('"op":"decode","logit_bias":{"5":-Infinity}', "bad_request", "`logit_bias.5`"),
        ('"op":"decode","logit_bias":{"the":1}', "bad_request", "keys of `logit_bias`"),
        ('"op":"decode","logit_bias":{"-1":1}', "bad_request", "keys of `logit_bias`"),
        ('"op":"decode","stop":""', "bad_request", "`stop`"),
        ('"op":"decode","stop":["a",""]', "bad_request", "`stop[1]`"),
        ('"op":"decode","stop":' + json.dumps(["a"] * (limits.STOPS + 1)), "too_large", "`stop`"),
        ('"op":"decode","priority":"high"', "bad_request", '"interactive"'),
        ('"op":"decode","regex":"a","choices":["a"]', "bad_request", "`regex` and `choices`"),
        ('"op":"decode","constraint_from":0', "bad_request", "`constraint_from`"),
        ('"op":"decode","session":""', "bad_request", "`session`"),
        ('"op":"snapshot"', "bad_request", "`name` or `path`"),
        ('"op":"snapshot","path":"a","ttl_s":1', "bad_request", "`ttl_s`"),
        ('"op":"restore","path":"a\\u0000"', "bad_request", "`path`"),
        ('"op":"drop","name":"a","session":"b"', "bad_request", "`session` and `name`"),
        ('"op":"decode","json_schema":' + "[" * 9999 + "]" * 9999, "too_large", "nesting"),
    ],
    ids=lambda value: value[:40],
)
def test_a_refusal_names_its_cause_and_keeps_the_id(fields, code, named):
    parsed = parse(f'{{"id":"mine",{fields}}}'.encode())
    assert (parsed.id, parsed.result.code) == ("mine", code)
    assert named in parsed.result.message


@pytest.mark.parametrize("id", ["true", "1.5", "[1]", '"\\ud800"', json.dumps("x" * 5000)], ids=lambda id: id[:9])
def test_an_unreadable_id_is_refused_and_not_echoed(id):
    parsed = parse(f'{{"op":"stats","id":{id}}}'.encode())
    assert parsed.id is None and "`id`" in parsed.result.message


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (json.dumps({"op": "decode", "stop": ["a", "b"], "infill": {}}, indent=2).encode(), "pretty-printed"),
        (b'{"op": "decode",\n "max_tokens": 3}\n', "pretty-printed"),
        *[((PLAIN + "\r\n").encode(name) * 2, "UTF-16") for name in ("utf-16", "utf-16-le", "utf-16-be")],
        (b'{"op":"prefill","text":"caf\xe9"}', "UTF-8"),
        (b'{"op":"stats"}{"op":"stats"}', "one line"),
        (b'{"op":"stats"}\r{"op":"stats"}\r', "CR alone"),
        (b'[{"op":"stats"}]', "jq -c '.[]'"),
        (b"What is the capital of France?", '{"op":"generate"'),
        (b"{'op': 'stats'}", "not JSON"),
    ],
)
def test_every_line_of_a_wrong_form_names_it(data, cause):
    refusals = [parsed.result.message for parsed in parse_stream(data)]
    assert refusals and all(cause in message for message in refusals), refusals


def test_brackets_and_commas_inside_strings_count_against_no_limit():
    text = '\\"[{,' * limits.LINE_VALUES
    assert parse({"op": "prefill", "text": text}).result.text == text


@pytest.mark.parametrize("item", [b"{},", b'"",', b"0,"])
def test_too_many_values_are_refused_without_building_them(item):
    line = b'{"id":3,"op":"prefill","tokens":[' + item * (2 * limits.LINE_VALUES) + b"0]}"
    tracemalloc.start()
    parsed = parse(line)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (parsed.id, parsed.result.code) == (3, "too_large") and peak < 4 * len(line)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("ab", max_size=12)), st.integers(1, 9))
def test_lines_do_not_depend_on_where_reads_end(texts, size):
    data, splitter = "\n".join(texts).encode(), LineSplitter(limit=8)
    lines = [line for start in range(0, len(data), size) for line in splitter.feed(data[start : start + size])]
    found = [(line.number, None if line.overlong else line.data.decode()) for line in [*lines, *splitter.feed(b"")]]
    assert found == [(number, None if len(text) > 8 else text) for number, text in enumerate(texts, 1) if text]


@settings(derandomize=True, deadline=None, database=None, max_examples=500)
@given(st.integers(0, len(PLAIN)), st.integers(0, 4), st.binary(max_size=4) | st.text('{}[]",:\\u0e-').map(str.encode))
def test_a_damaged_line_gives_a_command_or_a_clear_error(start, length, junk):
    data = PLAIN.encode()
    for parsed in parse_stream(data[:start] + junk + data[start + length :]):
        if isinstance(parsed.result, TokendError):
            assert parsed.result.code in ("bad_json", "bad_request") and len(parsed.result.message) > 15
        else:
            assert isinstance(parsed.result, commands.Generate)


def test_an_event_is_one_line_to_every_reader():
    text = "a\u2028b\u2029c\x85d\ne\x0cé"
    [line] = encode_line(Done(id=None, text=text)).decode().splitlines()
    assert json.loads(line) == {"event": "done", "id": None, "text": text} and "é" in line
