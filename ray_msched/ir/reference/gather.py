"""Reading an array at arrays of indices."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ray_msched.ir.reference.estimate import Array


def gather(array: np.ndarray, indices: Sequence[Array], ndim: int) -> np.ndarray:
    """`array[indices]` as `ndim` contiguous dimensions, floats widened.

    An index that is out of range is clipped: it lies in an arm that is not picked, or the caller reports it.
    """
    dtype = array.dtype if array.dtype.kind in "biu" else np.float64
    if not array.size:
        return np.zeros((1,) * ndim, dtype)
    if not indices:
        return array.astype(dtype).reshape((1,) * ndim)
    inside = [np.clip(index, 0, extent - 1) for index, extent in zip(indices, array.shape, strict=True)]
    view = _strided_view(array, inside)
    return np.ascontiguousarray(array[tuple(inside)] if view is None else view, dtype)


def _strided_view(array: np.ndarray, indices: Sequence[Array]) -> np.ndarray | None:
    """The same without fancy indexing, which is many times slower, if each index advances evenly."""
    strides = [0] * indices[0].ndim
    for index, stride in zip(indices, array.strides, strict=True):
        for dim, length in enumerate(index.shape):
            if length > 1:
                steps = np.diff(index, axis=dim)
                if steps.min() != steps.max():
                    return None
                strides[dim] += int(steps.flat[0]) * stride
    first = array[tuple(slice(index.flat[0], None) for index in indices)]
    shape = np.broadcast_shapes(*(index.shape for index in indices))
    return as_strided(first.view(f"u{array.itemsize}"), shape, strides, writeable=False).view(array.dtype)
