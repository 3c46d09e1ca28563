"""Random expressions of the kinds that have no name: pipelines, narrow types, scans and mixed graphs."""

from __future__ import annotations

from collections.abc import Sequence
from random import Random

from ray_msched import ir
from ray_msched.corpus.drawn.extents import extent
from ray_msched.ir import ComputeDAG, Expr, Tensor, compute, placeholder, reduce_axis


def _pixel(image: Tensor, place: Sequence[Expr], dy: Expr | int, dx: Expr | int) -> Expr:
    moved = zip(place, (dy, dx), image.shape, strict=False)
    return image[*(ir.minimum(ir.maximum(at + by, 0), size - 1) for at, by, size in moved), *place[2:]]


def _filtered(rng: Random, image: Tensor, wide: str) -> Tensor:
    """By a window that is written tap by tap. Its weights keep 8-bit pixels within 16 bits."""
    reach = range(-(radius := rng.choice([1, 1, 2, 3])), radius + 1)
    across, down = [(0, d) for d in reach], [(d, 0) for d in reach]
    square = [(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1)]

    def summed(source: Tensor, taps: list[tuple[int, int]]) -> Tensor:
        terms = [(rng.randint(1, 2), tap) for tap in taps]
        return compute(source.shape, lambda *p: sum(w * _pixel(source, p, *t).astype(wide) for w, t in terms))

    total = image
    for taps in rng.choice([[across, down], [down, across], [square], [down]]):
        total = summed(total, taps)
    if wide == image.dtype:
        return total
    return compute(image.shape, lambda *p: ((total[p] + 128) >> 8).astype(image.dtype))


