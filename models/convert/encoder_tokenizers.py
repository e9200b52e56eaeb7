"""An encoder's tokenizer as GGUF metadata: WordPiece, unigram or BPE, and the tokens that it puts around a text."""

from pathlib import Path

from tokend.kernels.errors import BadModel
from tokend.models.convert.checkpoint import read_json
from tokend.models.convert.tokenizer_files import list_tokens, tokenizer_metadata
from tokend.models.convert.tokenizer_json import (
    Piece,
    Step,
    TokenizerConfig,
    TokenizerFile,
    steps_of,
    unsupported_tokenizer,
)
from tokend.models.text.schemes import SPACE
from tokend.models.text.vocabulary import TokenKind
from tokend.models.text.wordpiece import LONGEST_WORD

_Entries = dict[str, object]  # under tokenizer.ggml
_SPACE_RUNS = {"Regex": " {2,}"}


def encoder_tokenizer_metadata(folder: Path, vocab_size: int, lowercases: bool) -> dict[str, object]:
    """`lowercases` is sentence-transformers' own setting, which comes before the tokenizer's."""
    path = folder / "tokenizer.json"
    file = read_json(path, TokenizerFile)
    config = read_json(folder / "tokenizer_config.json", TokenizerConfig, optional=True)
    if lowercases and file.model.kind != "WordPiece":
        raise unsupported_tokenizer(folder / "sentence_bert_config.json", f"do_lower_case with {file.model.kind}")
    entries, metadata = _frame(path, file), {}
    if file.model.kind == "WordPiece":
        entries |= _wordpiece(path, file, config, *list_tokens(path, file, config, vocab_size), lowercases)
    elif file.model.kind == "Unigram":
        entries |= _unigram(path, file, *list_tokens(path, file, config, vocab_size))
    else:
        metadata = tokenizer_metadata(folder, vocab_size)
    return metadata | {f"tokenizer.ggml.{key}": value for key, value in entries.items()}


def _wordpiece(
    path: Path, file: TokenizerFile, config: TokenizerConfig, spellings: list[str], kinds: list[int], lowercases: bool
) -> _Entries:
    model, steps = file.model, [*steps_of(file.normalizer), *steps_of(file.pre_tokenizer)]
    if (names := [step.type for step in steps]) != ["BertNormalizer", "BertPreTokenizer"]:
        raise unsupported_tokenizer(path, f"WordPiece after {' and '.join(names) or 'nothing'}")
    own = steps[0]
    settings = own.clean_text, own.handle_chinese_chars, model.continuing_subword_prefix, model.max_input_chars_per_word
    if settings != (True, True, "##", LONGEST_WORD):
        raise unsupported_tokenizer(path, "other settings of WordPiece than BERT's")
    if model.unk_token not in spellings:
        raise BadModel(f"{path} lacks its unk_token. Download it again.")
    # Where the two files disagree, transformers goes by tokenizer_config.json.
    lowercase = own.lowercase if config.do_lower_case is None else config.do_lower_case
    strips = next(choice for choice in (config.strip_accents, own.strip_accents, lowercase) if choice is not None)

    def marked(spelling: str, kind: int) -> str:
        """GGUF marks the pieces that start a word, where WordPiece marks the others."""
        if kind == TokenKind.CONTROL:
            return spelling
        return spelling[2:] if spelling.startswith("##") else SPACE + spelling

    return {
        "model": "bert",
        "tokens": list(map(marked, spellings, kinds)),
        "token_type": kinds,
        "unknown_token_id": spellings.index(model.unk_token),
        "normalizer.lowercase": lowercase or lowercases,
        "normalizer.strip_accents": strips,
    }


def _unigram(path: Path, file: TokenizerFile, spellings: list[str], kinds: list[int]) -> _Entries:
    model, steps = file.model, [*steps_of(file.normalizer), *steps_of(file.pre_tokenizer)]
    for step in steps:
        only_joins_spaces = step.type in ("Strip", "WhitespaceSplit") or step.pattern == _SPACE_RUNS
        marks_words = step.type == "Metaspace" and step.prepend_scheme != "never" and step.add_prefix_space is not False
        if not (only_joins_spaces or marks_words or step.type == "Precompiled"):
            raise unsupported_tokenizer(path, f"a Unigram model after {step.type}, or a setting of that")
    if model.byte_fallback or not isinstance(model.vocab, list) or all(step.type != "Metaspace" for step in steps):
        raise unsupported_tokenizer(path, "another Unigram model than XLM-RoBERTa's")
    if model.unk_id is None or not 0 <= model.unk_id < len(kinds):
        raise BadModel(f"{path} lacks its unk_id. Download it again.")
    kinds[model.unk_id] = TokenKind.UNKNOWN.value
    return {
        "model": "t5",
        "tokens": spellings,
        "token_type": kinds,
        "scores": [score for _, score in model.vocab] + [0.0] * (len(spellings) - len(model.vocab)),
        "unknown_token_id": model.unk_id,
        "precompiled_charsmap": next(filter(None, (step.precompiled_charsmap for step in steps)), None),
        "add_space_prefix": True,
        "remove_extra_whitespaces": True,
    }


def _frame(path: Path, file: TokenizerFile) -> _Entries:
    """The post-processor decides, since `eos_token` may be another: Qwen3-Embedding's is that of a chat."""
    before: list[int] = []
    after: list[int] = []
    between: list[int] = []  # a query and a document
    for step in steps_of(file.post_processor):
        if step.cls and step.sep:
            before, after = [step.cls[1]], [step.sep[1]]
            between = after * (2 if step.type == "RobertaProcessing" else 1)
        elif step.single:
            before, *_, after = _around_texts(path, step, step.single)
            between = [token for run in _around_texts(path, step, step.pair)[1:-1] for token in run]
    if len(before) > 1 or len(after) > 1 or min(before + after, default=0) < 0:
        raise unsupported_tokenizer(path, "more than one special token at an end of a text")
    if file.model.kind == "WordPiece" and not (before and after):
        raise unsupported_tokenizer(path, "WordPiece without a special token at each end of a text")
    entries: _Entries = {"add_bos_token": bool(before), "add_eos_token": bool(after), "add_sep_token": len(between) > 1}
    jobs = {"bos": before, "eos": after, "seperator": after}
    return entries | {f"{job}_token_id": tokens[0] for job, tokens in jobs.items() if tokens}


def _around_texts(path: Path, step: Step, template: list[Piece]) -> list[list[int]]:
    """The runs of special tokens that the template's texts divide: two at least."""
    runs: list[list[int]] = [[]]
    for piece in template:
        if "SpecialToken" not in piece:
            runs.append([])
        elif special := step.special_tokens.get(str(piece["SpecialToken"].get("id"))):
            runs[-1] += special.ids
        else:
            raise BadModel(f"{path} has a post-processor that names an unknown token. Download it again.")
    return runs + [[]] * (2 - len(runs))
