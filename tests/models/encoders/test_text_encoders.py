"""From a folder, through conversion and the real service, to the numbers that transformers gives."""

import numpy as np
import pytest
import tokenizers
import torch
from encoder_folders import (
    POSITIONS,
    edit_json,
    expected_scores,
    expected_vectors,
    wordpiece,
    write_cross_encoder,
    write_embedder,
    write_json,
    write_modules,
    write_transformer,
)
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer
from vocabularies import hard_texts

from tokend.kernels.encoder import open_encoder
from tokend.kernels.errors import BadModel, Unsupported
from tokend.models.convert.converter import convert
from tokend.models.encoders import pooling
from tokend.models.encoders.inputs import InputBuilder
from tokend.models.gguf_file import open_gguf
from tokend.models.load import load_model_or_encoder
from tokend.models.text.tokenizer import Tokenizer

TEXTS = ["the", "Hello WORLD, don't... ÀÉ 中文 12345 🦉", "Привет the camelCase " * 3 + "a!", "a [SEP] a"]
LONG = "Hello the WORLD 1 " * 60
EMBEDDERS = {
    "bert": {},
    "bert, cased, by its first row": {"tokenizer": wordpiece(lowercase=False), "pooling": "cls"},
    "bert, with a dense layer": {"dense": [(32, "Tanh")]},
    "bert, saved for masked words": {"kind": AutoModelForMaskedLM},
    "distilbert": {"model_type": "distilbert"},
    "roberta": {"model_type": "roberta"},
    "xlm-roberta": {"model_type": "xlm-roberta", "pooling": "cls"},
    "nomic-bert": {"model_type": "nomic_bert"},
    "gemma-embedding": {"model_type": "gemma3_text", "dense": [(96, "Identity"), (32, "Identity")]},
    "qwen3": {"model_type": "qwen3", "pooling": "lasttoken"},
}
JUDGE = (
    "{% for message in messages %}{% if message.role == 'query' %}<|endoftext|>Query: {{ message.content }}\n"
    "{% elif message.role == 'document' %}Document: {{ message.content }}<|endoftext|>Answer{% endif %}{% endfor %}"
)


class Converted:
    def __init__(self, folder, quant="F32", device="cpu"):
        convert(folder, folder / "out.gguf", quant)
        self.model = load_model_or_encoder(open_gguf(folder / "out.gguf"))
        self.inputs = InputBuilder(self.model, Tokenizer(self.model.file))
        self.encoder = open_encoder(self.model.graph, self.model.readout.head, device, 1)

    def _rows(self, prepared):
        return np.concatenate(self.encoder.start([one.input for one in prepared]).run())

    def vectors(self, texts):
        return pooling.unit_vectors(self._rows(self.inputs.from_text(text, True, "text") for text in texts))

    def scores(self, query, documents):
        tokens = self.inputs.read_query(query, True)
        return pooling.relevance(self._rows(self.inputs.from_pair(tokens, one, True, "pair") for one in documents))


def distance(ours, theirs):
    return np.linalg.norm(ours - theirs, axis=1).max()


@pytest.mark.parametrize("case", EMBEDDERS)
def test_vectors_are_those_of_transformers_and_have_the_same_bits_in_any_batch(tmp_path, case):
    folder, texts = write_embedder(tmp_path, **EMBEDDERS[case]), [*TEXTS, LONG]
    expected = expected_vectors(folder, texts, EMBEDDERS[case].get("pooling", "mean"), POSITIONS)
    assert distance(Converted(folder).vectors(texts), expected) < 0.003
    quantized = Converted(folder, "Q8_0")
    together = quantized.vectors(texts)
    assert distance(together, expected) < 0.15
    assert together.tobytes() == b"".join(quantized.vectors([text]).tobytes() for text in texts)
    assert together.tobytes() == quantized.vectors(texts[::-1])[::-1].tobytes()


@pytest.mark.parametrize("case", ["bert", "bert, cased, by its first row", "xlm-roberta"])
def test_odd_text_gets_the_tokens_of_transformers_and_forges_no_special_one(tmp_path, case):
    folder = write_embedder(tmp_path, **EMBEDDERS[case])
    inputs, oracle = Converted(folder).inputs, tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text in hard_texts(300):
        assert inputs.tokenize(text, special=False) == oracle.encode(text).ids, text
    first, *inner, last = inputs.tokenize("[CLS] <s> a </s> [SEP]", special=False)
    assert {first, last}.isdisjoint(inner)


@pytest.mark.parametrize("case", ["bert", "gemma-embedding"])
def test_the_reference_backend_agrees(tmp_path, case):
    folder = write_embedder(tmp_path, **EMBEDDERS[case])
    assert distance(Converted(folder, device="reference").vectors(TEXTS), expected_vectors(folder, TEXTS)) < 0.003


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta"])
def test_a_cross_encoder_scores_and_cuts_pairs_as_transformers_does(tmp_path, model_type):
    folder, documents = write_cross_encoder(tmp_path, model_type), [*TEXTS, LONG]
    reranker = Converted(folder)
    for query in TEXTS[1], LONG + "the " * 40:
        scores = reranker.scores(query, documents)
        assert np.allclose(scores, expected_scores(folder, query, documents, POSITIONS), atol=0.01)
        assert scores.tolist() == [reranker.scores(query, [one])[0] for one in documents]


