import json

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer as Oracle
from tokenizers import pre_tokenizers
from vocabularies import byte_level, character_level, hard_texts, vocabulary_file

from tokend.kernels.errors import BadModel, BadRequest, ContextOverflow, TooLarge, Unsupported
from tokend.models.gguf_file import open_gguf
from tokend.models.text.tokenizer import MAX_WORD_CHARS, Tokenizer
from tokend.models.text.vocabulary import TokenKind

# The patterns as each model's tokenizer.json gives them.
ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
DIGITS = [pre_tokenizers.Digits(individual_digits=True)]
STEPS = {
    "gpt-2": [],
    "smollm": DIGITS,
    "starcoder": DIGITS,
    "refact": DIGITS,
    "llama-bpe": [ENDINGS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES],
    "qwen2": [ENDINGS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES],
    "qwen35": [ENDINGS + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + SPACES],
    "gpt-4o": [
        f"{UPPER}*{LOWER}+{ENDINGS}?|{UPPER}+{LOWER}*{ENDINGS}?" + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
    ],
    "tekken": [f"{UPPER}*{LOWER}+|{UPPER}+{LOWER}*" + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES],
}
TEXTS = hard_texts(500)


@pytest.fixture
def tiny(tiny_model):
    return Tokenizer(open_gguf(tiny_model("llama")))


def assert_equal_on_hard_text(ours, oracle):
    for text in TEXTS:
        tokens = ours.encode(text)
        assert tokens == oracle.encode(text).ids, repr(text)
        assert ours.decode(ours.with_bos(tokens)) == text


@pytest.mark.parametrize("name", STEPS)
def test_byte_level_tokens_are_those_of_the_tokenizers_library(tmp_path, name):
    oracle = byte_level(*STEPS[name], whole_words=name in ("llama-bpe", "tekken"))
    recognized = vocabulary_file(tmp_path, oracle).metadata["tokenizer.ggml.pre"]
    assert STEPS[recognized] is STEPS[name]
    assert_equal_on_hard_text(Tokenizer(vocabulary_file(tmp_path, oracle, pre=name)), oracle)


@pytest.mark.parametrize("space_prefix", [True, False])
def test_sentencepiece_tokens_are_those_of_the_tokenizers_library(tmp_path, space_prefix):
    oracle = character_level(space_prefix)
    ours = Tokenizer(vocabulary_file(tmp_path, oracle, add_bos_token=None))
    assert ours.bos == 1
    assert_equal_on_hard_text(ours, oracle)
    for text in TEXTS[:50]:
        tokens = ours.with_bos(ours.encode("start")) + ours.encode(text, continuation=True)
        assert ours.decode(tokens) == "start" + text and ours.decode(ours.encode(text, continuation=True)) == text


def test_sentencepiece_breaks_a_tie_leftwards(tmp_path):
    tokens = {"tokens": ["a", "b", "c", "bc", "ab"], "scores": [0.0] * 5, "token_type": None}
    assert Tokenizer(vocabulary_file(tmp_path, character_level(False), **tokens)).encode("abc") == [4, 2]


def test_gemma_4_follows_its_merges_and_takes_runs_of_newlines_whole(tmp_path):
    oracle = character_level(space_prefix=False)
    merges = [" ".join(pair) for pair in json.loads(oracle.to_str())["model"]["merges"]]
    ours = Tokenizer(vocabulary_file(tmp_path, oracle, model="gemma4", merges=merges, bos_token_id=1))
    assert ours.bos == 1
    assert_equal_on_hard_text(ours, oracle)
    tokens = {"tokens": ["a", "\n", "\n\n\n"], "token_type": None, "model": "gemma4", "merges": ["a a"]}
    assert Tokenizer(vocabulary_file(tmp_path, oracle, **tokens)).encode("a\n\n\na\n\n") == [0, 2, 0, 1, 1]


def test_a_real_vocabulary_gives_the_tokens_of_transformers(smol):
    oracle = Oracle.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    ours = Tokenizer(open_gguf(smol))
    assert [ours.encode(text) for text in TEXTS] == [oracle.encode(text).ids for text in TEXTS]
    assert ours.bos is None and 2 in ours.end_tokens


def test_a_byte_with_no_token_is_reported(smol, caplog):
    tokenizer = Tokenizer(open_gguf(smol))
    assert tokenizer.decode(tokenizer.encode("a\x13b")) == "ab" and "0x13" in caplog.text


