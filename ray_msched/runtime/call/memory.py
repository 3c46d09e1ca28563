"""Arrays at chosen addresses."""

from __future__ import annotations

import ctypes
import math
import mmap

import numpy as np

from ray_msched.codegen.program import ALIGNMENT, Argument
from ray_msched.errors import OutOfMemory
from ray_msched.ir.dtypes import numpy_dtype


def address(array: np.ndarray) -> int:
    return array.ctypes.data


def size_in_bytes(argument: Argument) -> int:
    return math.prod(argument.shape) * numpy_dtype(argument.dtype).itemsize


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype, offset: int = 0) -> np.ndarray:
    """An array that starts `offset` bytes into a cache line."""
    size = math.prod(shape) * dtype.itemsize
    try:
        block = np.empty(size + ALIGNMENT, np.uint8)
    except MemoryError:
        raise OutOfMemory(
            f"The kernel needs {size / 2**30:,.1f} GiB for {dtype}{list(shape)}, which does not fit in "
            "memory. Compute it in smaller pieces or, for an output, pass a np.memmap as out=."
        ) from None
    start = ctypes.addressof(ctypes.c_char.from_buffer(block.data))  # several times quicker than block.ctypes
    return np.ndarray(shape, dtype, block, (offset - start) % ALIGNMENT)


def aligned_copy(array: np.ndarray, offset: int = 0) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype, offset)
    copy[...] = array
    return copy


def aligned_bytes(count: int) -> np.ndarray:
    return aligned_empty((count,), np.dtype(np.uint8))


def fenced_copy(array: np.ndarray) -> np.ndarray:
    """A copy that ends at an unreadable page, so that reading past it faults. NaNs come before it."""
    page = mmap.PAGESIZE
    fence = (array.nbytes // page + 2) * page
    block = np.frombuffer(mmap.mmap(-1, fence + page, flags=mmap.MAP_PRIVATE), np.uint8)
    block[: fence - array.nbytes] = 0xFF
    copy = np.ndarray(array.shape, array.dtype, block, fence - array.nbytes)
    copy[...] = array
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(address(block) + fence), ctypes.c_size_t(page), 0)
    return copy
