import random

import numpy as np
import pytest

import ray_msched as ms
from ray_msched.ir.reference import evaluate
from tests.ir import random_indices

N = 100_000
A, B, MASK = ms.placeholder(N, name="A"), ms.placeholder(7, name="B"), ms.placeholder(N, "bool")
IMAGE = ms.placeholder((300, 200), name="image")
k = ms.reduce_axis(N, "k")


def build(shape, body):
    return ms.ComputeDAG([A, B, MASK, IMAGE], [ms.compute(shape, body)])


# Each takes a slip: with 0 it is just safe, and with 1 it reads one element too far.
IDIOMS = {
    "shift": lambda s: (N - 1 + s, lambda i: A[i + 1]),
    "constant": lambda s: (1, lambda i: A[0 - s]),
    "padding with and": lambda s: (N + 4, lambda i: ms.where((i >= 2 - s) & (i < N + 2), A[i - 2], 0)),
    "padding with or": lambda s: (N + 4, lambda i: ms.where((i < 2) | (i >= N + 2 + s), 0, A[i - 2])),
    "padding with not": lambda s: (N, lambda i: ms.where(~(i < 1 - s), A[i - 1], 0)),
    "not equal": lambda s: (N, lambda i: ms.where(i != s, A[i - 1], 0)),
    "two ends": lambda s: (N, lambda i: ms.where((i == 3) | (i == N - 2 + s), A[i + 1], 0)),
    "concat": lambda s: (
        N + 14 + s, lambda i: ms.where(i < 7, B[i], ms.where(i < N + 7, A[i - 7], B[i - N - 7]))),
    "interleave": lambda s: (2 * N + 1 + s, lambda i: ms.where(i % 2 == 1, A[(i - 1) // 2], 0)),
    "quotient guard": lambda s: ((3 * N, 5), lambda i, r: ms.where((i - r) // 3 >= -s, A[(i - r) // 3], 0)),
    "flattened": lambda s: (302 * 202, lambda p: ms.where(
        (p // 202 >= 1) & (p // 202 < 301) & (p % 202 >= 1) & (p % 202 < 201 + s),
        IMAGE[p // 202 - 1, p % 202 - 1], 0)),
    "clamp": lambda s: (N + 9, lambda i: A[ms.minimum(ms.maximum(i - 3, 0), N - 1 + s)]),
    "clamp by where": lambda s: (N + 9, lambda i: A[ms.where(i < N + s, i, N - 1)]),
    "reflection": lambda s: (2 * N - 1 + s, lambda i: A[N - 1 - abs(N - 1 - i)]),
    "roll": lambda s: (N, lambda i: A[(i - 5) % (N + s)]),
    "triangle": lambda s: (N, lambda i: ms.sum(ms.where(k <= i + s, A[i - k], 0), k)),
    "triangle with or": lambda s: (N, lambda i: ms.sum(ms.where((k < i + 2 * s) | (k == i), A[i - k], 0), k)),
    "packed triangle": lambda s: ((446 + s, 446), lambda i, j: ms.where(j <= i, A[i * (i + 1) // 2 + j], 0)),
    "resize": lambda s: (14 + s, lambda i: B[ms.floor(i * 0.5).astype("int32")]),
    "butterfly": lambda s: (N + s, lambda i: A[i ^ 16]),
    "hash": lambda s: (N, lambda i: A[(i * 6364136223846793005 + 1) % (N + s)]),
    "guarded guard": lambda s: (N, lambda i: ms.where(i > -s, ms.where(A[i - 1] > 0, A[i], 0), 0)),
    "guard with data": lambda s: (N, lambda i: ms.where(MASK[i] & (i > -s), A[i - 1], 0)),
    "guarded sum": lambda s: (N, lambda i: ms.where(i < 7 + s, ms.sum(B[i] * A[k], k), 0)),
}  # fmt: skip


@pytest.mark.parametrize("idiom", IDIOMS)
def test_what_users_write_is_accepted_and_its_off_by_one_is_not(idiom):
    build(*IDIOMS[idiom](0))
    with pytest.raises(ms.Error, match="may read outside"):
        build(*IDIOMS[idiom](1))


def test_the_refusal_names_the_tensor_and_the_range():
    with pytest.raises(ms.Error, match=r"outside B.*i \+ 2 ranges over 2\.\.8.*only 0\.\.6.*i = [56]"):
        build(7, lambda i: B[i + 2])


def shared(i):
    element = A[i - 1]
    return ms.where(i > 0, element, 0) + element


@pytest.mark.parametrize(
    "body",
    [
        shared,
        lambda i: ms.where(MASK[i], A[i - 1], 0),
        lambda i: ms.where((i > 0) | MASK[i], A[i - 1], 0),
        lambda i: (i > 0) & (A[i - 1] > 0),
        lambda i: ms.where(A[i - 1] > 0, 1, 0),
        lambda i: ms.sum(ms.where(k > 0, ms.sum(A[k - 1], k), 0), k),
        lambda i: A[i.astype("int16")],
        lambda i: A[i + 1 + ms.sum(i, ms.reduce_axis(0))],
        lambda i: ms.where(i * 2**62 >= 0, A[i], A[-1]),
        lambda i: A[MASK[i + 1].astype("int64")],
    ],
)
def test_guards_that_do_not_guard(body):
    with pytest.raises(ms.Error, match="may read outside"):
        build(N, body)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_random_reads_are_accepted_only_when_enumeration_finds_them_inside():
    grid, safe, accepted = np.indices((9, 5)), 0, 0
    for seed in range(300):
        rng = random.Random(seed)
        index, guard = random_indices.integer(rng), random_indices.condition(rng, seed % 3)
        positions = index(*grid)[guard(*grid)]
        is_inside = bool(((positions >= 0) & (positions < 7)).all())
        safe += is_inside
        try:
            build((9, 5), lambda i, j, index=index, guard=guard: ms.where(guard(i, j), B[index(i, j)], 0))
        except ms.Error:
            continue
        assert is_inside, seed
        accepted += 1
    assert accepted > 0.9 * safe > 100


def test_an_index_from_data_is_checked_when_it_is_used():
    INDEX = ms.placeholder(3, "int32", "index")
    b = np.arange(7, dtype=np.float32)
    plain = ms.ComputeDAG([B, INDEX], [ms.compute(3, lambda i: B[INDEX[i]])])
    assert evaluate(plain, [b, np.array([6, 0, 2], np.int32)])[0].tolist() == [6, 0, 2]
    r = ms.reduce_axis(3)
    guarded = ms.compute((), lambda: ms.sum(ms.where(INDEX[r] >= 0, B[INDEX[r]] * B[r], 0), r))
    guarded = ms.ComputeDAG([B, INDEX], [guarded])
    assert evaluate(guarded, [b, np.array([0, -1, 5], np.int32)])[0] == 10
    for dag, bad in [(plain, -1), (plain, 7), (guarded, 7)]:
        with pytest.raises(ms.Error, match="out of range for B"):
            evaluate(dag, [b, np.array([0, bad, 2], np.int32)])
