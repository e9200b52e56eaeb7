import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from fake_hub import serving_hub
from tiny_models import write_tiny_model
from tiny_vision import write_mmproj, write_seeing_model

from tokend.kernels.errors import ModelMismatch, Unsupported
from tokend.models.gguf_file import open_gguf
from tokend.models.vision.finding import find_projector, has_projector
from tokend.models.vision.names import projectors_near, published_projector


def names(text):
    return [f"{name}.gguf" for name in text.split()]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("gemma-3-4b-it-UD-Q4_K_XL gemma-3-4b-it-IQ4_NL mmproj-BF16 mmproj-F16 mmproj-F32", "mmproj-F16"),
        ("gemma-3-4b-it-BF16 gemma-3-4b-it-Q8_0 mmproj-BF16 mmproj-F16", "mmproj-BF16"),
        ("gemma-3-4b-it-q4_0 mmproj-model-f16-4B mmproj-model-f16-12B", "mmproj-model-f16-4B"),
        ("Qwen3VL-2B-Q4_K_M mmproj-Qwen3VL-2B-F16 mmproj-Qwen3VL-2B-Q8_0", "mmproj-Qwen3VL-2B-Q8_0"),
        ("Qwen3.5-9B.i1-Q4_K_M Qwen3.5-4B.Q8_0 Qwen3.5-4B.mmproj-f16 Qwen3.5-9B.mmproj-f16", "Qwen3.5-9B.mmproj-f16"),
        ("Q4_K_M/big-Q4_K_M-00001-of-00002 Q4_K_M/big-Q4_K_M-00002-of-00002 mmproj-F16", "mmproj-F16"),
        ("2b/model 4b/model 4b/mmproj 2b/mmproj", "2b/mmproj"),
        ("x-F16 x-Q8_0 x-F16.mmproj x-Q8_0.mmproj", "x-F16.mmproj"),
        ("gemma-edge gemma gemma.mmproj", ""),
        ("gemma gemma-edge gemma-edge.mmproj", ""),
        ("Qwen3.5-4B Qwen3.6-4B mmproj-Qwen3.6-4B-F16", ""),
        ("plain imatrix", ""),
    ],
)
def test_an_mmproj_is_told_by_its_name(files, expected):
    """The model is the first file."""
    certain, shared = projectors_near(names(files)[0], names(files))
    assert (certain[:1], shared) == (names(expected), [])
    assert published_projector(names(files)[0], names(files)) == next(iter(names(expected)), None)


def test_only_a_repository_vouches_for_an_mmproj_of_another_name():
    files = names("my-tune-Q8_0 mmproj-gemma-3-4b-f16")
    assert projectors_near(files[0], files) == ([], []) and published_projector(files[0], files) == files[1]


def test_it_is_found_beside_a_model_or_a_link_to_one(tmp_path):
    model, mmproj = write_seeing_model(tmp_path, "gemma3")
    (tmp_path / "Q8_0").mkdir()
    (tmp_path / "links").mkdir()
    (link := tmp_path / "links/favourite.gguf").symlink_to(model)
    for path in (model, link, shutil.copy(model, tmp_path / "Q8_0/gemma3-Q8_0.gguf")):
        assert has_projector(open_gguf(path)) and find_projector(open_gguf(path)) == mmproj
    mmproj.unlink()
    assert not has_projector(open_gguf(model))
    with pytest.raises(Unsupported, match="--mmproj"):
        find_projector(open_gguf(model))


def test_a_nameless_mmproj_among_several_models_goes_by_its_header(tmp_path):
    own, other = (write_tiny_model(tmp_path / f"{n}.gguf", "gemma3", metadata={"general.name": n}) for n in "ab")
    mmproj = write_mmproj(tmp_path / "mmproj-F16.gguf", "gemma3", metadata={"general.name": "a"})
    assert find_projector(open_gguf(own)) == mmproj and not has_projector(open_gguf(other))


def test_one_that_does_not_suit_is_no_feature_and_says_why(tmp_path, tiny_model):
    model = open_gguf(write_tiny_model(tmp_path / "a.gguf", "llama"))
    write_mmproj(tmp_path / "mmproj-F16.gguf", "gemma3")
    assert not has_projector(model)
    with pytest.raises(ModelMismatch, match="feeds gemma3"):
        find_projector(model)
    with pytest.raises(Unsupported, match="takes no images: it is gpt2"):
        find_projector(open_gguf(tiny_model("gpt2")))