def test_control_tokens_stay_text_and_user_defined_ones_do_not(tmp_path):
    oracle = byte_level()
    oracle.add_special_tokens(["<|turn|>", "<|turn|>x"])
    oracle.add_tokens(["<think>", "é Ġ"])
    ours, text = Tokenizer(vocabulary_file(tmp_path, oracle)), "a<|turn|> <<think>é Ġ<|turn|>x<|turn"
    assert ours.encode(text, special=True) == oracle.encode(text).ids
    oracle.encode_special_tokens = True
    assert ours.encode(text) == oracle.encode(text).ids and ours.decode(ours.encode(text)) == text
    assert [ours.pieces[oracle.token_to_id(token)] for token in ("<|turn|>", "é Ġ")] == [b"", "é Ġ".encode()]


def test_merges_never_make_a_control_token(tmp_path):
    tokens = {"tokens": ["<", "s", ">", "<s", "<s>"], "token_type": [1, 1, 1, 1, 3], "merges": ["< s", "<s >"]}
    file = vocabulary_file(tmp_path, character_level(False), model="gemma4", **tokens)
    assert Tokenizer(file).encode("<s>") == [0, 1, 2]


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|im_end|>", "<|endoftext|>", "<|fim_pad|>", "<|file_sep|>"], ["<|im_start|>", "</s>"]),
        (["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"], ["<|python_tag|>"]),
        (["<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"], ["<start_of_turn>", "</s>"]),
        (["<|return|>", "<|call|>", "<|endoftext|>"], ["<|end|>"]),
        (["<|end|>"], ["<|user|>"]),
    ],
    ids=["qwen", "llama3", "gemma", "gpt-oss", "phi"],
)
def test_each_familys_end_tokens_are_known_even_if_mislabelled(tmp_path, ends, others):
    spellings = [*ends, *others]
    file = vocabulary_file(
        tmp_path, byte_level(), tokens=spellings, token_type=[int(TokenKind.USER_DEFINED)] * len(spellings)
    )
    tokenizer = Tokenizer(file)
    assert tokenizer.end_tokens == set(range(len(ends))) and not any(tokenizer.pieces[: len(ends)])


@pytest.mark.parametrize(
    ("overrides", "error", "named"),
    [
        ({"pre": "chatglm-bpe"}, Unsupported, "chatglm-bpe"),
        ({"pre": None}, Unsupported, "no pre-tokenizer"),
        ({"model": "rwkv"}, Unsupported, "rwkv"),
        ({"model": "llama"}, BadModel, "scores"),
        ({"tokens": None}, BadModel, "tokens"),
        ({"tokens": [1, 2]}, BadModel, "tokens"),
        ({"merges": None}, BadModel, "merges"),
        ({"token_type": [1]}, BadModel, "token_type"),
        ({"eos_token_id": 5000}, BadModel, "eos_token_id"),
    ],
)
def test_an_unknown_or_damaged_tokenizer_is_refused_by_name(tmp_path, overrides, error, named):
    with pytest.raises(error, match=named):
        Tokenizer(vocabulary_file(tmp_path, byte_level(), **overrides))


@pytest.mark.parametrize(
    ("unit", "count"),
    [
        ("1 ", 5_000_000),
        ("1 ", 100_000),
        ("the", 5_000_000),
        ("the", 50_000),
        (" " * 30_000 + "x", 10),
        ("x" * 99 + " ", 900),
    ],
    ids=lambda value: str(value)[:8],
)
def test_a_text_far_past_the_limit_is_refused_early_with_a_lower_bound(tiny, unit, count, monkeypatch):
    most, read, words = count * len(tiny.encode(unit)), [0], tiny._scheme.words
    encode_word, merged = tiny._scheme.encode_word, []

    def counted(text):
        for word in words(text):
            read[0] += 1
            yield word

    monkeypatch.setattr(tiny._scheme, "words", counted)
    monkeypatch.setattr(tiny._scheme, "encode_word", lambda word: merged.append(word) or encode_word(word))
    with pytest.raises(ContextOverflow) as caught:
        tiny.encode(unit * count, limit=100)
    assert 100 < caught.value.details["needed"] <= most and caught.value.details["available"] == 100
    assert read[0] < 40_000 and sum(map(len, merged)) < 40_000


@pytest.mark.parametrize("text", ["1 " * 2000, "x" * 4000], ids=["words", "one-word"])
def test_a_text_a_little_past_the_limit_is_counted_exactly(tiny, text):
    assert len(tiny.encode(text, limit=32)) == 4000


def test_what_cannot_be_tokenized_is_refused(tiny):
    with pytest.raises(TooLarge, match="no break"):
        tiny.encode("x" * (MAX_WORD_CHARS + 1))
    with pytest.raises(BadRequest, match="surrogate"):
        tiny.encode("\ud83d")


def test_bytes_that_are_no_character_decode_as_replacements(tiny):
    assert tiny.decode([ord("a"), 0xF0, 0x9F, ord("b")]) == "a\ufffdb"
