import pytest

import ray_msched as ms

A, B = ms.placeholder((8, 8), name="A"), ms.placeholder((8, 8), name="B")
WIDE, V, W = ms.placeholder((16, 16)), ms.placeholder(8), ms.placeholder(8)
k = ms.reduce_axis(8)


def square(body):
    return ms.compute((8, 8), body)


def dag_of(*outputs):
    return ms.ComputeDAG([A, B, WIDE, V, W], outputs)


PRODUCT = square(lambda i, j: ms.sum(A[i, k] * B[k, j], k))
BIASED = square(lambda i, j: PRODUCT[i, j] + V[j])
RELU = square(lambda i, j: ms.maximum(BIASED[i, j], 0))


@pytest.mark.parametrize(
    ("body", "simple", "inlineable", "tiled"),
    [
        (lambda i, j: WIDE[i + 1, j], True, True, False),
        (lambda i, j: A[i, j] + V[j], True, True, False),
        (lambda i, j: A[0, j], True, True, False),
        (lambda i, j: A[j, i], True, False, False),
        (lambda i, j: A[i, i], True, False, False),
        (lambda i, j: A[7 - i, j], False, False, False),
        (lambda i, j: WIDE[i, i + j], False, False, False),
        (lambda i, j: ms.exp(A[i, j]), True, False, False),
        (lambda i, j: ms.where(i > 0, A[i - 1, j], 0), True, False, False),
        (lambda i, j: ms.where(i == j, 1.0, 0), True, True, False),
        (lambda i, j: V[i] * W[j], True, True, True),
        (lambda i, j: V[i] * V[j], True, True, False),
        (lambda i, j: ms.sum(A[i, k] * B[k, j], k), False, False, True),
    ],
)
def test_queries_on_one_tensor(body, simple, inlineable, tiled):
    tensor = square(body)
    analyzer = dag_of(tensor).analyzer
    assert analyzer.is_simple_access(tensor) is simple
    assert analyzer.is_strictly_inlineable(tensor) is inlineable
    assert analyzer.needs_multi_level_tiling(tensor) is tiled


def test_inputs_row_sums_and_unit_axes():
    rows = ms.compute((1, 8), lambda b, i: ms.sum(A[i, k], k))
    analyzer = dag_of(rows).analyzer
    assert not analyzer.needs_multi_level_tiling(rows)
    assert (
        analyzer.is_simple_access(A) and not analyzer.is_strictly_inlineable(A) and not analyzer.is_output(B)
    )
    with pytest.raises(ms.Error, match="not part of this computation"):
        analyzer.is_output(RELU)


def test_neighbours_look_through_inlined_tensors():
    analyzer = dag_of(RELU).analyzer
    assert [analyzer.is_output(tensor) for tensor in (A, PRODUCT, BIASED, RELU)] == [
        False,
        False,
        False,
        True,
    ]
    assert analyzer.direct_producers(RELU) == analyzer.producers(RELU) == {BIASED}
    assert analyzer.producers(RELU, inlined=[BIASED]) == {PRODUCT, V}
    assert analyzer.consumers(A) == {PRODUCT}
    assert analyzer.consumers(A, inlined=[PRODUCT, BIASED]) == {RELU}


@pytest.mark.parametrize(
    ("body", "common", "matches"),
    [
        (lambda i, j: BIASED[i, j], 2, True),
        (lambda i, j: ms.sum(BIASED[i, k], k), 1, False),
        (lambda i, j: BIASED[j, i], 0, False),
        (lambda i, j: BIASED[i, j] + PRODUCT[i, 0], 1, False),
        (lambda i, j: BIASED[i, j] + PRODUCT[i, j], 2, False),
        (lambda i, j: BIASED[i, j] + ms.where(i > 0, BIASED[i - 1, j], 0), 2, True),
    ],
)
def test_queries_on_paths(body, common, matches):
    target = square(body)
    analyzer = dag_of(target).analyzer
    assert analyzer.num_common_outer_iterator(PRODUCT, target) == common
    assert analyzer.element_wise_match(PRODUCT, target) is matches
    assert analyzer.num_common_outer_iterator(target, PRODUCT) == 0
    assert analyzer.element_wise_match(target, target) and not analyzer.element_wise_match(V, BIASED)


def test_stages_have_an_analyzer_too():
    dag = dag_of(RELU)
    assert [dag.stage_analyzer.needs_multi_level_tiling(stage) for stage in dag.stages] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("body", "flops"),
    [
        (lambda i, j: PRODUCT[i, j], 1024),
        (lambda i, j: ms.maximum(PRODUCT[i, j], 0), 1088),
        (lambda i, j: ms.exp(A[i, j]), 0),
        (lambda i, j: ms.exp(WIDE[i + 1, 2 * j] - 1), 64),
        (lambda i, j: ms.where(i > 0, A[i - 1, j], 0), 0),
        (lambda i, j: ms.where(A[i, j] > 0, A[i, j] * 2 + 1, A[i, j] / 2), 192),
        (lambda i, j: i * 8 + j, 128),
    ],
)
def test_flop_count(body, flops):
    assert dag_of(square(body)).flop_count == flops
