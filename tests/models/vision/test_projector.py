import functools
import random
from contextlib import closing

import gguf
import numpy as np
import pytest
import torch
from forward import relative_errors
from PIL import Image
from seeing import Seer
from tiny_models import VARIANTS
from tiny_vision import KINDS, write_mmproj, write_seeing_model
from vision_oracle import image_token, picture_processor, process, replacement, seeing_logits

from tokend.kernels.encoder import open_encoder
from tokend.kernels.errors import BadModel, BadRequest, ModelMismatch, Unsupported
from tokend.models.gguf_file import open_gguf
from tokend.models.vision import gemma4
from tokend.models.vision.layout import Tile
from tokend.models.vision.pictures import Picture

PROJECTORS = ["idefics3", "gemma3", "gemma4", "qwen35"]


def noise(width, height):
    pixels = np.random.RandomState([width, height]).randint(0, 256, (height, width, 3), np.uint8)
    return Picture(Image.fromarray(pixels), b"")


def blotches(width, height):
    """Unlike noise, it keeps its features when it is scaled down."""
    return Picture(noise(5, height % 5 + 3).image.resize((width, height), Image.Resampling.BICUBIC), b"")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return functools.cache(lambda kind: write_seeing_model(tmp_path_factory.mktemp(kind), kind))


def expected_tokens(seer, kind, text, processed):
    first, *rest = text.split(seer.projector.marker)
    whole = first + "".join(replacement(kind, processed, index) + part for index, part in enumerate(rest))
    return seer.tokenizer.encode(whole, special=True)


def laid_out(seer, kind, text, pictures):
    parts = seer.parts(text, pictures)
    return [token for part in parts for token in ([image_token(kind)] * part.rows if type(part) is Tile else [part])]


@pytest.mark.parametrize("kind", KINDS)
def test_logits_match_transformers(files, kind):
    pictures, written = [blotches(150, 97), blotches(41, 150)], KINDS[kind].written
    text = f"<|im_start|>user\nCompare\n{written} with the next:{written}\nWhich is the lighter?<|im_end|>"
    if KINDS[kind].projector == "gemma4v":  # whose every picture is hundreds of tokens
        pictures, text = pictures[:1], text.replace(written, "", 1)
    processed = process(picture_processor(kind), [picture.image for picture in pictures])
    tokens = expected_tokens(Seer(*files(kind)), kind, text, processed)
    expected = seeing_logits(kind, *files(kind), tokens, processed)
    for device in ("cpu",) if kind == "gemma4" else ("cpu", "reference"):  # the reference is slow on 2,500 patches
        seer = Seer(*files(kind), device)
        assert laid_out(seer, kind, text, pictures) == tokens
        errors = relative_errors(seer.logits(text, pictures)[1], expected)
        routed = VARIANTS[KINDS[kind].variant].experts  # at a near tie, a rounding sends a row to another expert
        assert np.quantile(errors, 0.97 if routed else 1) < 0.01 and np.median(errors) < 0.003, device


