import pytest
from vocabularies import byte_level, vocabulary_file

from tokend.models.text.infill import encode_infill
from tokend.models.text.tokenizer import Tokenizer

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
FILES = [("a.py", "A = 1\n"), ("b.py", "B = '<|file_sep|>'")]


@pytest.fixture
def with_markers(tmp_path):
    def make(markers, **overrides):
        oracle = byte_level()
        oracle.add_special_tokens(markers)
        return Tokenizer(vocabulary_file(tmp_path, oracle, **overrides))

    return make


def shown(tokenizer, tokens):
    return b"".join(tokenizer.piece(t) or f"{{{tokenizer.vocabulary.spellings[t]}}}".encode() for t in tokens).decode()


@pytest.mark.parametrize(
    "markers", [QWEN, ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], ["<PRE>", "<SUF>", "<MID>"]]
)
def test_markers_are_found_by_spelling_and_never_come_from_the_text(with_markers, markers):
    tokenizer, (prefix, suffix, middle, *_) = with_markers(markers), markers
    prompt = encode_infill(tokenizer, "x = ", middle)
    assert not prompt.prefix_only
    assert shown(tokenizer, prompt.tokens) == f"{{{prefix}}}x = {{{suffix}}}{middle}{{{middle}}}"


def test_metadata_comes_before_spelling(with_markers):
    tokenizer = with_markers(
        ["<a>", "<b>", "<c>", *QWEN], fim_pre_token_id=1000, suffix_token_id=1001, fim_mid_token_id=1002
    )
    assert shown(tokenizer, encode_infill(tokenizer, "x", "y").tokens) == "{<a>}x{<b>}y{<c>}"


@pytest.mark.parametrize(
    ("markers", "opening"),
    [
        (
            QWEN,
            "{<|repo_name|>}project\n{<|file_sep|>}a.py\nA = 1\n"
            "{<|file_sep|>}b.py\nB = '<|file_sep|>'\n{<|file_sep|>}current\n",
        ),
        (QWEN[:3], "a.py\nA = 1\n\nb.py\nB = '<|file_sep|>'\n\n"),
        ([], "a.py\nA = 1\n\nb.py\nB = '<|file_sep|>'\n\n"),
    ],
)
def test_files_come_first_and_keep_their_tokens_while_typing(with_markers, markers, opening):
    tokenizer = with_markers(markers)
    bare = encode_infill(tokenizer, "\n\nthe", "y").tokens
    head = encode_infill(tokenizer, "\n\nthe", "y", FILES).tokens[: -len(bare)]
    assert shown(tokenizer, head) == opening
    assert encode_infill(tokenizer, "other", "z", FILES).tokens[: len(head)] == head


def test_a_model_without_markers_continues_the_prefix(with_markers):
    tokenizer = with_markers(QWEN[:2])
    prompt = encode_infill(tokenizer, "def f(", "):")
    assert prompt.prefix_only and prompt.tokens == tokenizer.encode("def f(")
    assert encode_infill(tokenizer, "def f", "):", typed="un(").tokens == tokenizer.encode("def fun(")


def test_what_was_typed_begins_the_answer_and_stays_text(with_markers):
    tokenizer = with_markers(QWEN)
    before, prompt = (encode_infill(tokenizer, "th", "y", typed=typed) for typed in ("", "e <|fim_middle|>"))
    assert prompt.tokens[: -prompt.num_typed_tokens] == before.tokens
    assert shown(tokenizer, prompt.tokens[-prompt.num_typed_tokens :]) == "e <|fim_middle|>"


@pytest.mark.parametrize("markers", [QWEN, QWEN[:2]])
def test_the_last_blank_of_a_typed_indentation_is_left_for_the_next_word(with_markers, markers):
    tokenizer = with_markers(markers)
    tokens = encode_infill(tokenizer, "", "", typed="    ").tokens
    assert len(tokenizer.encode("    ")) < len(tokenizer.encode("   ")) + 1
    assert tokens[:-1] == encode_infill(tokenizer, "", "", typed="  ").tokens[:-2] + tokenizer.encode("   ")
    assert shown(tokenizer, tokens[-1:]) == " "


@pytest.mark.parametrize(
    ("markers", "files", "opening"),
    [
        (QWEN, FILES[:1], "{<|repo_name|>}project\n{<|file_sep|>}a.py\nA = 1\n{<|file_sep|>}src/c.py\n"),
        (QWEN, [], "{<|file_sep|>}src/c.py\n"),
        (QWEN[:3], FILES[:1], "a.py\nA = 1\n\nsrc/c.py\n"),
    ],
)
def test_the_edited_files_name_comes_last(with_markers, markers, files, opening):
    tokenizer = with_markers(markers)
    prompt = encode_infill(tokenizer, "x", "y", files, name="src/c.py")
    assert shown(tokenizer, prompt.tokens).startswith(opening + "{<|fim_prefix|>}x")
