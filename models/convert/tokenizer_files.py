"""A folder's tokenizer.json and its companions, as GGUF metadata."""

from collections.abc import Iterable
from pathlib import Path

import regex  # type: ignore[import-untyped]
from msgspec import Struct

from tokend.kernels.errors import BadModel
from tokend.models.convert.checkpoint import read_config, read_json
from tokend.models.convert.tokenizer_json import (
    AddedToken,
    Step,
    TokenizerConfig,
    TokenizerFile,
    steps_of,
    unsupported_tokenizer,
)
from tokend.models.text.pretokenizers import GPT2_PATTERN, PRE_TOKENIZERS, split_words
from tokend.models.text.schemes import BYTE_SPELLING, SPACE
from tokend.models.text.vocabulary import TokenKind

# Every known pre-tokenizer cuts this in its own way, so it tells them apart however their patterns are written.
_PROBE = (
    "It's WE'LL they'Re camelCase HTMLParser 1234567 x2  42 ½ 3.14\r\n\r\n\tcafe\u0301 नमस्ते 中文，日本語 (a) ->b\n"
    "end;\n/path //\n\n   indented  \n 🦉🦉 _under_score $5 ...  "
)
_PROBE_SECONDS = 1.0
_NEVER_MERGED = -1e9


class _TokenIds(Struct):
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None


def tokenizer_metadata(folder: Path, vocab_size: int) -> dict[str, object]:
    path = folder / "tokenizer.json"
    file = read_json(path, TokenizerFile)
    config = read_json(folder / "tokenizer_config.json", TokenizerConfig, optional=True)
    if file.model.kind != "BPE":
        raise unsupported_tokenizer(path, f"a {file.model.kind} model")
    spellings, kinds = list_tokens(path, file, config, vocab_size)
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in file.model.merges]
    if file.model.byte_fallback:
        scheme = _sentencepiece(path, file, spellings, merges)
    else:
        scheme = {"model": "gpt2", "pre": _name_pre_tokenizer(path, file), "merges": merges}
    starts = [step.single[0] for step in steps_of(file.post_processor) if step.single]
    entries = {
        **scheme,
        "tokens": spellings,
        "token_type": kinds,
        "add_bos_token": any("SpecialToken" in start for start in starts) or bool(config.add_bos_token),
        **_special_ids(folder, config, spellings),
    }
    return {f"tokenizer.ggml.{key}": value for key, value in entries.items()} | chat_templates(folder, config)


def list_tokens(path: Path, file: TokenizerFile, config: TokenizerConfig, size: int) -> tuple[list[str], list[int]]:
    """The spelling and the kind of each."""
    model, tokens = file.model, {}
    for token, spelling in model.spellings().items():
        is_byte = model.byte_fallback and BYTE_SPELLING.fullmatch(spelling)
        tokens[token] = spelling, TokenKind.BYTE if is_byte else TokenKind.NORMAL
    for token, added in (config.added_tokens_decoder | {added.id: added for added in file.added_tokens}).items():
        if added.special and token >= size:  # as is Gemma's marker of an image, in its models that see none
            continue
        if added.content == model.unk_token and model.byte_fallback:
            tokens[token] = added.content, TokenKind.UNKNOWN
        elif added.special or regex.fullmatch(r"<[|｜].+[|｜]>", added.content):  # some markers lack the flag
            tokens[token] = added.content, TokenKind.CONTROL
        else:
            tokens[token] = added.content.replace(SPACE, " "), TokenKind.USER_DEFINED
    if not tokens or min(tokens) < 0 or max(tokens) >= size:
        raise BadModel(f"{path} does not fit the model's {size} embeddings. Use the tokenizer it was trained with.")
    listed = [tokens.get(token, (f"[PAD{token}]", TokenKind.UNUSED)) for token in range(size)]
    return [spelling for spelling, _ in listed], [int(kind) for _, kind in listed]


