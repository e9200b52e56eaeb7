"""A trained Granite, converted here, beside transformers on the checkpoint that it came from."""

import pytest
import torch
from forward import forward, relative_errors
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from vocabularies import hard_texts

from tokend.models.gguf_file import open_gguf
from tokend.models.text.infill import encode_infill
from tokend.models.text.tokenizer import Tokenizer

GRANITE = "ibm-granite/granite-4.0-350m"
PREFIX, SUFFIX = "def area(width, height):\n    ", "\n\n\nprint(area(2, 3))\n"


@pytest.fixture(scope="module")
def tokenizer(hub_model):
    return Tokenizer(open_gguf(hub_model(GRANITE)))


@pytest.fixture(scope="module")
def oracle():
    """It follows tokenizer.json, where AutoTokenizer may put GPT-2's pattern in place of the file's own."""
    return PreTrainedTokenizerFast.from_pretrained(GRANITE)


def test_its_tokens_and_template_are_those_of_transformers(hub_model, tokenizer, oracle):
    texts = hard_texts(300)
    assert [tokenizer.encode(text) for text in texts] == oracle(texts).input_ids
    assert tokenizer.bos is None and oracle.eos_token_id in tokenizer.end_tokens
    assert open_gguf(hub_model(GRANITE)).metadata["tokenizer.chat_template"] == oracle.chat_template


def test_it_fills_in_the_middle_with_the_logits_of_transformers(hub_model, tokenizer, oracle):
    prompt = encode_infill(tokenizer, PREFIX, SUFFIX).tokens
    assert prompt == oracle.encode(f"<|fim_prefix|>{PREFIX}<|fim_suffix|>{SUFFIX}<|fim_middle|>")
    tokens = prompt + tokenizer.encode("return width * height")
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
        expected = model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
    logits = forward(hub_model(GRANITE), tokens, "cpu")
    assert relative_errors(logits, expected).mean() < 0.05  # it is Q8_0
    assert logits.argmax(-1)[len(prompt) : -1].tolist() == tokens[len(prompt) + 1 :]
