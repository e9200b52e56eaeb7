"""A model with LoRAs against the same model with their products merged into its weights."""

import gguf
import numpy as np
import pytest
from forward import forward, relative_errors
from tiny_models import write_tiny_model
from wire import pipe

from tokend.kernels.errors import BadModel, BadRequest, ModelMismatch, Unsupported
from tokend.models.gguf_file import open_gguf
from tokend.models.load import load_model
from tokend.models.lora import MAX_ADAPTERS, open_loras

TOKENS = list(range(3, 43))
ALPHA = 6.0


def arrays_of(path):
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(path).tensors}


def write_adapter(path, tensors, architecture="llama", kind="F32", **keys):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(keys.get("type", "adapter"))
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", keys.get("alpha", ALPHA))
    if "base" in keys:
        writer.add_base_model_name(0, keys["base"])
    if "invocation" in keys:
        writer.add_array("adapter.alora.invocation_tokens", keys["invocation"])
    stored = gguf.GGMLQuantizationType[kind]
    for name, array in tensors.items():
        writer.add_tensor(name, gguf.quantize(array.astype(np.float32), stored), raw_dtype=stored)
    for write in writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close:
        write()
    return path


def random_lora(arrays, names, rank, seed=0):
    """Its tensors, and what they add to each matrix before any scale."""
    rng, tensors, changes = np.random.default_rng(seed), {}, {}
    for name in names:
        *experts, rows, columns = arrays[name].shape
        b, a = (rng.standard_normal((*experts, *shape)) for shape in ((rows, rank), (rank, columns)))
        b *= arrays[name].std() / 20
        changes[name] = b @ a
        tensors[f"{name}.lora_a"], tensors[f"{name}.lora_b"] = (
            (b, a.T) if name.endswith("token_embd.weight") else (a, b)
        )
    return tensors, changes


def matrices(arrays):
    unadapted = ("conv", "position_embd", "token_embd")
    return [name for name, array in arrays.items() if array.ndim == 2 and not any(word in name for word in unadapted)]


@pytest.mark.parametrize(
    "variant, device",
    [("llama", "cuda"), *((variant, "cpu") for variant in ("llama", "phi3", "gpt2", "gemma4", "qwen35", "qwen3moe"))],
)
def test_two_adapters_on_every_matrix_match_merged_weights(variant, device, tiny_model, tmp_path):
    base = tiny_model(variant, kind="F32")
    merged, architecture = arrays_of(base), open_gguf(base).metadata["general.architecture"]
    names, loras = matrices(merged), []
    for rank, scale, some in (3, 1.0, names), (8, -0.5, names[::2]):
        tensors, changes = random_lora(merged, some, rank, seed=rank)
        loras.append((write_adapter(tmp_path / f"{rank}.gguf", tensors, architecture), scale))
        merged |= {name: merged[name] + scale * ALPHA / rank * change for name, change in changes.items()}
    expected = forward(write_tiny_model(tmp_path / "merged.gguf", variant, kind="F32", tensors=merged), TOKENS)
    assert relative_errors(forward(base, TOKENS), expected).mean() > 0.05
    assert np.median(relative_errors(forward(base, TOKENS, device, loras=loras), expected)) < 5e-3


@pytest.mark.parametrize("name", ["token_embd.weight", "output.weight"])
def test_a_tied_table_is_adapted_on_one_side_only(name, tmp_path):
    base = write_tiny_model(tmp_path / "tied.gguf", "llama", kind="F32", tensors={"output.weight": None})
    untied = arrays_of(base) | {"output.weight": arrays_of(base)["token_embd.weight"]}
    tensors, changes = random_lora(untied, [name], 32)
    untied[name] = untied[name] + changes[name]
    lora = write_adapter(tmp_path / "lora.gguf", tensors, kind="Q8_0", alpha=0.0)  # with no alpha, the scale is 1
    expected = forward(write_tiny_model(tmp_path / "untied.gguf", "llama", kind="F32", tensors=untied), TOKENS)
    assert relative_errors(forward(base, TOKENS), expected).mean() > 0.05
    assert relative_errors(forward(base, TOKENS, "cpu", loras=[(lora, 1.0)]), expected).mean() < 0.01


