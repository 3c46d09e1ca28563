"""Sizes in shapes and expressions: their arithmetic, their proofs, their stored form and their bands."""

import pickle

import numpy as np
import pytest

import ray_msched as ms
from ray_msched.ir.bands import bands_of, edge_points, timed_points
from ray_msched.ir.reference import evaluate

N, M = ms.size("n", 1, 40), ms.size("m", 2, 9)


def mean(n=N):
    x, k = ms.placeholder((3, n)), ms.reduce_axis(n)
    return ms.ComputeDAG(x, ms.compute(3, lambda i: ms.sum(x[i, k], k) / k.extent))


def test_a_size_is_a_weak_scalar():
    x, small = ms.placeholder(N), ms.placeholder(N, "int8")
    assert {each.dtype for each in (x[0] / N, x[0] * (1 / N), x[0] / (N * M), x[0] * N**-0.5)} == {"float32"}
    assert (small[0] + N).dtype == "int8"
    with pytest.raises(ms.Error, match="does not fit in int8"):
        small[0] + 4 * N


def test_equal_arithmetic_gives_equal_extents():
    assert (N + 2) - 2 == N and (2 * N) // 2 == N and N - N == 0 and np.int64(2) * N == N + N
    assert N != M and N != N + 1 and ms.size("n", 1, 40) == N and ms.size("one", 7, 7) == 7


def test_a_comparison_that_the_bounds_leave_open_is_made_when_the_kernel_runs():
    x = ms.placeholder(N)
    dag = ms.ComputeDAG(x, ms.compute(N, lambda i: ms.where(N == 1, 5, ms.where(N > 2, x[i], 7))))
    kernel = ms.build(dag)
    assert [kernel(np.ones(n, "float32"))[0] for n in (1, 2, 3)] == [5, 7, 1]
    with pytest.raises(ms.Error, match="no truth value"):
        bool(N > 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ms.size("n", 0, 4), "from 1 up"),
        (lambda: ms.size("n", 5, 4), "in order"),
        (lambda: ms.size("n", 1, 4, typical=[5]), "typical values"),
        (lambda: ms.placeholder(N * M), "cannot be an extent"),
        (lambda: ms.placeholder(N - 1), "as low as 0"),
        (lambda: ms.placeholder(N, constant=True), "cannot vary"),
        (lambda: range(N), "not a number until"),
        (lambda: ms.ComputeDAG([], ms.compute(N // 2 + 1, lambda i: i)), "could not read the size n"),
        (lambda: ms.ComputeDAG([], ms.compute((N, ms.size("n", 1, 3)), lambda i, j: i)), "one name"),
        (lambda: mean().at({"n": 41}), "Stay within n=1..40"),
        (lambda: ms.workload("conv2d:stride=1..2"), "stride cannot vary"),
        (lambda: ms.reshape(ms.placeholder((N, 4)), (N, 3)), "cannot reshape"),
    ],
)
def test_bad_sizes_are_refused_with_the_cause(make, message):
    with pytest.raises(ms.Error, match=message):
        make()


@pytest.mark.parametrize(
    "read",
    [lambda x, i: x[i + 1], lambda x, i: x[1], lambda x, i: x[ms.minimum(i + 1, 39)], lambda x, i: x[N - i]],
)
def test_a_read_that_is_outside_at_some_size_is_refused(read):
    x = ms.placeholder(N)
    with pytest.raises(ms.Error, match="may read outside"):
        ms.ComputeDAG(x, ms.compute(N, lambda i: read(x, i)))


def test_usual_reads_are_proved_for_a_vast_range():
    n, m = ms.size("n", 3, 2**30), ms.size("m", 1, 5)
    a, b, k = ms.placeholder(n), ms.placeholder(m), ms.reduce_axis(3)
    joined = ms.compute(n + m, lambda i: ms.where(i < n, a[i], b[i - n]))
    strided = ms.compute((n + m - 3) // 2 + 1, lambda i: ms.sum(joined[2 * i + k], k))
    flipped = ms.compute(n, lambda i: a[n - 1 - i])
    dag = ms.ComputeDAG([a, b], [strided, flipped])
    sums, backwards = evaluate(dag, [np.arange(4, dtype="float32"), np.full(1, 10, "float32")])
    assert sums.tolist() == [3, 15] and backwards.tolist() == [3, 2, 1, 0]


@pytest.mark.parametrize(
    ("before", "after"), [((N, 6), (N, 2, 3)), ((N, 6), (-1,)), ((2, N, 1), (1, 2 * N)), ((N, M), (M, N))]
)
def test_reshape(before, after):
    x = ms.placeholder(before)
    dag = ms.ComputeDAG(x, ms.reshape(x, after))
    fixed = dag.at({each.name: 5 - number for number, each in enumerate(dag.sizes)})
    data = np.random.default_rng(0).random(fixed.inputs[0].shape, "float32")
    assert (ms.build(dag)(data) == data.reshape(fixed.outputs[0].shape)).all()


def test_the_hash_holds_bounds_and_no_names_and_survives_storing():
    dag = mean()
    assert dag.structural_hash == mean(ms.size("other", 1, 40)).structural_hash
    assert dag.structural_hash != mean(ms.size("n", 1, 41)).structural_hash
    stored = pickle.loads(pickle.dumps(ms.workload("conv2d:h=8..30,w=8..30,stride=2")))
    assert stored.structural_hash == ms.workload(stored.name).structural_hash
    assert stored.as_json()["version"] == 2
    assert (
        ms.workload("matmul:m=1..9").at({"m": 5}).structural_hash == ms.workload("matmul:m=5").structural_hash
    )


@pytest.mark.parametrize(
    ("size", "limits"),
    [
        (ms.size("n", 1, 512), [512, 64, 8, 1]),
        (ms.size("n", 16, 2048), [2048, 256, 64]),
        (ms.size("n", 100, 400), [400]),
        (ms.size("n", 1, 512, typical=[16, 100, 128]), [512, 40]),
    ],
)
def test_bands_never_move_since_records_are_found_by_them(size, limits):
    assert [band.inputs[0].capacity[1] for band in bands_of(mean(size))] == limits


def test_typical_values_are_the_ones_timed():
    bands = bands_of(mean(ms.size("n", 1, 512, typical=[16, 100, 128])))
    assert [timed_points(band) for band in bands] == [[{"n": 100}, {"n": 128}], [{"n": 16}]]


def test_bounds_tile_edges_and_switches_are_checked():
    values = [point["n"] for point in edge_points(mean(ms.size("n", 1, 512)).sizes, {"n": [6]})]
    assert values == [1, 512, 5, 6, 7, 63, 64, 65]
