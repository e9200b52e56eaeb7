import functools
import os
import shutil
import signal
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from tokend.kernels.gpu.driver import count_gpus

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Without a GPU, its kernels run in Triton's interpreter. Triton reads this once, when anything first imports it.
if not (count_gpus() and import_module("torch").cuda.is_available()):
    os.environ["TRITON_INTERPRET"] = "1"

# A script's background job ignores SIGINT, and so would the programs that the tests interrupt.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def users_cache(tmp_path_factory):
    """Gives tokend, and each daemon that a test starts, a cache and settings of its own. Yields the user's cache."""
    before = os.environ.get("TOKEND_CACHE", "")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKEND_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.delenv("TOKEND_MODEL", raising=False)
        yield before
    # pytest keeps the folders of its last three runs, and these copies of models would be gigabytes in each.
    for folder in list(tmp_path_factory.getbasetemp().rglob("weights")):
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model("qwen3", seed=1, kind="Q8_0", layers=4)` is the path of a shared file: copy it to change it."""
    from tiny_models import write_tiny_model

    @functools.cache
    def make(variant="llama", **options):
        return write_tiny_model(tmp_path_factory.mktemp("model") / f"{variant}.gguf", variant, **options)

    return make


@pytest.fixture(scope="session")
def fake_gpu(tmp_path_factory):
    """`fake_gpu("8 6 13000")` is the variables under which a new process finds that capability and CUDA version."""
    if sys.platform != "linux":
        pytest.skip("NVIDIA's driver is Linux's")
    folder, source = tmp_path_factory.mktemp("driver"), Path(__file__).parent / "support/fake_libcuda.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True)
    return lambda gpu: {"LD_LIBRARY_PATH": str(folder), "FAKE_GPU": gpu, "CUDA_VISIBLE_DEVICES": "0"}


@pytest.fixture(scope="session")
def hub_model(users_cache):
    """`hub_model("owner/repo:QUANT")` is a trained model, downloaded and converted once into the user's cache."""
    from tokend.models.fetch import resolve_model

    @functools.cache
    def fetch(spec):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TOKEND_CACHE", users_cache)
            return resolve_model(spec)

    return fetch


@pytest.fixture(scope="session")
def smol(hub_model):
    return hub_model(f"{SMOL}:Q8_0")
