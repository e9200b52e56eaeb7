"""Tiny Hugging Face folders with seeded weights, saved by transformers itself."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast
from vocabularies import byte_level

_SIZES = {"vocab_size": 1024, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_TOKENS = {"bos_token_id": 1000, "eos_token_id": [1000, 7], "pad_token_id": None}
_ROTARY_SIZES = {"intermediate_size": 96, "num_key_value_heads": 2}


def write_checkpoint(folder, model_type="llama", dtype=torch.float32, shard_size="1GB", wrapper=None, **settings):
    """Returns the model. A `wrapper` is the config of a model that holds this one beside an image encoder."""
    sizes = _SIZES if model_type == "gpt2" else _SIZES | _ROTARY_SIZES
    config = AutoConfig.for_model(model_type, max_position_embeddings=256, **_TOKENS | sizes | settings)
    torch.manual_seed(0)
    if wrapper:
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**wrapper, text_config=config)).eval()
    else:
        model = AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, values in model.state_dict().items():
            is_scale = values.ndim == 1 and name.endswith("weight")
            values.copy_(torch.randn_like(values) * 0.2 + is_scale)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    tokenizer = byte_level()
    tokenizer.add_special_tokens(["<s>", "<|stop|>"])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|stop|>", chat_template="{{ messages }}"
    ).save_pretrained(folder)
    return model
