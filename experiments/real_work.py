"""Work beyond dense float32 operators, in the plain spelling that a user would write first."""

from __future__ import annotations

import math
from collections.abc import Sequence

import ray_msched as ms
from ray_msched.ir.expr import Expr

FULL_HD = (1080, 1920)
BINOMIAL = (1, 4, 6, 4, 1)
BORDERS = {
    "clamp": lambda i, n: ms.minimum(ms.maximum(i, 0), n - 1),
    "reflect": lambda i, n: n - 1 - ms.abs(n - 1 - ms.abs(i)),
    "wrap": lambda i, n: i % n,
}
MASKS = {"causal": lambda i, j: j <= i, "window": lambda i, j: (j <= i) & (i - j < 256)}


def pixel(
    image: ms.Tensor, place: Sequence[Expr], dy: object = 0, dx: object = 0, border: str = "clamp"
) -> Expr:
    y, x, *channel = place
    inside = BORDERS[border]
    return image[inside(y + dy, image.shape[0]), inside(x + dx, image.shape[1]), *channel]


def smoothed(image: ms.Tensor, weights: Sequence[float], dtype: str, border: str = "clamp") -> ms.Tensor:
    taps = list(enumerate(weights, -(len(weights) // 2)))
    across = ms.compute(
        image.shape,
        lambda *p: sum(w * pixel(image, p, 0, d, border).astype(dtype) for d, w in taps),
        "across",
    )
    return ms.compute(
        image.shape, lambda *p: sum(w * pixel(across, p, d, 0, border) for d, w in taps), "down"
    )


def blur(border: str = "clamp") -> ms.ComputeDAG:
    image = ms.placeholder(FULL_HD)
    return ms.ComputeDAG(image, smoothed(image, [w / 16 for w in BINOMIAL], "float32", border))


def blur_u8(border: str = "clamp", wide: str = "uint16") -> ms.ComputeDAG:
    image = ms.placeholder(FULL_HD, "uint8")
    total = smoothed(image, BINOMIAL, wide, border)
    return ms.ComputeDAG(image, ms.compute(FULL_HD, lambda *p: ((total[p] + 128) >> 8).astype("uint8")))


def unsharp() -> ms.ComputeDAG:
    image = ms.placeholder(FULL_HD)
    soft = smoothed(image, [w / 16 for w in BINOMIAL], "float32")
    return ms.ComputeDAG(image, ms.compute(FULL_HD, lambda *p: 2 * image[p] - soft[p]))


def unsharp_rgb_u8() -> ms.ComputeDAG:
    image = ms.placeholder((*FULL_HD, 3), "uint8")
    total = smoothed(image, BINOMIAL, "uint16")

    def sharpened(*p: Expr) -> Expr:
        value = 2 * image[p].astype("int16") - ((total[p] + 128) >> 8).astype("int16")
        return ms.minimum(ms.maximum(value, 0), 255).astype("uint8")

    return ms.ComputeDAG(image, ms.compute(image.shape, sharpened))


def harris() -> ms.ComputeDAG:
    image, sobel = ms.placeholder(FULL_HD), {-1: 1, 0: 2, 1: 1}
    gx = ms.compute(
        FULL_HD,
        lambda *p: (
            sum(w * (pixel(image, p, d, 1) - pixel(image, p, d, -1)) for d, w in sobel.items()) * (1 / 12)
        ),
        "gx",
    )
    gy = ms.compute(
        FULL_HD,
        lambda *p: (
            sum(w * (pixel(image, p, 1, d) - pixel(image, p, -1, d)) for d, w in sobel.items()) * (1 / 12)
        ),
        "gy",
    )

    def windowed(first: ms.Tensor, second: ms.Tensor) -> ms.Tensor:
        both = ms.compute(FULL_HD, lambda *p: first[p] * second[p], "product")
        return ms.compute(
            FULL_HD, lambda *p: sum(pixel(both, p, dy, dx) for dy in sobel for dx in sobel), "box"
        )

    a, b, c = windowed(gx, gx), windowed(gx, gy), windowed(gy, gy)
    return ms.ComputeDAG(
        image, ms.compute(FULL_HD, lambda *p: a[p] * c[p] - b[p] * b[p] - 0.04 * (a[p] + c[p]) ** 2)
    )


def dilate(size: int = 5) -> ms.ComputeDAG:
    image, dy, dx = ms.placeholder(FULL_HD, "uint8"), ms.reduce_axis(size), ms.reduce_axis(size)
    return ms.ComputeDAG(
        image,
        ms.compute(FULL_HD, lambda *p: ms.max(pixel(image, p, dy - size // 2, dx - size // 2), [dy, dx])),
    )


def pyramid_down() -> ms.ComputeDAG:
    image = ms.placeholder(FULL_HD, "uint8")
    total = smoothed(image, BINOMIAL, "uint16", "reflect")
    half = [n // 2 for n in FULL_HD]
    return ms.ComputeDAG(
        image, ms.compute(half, lambda y, x: ((total[2 * y, 2 * x] + 128) >> 8).astype("uint8"))
    )


def grey() -> ms.ComputeDAG:
    image, weights = ms.placeholder((*FULL_HD, 3), "uint8"), (9798, 19235, 3735)

    def luma(y: Expr, x: Expr) -> Expr:
        return (
            (sum(w * image[y, x, c].astype("int32") for c, w in enumerate(weights)) + 2**14) >> 15
        ).astype("uint8")

    return ms.ComputeDAG(image, ms.compute(FULL_HD, luma))


def transpose(n: int = 2048) -> ms.ComputeDAG:
    a = ms.placeholder((n, n))
    return ms.ComputeDAG(a, ms.compute((n, n), lambda i, j: a[j, i]))


def matvec(n: int = 4096) -> ms.ComputeDAG:
    matrix, vector, k = ms.placeholder((n, n)), ms.placeholder(n), ms.reduce_axis(n)
    return ms.ComputeDAG([matrix, vector], ms.compute(n, lambda i: ms.sum(matrix[i, k] * vector[k], k)))


def embedding_bag() -> ms.ComputeDAG:
    table, words, k = ms.placeholder((100_000, 128)), ms.placeholder((2048, 32), "int64"), ms.reduce_axis(32)
    return ms.ComputeDAG(
        [table, words], ms.compute((2048, 128), lambda bag, j: ms.sum(table[words[bag, k], j], k))
    )


def matmul_int8(n: int = 512) -> ms.ComputeDAG:
    x, w, k = ms.placeholder((n, n), "int8"), ms.placeholder((n, n), "int8", constant=True), ms.reduce_axis(n)
    return ms.ComputeDAG(
        [x, w], ms.compute((n, n), lambda i, j: ms.sum(x[i, k].astype("int32") * w[k, j].astype("int32"), k))
    )


def matvec_int4(n: int = 4096, group: int = 128, constant: bool = True) -> ms.ComputeDAG:
    pairs = ms.placeholder((n, n // 2), "uint8", constant=constant)
    scales, vector, k = (
        ms.placeholder((n, n // group), constant=constant),
        ms.placeholder(n),
        ms.reduce_axis(n),
    )
    codes = ms.compute(
        (n, n), lambda i, j: ms.where(j % 2 == 0, pairs[i, j // 2] & 15, pairs[i, j // 2] >> 4)
    )
    weights = ms.compute((n, n), lambda i, j: (codes[i, j].astype("float32") - 8) * scales[i, j // group])
    return ms.ComputeDAG(
        [pairs, scales, vector], ms.compute(n, lambda i: ms.sum(weights[i, k] * vector[k], k))
    )


def attention(mask: str = "causal", heads: int = 8, tokens: int = 1024, width: int = 64) -> ms.ComputeDAG:
    q, k, v = (ms.placeholder((heads, tokens, width)) for _ in range(3))
    c, t, square = ms.reduce_axis(width), ms.reduce_axis(tokens), (heads, tokens, tokens)
    scores = ms.compute(
        square, lambda h, i, j: ms.sum(q[h, i, c] * k[h, j, c], c) / math.sqrt(width), "scores"
    )
    if mask != "none":
        seen, whole = MASKS[mask], scores
        scores = ms.compute(square, lambda h, i, j: ms.where(seen(i, j), whole[h, i, j], -math.inf), "masked")
    peak = ms.compute(square[:2], lambda h, i: ms.max(scores[h, i, t], t), "peak")
    weights = ms.compute(square, lambda h, i, j: ms.exp(scores[h, i, j] - peak[h, i]), "weights")
    mass = ms.compute(square[:2], lambda h, i: ms.sum(weights[h, i, t], t), "mass")
    return ms.ComputeDAG(
        [q, k, v],
        ms.compute(q.shape, lambda h, i, x: ms.sum(weights[h, i, t] * v[h, t, x], t) / mass[h, i], "mixed"),
    )


def convolution(side: int = 56, channels: int = 64) -> ms.ComputeDAG:
    return ms.workload(f"conv2d:h={side},w={side},ci={channels},co={channels},constant=true")


def chain(n: int = 256) -> ms.ComputeDAG:
    (a, b, c), j, k = (ms.placeholder((n, n)) for _ in range(3)), ms.reduce_axis(n), ms.reduce_axis(n)
    return ms.ComputeDAG(
        [a, b, c], ms.compute((n, n), lambda i, m: ms.sum(a[i, j] * b[j, k] * c[k, m], [j, k]))
    )


def cumsum(rows: int = 256, n: int = 4096) -> ms.ComputeDAG:
    x, k = ms.placeholder((rows, n)), ms.reduce_axis(n)
    return ms.ComputeDAG(x, ms.compute(x.shape, lambda i, j: ms.sum(ms.where(k <= j, x[i, k], 0), k)))


def centroid_sums(n: int = 16384, centres: int = 256, width: int = 64) -> ms.ComputeDAG:
    points, labels, k = ms.placeholder((n, width)), ms.placeholder(n, "int64"), ms.reduce_axis(n)
    sums = ms.compute((centres, width), lambda m, j: ms.sum(ms.where(labels[k] == m, points[k, j], 0), k))
    return ms.ComputeDAG([points, labels], sums)


def nearest_centre(n: int = 16384, centres: int = 256, width: int = 64) -> ms.ComputeDAG:
    points, means = ms.placeholder((n, width)), ms.placeholder((centres, width))
    k, m = ms.reduce_axis(width), ms.reduce_axis(centres)
    distances = ms.compute((n, centres), lambda i, j: ms.sum((points[i, k] - means[j, k]) ** 2, k))
    return ms.ComputeDAG([points, means], ms.compute(n, lambda i: ms.argmin(distances[i, m], m)))


def selective_scan(steps: int = 2048, channels: int = 1536, state: int = 16) -> ms.ComputeDAG:
    """Mamba's. `rates` and `deltas` enter by their magnitudes, so that any inputs decay."""
    x, deltas, rates = (
        ms.placeholder((steps, channels)),
        ms.placeholder((steps, channels)),
        ms.placeholder((channels, state)),
    )
    into, out_of, n = ms.placeholder((steps, state)), ms.placeholder((steps, state)), ms.reduce_axis(state)

    def step(previous: ms.Tensor, t: Expr, c: Expr, s: Expr) -> Expr:
        delta = ms.abs(deltas[t, c])
        return ms.exp(-delta * ms.abs(rates[c, s])) * previous[c, s] + delta * x[t, c] * into[t, s]

    hidden = ms.scan((steps, channels, state), step)
    return ms.ComputeDAG(
        [x, deltas, rates, into, out_of],
        ms.compute(x.shape, lambda t, c: ms.sum(hidden[t, c, n] * out_of[t, n], n)),
    )
