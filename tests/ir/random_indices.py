"""Random integer and bool expressions, as functions that take expressions or NumPy arrays alike."""

import operator

import numpy as np

import ray_msched as ms

COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


def library(x):
    return np if isinstance(x, np.ndarray) else ms


def affine(rng, depth=3):
    if not depth:
        n = rng.randrange(2)
        return lambda *axes: axes[n]
    f, g, c = (
        affine(rng, depth - 1),
        affine(rng, rng.randrange(depth)),
        rng.choice([-3, -1, 1, 2, 3, 4, 6, 8]),
    )
    return rng.choice(
        [
            lambda *x: f(*x) + g(*x),
            lambda *x: f(*x) - g(*x),
            lambda *x: f(*x) + c,
            lambda *x: f(*x) * c + g(*x),
            lambda *x: f(*x) // c,
            lambda *x: f(*x) % c,
            lambda *x: f(*x) >> 1,
            lambda *x: f(*x) & 3,
            lambda *x: ~f(*x),
        ]
    )


def integer(rng, depth=2):
    if not depth or rng.random() < 0.3:
        return affine(rng, rng.randrange(3))
    f, g, test, c = integer(rng, depth - 1), integer(rng, depth - 1), condition(rng, 0), rng.randrange(6)
    return rng.choice(
        [
            lambda *x: f(*x) * g(*x),
            lambda *x: f(*x) // g(*x),
            lambda *x: f(*x) % g(*x),
            lambda *x: f(*x) ^ g(*x),
            lambda *x: f(*x) & g(*x),
            lambda *x: f(*x) | c,
            lambda *x: f(*x) << g(*x),
            lambda *x: f(*x) >> g(*x),
            lambda *x: f(*x) ** c,
            lambda *x: abs(f(*x)),
            lambda *x: library(x[0]).minimum(f(*x), c),
            lambda *x: library(x[0]).maximum(f(*x), g(*x)),
            lambda *x: library(x[0]).where(test(*x), f(*x), g(*x)),
            lambda *x: (f(*x) * 50).astype("int8").astype("int64"),
            lambda *x: f(*x).astype("uint8").astype("int64"),
            lambda *x: (f(*x) * 2**61) // 2**61,
            lambda *x: (f(*x) * 0.7).astype("int64"),
        ]
    )


def condition(rng, depth=2):
    if not depth:
        f, compare, c = affine(rng, rng.randrange(3)), rng.choice(COMPARISONS), rng.randrange(-1, 6)
        return lambda *x: compare(f(*x), c)
    p, q = condition(rng, depth - 1), condition(rng, rng.randrange(depth))
    return rng.choice(
        [lambda *x: p(*x) & q(*x), lambda *x: p(*x) | q(*x), lambda *x: ~p(*x), lambda *x: p(*x) ^ q(*x)]
    )
