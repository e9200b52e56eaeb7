"""Small tokenizers made with the `tokenizers` library, the oracle for tokend's own, and text to try them on."""

import json
import random

import gguf
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from tokend.models.convert.tokenizer_files import tokenizer_metadata
from tokend.models.gguf_file import open_gguf

_FRAGMENTS = [
    *(" ", "  ", " " * 9, "\n", "\n\n", "\r\n", "\t", "\xa0", "\u2028", "\u3000", "\x85", "\x1c", "\0", "\u200b"),
    *("a", "the", " the", "Hello", "WORLD", "camelCase", "don't", "I'LL", "'s", "'Re", "ǅ", "Привет", "ÀÉ", "e\u0301"),
    *("1", "12345", "½", "٣", "नमस्ते", "สวัสดี", "中文", "🦉", "👨\u200d👩\u200d👧", "\ufeff"),
    *("!", "...", "/", "</", ">", "_", "-" * 12, "$", "<0x41>"),
]


def hard_texts(count, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(_FRAGMENTS, k=rng.randint(1, 12))) for _ in range(count)]


def byte_level(*steps, whole_words=False):
    """Trained with no cutting at all, so that a word cut in the wrong place gives other tokens."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=whole_words))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(hard_texts(400, seed=1), trainer)
    cuts = [pre_tokenizers.Split(Regex(step), "isolated") if isinstance(step, str) else step for step in steps]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not any(isinstance(s, str) for s in steps))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, last])
    return tokenizer


def character_level(space_prefix):
    """As transformers holds a SentencePiece model: merges across the whole text, and bytes for rare characters."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>"))
    spaces = normalizers.Replace(" ", "▁")
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces]) if space_prefix else spaces
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=reserved, show_progress=False)
    corpus = [text.replace("🦉", "").replace("<0x41>", "") for text in hard_texts(400, seed=1)]
    tokenizer.train_from_iterator([line for text in corpus for line in text.split("\n")], trainer)
    saved = json.loads(tokenizer.to_str())
    saved["added_tokens"] = saved["added_tokens"][:3]
    return Tokenizer.from_str(json.dumps(saved))


def vocabulary_file(folder, tokenizer, chat_template=None, **overrides):
    """A GGUF file that holds only this tokenizer. `overrides` are keys under tokenizer.ggml; None removes one."""
    tokenizer.save(str(folder / "tokenizer.json"))
    metadata = tokenizer_metadata(folder, tokenizer.get_vocab_size())
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in overrides.items()}
    path = folder / f"vocabulary{len(list(folder.iterdir()))}.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in (metadata | {"tokenizer.chat_template": chat_template}).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    finish(writer)
    return open_gguf(path)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
