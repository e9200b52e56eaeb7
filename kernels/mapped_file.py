"""A file mapped read-only, which can be found again from any array that views it."""

import mmap
import os
import weakref

import numpy as np
from numpy.typing import NDArray


class MappedFile(mmap.mmap):
    """It owns the descriptor from when it is made, and closes it once no view is left."""

    path: str  # with no links in it
    descriptor: int
    status: os.stat_result  # as it was when mapped
    address: int

    def __new__(cls, descriptor: int, path: str | os.PathLike[str]) -> "MappedFile":
        status = os.fstat(descriptor)
        file = super().__new__(cls, descriptor, 0, access=mmap.ACCESS_READ)
        file.path, file.descriptor, file.status = os.path.realpath(path), descriptor, status
        file.address = np.frombuffer(file, np.uint8).ctypes.data
        weakref.finalize(file, os.close, descriptor)
        return file


def file_of(array: NDArray[np.uint8]) -> MappedFile | None:
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, MappedFile) else None
