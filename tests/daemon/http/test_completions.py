"""`/v1/completions`, through OpenAI's library, and `/infill`."""

import openai
import pytest
from http_models import CONTEXT, SNORING, saying

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the library calls this whole route

SAMPLED = {"temperature": 2, "seed": 3, "max_tokens": 12}


@pytest.fixture(scope="module")
def complete(server):
    """Asks both ways, and returns the whole answer once the stream is seen to join to it."""
    client = server.openai()

    def complete(prompt, **fields):
        whole = client.completions.create(model="m", prompt=prompt, extra_body=fields)
        chunks = list(client.completions.create(model="m", prompt=prompt, stream=True, extra_body=fields))
        for choice in whole.choices:
            parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
            assert (
                "".join(part.text for part in parts) == choice.text and parts[-1].finish_reason == choice.finish_reason
            )
            for name, values in choice.logprobs or ():
                assert [value for part in parts if part.logprobs for value in getattr(part.logprobs, name)] == values
        return whole

    return complete


def test_each_form_of_prompt_gives_the_daemons_answer(complete, daemon):
    texts = ["<|im_start|>one", "two"]
    tokens = [daemon.call("tokenize", text=text, special=True)["tokens"] for text in texts]
    expected = [
        daemon.call("generate", tokens=each, **SAMPLED | {"seed": seed})["text"] for each in tokens for seed in (3, 4)
    ]
    for prompts in (texts, tokens):
        answer = complete(prompts, n=2, **SAMPLED)
        assert [choice.text for choice in answer.choices] == expected
        assert answer.usage.prompt_tokens == sum(map(len, tokens))
        assert complete(prompts[1], echo=True, **SAMPLED).choices[0].text == "two" + expected[2]


def test_a_suffix_makes_an_infill(complete, daemon):
    expected = daemon.call("generate", infill={"prefix": "a = ", "suffix": "\nb"}, **SAMPLED)
    answer = complete("a = ", suffix="\nb", **SAMPLED)
    assert (answer.choices[0].text, answer.usage.total_tokens) == (expected["text"], expected["position"])


def test_with_no_limit_a_completion_runs_to_its_end(complete):
    assert complete("x", **SNORING).usage.total_tokens == CONTEXT


def test_an_echo_scores_the_prompt_as_an_evaluation_harness_reads_it(complete, daemon):
    start = daemon.call("tokenize", text="The tide is")["tokens"]
    greedy = daemon.call("generate", tokens=start, max_tokens=4, ignore_eos=True)["tokens"]
    continuations = [greedy, [greedy[0] ^ 1, 200, 201]]
    daemon.call("prefill", session="echo", tokens=start)
    expected = daemon.call("score", session="echo", continuations=continuations)["scores"]
    daemon.call("drop", session="echo")

    answer = complete([start + each for each in continuations], echo=True, logprobs=1, max_tokens=1)
    for choice, scored in zip(answer.choices, expected, strict=True):
        scores, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
        assert scores[0] is tops[0] is None and scores[len(start) : -1] == scored["logprobs"]
        pairs = list(zip(scores, tops, strict=True))[len(start) : -1]
        assert all(score == max(top.values()) for score, top in pairs) == scored["greedy"]


@pytest.mark.parametrize("echo", [False, True])
def test_offsets_point_at_the_tokens(complete, echo):
    [choice] = complete("<|im_start|>the tide", echo=echo, logprobs=0, **saying(" is in")).choices
    tokens, offsets = choice.logprobs.tokens, choice.logprobs.text_offset
    assert "".join(tokens) == choice.text and offsets == [len("".join(tokens[:at])) for at in range(len(tokens))]


def test_a_token_that_is_part_of_a_character_is_named_by_its_bytes(complete):
    assert complete("x", logprobs=0, **saying("é")).choices[0].logprobs.tokens == ["bytes:\\xc3", "bytes:\\xa9"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"best_of": 3}, "`best_of`"),
        ({"prompt": []}, "`prompt`"),
        ({"prompt": ["a", 1]}, "`prompt`"),
        ({"prompt": [-1]}, r"`prompt\[0\]`"),
        ({"prompt": [99999]}, "`prompt`"),
        ({"prompt": [99999], "echo": True}, "`prompt`"),
        ({"prompt": ["a"] * 65, "n": 2}, "128 choices"),
        ({"suffix": "b", "echo": True}, "`suffix`"),
        ({"prompt": ["fits", "z" * (CONTEXT + 1)], "stream": True}, "maximum context length"),
    ],
)
def test_what_cannot_be_completed_is_a_400(server, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        server.openai().completions.create(model="m", prompt="a", extra_body=fields)


CURSOR = {"input_prefix": "def f():\n", "prompt": "    return", "input_suffix": "\n"}
VIM = {"id_slot": 0, "samplers": ["top_k", "top_p", "infill"], "top_k": 40, "cache_prompt": True, "t_max_prompt_ms": 1}
EXTRA = [{"filename": "tides.py", "text": "HIGH = 4.2\n" * 9, "time": [1, 2]}]


def test_an_infill_is_the_daemons_and_finds_the_files_that_were_warmed(server, daemon):
    warming = dict.fromkeys(CURSOR, "") | {
        "n_predict": 0,
        "samplers": [],
        "t_max_predict_ms": 1,
        "response_fields": [""],
    }
    assert server.fetch("/infill", VIM | warming | {"input_extra": EXTRA}) == (200, {})
    body = VIM | CURSOR | {"input_extra": EXTRA, "n_predict": 9}
    _, answer = server.fetch("/infill", body)
    files = [{"name": "tides.py", "text": EXTRA[0]["text"]}]
    infill = {"prefix": "def f():\n", "typed": "    return", "suffix": "\n", "files": files}
    expected = daemon.call("generate", infill=infill, max_tokens=9)
    assert (answer["content"], answer["tokens_cached"]) == (expected["text"], expected["position"])
    assert answer["timings"]["cache_n"] > len(EXTRA[0]["text"]) and "warnings" not in answer
    _, events = server.fetch("/infill", body | {"stream": True})
    assert "".join(event["content"] for event in events) == answer["content"]
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]


def test_an_infill_says_why_it_ended(server):
    def ending(**fields):
        paths = ["content", "stop_type", "stopping_word", "timings/predicted_n", "no/such"]
        _, answer = server.fetch("/infill", CURSOR | saying(" 1\n    2\nx\n") | {"response_fields": paths} | fields)
        assert list(answer) == paths[:-1]
        return answer["content"], answer["stop_type"], answer["stopping_word"]

    assert ending() == (" 1\n    2\nx\n", "eos", "")
    assert ending(stop=["2"]) == (" 1\n    ", "word", "2")
    assert ending(n_indent=4) == (" 1\n    2", "limit", "")
    assert ending(t_max_predict_ms=1e-9) == (" 1\n", "limit", "")


def test_several_infills_come_as_a_list_and_errors_in_llama_cpps_shape(server):
    _, answers = server.fetch("/infill", CURSOR | {"n_cmpl": 2, "n_predict": 2} | SNORING)
    assert [(answer["index"], answer["content"]) for answer in answers] == [(0, "zz"), (1, "zz")]
    status, answer = server.fetch("/infill", CURSOR | {"prompt": "z" * CONTEXT})
    assert (status, answer["error"]["type"], answer["error"]["n_ctx"]) == (400, "exceed_context_size_error", CONTEXT)
    assert server.fetch("/infill", {"input_prefix": ""})[1]["error"]["message"] == "`input_suffix` is missing"