def test_an_extracted_adapters_norms_replace_the_models(tiny_model, tmp_path):
    base, name = tiny_model("llama", kind="F32"), "blk.0.ffn_norm.weight"
    norm = arrays_of(base)[name]
    lora = write_adapter(tmp_path / "lora.gguf", {name: 3 * norm})
    expected = forward(
        write_tiny_model(tmp_path / "merged.gguf", "llama", kind="F32", tensors={name: 2 * norm}), TOKENS
    )
    assert relative_errors(forward(base, TOKENS, loras=[(lora, 0.5)]), expected).max() < 1e-3


Q = "blk.0.attn_q.weight"


@pytest.mark.parametrize(
    "change, keys, error, cause",
    [
        ({}, {"architecture": "qwen3", "base": "Qwen3 8B"}, ModelMismatch, "made for Qwen3 8B, not for .* is qwen3"),
        ({f"{Q}.lora_a": np.ones((2, 7))}, {}, ModelMismatch, f"made for another model .* its {Q} has shape"),
        ({"blk.70.attn_q.weight.lora_a": np.ones((2, 7))}, {}, ModelMismatch, "blk.70.attn_q.weight, which the model"),
        ({"blk.0.ffn_norm.weight": np.ones(7)}, {}, ModelMismatch, r"ffn_norm.weight has shape \[7\]"),
        ({f"{Q}.lora_a": np.ones((3, 7))}, {}, BadModel, "of one rank"),
        ({f"{Q}.lora_b": None}, {}, BadModel, f"no tensor {Q}.lora_b"),
        ({f"{Q}.lora_a": None, f"{Q}.lora_b": None}, {}, BadModel, "no tensors"),
        ({Q: np.ones((2, 7))}, {}, BadModel, "neither a LoRA's nor a norm"),
        ({}, {"alpha": float("nan")}, BadModel, "alpha"),
        ({}, {"type": "model"}, BadModel, "not a LoRA"),
        ({}, {"invocation": [1, 2]}, Unsupported, "activated"),
    ],
)
def test_a_wrong_adapter_is_refused_by_name(change, keys, error, cause, tiny_model, tmp_path):
    tensors = random_lora(arrays_of(tiny_model()), [Q], 2)[0] | change
    kept = {name: array for name, array in tensors.items() if array is not None}
    path = write_adapter(tmp_path / "wrong.gguf", kept, **keys)
    with pytest.raises(error, match=f"wrong.gguf.*{cause}"):
        load_model(open_gguf(tiny_model()), loras=open_loras([(path, 1.0)]))


def test_an_update_that_cannot_be_applied_is_not_left_out(tiny_model, tmp_path):
    base, name = tiny_model("qwen3moe"), "blk.0.ffn_down_exps.weight"
    path = write_adapter(tmp_path / "lora.gguf", random_lora(arrays_of(base), [name], 2)[0], "qwen3moe")
    with pytest.raises(Unsupported, match=f"^--lora: .*{name}.*merge"):
        load_model(open_gguf(base), loras=open_loras([(path, 1.0)]))
    with pytest.raises(BadRequest, match="limit"):
        open_loras([(path, 1.0)] * (MAX_ADAPTERS + 1))


def test_saved_state_belongs_to_the_adapters_and_their_scales(tiny_model, tmp_path):
    lora = write_adapter(tmp_path / "a:b.gguf", random_lora(arrays_of(tiny_model()), [Q], 2)[0])
    cache, snapshot = ("--cache-dir", tmp_path / "cache"), {"op": "snapshot", "path": str(tmp_path / "s.snap")}
    prefill, restore = {"op": "prefill", "tokens": TOKENS * 3}, snapshot | {"op": "restore", "session": "other"}
    pipe(tiny_model(), [prefill, snapshot], "--lora", f"{lora}:0.5", *cache)
    for flags in [], ["--lora", lora], ["--lora", f"{lora}:0.5"] * 2:
        events = {event["event"]: event for event in pipe(tiny_model(), [prefill, restore], *flags, *cache)[1]}
        assert events["done"]["cached"] == 0
        assert events["error"]["code"] == "model_mismatch" and "--lora" in events["error"]["message"]
    same = pipe(tiny_model(), [restore | {"session": "default"}], "--lora", f"{lora}:.50")[1]
    assert [(event["position"], event["replayed"]) for event in same] == [(120, 0)]
