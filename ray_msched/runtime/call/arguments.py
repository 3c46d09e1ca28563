"""Converting what a user passed into what a kernel takes, or saying why not."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ray_msched.codegen.program import Argument
from ray_msched.errors import Error
from ray_msched.ir.dtypes import numpy_dtype


def is_tensor(value: object) -> bool:
    """Whether `value` is a torch tensor. Whoever has one has imported torch already."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_input(value: Any, argument: Argument, role: str) -> np.ndarray:
    """`value` as a contiguous, aligned array in native byte order; copied only if it is not one."""
    if type(value) in (bool, int, float) and argument.shape == ():
        value = _weak_scalar(value, argument, role)
    elif isinstance(value, np.generic):
        value = np.asarray(value)
    return np.require(_checked(value, argument, role), numpy_dtype(argument.dtype), ["C", "A"])


def as_output(value: Any, argument: Argument, role: str) -> np.ndarray:
    """A view of `value`'s own memory, in whatever layout it has."""
    array = _checked(value, argument, role)
    is_broadcast = any(n > 1 and not stride for n, stride in zip(array.shape, array.strides, strict=True))
    if not array.flags.writeable or (is_broadcast and array.size) or (is_tensor(value) and value.is_neg()):
        raise Error(f"{_label(argument, role)} is read-only or broadcast. Pass an array that can be written.")
    return array


def tensor_to_array(tensor: Any, label: str) -> np.ndarray:
    torch = sys.modules["torch"]
    if not tensor.is_cpu:
        raise Error(f"{label} is on {tensor.device}, and this kernel runs on the CPU. Pass tensor.cpu().")
    _require_no_grad(tensor, label)
    try:
        plain = tensor.detach().resolve_neg()
        if plain.dtype is torch.bfloat16:
            return plain.view(torch.int16).numpy().view(numpy_dtype("bfloat16"))
        return plain.numpy()
    except (RuntimeError, TypeError) as error:
        raise Error(f"{label} cannot be read as an array ({error}). Pass a plain, dense tensor.") from None


def require_gpu_tensor(value: Any, argument: Argument, role: str, device: Any) -> None:
    label = _label(argument, role)
    if not is_tensor(value) or value.device != device or value.layout is not sys.modules["torch"].strided:
        raise Error(f"{label} is not a dense tensor on {device}, as other arguments are. Move it there.")
    _require_no_grad(value, label)
    dtype = str(value.dtype).removeprefix("torch.")
    _require_type(tuple(value.shape), dtype, argument, label, f".to(torch.{argument.dtype})")


def _require_no_grad(tensor: Any, label: str) -> None:
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise Error(
            f"{label} requires grad, and kernels have no backward pass. "
            "Call under torch.no_grad(), or pass tensor.detach()."
        )


def array_to_tensor(array: np.ndarray) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.kind == "V":  # bfloat16, without importing ml_dtypes to ask
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _checked(value: Any, argument: Argument, role: str) -> np.ndarray:
    label = _label(argument, role)
    if is_tensor(value):
        array, convert = tensor_to_array(value, label), f".to(torch.{argument.dtype})"
    elif isinstance(value, np.ndarray) and not np.ma.isMaskedArray(value):
        array, convert = np.asarray(value), f".astype({argument.dtype!r})"
    else:
        raise Error(f"{label} is a {type(value).__name__}. Pass a plain NumPy array or a torch tensor.")
    _require_type(array.shape, array.dtype.name, argument, label, convert)
    return array


def _require_type(shape: tuple[int, ...], dtype: str, argument: Argument, label: str, convert: str) -> None:
    if shape != argument.shape:
        raise Error(
            f"{label} has shape {shape}, and must have shape {argument.shape}. "
            "A kernel serves one shape: build or tune another for this one, or declare an ms.size."
        )
    if dtype != argument.dtype:
        raise Error(f"{label} has dtype {dtype}, and must be {argument.dtype}. Use {convert}.")


def _weak_scalar(value: float, argument: Argument, role: str) -> np.ndarray:
    dtype = numpy_dtype(argument.dtype)
    try:
        if "float" in argument.dtype or np.result_type(dtype, value) == dtype:
            return np.array(value, dtype)
    except OverflowError:
        pass
    raise Error(f"{_label(argument, role)} is {value!r}, which does not fit {dtype}. Pass one that does.")


def _label(argument: Argument, role: str) -> str:
    return f"{role} ({argument.name!r})" if argument.name else role
