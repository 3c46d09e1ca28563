"""Which of TVM's operator definitions computes a workload."""

from __future__ import annotations

from typing import Any

from ray_msched.operators import parse_spec, workload

_WINDOW = "kernel stride padding"
# Ours -> the function in te_workload, and our parameters in the order of its arguments.
_DEFINITIONS = {
    "matmul": ("matmul", "m n k"),
    "batch_matmul": ("batch_matmul_nkkm", "batch m n k"),
    "transpose_batch_matmul": ("transpose_batch_matmul", "batch seq heads dim"),
    "conv1d": ("conv1d_nlc", f"n w ci co {_WINDOW} dilation groups"),
    "conv2d": ("conv2d_nhwc", f"n h w ci co {_WINDOW} dilation groups"),
    "conv3d": ("conv3d_ndhwc", f"n d h w ci co {_WINDOW} dilation groups"),
    "depthwise_conv2d": ("depthwise_conv2d_nhwc", f"n h w c {_WINDOW} dilation multiplier"),
    "conv2d_transpose": ("conv2d_transpose_nhwc", f"n h w ci co {_WINDOW}"),
    "conv2d_bn_relu": ("conv2d_nhwc_bn_relu", f"n h w ci co {_WINDOW} dilation"),
    "norm": ("norm_bmn", "batch m n"),
    "softmax": ("softmax_mn", "m n"),
}


def named_operator(spec: str) -> tuple[str, dict[str, Any]]:
    """The operator and its parameters; no name for a user's own function, which has no peers."""
    return ("", {}) if ".py:" in spec else parse_spec(spec)


def tvm_definition(spec: str) -> dict[str, Any] | None:
    """None where TVM's definition cannot state all of the spec, such as a bias or another dtype."""
    name, parameters = named_operator(spec)
    if name not in _DEFINITIONS:
        return None
    function, keys = _DEFINITIONS[name]
    stated = {key: parameters[key] for key in keys.split()}
    plain = workload(f"{name}:" + ",".join(f"{key}={value}" for key, value in stated.items()))
    if plain.structural_hash != workload(spec).structural_hash:
        return None
    return {"function": function, "arguments": list(stated.values())}
