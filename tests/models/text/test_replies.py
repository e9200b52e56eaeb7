import random
import re

import pytest
from reply_cases import ANALYSIS, CALL, HELD, TAGGED, TOOLS, UNHELD, WEATHER, XML, own_call
from speakers import END, MARKER_KINDS, PROMPT, SPEAKERS, Listener, Speakers

from tokend.models.text.conventions import CONVENTIONS, choose_convention
from tokend.models.text.messages import prepare_messages


@pytest.fixture(scope="module")
def speakers(tmp_path_factory):
    return Speakers(tmp_path_factory)


def cases(speaker):
    return {**HELD["all"], **HELD[speaker], **UNHELD.get(speaker, {})}


def test_each_convention_is_chosen_by_its_template(speakers):
    assert all(speakers.get(speaker).name == speaker.split()[0] for speaker in SPEAKERS)
    assert {type(speakers.get(speaker)) for speaker in SPEAKERS} == set(CONVENTIONS)


@pytest.mark.parametrize(("speaker", "template"), [("lfm", "tools"), ("mistral", "[INST]"), ("gpt-oss", "")])
def test_the_vocabulary_tells_what_a_template_does_not(speakers, speaker, template):
    assert choose_convention(speakers.get(speaker).tokenizer, template).name == speaker


@pytest.mark.parametrize("kind", MARKER_KINDS)
@pytest.mark.parametrize("speaker", SPEAKERS)
def test_replies_are_taken_apart(speakers, speaker, kind):
    for case, (text, *expected) in cases(speaker).items():
        assert list(Listener(speakers.get(speaker, kind), TOOLS).feed(text + END).finish()) == expected, case


@pytest.mark.parametrize("speaker", SPEAKERS)
def test_any_split_gives_the_same_reply(speakers, speaker):
    convention, rng = speakers.get(speaker, "text"), random.Random(0)
    texts = [text for text, *_ in cases(speaker).values()]
    parts = [part for text in texts for part in re.split(r"(?=[<\[{\n])|(?<=[>\]}])", text)]
    spliced = [rng.choice(texts)[: rng.randrange(120)] + rng.choice(texts)[rng.randrange(40) :] for _ in range(100)]
    for text in [*texts, *spliced, *("".join(rng.choices(parts, k=rng.randint(0, 12))) for _ in range(100))]:
        replies = []
        for longest in (1, 4, 12, 1000):
            listener, rest = Listener(convention, TOOLS), text
            while rest:
                cut = rng.randint(1, longest)
                listener.hear(listener.parser.feed(0, rest[:cut]))
                rest = rest[cut:]
            listener.finish()
            replies.append(listener.parser.reply())
        assert replies[1:] == replies[:-1], text
        assert prepare_messages([replies[0].message()])[0]["content"] == replies[0].content


@pytest.mark.parametrize("speaker", [speaker for speaker in SPEAKERS if speaker != "gpt-oss"])
def test_a_reply_cut_anywhere_loses_no_text(speakers, speaker):
    convention = speakers.get(speaker)
    frame = re.compile(r"\s|</?think>|\[/?THINK]|<\|channel>(thought)?|<channel\|>|<\|python_tag\|>")
    for text, *_ in cases(speaker).values():
        tokens = convention.tokenizer.encode(text, True)
        for length in range(len(tokens)):
            content, reasoning, calls = Listener(convention, TOOLS).feed(tokens[:length]).finish()
            written = convention.tokenizer.decode(tokens[:length]).rstrip("\ufffd")
            if not calls and "<|channel>" not in text:
                spelled = "|".join(map(re.escape, convention.markers.controls)) or "^"
                assert frame.sub("", re.sub(spelled, "", (reasoning or "") + content)) == frame.sub("", written)


def test_a_reply_that_is_fed_again_goes_on_as_it_would_have(speakers):
    convention = speakers.get("qwen-xml")
    tokens = convention.tokenizer.encode(f"<think>hm \n</think>\nWait. \n{XML}", True)
    whole = Listener(convention, TOOLS).feed(tokens)
    for length in range(len(tokens)):
        first, second = (Listener(convention, TOOLS).feed(tokens[:length]) for _ in range(2))
        assert first.parser.reply() == second.parser.reply() and first.parser.opening == second.parser.opening
        assert second.feed(tokens[length:]).pieces == whole.pieces


@pytest.mark.parametrize("speaker", SPEAKERS)
def test_a_long_argument_streams_and_nothing_piles_up(speakers, speaker):
    before, after = own_call(speaker).split("é", 1)
    listener = Listener(speakers.get(speaker), TOOLS).feed(before)
    for _ in range(300):
        listener.feed("a <")
        assert len(listener.parser._scanner.rest) < 2
    assert listener.parser.place == "call" and "".join(piece.arguments for piece in listener.pieces).count("a") >= 300
    assert ("weather", {"zip": "a <" * 300}) in listener.feed(after).finish()[2]


def test_a_call_that_is_cut_short_is_content(speakers):
    listener = Listener(speakers.get("qwen-json"), TOOLS).feed(TAGGED[:-16])
    assert listener.parser.reply().content == ""
    assert listener.finish() == (TAGGED[:-16], None, []) and listener.num_void == 1