def processed_patches(kind, processed):
    """The processor's pixels in the order of ours: [patches of all tiles, height, width, colour]."""
    s, values = KINDS[kind], processed["pixel_values"].numpy()
    if s.projector == "gemma4v":
        return 2 * values[processed["image_position_ids"][..., 0] >= 0] - 1
    if s.projector == "qwen3vl_merger":
        _, down, across = processed["image_grid_thw"][0].tolist()
        grid = values.reshape(down // 2, across // 2, 2, 2, 3, 2, s.patch, s.patch)[:, :, :, :, :, 0]
        return grid.transpose(0, 2, 1, 3, 5, 6, 4)
    across = s.side // s.patch
    whole = values[..., : across * s.patch, : across * s.patch]
    return whole.reshape(-1, 3, across, s.patch, across, s.patch).transpose(0, 2, 4, 3, 5, 1)


SIZES = [(1, 1), (2, 5), (30, 30), (90, 60), (199, 1), (2, 399), (31, 29), (128, 128), (136, 152), (1201, 700)]


@pytest.mark.parametrize("kind", PROJECTORS)
def test_pixels_and_layouts_match_transformers(files, kind):
    seer, processor, rng = Seer(*files(kind)), picture_processor(kind), random.Random(0)
    extreme = [] if kind == "qwen35" else [(5000, 1), (3, 4000), (281, 1)]
    for size in [*SIZES, *extreme, *((rng.randint(3, 300), rng.randint(3, 300)) for _ in range(10))]:
        picture, marker = noise(*size), seer.projector.marker
        processed = process(processor, [picture.image])
        assert laid_out(seer, kind, marker, [picture]) == expected_tokens(seer, kind, marker, processed), size
        columns = 3 * KINDS[kind].patch ** 2
        patches = np.concatenate([one.embeddings[:, :columns] for one in seer.projector.inputs(picture)])
        assert np.abs(patches - processed_patches(kind, processed).reshape(patches.shape)).max() < 1e-5, size


def seeded_sizes(count):
    rng = random.Random(0)
    sizes = [(int(2 ** rng.uniform(0, 13)), int(2 ** rng.uniform(0, 13))) for _ in range(count)]
    return sizes + [
        (width * scale, height * scale) for width, height in ((4, 3), (9, 16), (1, 2)) for scale in (7, 120)
    ]


@pytest.mark.parametrize(("side", "longest"), [(512, 2048), (384, 1536), (364, 1456), (512, 512), (512, 8192)])
def test_the_tiles_of_published_sizes_match_transformers(files, tmp_path, side, longest):
    from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

    stated = {"clip.vision.preproc_image_size": None if longest == 4 * side else longest}
    mmproj = write_mmproj(tmp_path / "m.gguf", "idefics3", side=side, patch=side // 8, metadata=stated)
    projector, processor = Seer(files("idefics3")[0], mmproj).projector, picture_processor("idefics3")
    processor.resize = lambda image, size, resample: (-(-size.height // side), -(-size.width // side))
    for width, height in seeded_sizes(1000):
        scaled = get_resize_output_image_size(np.empty((0, height, width)), longest)
        down, across = processor.resize_for_vision_encoder(np.empty((0, *scaled)), side)
        layout = projector.layout(width, height)
        tiles, lines = sum(type(part) is Tile for part in layout), sum(part in ("\n", "\n\n") for part in layout)
        assert (tiles, lines) == ((down * across + 1, down) if down * across > 1 else (1, 0)), (width, height)


def test_the_grids_of_published_sizes_match_transformers(files, tmp_path):
    from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    gemma, qwen = (
        Seer(files(kind)[0], write_mmproj(tmp_path / kind, kind, patch=16)).projector for kind in ("gemma4", "qwen35")
    )
    for width, height in seeded_sizes(3000):
        size = get_aspect_ratio_preserving_size(height, width, 16, 2520, 3)
        assert gemma.layout(width, height)[1].rows == size[0] * size[1] // 48**2
        if max(width, height) > 200 * min(width, height):
            with pytest.raises(BadRequest, match="200 times"):
                qwen.layout(width, height)
        else:
            (tile,), size = qwen.layout(width, height), smart_resize(height, width, 32, 65536, 2048 * 32 * 32)
            assert tile.grid == (size[0] // 32, size[1] // 32) and tile.rows <= 2048
    assert qwen.layout(1920, 1080)[0].grid == (34, 60)


def test_a_qwen_file_may_lower_the_limits(files, tmp_path):
    limits = {"clip.vision.image_min_pixels": 4 * 256, "clip.vision.image_max_pixels": 16 * 256}
    projector = Seer(files("qwen35")[0], write_mmproj(tmp_path / "m.gguf", "qwen35", metadata=limits)).projector
    assert [projector.layout(side, side)[0].rows for side in (1, 48, 999)] == [4, 9, 16]


def test_a_picture_past_the_table_of_positions_is_refused(files, tmp_path):
    short = {"v.position_embd.weight": np.ones((2, 60, 48))}
    projector = Seer(files("gemma4")[0], write_mmproj(tmp_path / "m.gguf", "gemma4", tensors=short)).projector
    assert projector.layout(100, 70)[1].rows == 280
    with pytest.raises(BadRequest, match="too thin"):
        projector.layout(100, 50)


@pytest.mark.parametrize("kind", PROJECTORS)
def test_every_weight_type_gives_about_the_same_rows(files, tmp_path, kind):
    def rows(weights):
        mmproj = write_mmproj(tmp_path / weights, kind, weights=weights, width=64, layers=1)
        return np.concatenate(Seer(files(kind)[0], mmproj).encode(blotches(60, 30)))

    exact = rows("F32")
    for weights, most in ("F16", 0.005), ("BF16", 0.03), ("Q8_0", 0.06):
        assert 0 < relative_errors(rows(weights), exact).max() < most, weights


@pytest.mark.parametrize(
    ("kind", "weights", "sizes"),
    [
        ("idefics3", "F16", {"patch": 14, "side": 30}),
        ("gemma3", "BF16", {"patch": 14, "side": 56}),
        ("gemma4", "Q8_0", {"patch": 16, "width": 288, "heads": 4}),
        ("gemma4-edge", "F16", {}),
        ("qwen3vl", "Q8_0", {"layers": 2, "metadata": {"clip.vision.image_min_pixels": 1}}),
    ],
)
def test_every_backend_takes_the_awkward_sizes_of_published_files(files, tmp_path, monkeypatch, kind, weights, sizes):
    """Heads of 72, and 588 columns of pixels and 4,304 inner ones, which fill no whole block of 32."""
    monkeypatch.setattr(gemma4, "_TOKENS", 2)  # Triton's interpreter would take minutes on a whole picture
    sizes = {"width": 144, "inner": 112, "layers": 1} | sizes
    seer = Seer(files(kind)[0], write_mmproj(tmp_path / "mmproj", kind, weights=weights, **sizes))
    tile = seer.projector.inputs(blotches(48, 30))[-1]

    def rows(device):
        with closing(open_encoder(seer.projector.body, seer.projector.head, device, threads=1)) as encoder:
            return encoder.start([tile]).run()[0].copy()

    expected = rows("reference")
    for device in "cpu", "cuda":
        assert relative_errors(rows(device), expected).max() < (0.04 if weights == "Q8_0" else 0.01), device


def test_a_gemma4_layer_may_scale_its_output(files, tmp_path):
    def pooled(tensors):
        unchanged = {"v.std_bias": None, "v.std_scale": None}
        mmproj = write_mmproj(tmp_path / str(len(tensors)), "gemma4", layers=1, tensors=unchanged | tensors)
        projector = Seer(files("gemma4")[0], mmproj).projector
        with closing(open_encoder(projector.body, None, "cpu", threads=1)) as encoder:
            return encoder.start(projector.inputs(blotches(48, 30))).run()[0].copy()

    assert np.array_equal(pooled({"v.blk.0.out_scale.weight": np.array([0.5])}), pooled({}) / 2)


@pytest.mark.parametrize("kind", ["idefics3", "gemma3"])
def test_swapped_names_and_an_audio_tower_change_nothing(files, tmp_path, kind):
    model, mmproj = files(kind)
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(mmproj).tensors}
    tensors = {"a.blk.0.attn_q.weight": np.ones((4, 4)), "mm.a.input_projection.weight": np.ones((4, 4))}
    for name in (name for name in stored if "ffn_up" in name):
        tensors |= {name: stored[name.replace("up", "down")], name.replace("up", "down"): stored[name]}
    old = write_mmproj(tmp_path / "old.gguf", kind, tensors=tensors, metadata={"clip.has_audio_encoder": True})
    assert np.array_equal(*(Seer(model, path).encode(noise(9, 9)) for path in (mmproj, old)))


@pytest.mark.parametrize(
    ("model", "kind", "changes", "error", "cause"),
    [
        ("gemma3", "gemma4", {}, ModelMismatch, "feeds gemma4, and the model is 'gemma3'"),
        ("gemma3", "gemma3", {"text_width": 96}, ModelMismatch, "96 columns, and the model's 64"),
        ("gemma4", "gemma4-edge", {}, ModelMismatch, "1536 columns"),
        ("qwen35", "qwen3vl", {}, ModelMismatch, "deepstack"),
        ("qwen3vl", "qwen35", {}, ModelMismatch, "deepstack"),
        ("gemma3", "gemma3", {"metadata": {"clip.projector_type": "pixtral"}}, Unsupported, "'pixtral' has no adapter"),
        ("gemma3", "gemma3", {"metadata": {"clip.has_vision_encoder": False}}, Unsupported, "no image encoder"),
        ("gemma3", "gemma3", {"metadata": {"clip.use_silu": True}}, Unsupported, "use_silu"),
        ("gemma3", "gemma3", {"metadata": {"clip.vision.image_size": 100}}, BadModel, "image_size is 100"),
        ("gemma3", "gemma3", {"metadata": {"clip.vision.image_std": [1.0, 0.0, 1.0]}}, BadModel, "image_std"),
        ("gemma3", "gemma3", {"metadata": {"clip.vision.image_mean": [0.5]}}, BadModel, "image_mean"),
        ("qwen35", "qwen35", {"heads": 8}, BadModel, "heads of size 6"),
        ("gemma3", "gemma3", {"tensors": {"v.blk.1.ln2.bias": None}}, BadModel, "v.blk.1.ln2.bias is missing"),
        ("gemma3", "gemma3", {"tensors": {"v.class_embd": np.ones(48)}}, BadModel, "v.class_embd unused"),
        ("gemma4", "gemma4", {"tensors": {"v.std_scale": None}}, BadModel, "v.std_scale is missing"),
    ],
)
def test_a_wrong_file_is_refused_by_name(files, tmp_path, model, kind, changes, error, cause):
    with pytest.raises(error, match=f"^{tmp_path}/wrong.gguf.*{cause}"):
        Seer(files(model)[0], write_mmproj(tmp_path / "wrong.gguf", kind, **changes))


def test_a_model_that_was_not_made_to_see_is_refused(files, tiny_model):
    with pytest.raises(ModelMismatch, match="needs the token <image>"):
        Seer(tiny_model("llama"), files("idefics3")[1])
    with pytest.raises(BadModel, match="not an mmproj file"):
        Seer(files("idefics3")[0], tiny_model("llama"))


@pytest.mark.parametrize("kind", ["idefics3", "gemma3", "gemma4-edge", "qwen3vl"])
def test_no_missing_tensor_or_odd_key_gets_through_unnamed(files, tmp_path, kind):
    model, mmproj = files(kind)
    seer, whole = Seer(model, mmproj), Seer(model, mmproj).projector.file
    for name in whole.tensors:
        if not (name.endswith(".bias") and "ln" not in name and "norm" not in name):  # a linear may have no bias
            with pytest.raises(BadModel):
                seer.load(
                    whole.read_as(whole.metadata, {key: one for key, one in whole.tensors.items() if key != name})
                )
    for key in whole.metadata:
        for value in (0, 1, 5, -1, 2**31 - 1, "text", [], [1.5]):
            try:
                seer.load(whole.read_as(whole.metadata | {key: value}, whole.tensors)).layout(50, 40)
            except (BadModel, ModelMismatch, Unsupported) as error:
                assert str(mmproj) in error.message


def test_gemma4s_unified_encoder_matches_transformers(files, tmp_path):
    """Its processor needs torchvision, so the other kind's is asked for patches three times as wide."""
    from transformers import Gemma4UnifiedTextConfig, Gemma4UnifiedVisionConfig
    from transformers.models.gemma4_unified.modeling_gemma4_unified import Gemma4UnifiedVisionEmbedder

    config = Gemma4UnifiedVisionConfig(patch_size=4, mm_embed_dim=48, output_proj_dims=48)
    model = Gemma4UnifiedVisionEmbedder(config, Gemma4UnifiedTextConfig(hidden_size=64)).requires_grad_(False)
    torch.manual_seed(0)
    values = {name: tensor.normal_().numpy() for name, tensor in model.state_dict().items()}
    by_colour = np.arange(12 * 12 * 3).reshape(-1, 3).T.flatten()
    tensors = dict.fromkeys(open_gguf(files("gemma4")[1]).tensors) | {
        "v.patch_embd.weight": values["patch_dense.weight"][:, by_colour],
        "v.patch_embd.bias": values["patch_dense.bias"],
        "v.position_embd.weight": values["pos_embedding"].swapaxes(0, 1).copy(),
        "mm.input_projection.weight": values["multimodal_embedder.embedding_projection.weight"],
    }
    for part in ("weight", "bias"):
        norms = values[f"patch_ln1.{part}"][by_colour], values[f"patch_ln2.{part}"], values[f"pos_norm.{part}"]
        tensors |= {f"v.patch_norm.{number}.{part}": norm for number, norm in enumerate(norms, 1)}
    keys = {"projector_type": "gemma4uv", "block_count": 0, "attention.head_count": 0, "feed_forward_length": 0}
    keys = {f"clip.vision.{key}": value for key, value in keys.items()}
    mmproj = write_mmproj(tmp_path / "m.gguf", "gemma4", weights="F32", metadata=keys, tensors=tensors)

    picture, seer = noise(150, 97), Seer(files("gemma4")[0], mmproj)
    processed = process(picture_processor("gemma4", patch_size=12, pooling_kernel_size=1), [picture.image])
    (rows,), (_, tile, _) = seer.encode(picture), seer.projector.layout(150, 97)
    expected = model(processed["pixel_values"], processed["image_position_ids"], return_dict=True).pooler_output
    assert tile.rows == processed["num_soft_tokens_per_image"][0] and seer.projector.two_way
    assert relative_errors(rows, expected[0, : tile.rows].numpy()).max() < 1e-4
