"""What can be known of an NVIDIA GPU before torch is installed or imported.

The launcher loads this file by its path, so it uses the standard library alone.
"""

import ctypes
import os
import sysconfig
from typing import NamedTuple

OLDEST_CAPABILITY = (8, 0)
_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


class CardIdentity(NamedTuple):
    name: str
    capability: tuple[int, int]
    cuda: tuple[int, int]  # the newest version that its driver runs


def _started_driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return None if driver.cuInit(0) else driver


def count_gpus() -> int:
    """The driver knows about CUDA_VISIBLE_DEVICES and containers."""
    driver, count = _started_driver(), ctypes.c_int(0)
    return 0 if driver is None or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def card(index: int) -> CardIdentity | None:
    driver, name = _started_driver(), ctypes.create_string_buffer(256)
    device, version, major, minor = (ctypes.c_int(0) for _ in range(4))
    if driver is None or driver.cuDeviceGet(ctypes.byref(device), index):
        return None
    driver.cuDriverGetVersion(ctypes.byref(version))
    driver.cuDeviceGetName(name, len(name), device)
    for part, attribute in zip((major, minor), _CAPABILITY_ATTRIBUTES, strict=True):
        driver.cuDeviceGetAttribute(ctypes.byref(part), attribute, device)
    cuda = version.value // 1000, version.value % 1000 // 10
    return CardIdentity(name.value.decode(errors="replace"), (major.value, minor.value), cuda)


def obstacle(index: int) -> str | None:
    """Why the kernels cannot run on that GPU, whichever torch is installed."""
    if (found := card(index)) is None:
        if count := count_gpus():
            return f"the GPUs here are numbered 0 to {count - 1}"
        return "NVIDIA's driver finds no GPU (see what `nvidia-smi` says)"
    if found.capability < OLDEST_CAPABILITY:
        has, needs = dotted(found.capability), dotted(OLDEST_CAPABILITY)
        return f"the {found.name} has compute capability {has}, and the kernels need {needs} or more"
    # Where Triton looks. INCLUDEPY names the place where Python was built, from which it may have been moved.
    if not os.path.exists(os.path.join(sysconfig.get_path("include", "posix_prefix"), "Python.h")):
        return "Triton needs Python.h to compile its launcher (install python3-dev, or python3-devel on Fedora)"
    return None


def dotted(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))