def _pipeline(rng: Random) -> ComputeDAG:
    dtype, wide = rng.choice([("float32", "float32"), ("uint8", "uint16"), ("uint8", "int32")])
    first = placeholder((extent(rng, 200, 800), extent(rng, 256, 1400), *rng.choice([(), (), (3,)])), dtype)

    def followed(image: Tensor, kind: str) -> Tensor:
        height, width, *channels = image.capacity
        if kind == "dilate":
            size = rng.choice([3, 7])
            dy, dx = reduce_axis(size), reduce_axis(size)
            return compute(image.shape, lambda *p: ir.max(_pixel(image, p, dy - 1, dx - 1), [dy, dx]))
        soft = _filtered(rng, image, wide)
        if kind == "shrink":
            return compute((height // 2, width // 2, *channels), lambda y, x, *c: soft[2 * y, 2 * x, *c])
        return compute(image.shape, lambda *p: ir.maximum(image[p], soft[p])) if kind == "mix" else soft

    last = first
    for kind in rng.choices(["filter", "filter", "mix", "shrink", "dilate"], k=rng.choice([1, 1, 2, 2, 3])):
        last = followed(last, kind)
    return ComputeDAG(first, last)


def _integers(rng: Random) -> ComputeDAG:
    m, n, k = extent(rng, 4, 320), extent(rng, 64, 1024), reduce_axis(extent(rng, 64, 1024))
    x = placeholder((m, k.extent), rng.choice(["int8", "uint8", "int16"]))
    w = placeholder((k.extent, n), "int8", constant=rng.random() < 0.7)
    return ComputeDAG(
        [x, w], compute((m, n), lambda i, j: ir.sum(x[i, k].astype("int32") * w[k, j].astype("int32"), k))
    )


def _quantised(rng: Random) -> ComputeDAG:
    """Weights in panels of 64 columns, as a compiled model keeps them."""
    m, panels, depth = extent(rng, 1, 96), extent(rng, 4, 40), 64 * extent(rng, 4, 32)
    kind, x, k = rng.choice(["bfloat16", "int8", "int4"]), placeholder((m, depth)), reduce_axis(depth)
    if kind == "int4":
        codes = placeholder((panels, depth // 2, 64), "uint8")
    else:
        codes = placeholder((panels, depth, 64), kind)
    scales = [] if kind == "bfloat16" else [placeholder((panels, depth // 64, 64))]

    def weight(j: Expr) -> Expr:
        code: Expr = codes[j // 64, k // 2 if kind == "int4" else k, j % 64]
        code = (ir.where(k % 2 == 0, code & 15, code >> 4) if kind == "int4" else code).astype("float32")
        return code * scales[0][j // 64, k // 64, j % 64] if scales else code

    return ComputeDAG(
        [x, codes, *scales], compute((m, 64 * panels), lambda i, j: ir.sum(x[i, k] * weight(j), k))
    )


def _scan(rng: Random) -> ComputeDAG:
    x = placeholder((extent(rng, 64, 1024), extent(rng, 64, 1024)))
    if rng.random() < 0.5:
        return ComputeDAG(
            x, ir.scan(x.shape, lambda last, t, c: ir.exp(-ir.abs(x[t, c])) * last[c] + x[t, c])
        )
    k = reduce_axis(x.shape[1])
    return ComputeDAG(x, compute(x.shape, lambda i, j: ir.sum(ir.where(k <= j, x[i, k], 0), k)))


def _indexed(rng: Random) -> ComputeDAG:
    """Sums of rows that labels gather, or scatter."""
    count, width, results = extent(rng, 1000, 8000), extent(rng, 16, 256), extent(rng, 16, 512)
    rows = placeholder((count, width))
    if rng.random() < 0.5:
        picks = placeholder((results, (k := reduce_axis(extent(rng, 4, 48))).extent), "int64")
        return ComputeDAG(
            [rows, picks], compute((results, width), lambda i, j: ir.sum(rows[picks[i, k], j], k))
        )
    labels, k = placeholder(count, "int64"), reduce_axis(count)
    sums = compute((results, width), lambda i, j: ir.sum(ir.where(labels[k] == i, rows[k, j], 0), k))
    return ComputeDAG([rows, labels], sums)


def _graph(rng: Random) -> ComputeDAG:
    """A chain of products, distances, reductions, transposes and elementwise stages."""
    inputs = [placeholder((extent(rng, 32, 768), extent(rng, 32, 512)))]

    def given(*shape: int) -> Tensor:
        inputs.append(placeholder(shape, constant=rng.random() < 0.3))
        return inputs[-1]

    def followed(x: Tensor, kind: str) -> Tensor:
        (m, n), width = x.capacity, extent(rng, 16, 256)
        k, r = reduce_axis(n), reduce_axis(m)
        if kind == "product":
            w = given(n, width)
            return compute((m, width), lambda i, j: ir.sum(x[i, k] * w[k, j], k))
        if kind == "distance":
            w = given(width, n)
            return compute((m, width), lambda i, j: ir.sum((x[i, k] - w[j, k]) ** 2, k) / n)
        if kind == "rows":
            peak = compute(m, lambda i: ir.max(x[i, k], k))
            return compute((m, n), lambda i, j: ir.exp(x[i, j] - peak[i]))
        if kind == "columns":
            total = compute(n, lambda j: ir.sum(x[r, j], r))
            return compute((m, n), lambda i, j: x[i, j] - total[j] / m)
        if kind == "transpose":
            return compute((n, m), lambda i, j: x[j, i])
        scale, function = given(n), rng.choice([ir.tanh, ir.abs, ir.erf])
        return compute((m, n), lambda i, j: function(x[i, j] * scale[j]))

    last = inputs[0]
    kinds = ["product", "product", "distance", "rows", "columns", "transpose", "elementwise"]
    for kind in rng.sample(kinds, rng.randint(1, 3)):
        last = followed(last, kind)
    return ComputeDAG(inputs, last, tolerance=rng.choice([None, 1e-4]))


FAMILIES = {
    "pipeline": _pipeline,
    "integers": _integers,
    "quantised": _quantised,
    "scan": _scan,
    "indexed": _indexed,
    "graph": _graph,
}