def _sentencepiece(path: Path, file: TokenizerFile, spellings: list[str], merges: list[str]) -> dict[str, object]:
    """tokenizer.json has lost the scores, but lists the merges in their order."""
    space_prefix, spaces_remain = False, True
    for step in [*steps_of(file.normalizer), *steps_of(file.pre_tokenizer)]:
        if step.type == "Metaspace":
            space_prefix |= step.prepend_scheme != "never" and step.add_prefix_space is not False
        elif step.type == "Prepend":
            space_prefix = True
        elif (step.type, step.pattern) == ("Replace", {"String": " "}):
            spaces_remain = False
        elif (step.type, step.pattern) != ("Split", {"String": " "}) or spaces_remain:  # Gemma's finds none to cut at
            raise unsupported_tokenizer(path, f"the step {step.type}")
    scores = {merge.replace(" ", ""): -float(rank) for rank, merge in reversed(list(enumerate(merges)))}
    return {
        "model": "llama",
        "scores": [scores.get(spelling, _NEVER_MERGED) for spelling in spellings],
        "add_space_prefix": space_prefix,
    }


def _name_pre_tokenizer(path: Path, file: TokenizerFile) -> str:
    for step in steps_of(file.normalizer):
        if step.type != "NFC":  # GGUF tokenizers leave it out, and most text is in that form already
            raise unsupported_tokenizer(path, f"the normalizer {step.type}")
    steps = list(steps_of(file.pre_tokenizer))
    try:
        words = _cut_probe(pattern for step in steps if (pattern := _pattern(path, step)))
    except (regex.error, TimeoutError) as error:
        raise unsupported_tokenizer(path, f"a pre-tokenizer pattern that fails ({error})") from error
    alike = {name: known for name, known in PRE_TOKENIZERS.items() if _cut_probe(known.splits) == words}
    if alike and any(step.type == "ByteLevel" for step in steps):
        return min(alike, key=lambda name: alike[name].whole_words != file.model.ignore_merges)
    raise unsupported_tokenizer(path, f"an unknown pre-tokenizer ({', '.join(step.type for step in steps) or 'none'})")


def _pattern(path: Path, step: Step) -> str | None:
    if step.type == "ByteLevel" and not step.add_prefix_space:
        return GPT2_PATTERN if step.use_regex else None
    if step.type == "Digits":
        return r"\p{N}" if step.individual_digits else r"\p{N}+"
    if step.type == "Split" and "Regex" in step.pattern and (step.behavior == "Isolated" or step.invert):
        return step.pattern["Regex"]
    raise unsupported_tokenizer(path, f"the pre-tokenizer {step.type}, or a setting of it")


def _cut_probe(patterns: Iterable[str]) -> list[str]:
    compiled = [regex.compile(pattern, regex.V1) for pattern in patterns]  # V1 reads `&&` in a set as tokenizers does
    return list(split_words(compiled, _PROBE, _PROBE_SECONDS))


def _special_ids(folder: Path, config: TokenizerConfig, spellings: list[str]) -> dict[str, int]:
    """Three files may name them. The tokenizer's comes first, and GGUF has room for three end tokens."""

    def spelled(token: str | AddedToken | None) -> list[int | None]:
        spelling = token.content if isinstance(token, AddedToken) else token
        return [spellings.index(spelling)] if spelling is not None and spelling in spellings else []

    starts, ends = spelled(config.bos_token), spelled(config.eos_token)
    model = read_config(folder, _TokenIds) if (folder / "config.json").exists() else _TokenIds()
    for ids in (model, read_json(folder / "generation_config.json", _TokenIds, optional=True)):
        starts.append(ids.bos_token_id)
        ends += ids.eos_token_id if isinstance(ids.eos_token_id, list) else [ids.eos_token_id]
    found: dict[str, int] = {}
    for jobs, tokens in (("bos",), starts), (("eos", "eot", "eom"), ends):
        valid = [token for token in dict.fromkeys(tokens) if token is not None and 0 <= token < len(spellings)]
        found |= {f"{job}_token_id": token for job, token in zip(jobs, valid, strict=False)}
    return found


def chat_templates(folder: Path, config: TokenizerConfig) -> dict[str, object]:
    if isinstance(config.chat_template, list):
        templates = {entry.name: entry.template for entry in config.chat_template}
    else:
        templates = {"default": config.chat_template} if config.chat_template else {}
    # A model that sees images may keep the template that knows them in a file of its processor's.
    if isinstance(own := read_json(folder / "chat_template.json", TokenizerConfig, optional=True).chat_template, str):
        templates["default"] = own
    for name, file in ("default", "chat_template.jinja"), ("tool_use", "additional_chat_templates/tool_use.jinja"):
        if (folder / file).is_file():
            templates[name] = (folder / file).read_text(encoding="utf-8", errors="replace")
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    return {key: templates[name] for name, key in keys.items() if name in templates}
