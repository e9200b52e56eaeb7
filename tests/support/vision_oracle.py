"""A tiny seeing model in transformers: its picture processor, its prompt, and its logits."""

import re
from types import SimpleNamespace

import gguf
import numpy as np
import torch
import transformers
from tiny_models import VOCAB
from tiny_vision import GEMMA4_POSITIONS, KINDS
from transformers_oracle import load_text_weights, text_settings

_NORMALIZATION = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.4, 0.3]}
# From transformers' names to GGUF's, in this order.
_RENAMES = {
    r"model\.(vision_model|vision_tower(\.vision_model)?|visual)\.": "v.",
    r"(encoder\.layers|blocks)\.": "blk.",
    r"embeddings\.patch_embedding|patch_embed\.proj|patch_embedder\.input_proj": "patch_embd",
    r"embeddings\.position_embedding|pos_embed\b": "position_embd",
    r"patch_embedder\.position_embedding_table": "position_embd.weight",
    r"post_layernorm|merger\.norm": "post_ln",
    r"v\.merger\.linear_fc1": "mm.0",
    r"v\.merger\.linear_fc2": "mm.2",
    r"\.linear\.": ".",
    r"(layer_)?norm1|input_layernorm": "ln1",
    r"(layer_)?norm2|pre_feedforward_layernorm": "ln2",
    r"post_attention_layernorm": "attn_post_norm",
    r"post_feedforward_layernorm": "ffn_post_norm",
    r"mlp\.((linear_)?fc1|up_proj)": "ffn_up",
    r"mlp\.((linear_)?fc2|down_proj)": "ffn_down",
    r"mlp\.gate_proj": "ffn_gate",
    r"self_attn\.o(ut)?_proj|attn\.proj": "attn_out",
    r"(?:self_)?attn\.(qkv|[qkv](?:_norm)?)(_proj)?": r"attn_\1",
    r"linear_fc": "fc",
    r"model\.connector\.modality_projection\.proj": "mm.model.fc",
    r"model\.multi_modal_projector\.mm_": "mm.",
    r"input_projection_weight": "input_projection.weight",
    r"model\.embed_vision\.embedding_projection": "mm.input_projection",
}


def picture_processor(kind, **changes):
    s = KINDS[kind]
    if s.projector == "idefics3":
        sizes = {"size": {"longest_edge": 3 * s.side}, "max_image_size": {"longest_edge": s.side}}
        return transformers.Idefics3ImageProcessorPil(**_NORMALIZATION | sizes | changes, return_row_col_info=True)
    if s.projector == "gemma3":
        return transformers.Gemma3ImageProcessorPil(**_NORMALIZATION, size={"height": s.side, "width": s.side})
    if s.projector == "gemma4v":
        return transformers.Gemma4ImageProcessorPil(**{"patch_size": s.patch} | changes)
    area = (s.patch * s.merge) ** 2
    size = {"shortest_edge": 64 * area, "longest_edge": 2048 * area}
    return transformers.Qwen2VLImageProcessorPil(**_NORMALIZATION, size=size, patch_size=s.patch)


def process(processor, images):
    return processor(images=[images], input_data_format="channels_last", return_tensors="pt")


