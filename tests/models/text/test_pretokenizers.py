"""The pre-tokenizers beyond those of test_tokenizer.py, and what all of them must do on long runs."""

import itertools
import random

import pytest
import regex
from tokenizers import Regex, pre_tokenizers
from vocabularies import byte_level, hard_texts, vocabulary_file

from tokend.kernels.errors import BadModel
from tokend.models.text.pretokenizers import PRE_TOKENIZERS, patterns_for, split_words
from tokend.models.text.tokenizer import Tokenizer
from tokend.models.text.vocabulary import TokenKind, Vocabulary

# The patterns as each model's tokenizer gives them.
ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
AFTER_WORDS = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
GPT4 = [ENDINGS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|" + AFTER_WORDS]
UPPER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
CJK = "[一-龥ࠀ-一가-퟿]+"
CASED = r"[\p{Lu}\p{Ll}\p{Lt}]"  # stands in for DeepSeek's long list, which agrees with it on these texts
STEPS = {
    "dbrx": GPT4,
    "glm4": GPT4,
    "kimi-k2": [rf"[\p{{Han}}]+|{UPPER}*{LOWER}+{ENDINGS}?|{UPPER}+{LOWER}*{ENDINGS}?|{AFTER_WORDS}"],
    "deepseek-coder": ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", CJK, r"\p{N}"],
    "deepseek-llm": ["[\r\n]", rf"\s?{CASED}+", r"\s?[!-/:-~！-／：-～‘-‟　-。]+", r"\s+$", CJK, r"\p{N}"],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[一-龥぀-ゟ゠-ヿ]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
        r"| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES,
    ],
}
CHARACTERS = "   \t\n\r\u3000\0\0\u200baAéЯǅ1٣中あカ한ก\u0301'!_`，。“+$🦉"


@pytest.mark.parametrize("name", STEPS)
def test_words_are_those_of_the_tokenizers_library(name):
    oracle = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(step), "isolated") for step in STEPS[name]])
    patterns = [regex.compile(pattern) for pattern in PRE_TOKENIZERS[name].splits]
    rng = random.Random(0)
    for text in [*hard_texts(500), *("".join(rng.choices(CHARACTERS, k=12)) for _ in range(3000))]:
        assert list(split_words(patterns, text)) == [word for word, _ in oracle.pre_tokenize_str(text)], repr(text)


@pytest.mark.parametrize("name", STEPS)
def test_the_converter_recognizes_each_and_the_tokens_agree(tmp_path, name):
    oracle = byte_level(*STEPS[name], whole_words=name in ("glm4", "kimi-k2"))
    file = vocabulary_file(tmp_path, oracle)
    assert PRE_TOKENIZERS[file.metadata["tokenizer.ggml.pre"]].splits == PRE_TOKENIZERS[name].splits
    ours = Tokenizer(vocabulary_file(tmp_path, oracle, pre=name))
    assert [ours.encode(text) for text in hard_texts(200)] == [oracle.encode(text).ids for text in hard_texts(200)]


@pytest.mark.parametrize("rules", {rules.splits: name for name, rules in PRE_TOKENIZERS.items()}.values())
def test_no_pattern_is_quadratic_on_a_long_run(rules):
    """A quadratic one would take minutes on each of these, and a linear one takes milliseconds."""
    patterns = [regex.compile(pattern) for pattern in PRE_TOKENIZERS[rules].splits]
    for character, end in itertools.product(" \n\0aA1!中\u0301", "1x"):
        text = character * 200_000 + end
        assert text.startswith("".join(itertools.islice(split_words(patterns, text, timeout=10), 100)))


@pytest.mark.parametrize("rules", {rules.splits: name for name, rules in PRE_TOKENIZERS.items()}.values())
def test_ascii_is_cut_the_same_without_the_regex_package(rules):
    splits, rng = PRE_TOKENIZERS[rules].splits, random.Random(0)
    general, characters = patterns_for(splits, "é"), [*map(chr, range(128)), *"   \n\r'sTll12aA/" * 8]
    assert (patterns_for(splits, "a") is general) == rules.startswith(("kimi", "deepseek-c", "deepseek-l", "joyai"))
    for text in ("".join(rng.choices(characters, k=16)) for _ in range(1500)):
        assert list(split_words(patterns_for(splits, text), text)) == list(split_words(general, text)), repr(text)


def vocabulary(folder, spellings, kind=TokenKind.CONTROL, **keys):
    return Vocabulary(
        vocabulary_file(folder, byte_level(), tokens=spellings, token_type=[int(kind)] * len(spellings), **keys)
    )


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|endoftext|>", "<|user|>", "<|observation|>"], ["[gMASK]", "<|assistant|>"]),
        (["[EOS]", "[EOT]", "<|im_end|>"], ["[BOS]", "<|im_middle|>"]),
        (["<|end_of_text|>", "<|eot|>"], ["<|eom|>"]),
        (["<｜end▁of▁sentence｜>", "<|EOT|>"], ["<｜fim▁end｜>"]),
        (["<|end_of_text|>", "<|fim_pad|>", "<|filename|>", "<|reponame|>"], ["<|end_of_role|>"]),
    ],
    ids=["glm", "kimi", "muse", "deepseek", "granite"],
)
def test_end_tokens_are_known_by_their_spellings(tmp_path, ends, others):
    assert vocabulary(tmp_path, [*ends, *others]).end_tokens == set(range(len(ends)))


@pytest.mark.parametrize(
    "markers",
    [["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"], ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"]],
    ids=["deepseek", "glm"],
)
def test_infill_markers_are_known_even_if_mislabelled(tmp_path, markers):
    found = vocabulary(tmp_path, markers, TokenKind.USER_DEFINED)
    assert (found.infill.prefix, found.infill.suffix, found.infill.middle) == (0, 1, 2)
    assert list(found.of_kind(TokenKind.CONTROL)) == markers


def test_only_phi_3s_turn_markers_swallow_the_space_after_them(tmp_path):
    spellings = ["<s>", "<|endoftext|>", "<|user|>", "<|end|>"]
    file = vocabulary_file(tmp_path, byte_level(), tokens=spellings, token_type=[3] * 4, model="llama")
    assert not Vocabulary(file).space_stripping
    file.metadata["general.architecture"] = "phi3"
    assert Vocabulary(file).space_stripping == {2, 3}


def test_suppressed_tokens_are_checked(tmp_path):
    assert vocabulary(tmp_path, ["a", "b", "c"]).suppressed == set()
    assert vocabulary(tmp_path, ["a", "b", "c"], suppress_tokens=[2, 0, 2, 3, -1]).suppressed == {0, 2}
    for wrong in ([0, 1, 2], ["a"], [0.5], 1):
        with pytest.raises(BadModel, match="suppress_tokens"):
            vocabulary(tmp_path, ["a", "b", "c"], suppress_tokens=wrong)
