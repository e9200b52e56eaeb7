"""The VNNI kernels on a CPU that has only AVX2, compiled from tests/kernels/cpu/emulated_vnni.c."""

import ctypes
import os
import subprocess
from pathlib import Path

import pytest
from native_build import FLAGS, NATIVE, SANITIZE
from programs import require, require_file

from tokend.kernels.cpu.library import instruction_sets, library

LANES = {"avx_vnni": 8, "avx512_vnni": 16}
SOURCE = Path(__file__).parents[1] / "kernels/cpu/emulated_vnni.c"


def build(folder, name):
    if "avx2" not in instruction_sets():
        pytest.skip("the emulation needs AVX2")
    require_file("/usr/include/simde/x86/avx512.h", "libsimde-dev")
    path = folder / f"{name}.so"
    options = ["-O1", "-DUNROLL=", f"-DLANES={LANES[name]}", "-mavx2", "-mfma", "-mf16c", "-Wno-psabi", "-I", NATIVE]
    options += SANITIZE if "SANITIZED_KERNELS" in os.environ else []
    sources = [SOURCE, NATIVE / "pool.c"]
    subprocess.run([require("gcc"), *options, *FLAGS, "-shared", "-fPIC", *sources, "-o", path], check=True)
    return path


def install(name, path, patch=setattr):
    """Puts it in the place of the library's own. Returns the number that its byte products are wrong by."""
    emulated = ctypes.CDLL(path)
    for symbol in (f"tk_supports_{name}", f"tk_run_{name}"):
        patch(library(), symbol, getattr(emulated, symbol))
    return ctypes.c_int.in_dll(emulated, "tk_fault")
