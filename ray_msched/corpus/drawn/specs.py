"""The named operators, at random shapes."""

from __future__ import annotations

from random import Random

from ray_msched.corpus.drawn.extents import extent


def _matmul(rng: Random) -> str:
    m, n, k = (extent(rng, 24, 1024) for _ in range(3))
    return f"matmul:m={m},n={n},k={k},constant={rng.random() < 0.3}"


def _batch_matmul(rng: Random) -> str:
    m, n, k = (extent(rng, 16, 256) for _ in range(3))
    if rng.random() < 0.3:
        return f"transpose_batch_matmul:seq={m},heads={rng.randint(2, 16)},dim={extent(rng, 16, 128)}"
    return f"batch_matmul:batch={rng.choice([1, 2, 3, 6, 12, 32])},m={m},n={n},k={k}"


def _dense(rng: Random) -> str:
    shape = f"m={extent(rng, 1, 256)},n={extent(rng, 128, 3072)},k={extent(rng, 128, 3072)}"
    return f"dense:{shape},activation={rng.choice(['none', 'relu', 'gelu'])},constant={rng.random() < 0.7}"


def _window(rng: Random, kernels: tuple[int, ...] = (1, 3, 3, 3, 5, 7)) -> str:
    kernel, dilation = rng.choice(kernels), rng.choice([1, 1, 1, 1, 2])
    return f"kernel={kernel},stride={rng.choice([1, 1, 2])},padding={kernel // 2},dilation={dilation}"


def _image(rng: Random, least: int, most: int) -> str:
    side = extent(rng, least, most)
    return f"n={rng.choice([1, 1, 1, 2])},h={side},w={side}"


def _conv1d(rng: Random) -> str:
    return (
        f"conv1d:w={extent(rng, 50, 3000)},ci={extent(rng, 8, 256)},co={extent(rng, 16, 256)},{_window(rng)}"
    )


def _conv2d(rng: Random) -> str:
    is_first_layer = rng.random() < 0.25
    image = _image(rng, 64, 300) if is_first_layer else _image(rng, 7, 96)
    inputs = rng.choice([1, 3, 3, 4]) if is_first_layer else extent(rng, 16, 512)
    rest = rng.choice(["", ",bias=true,activation=relu,constant=true"])
    return f"conv2d:{image},ci={inputs},co={extent(rng, 16, 384)},{_window(rng)}{rest}"


def _grouped(rng: Random) -> str:
    groups = rng.choice([2, 3, 4, 8, 16, 32])
    ci, co = (groups * rng.choice([4, 8, 12, 16, 24, 32, 64]) for _ in range(2))
    rest = f"groups={groups},constant={rng.random() < 0.4}"
    return f"conv2d:{_image(rng, 7, 80)},ci={ci},co={co},{_window(rng, (1, 3, 3, 3, 5))},{rest}"


def _depthwise(rng: Random) -> str:
    rest = f"multiplier={rng.choice([1, 1, 1, 2])},constant={rng.random() < 0.4}"
    return (
        f"depthwise_conv2d:{_image(rng, 7, 150)},c={extent(rng, 8, 768)},{_window(rng, (3, 3, 5, 7))},{rest}"
    )


def _winograd(rng: Random) -> str:
    channels = f"ci={extent(rng, 16, 192)},co={extent(rng, 16, 192)}"
    return f"conv2d:{_image(rng, 8, 48)},{channels},constant=true,tolerance=1e-4"


def _transposed(rng: Random) -> str:
    channels = f"ci={extent(rng, 16, 384)},co={extent(rng, 16, 256)}"
    return f"conv2d_transpose:{_image(rng, 3, 32)},{channels},kernel={rng.choice([2, 3, 4, 4])}"


def _rows(rng: Random) -> str:
    name = rng.choice(
        ["softmax:", "softmax:", "layer_norm:", "rms_norm:", f"norm:batch={extent(rng, 1, 8)},"]
    )
    return f"{name}m={extent(rng, 8, 1024)},n={extent(rng, 32, 2048)}"


def _attention(rng: Random) -> str:
    shape = f"heads={rng.randint(1, 8)},seq={extent(rng, 32, 600)},dim={rng.choice([32, 40, 64, 96, 128])}"
    return f"attention:{shape},causal={rng.random() < 0.5}{rng.choice(['', ',tolerance=1e-4'])}"


def _sized(rng: Random) -> str:
    most, (n, k) = extent(rng, 24, 200), (extent(rng, 64, 768) for _ in range(2))
    span = f"{max(most // rng.choice([3, 8]), 1)}..{most}"
    return rng.choice([f"dense:m={span},n={n},k={k},constant=true", f"layer_norm:m={span},n={n}"])


def _conv3d(rng: Random) -> str:
    channels = f"ci={extent(rng, 3, 48)},co={extent(rng, 16, 64)}"
    return f"conv3d:d={rng.randint(5, 12)},{_image(rng, 10, 40)},{channels},{_window(rng, (3,))}"


def _pool(rng: Random) -> str:
    window = rng.choice(["kernel=2,stride=2,padding=0", "kernel=3,stride=2", "kernel=3,stride=1"])
    return f"{rng.choice(['max', 'avg'])}_pool2d:{_image(rng, 14, 128)},c={extent(rng, 16, 256)},{window}"


FAMILIES = {
    "matmul": _matmul,
    "batch_matmul": _batch_matmul,
    "dense": _dense,
    "conv1d": _conv1d,
    "conv2d": _conv2d,
    "grouped": _grouped,
    "depthwise": _depthwise,
    "winograd": _winograd,
    "transposed": _transposed,
    "rows": _rows,
    "attention": _attention,
    "sized": _sized,
    "conv3d": _conv3d,
    "pool": _pool,
}
