"""Random computations of the kinds that rewrites and pipelines look for, and near misses of them."""

import operator
from functools import reduce

import numpy as np

import ray_msched as ms
from ray_msched.ir.dtypes import is_float, numpy_dtype

BORDERS = (
    lambda i, n: ms.minimum(ms.maximum(i, 0), n - 1),
    lambda i, n: ms.maximum(ms.minimum(i, n - 1), 0),
    lambda i, n: n - 1 - ms.abs(n - 1 - ms.abs(i)),
    lambda i, n: ms.where(i < 0, -i - 1, ms.where(i >= n, 2 * n - 1 - i, i)),
    lambda i, n: i % n,
    lambda i, n: ms.where(i < 0, i + n, ms.where(i >= n, i - n, i)),
    None,  # zeros
)


def pattern_case(rng):
    maker = _Maker(rng)
    kinds = [maker.pipeline] * 4 + [maker.scan] * 3 + [maker.running, maker.scatter, maker.position] * 2
    output = rng.choice(
        [*kinds, maker.quantised, maker.quantised, maker.attention, maker.product, maker.convolution]
    )()
    return ms.ComputeDAG(list(maker.inputs), output, tolerance=maker.tolerance), list(maker.inputs.values())


class _Maker:
    def __init__(self, rng):
        self.rng, self.data, self.inputs, self.tolerance = (
            rng,
            np.random.default_rng(rng.getrandbits(32)),
            {},
            None,
        )

    def input(self, shape, dtype="float32", span=None, constant=False):
        low, high = span or ((-3, 3) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max))
        values = self.data.integers(low, high, shape, endpoint=True)
        if span is None and not is_float(dtype) and self.rng.random() < 0.3:
            values = self.data.choice([low, high], shape)
        tensor = ms.placeholder(shape, dtype, f"in{len(self.inputs)}", constant=constant)
        self.inputs[tensor] = np.asarray(values).astype(numpy_dtype(dtype))
        return tensor

    def pipeline(self):
        rng, border = self.rng, self.rng.choice(BORDERS)
        dtype, wide = rng.choice(
            [("float32", "float32")] * 2 + [("uint8", "int32"), ("uint8", "uint16"), ("int8", "int64")]
        )
        stages = [
            self.input((rng.randint(16, 40), rng.choice((9, 33, 70, 144)), *rng.choice(([], [], [3]))), dtype)
        ]

        def at(source, y, x, *c):
            height, width = source.shape[:2]
            if border is None:
                inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
                return ms.where(inside, source[y, x, *c], 0).astype(wide)
            return source[border(y, height), border(x, width), *c].astype(wide)

        for _ in range(rng.randint(1, 3)):
            source, (up, down) = stages[-1], rng.choice([(1, 1)] * 4 + [(2, 1), (1, 2)])
            shape = (
                *(min(max(n * up // down, 8), n * up // down + 2, 150) for n in source.shape[:2]),
                *source.shape[2:],
            )
            same = [each for each in stages if each.shape == shape and rng.random() < 0.4]
            taps = [
                (rng.randint(-2, 2), rng.randint(-2, 2), rng.randint(1, 4)) for _ in range(rng.randint(1, 4))
            ]
            op, window = (
                rng.choice([None] * 3 + [ms.sum, ms.max]),
                [ms.reduce_axis(rng.randint(2, 4)) for _ in "yx"],
            )

            def body(y, x, *c, source=source, up=up, down=down, same=same, taps=taps, op=op, window=window):
                v, u = y * down // up, x * down // up
                if op:
                    return op(at(source, v + window[0] - 1, u + window[1] - 1, *c), window)
                total = sum(at(source, v + dy, u + dx, *c) * weight for dy, dx, weight in taps)
                return total - same[0][y, x, *c].astype(wide) if same else total

            if min(source.shape[:2]) > 6:
                stages.append(ms.compute(shape, body))
        last = stages[-1]
        if dtype == "float32":
            return last
        return ms.compute(last.shape, lambda *i: ms.minimum(ms.maximum(last[i] >> 3, 0), 127).astype(dtype))

    def scan(self):
        rng, dtype = self.rng, self.rng.choice(("float32", "int32", "int32", "int64", "float64"))
        shape = [rng.choice((1, 2, 5, 9, 17, 40)) for _ in range(rng.randint(1, 3))]
        axis = rng.randrange(len(shape))
        state = shape[:axis] + shape[axis + 1 :]
        x = self.input(shape, dtype, (-3, 3))
        kind = rng.choice(("own", "own", "shifted", "mixed", "twice")) if state else "own"
        initial = self.input(state, dtype, (-3, 3)) if rng.random() < 0.4 else rng.randint(-1, 2)
        dim, fold = rng.randrange(max(len(state), 1)), rng.choice((operator.add, ms.maximum, operator.sub))
        weights = (
            self.input((state[dim],) * 2, dtype, (-1, 1), rng.random() < 0.5)
            if kind in ("mixed", "twice")
            else None
        )

        def step(previous, *i):
            own = [*i[:axis], *i[axis + 1 :]]

            def at(place):
                return previous[[*own[:dim], place, *own[dim + 1 :]]]

            if kind == "shifted":
                return ms.maximum(at((own[dim] + 1) % state[dim]), at(ms.maximum(own[dim] - 1, 0))) + x[i]
            if weights is None:
                return fold(previous[own], x[i])
            k, m = ms.reduce_axis(state[dim]), ms.reduce_axis(state[dim])
            shift = ms.min(at(m), m) if kind == "twice" else 0
            return ms.max(at(k) - shift + weights[own[dim], k], k) + x[i]

        result = ms.scan(shape, step, initial, axis, reverse=rng.random() < 0.3)
        if len(shape) > 1 and rng.random() < 0.4:
            k = ms.reduce_axis(shape[-1])
            return ms.compute(shape[:-1], lambda *i: ms.sum(result[*i, k] * x[*i, k], k))
        return result

    def running(self):
        rng, dtype = self.rng, self.rng.choice(("float32", "float32", "int32", "float16"))
        rows, n, k = rng.choice((1, 3, 18)), rng.choice((8, 21, 40)), ms.reduce_axis(rng.choice((8, 21, 40)))
        is_last, shift = rng.random() < 0.5, rng.choice((0, 0, -2, 3))
        x = self.input((rows, k.extent) if is_last else (k.extent, rows), dtype, (-3, 3))
        test = rng.choice((operator.le, operator.lt, operator.ge, operator.gt))
        op, neutral = rng.choice(
            [(ms.sum, 0), (ms.sum, 0), (ms.sum, 1), (ms.max, -np.inf if is_float(dtype) else -(2**31))]
        )

        def body(i, j):
            return op(ms.where(test(k, j + shift), x[i, k] if is_last else x[k, i], neutral), k)

        return ms.compute((rows, n), body) if is_last else ms.compute((n, rows), lambda j, i: body(i, j))

    def scatter(self):
        rng, dtype = self.rng, self.rng.choice(("float32", "int32"))
        bins, width, k = (
            rng.choice((4, 7, 12)),
            rng.choice((1, 5, 19)),
            ms.reduce_axis(rng.choice((9, 100, 333))),
        )
        is_each = rng.random() < 0.3
        labels = self.input(
            (k.extent, width if is_each else 1), rng.choice(("int64", "int8", "int32")), (-2, bins + 1)
        )
        x, spelling = self.input((k.extent, width), dtype, (-3, 3)), rng.randrange(4)

        def body(m, j):
            is_own = labels[k, j if is_each else 0] == m
            if spelling == 0:
                return ms.sum(is_own.astype(dtype), k)
            if spelling == 1:
                return ms.max(ms.where(is_own, x[k, j], -np.inf if is_float(dtype) else -(2**31)), k)
            return ms.sum(
                ms.where(is_own, x[k, j], 0) if spelling == 2 else is_own.astype(dtype) * x[k, j], k
            )

        return (
            ms.compute((bins, width), body)
            if rng.random() < 0.7
            else ms.compute((width, bins), lambda j, m: body(m, j))
        )

    def position(self):
        rng, dtype = self.rng, self.rng.choice(("float32", "float32", "int8", "float16", "float64"))
        x = self.input((rng.choice((1, 4, 19)), rng.choice((1, 7, 70))), dtype, (-3, 3))
        if is_float(dtype) and rng.random() < 0.5:
            self.inputs[x].flat[rng.randrange(self.inputs[x].size)] = rng.choice((np.nan, np.inf, -np.inf))
        op, dim = rng.choice((ms.argmax, ms.argmin)), rng.randrange(2)
        k, value = (
            ms.reduce_axis(x.shape[dim]),
            rng.choice((lambda v: v, lambda v: v * v - v, lambda v: v > 0)),
        )
        return ms.compute(x.shape[1 - dim], lambda i: op(value(x[i, k] if dim else x[k, i]), k))

    def quantised(self):
        rng = self.rng
        m, n, k = rng.choice((1, 5, 13)), rng.choice((3, 17, 40)), ms.reduce_axis(rng.choice((8, 32, 33, 64)))
        constant = rng.random() < 0.6
        if k.extent % 16 == 0 and rng.random() < 0.5:
            self.tolerance = rng.choice((None, 1e-4))
            w, scale = (
                self.input((n, k.extent // 2), "uint8", None, constant),
                self.input((n, k.extent // 16), constant=constant),
            )
            codes = ms.compute(
                (n, k.extent), lambda j, c: ms.where(c % 2 == 0, w[j, c // 2] & 15, w[j, c // 2] >> 4)
            )
            x = self.input((m, k.extent))
            return ms.compute(
                (m, n),
                lambda i, j: ms.sum((codes[j, k].astype("float32") - 8) * scale[j, k // 16] * x[i, k], k),
            )
        x = self.input((m, k.extent), rng.choice(("int8", "uint8", "int16")))
        w, zero = (
            self.input((k.extent, n), rng.choice(("int8", "int16", "uint16")), None, constant),
            rng.choice((0, 3)),
        )
        return ms.compute(
            (m, n), lambda i, j: ms.sum((x[i, k].astype("int32") - zero) * w[k, j].astype("int32"), k)
        )

    def attention(self):
        rng, self.tolerance = self.rng, 1e-4
        n, width, reach = rng.choice((16, 23, 50)), rng.choice((4, 9)), rng.randint(2, 9)
        masks = (lambda i, j: j <= i, lambda i, j: j >= i, lambda i, j: (j <= i + 1) & (j > i - reach))
        (q, k, v), mask, is_added = (
            (self.input((n, width), span=(-1, 1)) for _ in "qkv"),
            rng.choice(masks),
            rng.random() < 0.3,
        )
        c, t = ms.reduce_axis(width), ms.reduce_axis(n)

        def score(i, j):
            value = ms.sum(q[i, c] * k[j, c], c) * 0.5
            return (
                value + ms.where(mask(i, j), np.float32(0), -np.inf)
                if is_added
                else ms.where(mask(i, j), value, -np.inf)
            )

        scores = ms.compute((n, n), score)
        peak = ms.compute(n, lambda i: ms.max(scores[i, t], t))
        shares = ms.compute((n, n), lambda i, j: ms.exp(scores[i, j] - peak[i]))
        return ms.compute(
            (n, width), lambda i, x: ms.sum(shares[i, t] * v[t, x], t) / ms.sum(shares[i, t], t)
        )

    def product(self):
        rng, dtype = self.rng, self.rng.choice(("float32", "int32"))
        self.tolerance, sizes = 1e-4, [rng.choice((2, 9, 20)) for _ in range(rng.randint(4, 5))]
        if dtype == "float32" and rng.random() < 0.3:
            x, y, k = self.input((9, sizes[0])), self.input((17, sizes[0])), ms.reduce_axis(sizes[0])
            return ms.compute((9, 17), lambda i, j: ms.sum((x[i, k] - y[j, k]) ** 2, k))
        matrices = [
            self.input(sizes[n : n + 2], dtype, (-2, 2), rng.random() < 0.3) for n in range(len(sizes) - 1)
        ]
        inner = [ms.reduce_axis(size) for size in sizes[1:-1]]

        def body(i, j):
            path = [i, *inner, j]
            return ms.sum(
                reduce(operator.mul, (each[path[n], path[n + 1]] for n, each in enumerate(matrices))), inner
            )

        return ms.compute((sizes[0], sizes[-1]), body)

    def convolution(self):
        rng, self.tolerance = self.rng, 1e-4
        height, width, is_last = rng.choice((4, 6, 9)), rng.choice((5, 8)), rng.random() < 0.5
        r, s, c = ms.reduce_axis(3), ms.reduce_axis(rng.choice((1, 3, 5))), ms.reduce_axis(16)
        x = self.input((height, width, 16) if is_last else (16, height, width))
        w = self.input((17, 16, 3, s.extent), constant=rng.random() < 0.5)

        def body(y, u, k):
            v, t = y + r - 1, u + s - s.extent // 2
            pixel = ms.where(
                (v >= 0) & (v < height) & (t >= 0) & (t < width), x[v, t, c] if is_last else x[c, v, t], 0
            )
            return ms.maximum(ms.sum(pixel * w[k, c, r, s], [c, r, s]), 0)

        return (
            ms.compute((height, width, 17), body)
            if is_last
            else ms.compute((17, height, width), lambda k, y, u: body(y, u, k))
        )