def replacement(kind, processed, index):
    """The text that transformers' own processor puts in place of an image's marker."""
    s = KINDS[kind]
    tile = (s.side // s.patch // s.merge) ** 2
    if s.projector == "idefics3":
        names = {"image_token": s.tokens[0], "fake_image_token": s.tokens[1], "global_image_tag": s.tokens[2]}
        grids = {key: np.asarray(processed[key]).tolist() for key in ("rows", "cols")}
        processor = SimpleNamespace(**names, image_seq_len=tile)
        return transformers.Idefics3Processor.replace_image_token(processor, grids, index)
    if s.projector == "gemma3":
        return f"\n\n{s.tokens[0]}{s.tokens[2] * tile}{s.tokens[1]}\n\n"
    if s.projector == "gemma4v":
        return s.tokens[0] + s.tokens[2] * int(processed["num_soft_tokens_per_image"][index]) + s.tokens[1]
    return s.tokens[1] * (int(processed["image_grid_thw"][index].prod()) // s.merge**2)


def image_token(kind):
    s = KINDS[kind]
    return VOCAB + {"idefics3": 0, "gemma3": 2, "gemma4v": 2, "qwen3vl_merger": 1}[s.projector]


def _config(kind):
    s = KINDS[kind]
    vocab = VOCAB + len(s.tokens)
    model_type, text = text_settings(s.variant, vocab_size=vocab, hidden_size=s.text_width)
    vision = {"hidden_size": s.width, "intermediate_size": s.inner, "patch_size": s.patch}
    whole = {"image_token_id": image_token(kind), "tie_word_embeddings": False}
    if s.projector == "qwen3vl_merger":
        vision |= {"depth": s.layers, "num_heads": s.heads, "out_hidden_size": s.text_width}
        vision |= {"num_position_embeddings": (s.side // s.patch) ** 2, "deepstack_visual_indexes": list(s.deepstack)}
    else:
        vision |= {"num_hidden_layers": s.layers, "num_attention_heads": s.heads}
    if s.projector == "gemma4v":
        vision |= {"num_key_value_heads": s.heads, "head_dim": s.width // s.heads}
        vision |= {"position_embedding_size": GEMMA4_POSITIONS, "use_clipped_linears": s.clipped}
        vision["standardize"] = not s.clipped
        text |= {"use_bidirectional_attention": None if s.clipped else "vision"}
        text |= {"vocab_size_per_layer_input": vocab, "pad_token_id": 0}
    elif s.projector == "gemma3":
        vision |= {"image_size": s.side, "vision_use_head": False}
        whole["mm_tokens_per_image"] = (s.side // s.patch // s.merge) ** 2
        text["final_logit_softcapping"] = None  # transformers applies the cap to text-only models alone
    elif s.projector == "idefics3":
        vision["image_size"] = s.side
        whole |= {"scale_factor": s.merge, "pad_token_id": None}
    name = "idefics3" if s.projector == "idefics3" else model_type.removesuffix("_text")
    text = transformers.AutoConfig.for_model(model_type, **text)
    return transformers.AutoConfig.for_model(name, text_config=text, vision_config=vision, **whole)


def _load_vision_weights(model, path, s):
    tensors = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    if s.projector == "qwen3vl_merger":
        frames = [tensors[f"v.patch_embd.weight{end}"] for end in ("", ".1")]
        tensors["v.patch_embd.weight"] = np.stack(frames, axis=2)
    elif s.projector == "gemma4v":
        tensors["v.patch_embd.weight"] = tensors["v.patch_embd.weight"].transpose(0, 2, 3, 1)
    elif s.projector == "gemma3":
        tensors["mm.soft_emb_norm.weight"] = tensors["mm.soft_emb_norm.weight"] - 1
    for key, parameter in model.state_dict().items():
        if not key.startswith(("lm_head.", "model.language_model.", "model.text_model.")):
            name = re.sub(r"deepstack_merger_list\.(\d)", lambda found: f"deepstack.{s.deepstack[int(found[1])]}", key)
            for pattern, new in _RENAMES.items():
                name = re.sub(pattern, new, name)
            parameter.copy_(torch.tensor(tensors[name].copy()).reshape(parameter.shape))


def seeing_logits(kind, model_path, mmproj_path, tokens, processed):
    """A row for each token. `processed` is what the picture processor gave."""
    s, config = KINDS[kind], _config(kind)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForImageTextToText.from_config(config, **eager).eval()
    load_text_weights(model, model_path, s.variant, config.text_config.num_hidden_layers)
    _load_vision_weights(model, mmproj_path, s)
    ids = torch.tensor([tokens])
    inputs = {key: value for key, value in processed.items() if key.startswith(("pixel_", "image_"))}
    if s.projector != "idefics3":
        inputs["token_type_ids" if s.projector == "gemma3" else "mm_token_type_ids"] = (ids == image_token(kind)).long()
    with torch.no_grad():
        logits = model(input_ids=ids, use_cache=False, **inputs).logits[0].numpy()
    return 6 * np.tanh(logits / 6) if s.projector == "gemma3" else logits