def test_ollamas_projector_layer_is_found_and_its_own_layout_is_refused(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (manifests := tmp_path / "manifests/registry/library/x").mkdir(parents=True)
    model, mmproj = write_tiny_model(blobs / "sha256-1", "gemma3"), write_mmproj(blobs / "sha256-2", "gemma3")
    whole = write_tiny_model(blobs / "sha256-3", "gemma3", tensors={"v.post_ln.weight": np.ones(4)})
    (manifests / "damaged").write_text("{")
    for tag, digests in ("a", {"model": 1, "projector": 2}), ("b", {"model": 3}):
        layers = [
            {"mediaType": f"application/vnd.ollama.image.{k}", "digest": f"sha256:{n}"} for k, n in digests.items()
        ]
        (manifests / tag).write_text(json.dumps({"layers": layers}))
    assert find_projector(open_gguf(model)) == mmproj
    with pytest.raises(Unsupported, match="ollama's own layout"):
        find_projector(open_gguf(whole))


FIND = """
import sys
from tokend.kernels.errors import TokendError
from tokend.models.fetch import resolve_model
from tokend.models.gguf_file import open_gguf
from tokend.models.vision.finding import find_projector, has_projector
model = open_gguf(resolve_model(sys.argv[1]))
try:
    print(has_projector(model), find_projector(model).name if sys.argv[2:] else "")
except TokendError as error:
    print(error.code)
"""


@pytest.fixture
def hub(tmp_path):
    """With a repository of two quantizations and their mmproj. `run` is a new Python process that uses it."""
    with serving_hub(tmp_path) as server:
        (folder := server.root / "a/b").mkdir(parents=True)
        for quant in ("Q4_0", "Q8_0"):
            write_tiny_model(folder / f"b-{quant}.gguf", "gemma3", kind=quant)
        write_mmproj(folder / "mmproj-F16.gguf", "gemma3")

        def run(*arguments, **variables):
            own = {"TOKEND_CACHE": str(tmp_path / "cache"), "XDG_RUNTIME_DIR": str(tmp_path)}
            settings = os.environ | server.variables | own | variables
            result = subprocess.run([sys.executable, "-P", *arguments], env=settings, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr
            return result.stdout.strip()

        server.run, server.tokend = run, lambda *arguments: run("-m", "tokend.daemon", *arguments)
        yield server


def test_it_is_downloaded_when_first_needed_and_then_needs_no_network(hub, tmp_path):
    assert hub.run("-c", FIND, "a/b") == "True" and hub.fetched == {"b-Q8_0.gguf"}
    assert hub.run("-c", FIND, "a/b", "fetch", HF_HUB_OFFLINE="1") == "io_error"
    next(tmp_path.glob("cache/models/a--b/*.mmproj")).unlink()  # as in a cache from before tokend knew of images
    assert hub.run("-c", FIND, "a/b", "fetch") == "False mmproj-F16.gguf"
    before = hub.requests
    assert hub.run("-c", FIND, "a/b", "fetch") == "True mmproj-F16.gguf" and hub.requests == before


def test_one_of_an_unknown_kind_is_not_downloaded(hub):
    write_mmproj(hub.root / "a/b/mmproj-F16.gguf", "gemma3", metadata={"clip.projector_type": "mlp"})
    assert hub.tokend("pull", "a/b").endswith("b-Q8_0.gguf") and hub.fetched == {"b-Q8_0.gguf"}


def test_it_is_pulled_and_counted_with_its_models_and_goes_with_the_last(hub, tmp_path):
    hub.tokend("pull", "a/b", "a/b:Q4_0")
    sizes = {path.name: path.stat().st_size for path in (hub.root / "a/b").iterdir()}
    rows = [row for row in json.loads(hub.tokend("models", "--json")) if row["bytes"]]
    assert [row["bytes"] - sizes["mmproj-F16.gguf"] for row in rows] == [sizes["b-Q8_0.gguf"], sizes["b-Q4_0.gguf"]]
    hub.tokend("rm", "--leftovers", "a/b:Q4_0")
    assert sorted(path.name for path in tmp_path.glob("hf/**/*.gguf")) == ["b-Q8_0.gguf", "mmproj-F16.gguf"]
    hub.tokend("rm", "a/b")
    assert not [*tmp_path.glob("hf/hub/models--*"), *tmp_path.glob("cache/models/*")]
