"""Tiny sentence-transformers folders with seeded weights, and what transformers makes of texts with such a folder."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)
from vocabularies import byte_level, character_level, hard_texts

WIDTH, POSITIONS = 64, 128
_SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
_ROTARY = _SIZES | {"num_key_value_heads": 2, "head_dim": 32, "pad_token_id": None, "bos_token_id": None}
_CONFIGS = {
    "bert": _SIZES,
    "distilbert": {"dim": WIDTH, "n_layers": 2, "n_heads": 4, "hidden_dim": 96},
    "roberta": _SIZES | {"type_vocab_size": 1, "layer_norm_eps": 1e-5},
    "xlm-roberta": _SIZES | {"type_vocab_size": 1},
    "nomic_bert": _SIZES,
    "qwen3": _ROTARY,
    "gemma3_text": _ROTARY
    | {
        "use_bidirectional_attention": True,
        "query_pre_attn_scalar": 32,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}
_FLAGS = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "lasttoken": "lasttoken"}


def wordpiece(lowercase=True):
    """Its pieces are listed, because the trainer's differ from run to run."""
    normalizer, cutter = normalizers.BertNormalizer(lowercase=lowercase), pre_tokenizers.BertPreTokenizer()
    text = normalizer.normalize_str(" ".join(hard_texts(60, seed=1)).replace("🦉", ""))
    words = [word for word, _ in cutter.pre_tokenize_str(text)]
    pieces = sorted({word[start : start + size] for word in words for start in range(len(word)) for size in (1, 3)})
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    spellings = [*specials, *pieces, *(f"##{piece}" for piece in pieces)]
    tokenizer = Tokenizer(models.WordPiece({spelling: token for token, spelling in enumerate(spellings)}))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, cutter
    tokenizer.add_special_tokens(specials)
    return _framed(tokenizer, "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1")


def _unigram():
    tokenizer = Tokenizer(models.Unigram())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    trainer = trainers.UnigramTrainer(vocab_size=200, special_tokens=specials, unk_token="<unk>", show_progress=False)
    tokenizer.train_from_iterator(hard_texts(200, seed=1), trainer)
    return tokenizer


def _framed(tokenizer, single, pair=None):
    specials = [word for word in single.split() if not word.startswith("$")]
    tokenizer.add_special_tokens(specials)
    ids = [(special, tokenizer.token_to_id(special)) for special in specials]
    tokenizer.post_processor = processors.TemplateProcessing(single=single, pair=pair, special_tokens=ids)
    return tokenizer


def _tokenizer(model_type):
    if "roberta" in model_type:
        tokenizer = byte_level() if model_type == "roberta" else _unigram()
        return _framed(tokenizer, "<s> $A </s>", "<s> $A </s> </s> $B </s>")
    if model_type == "qwen3":
        return _framed(byte_level(), "$A <|endoftext|>")
    return _framed(character_level(False), "<s> $A </s>") if model_type == "gemma3_text" else wordpiece()


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def edit_json(path, **changes):
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)


def write_modules(folder, *kinds):
    paths = [f"{index}_{kind}" if index else "" for index, kind in enumerate(("Transformer", *kinds))]
    types = [f"sentence_transformers.models.{kind}" for kind in ("Transformer", *kinds)]
    write_json(folder / "modules.json", [{"path": path, "type": kind} for path, kind in zip(paths, types, strict=True)])


def write_transformer(folder, model_type="bert", kind=AutoModel, tokenizer=None, **settings):
    tokenizer = tokenizer or _tokenizer(model_type)
    positions = POSITIONS + 2 * ("roberta" in model_type)
    sizes = _CONFIGS[model_type] | {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": positions}
    torch.manual_seed(0)
    model = kind.from_config(AutoConfig.for_model(model_type, **sizes | settings)).eval()
    with torch.no_grad():
        for name, values in model.named_parameters():
            values.copy_(torch.randn_like(values) * 0.2 + (values.ndim == 1 and name.endswith("weight")))
    model.save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    if model_type == "gemma3_text":  # transformers halves this each time that it reads it
        edit_json(folder / "config.json", sliding_window=8)
    return folder


def write_embedder(folder, model_type="bert", pooling="mean", dense=(), **settings):
    """`dense` has the width and the activation of each layer after pooling."""
    write_transformer(folder, model_type, **settings)
    write_modules(folder, "Pooling", *["Dense"] * len(dense), "Normalize")
    flags = {f"pooling_mode_{flag}": name == pooling for name, flag in _FLAGS.items()}
    write_json(folder / "1_Pooling/config.json", flags)
    width = WIDTH
    for number, (out, activation) in enumerate(dense, 2):
        config = {"in_features": width, "out_features": out, "activation_function": f"torch.nn.{activation}"}
        write_json(folder / f"{number}_Dense/config.json", config)
        weights = {"linear.weight": torch.randn(out, width) * 0.2}
        biases = {"linear.bias": torch.randn(out)} if activation == "Tanh" else {}
        save_file(weights | biases, folder / f"{number}_Dense/model.safetensors")
        width = out
    return folder


def write_cross_encoder(folder, model_type="bert", num_labels=1):
    return write_transformer(folder, model_type, AutoModelForSequenceClassification, num_labels=num_labels)


def _read(folder, *texts, longest=None):
    tokenizer = AutoTokenizer.from_pretrained(folder, split_special_tokens=True)
    wants_types = AutoConfig.from_pretrained(folder).model_type == "bert"
    return [
        tokenizer(*one, truncation=bool(longest), max_length=longest, return_token_type_ids=wants_types)
        for one in zip(*texts, strict=True)
    ]


def _run(model, encoded):
    with torch.no_grad():
        return model(**{name: torch.tensor([values]) for name, values in encoded.items()})


def expected_vectors(folder, texts, pooling="mean", longest=None):
    model = AutoModel.from_pretrained(folder, attn_implementation="eager")
    pool = {"mean": lambda rows: rows.mean(0), "cls": lambda rows: rows[0], "lasttoken": lambda rows: rows[-1]}[pooling]
    rows = torch.stack([pool(_run(model, one).last_hidden_state[0]) for one in _read(folder, texts, longest=longest)])
    for module in sorted(folder.glob("*_Dense")):
        weights = load_file(module / "model.safetensors")
        activation = json.loads((module / "config.json").read_text())["activation_function"].rpartition(".")[2]
        rows = torch.nn.functional.linear(rows, weights["linear.weight"], weights.get("linear.bias"))
        rows = getattr(torch.nn, activation)()(rows)
    return torch.nn.functional.normalize(rows).numpy()


def expected_scores(folder, query, documents, longest=None):
    model = AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager")
    pairs = _read(folder, [query] * len(documents), documents, longest=longest)
    return np.array([_run(model, pair).logits.item() for pair in pairs])