def test_a_language_model_reranks_by_its_logits_of_yes_and_no(tmp_path):
    folder = write_transformer(tmp_path, "qwen3", AutoModelForCausalLM)
    write_modules(folder, "LogitScore")
    write_json(folder / "1_LogitScore/config.json", {"true_token_id": 5, "false_token_id": 9})
    with pytest.raises(Unsupported, match="roles query and document"):
        Converted(folder)
    (folder / "chat_template.jinja").write_text(JUDGE)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for document, score in zip(TEXTS, Converted(folder).scores("the WORLD", TEXTS), strict=True):
        pair = [{"role": "query", "content": "the WORLD"}, {"role": "document", "content": document}]
        with torch.no_grad():
            logits = model(**tokenizer.apply_chat_template(pair, return_tensors="pt")).logits[0, -1]
        assert score == pytest.approx(float(logits[5] - logits[9]), abs=0.01)


def test_the_folders_length_and_prompts_come_along(tmp_path):
    folder = write_embedder(tmp_path)
    edit_json(folder / "sentence_bert_config.json", max_seq_length=24)
    edit_json(folder / "config_sentence_transformers.json", prompts={"query": "q: ", "passage": "p: "})
    converted = Converted(folder)
    assert converted.model.context == 24 and load_model_or_encoder(converted.model.file, 100).context == 100
    assert converted.model.prompts == {"query": "q: ", "passage": "p: ", "document": "p: "}
    assert distance(converted.vectors([LONG]), expected_vectors(folder, [LONG], longest=24)) < 0.003


def test_a_folder_without_modules_is_pooled_by_the_mean_and_says_so(tmp_path, caplog):
    folder = write_transformer(tmp_path)
    assert distance(Converted(folder).vectors(TEXTS), expected_vectors(folder, TEXTS)) < 0.003
    assert "their mean" in caplog.text


def test_an_embeddinggemma_without_its_dense_layers_is_warned_of(tmp_path, caplog):
    Converted(write_embedder(tmp_path / "whole", **EMBEDDERS["gemma-embedding"]))
    assert "dense layers" not in caplog.text
    Converted(write_embedder(tmp_path / "bare", "gemma3_text"))
    assert "dense layers" in caplog.text


@pytest.mark.parametrize(
    "file, changes, error, named",
    [
        ("config.json", {"model_type": "mpnet"}, Unsupported, "'mpnet'"),
        ("config.json", {"hidden_act": "relu"}, Unsupported, "'relu'"),
        ("config.json", {"position_embedding_type": "relative_key"}, Unsupported, "relative positions"),
        ("config.json", {"num_hidden_layers": 3}, BadModel, "blk.2"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, Unsupported, "mean and max"),
        ("1_Pooling/config.json", {"include_prompt": False}, Unsupported, "leaves out the prompt"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.ReLU"}, Unsupported, "ReLU"),
        ("config_sentence_transformers.json", {"truncate_dim": 16}, Unsupported, "truncate_dim"),
        ("tokenizer.json", {"normalizer": {"type": "NFKC"}}, Unsupported, "NFKC"),
        ("tokenizer.json", {"post_processor": None}, Unsupported, "special token"),
    ],
)
def test_what_would_give_other_vectors_is_refused_by_name(tmp_path, file, changes, error, named):
    folder = write_embedder(tmp_path, dense=[(32, "Tanh")])
    edit_json(folder / file, **changes)
    with pytest.raises(error, match=named):
        Converted(folder)
    assert not list(folder.glob("out*"))


def test_unknown_modules_and_paths_out_of_the_folder_are_refused(tmp_path):
    folder = write_embedder(tmp_path)
    listing = (folder / "modules.json").read_text()
    (folder / "modules.json").write_text(listing.replace("1_Pooling", "../1_Pooling"))
    with pytest.raises(BadModel, match=r"\.\./1_Pooling"):
        Converted(folder)
    write_modules(folder, "Pooling", "LayerNorm")
    with pytest.raises(Unsupported, match="LayerNorm"):
        Converted(folder)


def test_a_classifier_of_several_classes_or_without_its_pooler_is_refused(tmp_path):
    with pytest.raises(Unsupported, match="3 classes"):
        Converted(write_cross_encoder(tmp_path / "classes", num_labels=3))
    path = write_cross_encoder(tmp_path / "pooler") / "model.safetensors"
    save_file({name: values for name, values in load_file(path).items() if "pooler" not in name}, path)
    with pytest.raises(Unsupported, match="without its pooler"):
        Converted(path.parent)
