"""The libraries that people use for the work in real_work.py, each at its best.

A peer takes the inputs, the outputs to write into and the case's options, and returns the call to time.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from experiments.real_work import BINOMIAL, MASKS

Call = Callable[[], Any]
PEERS: dict[str, dict[str, Callable[..., Call]]] = {}

_THREADS = int(os.environ.get("OMP_NUM_THREADS", os.cpu_count() or 1))


def peer(library: str, *cases: str) -> Callable[[Callable[..., Call]], Callable[..., Call]]:
    def register(function: Callable[..., Call]) -> Callable[..., Call]:
        for case in cases:
            PEERS.setdefault(case, {})[library] = function
        return function

    return register


@peer(
    "OpenCV",
    "blur",
    "blur_u8",
    "unsharp",
    "unsharp_rgb_u8",
    "harris",
    "dilate",
    "pyramid_down",
    "grey",
    "transpose",
)
def opencv(
    case: str, image: np.ndarray, out: np.ndarray, border: str = "clamp", size: int = 5, **_: Any
) -> Call:
    import cv2

    cv2.setNumThreads(_THREADS)
    edge, soft = (
        {"clamp": cv2.BORDER_REPLICATE, "reflect": cv2.BORDER_REFLECT_101}[border],
        np.empty_like(image),
    )

    def blurred(into: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur(image, (5, 5), 0, dst=into, borderType=edge)

    window = np.ones((size, size), "uint8")
    return {
        "blur": lambda: blurred(out),
        "unsharp": lambda: cv2.addWeighted(image, 2, blurred(soft), -1, 0, dst=out),
        "harris": lambda: cv2.cornerHarris(image, 3, 3, 0.04, dst=out, borderType=edge),
        "dilate": lambda: cv2.dilate(image, window, dst=out, borderType=edge),
        "pyramid": lambda: cv2.pyrDown(image, dst=out),
        "grey": lambda: cv2.cvtColor(image, cv2.COLOR_RGB2GRAY, dst=out),
        "transpose": lambda: cv2.transpose(image, dst=out),
    }[case.partition("_")[0]]


@peer("Halide", "blur", "blur_u8", "unsharp", "unsharp_rgb_u8", "harris")
def halide(case: str, image: np.ndarray, out: np.ndarray, border: str = "clamp", **_: Any) -> Call:
    """Scheduled by Adams2019, with every bound and stride known."""
    os.environ["HL_NUM_THREADS"] = str(_THREADS)
    import halide as hl

    # A pixel's channels lie side by side, so they are a part of the row.
    (height, width), channels = image.shape[:2], image[0, 0].size
    rows, written = (hl.Buffer(each.reshape(height, -1)) for each in (image, out))
    given, axes = hl.ImageParam(rows.type(), 2), [hl.Var("x"), hl.Var("y")]
    x, y = axes

    def stage(value: Any) -> Any:
        function = hl.Func()
        function[axes] = value
        return function

    def inside(index: Any, extent: int) -> Any:
        if border == "reflect":
            mirrored = extent - 1 - hl.i32(hl.abs(extent - 1 - hl.i32(hl.abs(index))))
            return hl.clamp(
                hl.select((index < 0) | (index >= extent), mirrored, hl.likely(index)), 0, extent - 1
            )
        return hl.clamp(hl.likely(index), 0, extent - 1)

    def at(source: Any, dy: int = 0, dx: int = 0) -> Any:
        beside = inside(x + dx, width)
        if channels > 1:
            moved = x + dx * channels
            is_out = (moved < 0) | (moved >= width * channels)
            edge = inside(x / channels + dx, width) * channels + x % channels
            beside = hl.clamp(hl.select(is_out, edge, hl.likely(moved)), 0, width * channels - 1)
        return source[beside if dx else x, inside(y + dy, height) if dy else y]

    if case == "harris":
        sobel = {-1: 1, 0: 2, 1: 1}
        gx = stage(sum(w * (at(given, d, 1) - at(given, d, -1)) for d, w in sobel.items()) * hl.f32(1 / 12))
        gy = stage(sum(w * (at(given, 1, d) - at(given, -1, d)) for d, w in sobel.items()) * hl.f32(1 / 12))
        products = [stage(at(first) * at(second)) for first, second in ((gx, gx), (gx, gy), (gy, gy))]
        a, b, c = (at(stage(sum(at(each, dy, dx) for dy in sobel for dx in sobel))) for each in products)
        value = a * c - b * b - hl.f32(0.04) * (a + c) * (a + c)
    else:
        is_bytes = image.dtype == np.uint8
        taps = [(d, w if is_bytes else hl.f32(w / 16)) for d, w in enumerate(BINOMIAL, -2)]
        across = stage(sum(w * (hl.u16 if is_bytes else hl.f32)(at(given, 0, d)) for d, w in taps))
        value = sum(w * at(across, d) for d, w in taps)
        value = hl.u8((value + 128) >> 8) if is_bytes else value
        if case.startswith("unsharp"):
            value = (
                hl.u8(hl.clamp(2 * hl.i16(at(given)) - hl.i16(value), 0, 255))
                if is_bytes
                else 2 * at(given) - value
            )
    result = stage(value)
    for dim, (axis, extent) in enumerate(zip(axes, (width * channels, height), strict=True)):
        result.set_estimate(axis, 0, extent)
        given.dim(dim).set_bounds(0, extent).set_estimate(0, extent)
        result.output_buffer().dim(dim).set_bounds(0, extent)
    hl.load_plugin(str(next(Path(hl.__file__).parent.rglob("libautoschedule_adams2019.so"))))
    pipeline, target = hl.Pipeline(result), hl.get_host_target()
    pipeline.apply_autoscheduler(target, hl.AutoschedulerParams("Adams2019", {"parallelism": str(_THREADS)}))
    compiled = pipeline.compile_to_callable([given], target)
    return lambda: (compiled(rows, written), out)[1]


@peer("NumPy", "matvec")
def numpy_matvec(case: str, matrix: np.ndarray, vector: np.ndarray, out: np.ndarray, **_: Any) -> Call:
    return lambda: np.matmul(matrix, vector, out=out)


@peer("PyTorch", "matvec", "embedding_bag", "matvec_int4")
def pytorch(case: str, *arrays: np.ndarray, group: int = 128, **_: Any) -> Call:
    import torch

    torch.set_grad_enabled(False)
    first, second, *rest, out = map(torch.from_numpy, arrays)
    if case == "matvec":
        return lambda: torch.mv(first, second, out=out)
    if case == "embedding_bag":
        words, starts = second.reshape(-1), torch.arange(0, second.numel(), second.shape[1])
        return lambda: torch.nn.functional.embedding_bag(words, first, starts, mode="sum")
    codes = torch.stack([first & 15, first >> 4], -1).reshape(len(first), -1).int()
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    # Its fast path takes bfloat16.
    scales, x = (
        torch.stack([second.T, torch.zeros_like(second.T)], -1).bfloat16().contiguous(),
        rest[0][None].bfloat16(),
    )
    return lambda: torch.ops.aten._weight_int4pack_mm_for_cpu(x, packed, group, scales)[0].float()


@peer("ONNX Runtime in uint8", "matmul_int8")
def onnx_runtime_unsigned(case: str, x: np.ndarray, w: np.ndarray, out: np.ndarray, **_: Any) -> Call:
    """With zero points. uint8 times int8 is faster still without VNNI, but saturates."""
    return onnx_runtime(case, x.view("uint8") ^ 128, w.view("uint8") ^ 128, out)


@peer("ONNX Runtime", "matmul_int8")
def onnx_runtime(case: str, x: np.ndarray, w: np.ndarray, out: np.ndarray, **_: Any) -> Call:
    import onnx
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    values = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in (("x", x), ("y", out))
    ]
    node = onnx.helper.make_node("MatMulInteger", ["x", "w", "zero", "zero"], ["y"])
    constants = [
        onnx.numpy_helper.from_array(*each)
        for each in ((w, "w"), (np.array(128 * (x.dtype == np.uint8), x.dtype), "zero"))
    ]
    graph = onnx.helper.make_graph([node], case, values[:1], values[1:], constants)
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 13)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _THREADS
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cpu", 0, out.dtype, out.shape, out.ctypes.data)
    return lambda: (session.run_with_iobinding(binding), out)[1]


@peer(
    "PyTorch",
    "attention",
    "convolution",
    "chain",
    "cumsum",
    "centroid_sums",
    "nearest_centre",
    "selective_scan",
)
def pytorch_algorithms(case: str, *arrays: np.ndarray, mask: str = "causal", **_: Any) -> Call:
    import torch
    import torch.nn.functional as F

    torch.set_grad_enabled(False)
    *inputs, out = map(torch.from_numpy, arrays)
    first, last = inputs[0], inputs[-1]
    if case == "attention":
        places = torch.arange(first.shape[1])
        seen = MASKS[mask](places[:, None], places) if mask == "window" else None
        return lambda: F.scaled_dot_product_attention(
            *(each[None] for each in inputs), seen, is_causal=mask == "causal"
        )[0]
    if case == "convolution":
        from experiments.peers import torch_peer

        _, side, _, channels = first.shape
        return torch_peer(f"conv2d:h={side},w={side},ci={channels},co={channels}", inputs)
    if case == "chain":
        between = torch.empty_like(out)
        return lambda: torch.mm(torch.mm(first, inputs[1], out=between), last, out=out)
    if case == "cumsum":
        return lambda: torch.cumsum(first, 1, out=out)
    if case == "centroid_sums":
        return lambda: out.zero_().index_add_(0, last, first)
    if case == "nearest_centre":
        scores = torch.empty(len(first), len(last))
        return lambda: np.argmin(
            torch.addmm(last.square().sum(1), first, last.T, alpha=-2, out=scores).numpy(), 1, out=arrays[-1]
        )
    x, deltas, rates, into, out_of = inputs

    def loop() -> Any:
        hidden, sizes, decays = torch.zeros_like(rates), deltas.abs(), -rates.abs()
        driven = sizes * x
        for t in range(len(x)):
            hidden.mul_((sizes[t, :, None] * decays).exp_()).addr_(driven[t], into[t])
            torch.mv(hidden, out_of[t], out=out[t])
        return out

    return loop
