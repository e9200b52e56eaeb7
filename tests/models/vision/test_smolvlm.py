"""SmolVLM's conversion: a seeded checkpoint against transformers, and the trained model on a drawing."""

import json
import shutil

import numpy as np
import pytest
import torch
from checkpoints import write_checkpoint
from forward import relative_errors
from PIL import Image, ImageDraw
from seeing import Seer
from transformers import AutoTokenizer, Idefics3ImageProcessorPil, Idefics3Processor

from tokend.kernels.errors import BadModel, Unsupported
from tokend.models.convert.converter import convert
from tokend.models.fetch import resolve_model
from tokend.models.gguf_file import open_gguf
from tokend.models.inventory import holdings
from tokend.models.vision.finding import find_projector
from tokend.models.vision.pictures import Picture

VISION = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
VISION |= {"image_size": 32, "patch_size": 8}


def drawing(size=(256, 256)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).ellipse((48, 48, 208, 208), "green")
    return Picture(image, b"")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smolvlm")
    wrapper = {"model_type": "idefics3", "vision_config": VISION, "image_token_id": 1003, "pad_token_id": None}
    model = write_checkpoint(folder, wrapper=wrapper)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<fake_token_around_image>", "<image>"]})
    pictures = Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = Idefics3Processor(pictures, tokenizer, image_seq_len=4)
    processor.save_pretrained(folder)
    return folder, model, processor


def test_a_converted_checkpoint_matches_transformers(checkpoint, tmp_path):
    folder, model, processor = checkpoint
    convert(folder, tmp_path / "x.gguf", "F32")
    text, picture = "Look:\n<image>\nWhat is it?", drawing((300, 200))
    tokens, logits = Seer(tmp_path / "x.gguf", tmp_path / "x.mmproj.gguf").logits(text, [picture])
    inputs = processor(text=text, images=[picture.image], return_tensors="pt")
    with torch.no_grad():
        assert tokens == inputs["input_ids"][0].tolist()
        assert relative_errors(logits, model(**inputs).logits[0].numpy()).max() < 0.01


def test_a_folders_encoder_is_made_again_and_removed_with_its_model(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEND_CACHE", str(tmp_path / "cache"))
    folder = shutil.copytree(checkpoint[0], tmp_path / "folder")
    first = find_projector(open_gguf(resolve_model(f"{folder}:Q4_0")))
    assert open_gguf(first).tensors["v.blk.0.ffn_up.weight"].type_name == "Q8_0"
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ 'sees' }}"}))
    model = open_gguf(resolve_model(f"{folder}:Q4_0"))
    second, (holding,) = find_projector(model), holdings()
    assert not first.exists() and model.metadata["tokenizer.chat_template"] == "{{ 'sees' }}"
    size = model.path.stat().st_size + second.stat().st_size
    assert holding.remove(holding.models[0])[0] == size and not list(tmp_path.glob("cache/models/*"))


@pytest.mark.parametrize(
    ("file", "part", "changes", "error", "cause"),
    [
        ("config.json", "vision_config", {"hidden_act": "relu"}, Unsupported, "'relu'"),
        ("config.json", "vision_config", {"num_hidden_layers": 3}, BadModel, "image encoder: the tensor v.blk.2"),
        ("processor_config.json", "image_processor", {"do_image_splitting": False}, Unsupported, "prepares pictures"),
    ],
)
def test_a_refusal_leaves_no_file(checkpoint, tmp_path, file, part, changes, error, cause):
    folder = shutil.copytree(checkpoint[0], tmp_path / "folder")
    settings = json.loads((folder / file).read_text())
    (folder / file).write_text(json.dumps(settings | {part: settings[part] | changes}))
    with pytest.raises(error, match=cause):
        convert(folder, tmp_path / "x.gguf")
    assert list(tmp_path.iterdir()) == [folder]


def test_the_trained_model_names_a_colour(hub_model):
    path = hub_model("HuggingFaceTB/SmolVLM-256M-Instruct")
    seer = Seer(path, find_projector(open_gguf(path)))
    file = seer.projector.file
    one_tile = {"clip.vision.preproc_image_size": 512}  # where it would make 17
    seer.projector = seer.load(file.read_as(file.metadata | one_tile, file.tensors))
    text = "<|im_start|>User:<image>What color is the circle? Answer with one word.<end_of_utterance>\nAssistant:"
    logits = seer.logits(text, [drawing()])[1][-1]
    assert seer.tokenizer.decode([int(np.argmax(logits))]).strip().lower() == "green"
