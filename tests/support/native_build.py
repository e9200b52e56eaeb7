"""For tests that compile the kernels in another way. As a pytest plugin, it runs them from SANITIZED_KERNELS."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np

NATIVE = Path(__file__).parents[2] / "kernels/cpu/native"
FLAGS = ["-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-pthread", "-Wall", "-Werror"]
SANITIZE = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-DUNROLL="]


def pytest_load_initial_conftests():
    """Any later hook would be too late, since a conftest loads the library as it is imported."""
    from tokend.kernels.cpu import library, machine

    def allocate_exactly(region, size, purpose):
        """AddressSanitizer guards the ends of heap blocks, but not of mappings."""
        block = np.zeros(size + 64, np.uint8)
        region.bytes = block[-block.ctypes.data % 64 :][:size]
        region.address = region.bytes.ctypes.data

    del os.environ["LD_PRELOAD"]  # or the compiler that a test starts would run under the sanitizer too, slowly
    library.find_spec = lambda _: SimpleNamespace(origin=os.environ["SANITIZED_KERNELS"])
    machine.Region.__init__ = allocate_exactly
    assert library.library()._name == os.environ["SANITIZED_KERNELS"]
