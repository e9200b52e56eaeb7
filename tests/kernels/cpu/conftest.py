import ctypes
import functools

import emulated_vnni
import pytest
from digests import write_model

from tokend.kernels.cpu import backend
from tokend.kernels.cpu.library import instruction_sets, library

NATIVE_SETS = instruction_sets()
EMULATED_SETS = [
    pytest.param(name, marks=pytest.mark.xdist_group("vnni")) for name in emulated_vnni.LANES if name not in NATIVE_SETS
]


@pytest.fixture(scope="session")
def emulation(tmp_path_factory):
    """`emulation("avx_vnni")` is the path of a library."""
    return functools.cache(functools.partial(emulated_vnni.build, tmp_path_factory.mktemp("vnni")))


@pytest.fixture
def emulate(emulation, monkeypatch):
    return lambda name: emulated_vnni.install(
        name, emulation(name), functools.partial(monkeypatch.setattr, raising=False)
    )


@pytest.fixture
def folding(emulate, emulation, monkeypatch):
    """`folding(True)` makes AVX-512 take Winograd's products, which it otherwise does only on AMD's CPUs."""
    kernels = library()
    if "avx512_vnni" not in NATIVE_SETS:
        emulate("avx512_vnni")
        kernels = ctypes.CDLL(emulation("avx512_vnni"))
    return functools.partial(monkeypatch.setattr, ctypes.c_int.in_dll(kernels, "tk_avx512_folds"), "value")


@pytest.fixture(params=NATIVE_SETS + EMULATED_SETS)
def instruction_set(request, emulate, monkeypatch):
    if request.param not in NATIVE_SETS:
        emulate(request.param)
    if request.param == "avx512_vnni":
        request.getfixturevalue("folding")(True)  # the way that has more to overflow
    monkeypatch.setenv("TOKEND_ISA", request.param)
    monkeypatch.setattr(backend, "_passes_trial", lambda *_: True)  # or AVX2 would stand in for faulty kernels
    return request.param


@pytest.fixture(scope="session")
def digest_model(tmp_path_factory):
    """`digest_model(name)` is the path of one of `digests.MODELS`."""
    return functools.cache(functools.partial(write_model, tmp_path_factory.mktemp("digests")))