@pytest.mark.parametrize(
    ("speaker", "prompt", "text", "expected"),
    [
        ("qwen-json", PROMPT + "<think>\n", "hm\n</think>\n\nHi", ("Hi", "hm")),
        ("qwen-json", PROMPT + "<think>\n\n</think>\n\n", "Hi", ("Hi", None)),
        ("qwen-json", PROMPT + "<think>\nI", " muse</think>Hi", ("Hi", " muse")),
        ("qwen-json", "<think> what?" + PROMPT, "Hi", ("Hi", None)),
        ("gemma4", PROMPT + "<|channel>thought\n<channel|>", "Hi", ("Hi", None)),
        ("gpt-oss", "<|start|>assistant", "Hi", ("Hi", None)),
        ("gpt-oss", "<|start|>assistant<|channel|>final<|message|>", " to=x", (" to=x", None)),
        ("gpt-oss", "<|start|>assistant<|channel|>final<|message|>It", " is", (" is", None)),
        ("gpt-oss", "<|start|>assistant<|channel|>analysis<|message|>I", " muse", ("", " muse")),
    ],
)
def test_the_prompt_may_begin_the_reply(speakers, speaker, prompt, text, expected):
    assert Listener(speakers.get(speaker), None, prompt).feed(text).finish()[:2] == expected


@pytest.mark.parametrize(
    ("speaker", "opening"),
    [("qwen-json", PROMPT + "<think>"), ("gpt-oss", "<|start|>assistant<|channel|>analysis<|message|>")],
)
def test_a_long_thought_can_be_continued(speakers, speaker, opening):
    listener = Listener(speakers.get(speaker), None, opening + " hm" * 5000)
    assert listener.feed(" so").finish() == ("", " so", [])


@pytest.mark.parametrize(
    ("speaker", "text", "place", "to_answer"),
    [
        ("qwen-json", "", "start", ""),
        ("qwen-json", "<think>hm", "thought", "\n</think>\n\n"),
        ("qwen-json", "<think>hm</think>\n", "start", "\n"),
        ("qwen-json", "<think>hm</think>Hi", "answer", ""),
        ("glm", "<think>hm", "thought", "</think>"),
        ("mistral", "[THINK]hm", "thought", "[/THINK]"),
        ("gemma4", "<|channel>thought\nhm", "thought", "\n<channel|>"),
        ("gpt-oss", "", "start", "<|channel|>final<|message|>"),
        ("gpt-oss", ANALYSIS[:32], "thought", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("gpt-oss", ANALYSIS[:39], "start", "<|start|>assistant<|channel|>final<|message|>"),
        ("gpt-oss", ANALYSIS, "start", "<|channel|>final<|message|>"),
        ("gpt-oss", "<|channel|>final<|message|>", "answer", ""),
    ],
)
def test_the_answer_or_a_call_can_be_reached_from_anywhere(speakers, speaker, text, place, to_answer):
    listener = Listener(speakers.get(speaker), TOOLS).feed(text)
    assert (listener.parser.place, listener.parser.to_answer()) == (place, listener.tokenizer.encode(to_answer, True))
    assert listener.feed(listener.parser.to_answer()).feed("Yes").finish()[0].endswith("Yes")

    listener = Listener(speakers.get(speaker), TOOLS, tool_choice="required").feed(text)
    assert listener.feed(listener.parser.to_close()).parser.place != "thought"
    assert listener.feed(listener.parser.to_call()).parser.place == "call"


@pytest.mark.parametrize("speaker", ["qwen-json", "glm", "gemma4", "mistral", "gpt-oss"])
def test_a_thought_can_be_opened(speakers, speaker):
    listener = Listener(speakers.get(speaker), None)
    assert listener.feed(listener.parser.to_thought()).feed("hm").finish() == ("", "hm", [])


def test_no_thought_is_opened_where_the_model_should_have_none(speakers):
    assert not Listener(speakers.get("llama3"), None).parser.to_thought()
    assert not Listener(speakers.get("qwen-json"), None, PROMPT + "<think>\n\n</think>\n\n").parser.to_thought()


def test_text_that_spells_a_control_token_is_text(speakers):
    listener = Listener(speakers.get("gpt-oss"), TOOLS).feed("<|channel|>final<|message|>")
    assert listener.feed(listener.tokenizer.encode("a<|end|>b")).finish()[0] == "a<|end|>b"


def test_calls_can_be_turned_off_and_an_answer_taken_as_it_is(speakers):
    convention = speakers.get("qwen-json")
    assert Listener(convention, TOOLS, tool_choice="none").feed(TAGGED).finish() == (TAGGED, None, [])
    listener = Listener(convention, TOOLS).feed("<think>hm</think>")
    listener.finish()
    assert listener.feed(f"\n{CALL} ").finish() == (f"\n{CALL} ", "hm", [])


def test_a_reply_can_join_its_conversation(speakers):
    listener = Listener(speakers.get("qwen-json"), None).feed(f"<think>hm</think>So:{TAGGED}{TAGGED}")
    assert listener.finish()[2] == [WEATHER] * 2 and listener.parser.num_calls == 2
    [message] = prepare_messages([listener.parser.reply().message()])
    assert (message["role"], message["content"], message["reasoning_content"]) == ("assistant", "So:", "hm")
    first, second = (call["id"] for call in message["tool_calls"])
    assert first != second and re.fullmatch("[a-z0-9]{9}", first)
