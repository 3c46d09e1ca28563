import numpy as np
import pytest

import ray_msched as ms
from cost_models import FEATURE_NAMES, make_cost_model
from ray_msched import space
from tests.space.workloads import (
    DEGENERATE,
    THREADS,
    assert_right,
    centred,
    context_of,
    distances,
    samples,
    target,
)


def features(sch):
    return space.PerStoreFeature().extract_from(context_of(sch.dag), [space.MeasureCandidate.of(sch)])[0]


def column(sch, name):
    return features(sch)[:, FEATURE_NAMES.index(name)]


def score(sch):
    return make_cost_model("analytic").predict([features(sch)])[0]


def by_hand(size, *, vectors=False, blocks=False, threads=False):
    sch = ms.Schedule(distances(size, size, size))
    i, j, k = sch.get_loops(sch.get_stage("D"))
    if vectors:
        i, rows = sch.split(i, [None, 4])
        j, lanes = sch.split(j, [None, target().vector_bytes // 2])
        sch.reorder(i, j, k, rows, lanes)
        sch.unroll(rows)
        sch.vectorize(lanes)
    if blocks:
        (i, i1), (j, j1), (k, k1) = (sch.split(loop, [None, n]) for loop, n in ((i, 16), (j, 4), (k, 64)))
        sch.reorder(i, j, k, i1, j1, k1)
    if threads:
        sch.parallel(i)
    return sch


def test_there_is_a_row_for_each_store_of_a_call():
    assert features(ms.Schedule(centred())).shape == (3, len(FEATURE_NAMES))
    (packed,) = samples(context_of(distances(constant=True)), 1)
    assert len(features(packed)) < len(packed.state.stages)


def test_columns_mean_what_they_are_named():
    sch = by_hand(128, vectors=True, threads=True)
    counts = {
        "iterations": 128**3,
        "vector_extent": target().vector_bytes // 2,
        "tile_rows": 4,
        "tile_vectors": 2,
        "accumulation_length": 128,
        "parallel_extent": 32,
        "threads": THREADS,
        "l1_bytes": target().l1_bytes,
    }
    for name, count in counts.items():
        assert column(sch, name) == pytest.approx([np.log2(1 + count)]), name
    assert column(sch, "is_reduction") == column(sch, "lane_use") == 1


def test_vectors_then_cache_blocks_then_threads_each_rank_higher():
    steps = ["vectors", "blocks", "threads"]
    scores = [score(by_hand(2048, **dict.fromkeys(steps[:count], True))) for count in range(4)]
    assert (np.diff(scores) > 0).all()


def test_threads_rank_lower_on_a_tiny_problem():
    assert score(by_hand(4, threads=True)) < score(by_hand(4))


def test_names_change_no_feature():
    first, second = (samples(context_of(distances(names=names)), 1)[0] for names in ("PQDijk", "xxxyyy"))
    np.testing.assert_array_equal(features(first), features(second))


def test_the_untuned_schedule_is_repeatable_and_ranks_above_the_naive_one():
    first, second = (space.default_schedule(distances(96, 96, 96), target()) for _ in range(2))
    assert first.trace == second.trace
    assert score(first) > score(by_hand(96))
    assert_right(first)


@pytest.mark.parametrize("make", DEGENERATE)
def test_a_degenerate_computation_has_an_untuned_schedule(make):
    sch = space.default_schedule(make(), target())
    assert np.isfinite(score(sch))
    assert_right(sch)


def test_packed_constants_come_from_no_other_core():
    dag = ms.workload("dense:m=64,n=256,k=256,activation=none,constant=true")
    threaded = [sch for sch in samples(context_of(dag), 8) if column(sch, "parallel_extent").max() > 1]
    weights = np.log2(4 * 256 * 256)
    assert threaded and all(column(sch, "exchanged_bytes").max() < weights for sch in threaded)


@pytest.mark.parametrize(("axis", "foreign"), [(0, 0), (1, 64 * 128 * 4 / 2)])
def test_data_is_foreign_where_threads_divide_it_otherwise_than_they_wrote_it(axis, foreign):
    x = ms.placeholder((64, 128))
    first = ms.compute(x.shape, lambda i, j: x[i, j] + 1, name="first")
    sch = ms.Schedule(ms.ComputeDAG(x, ms.compute(x.shape, lambda i, j: first[i, j] * 2, name="second")))
    sch.parallel(sch.get_loops(sch.get_stage("first"))[0])
    loops = sch.get_loops(sch.get_stage("second"))
    sch.reorder(loops[axis], loops[1 - axis])
    sch.parallel(loops[axis])
    assert column(sch, "foreign_bytes") == pytest.approx([0, np.log2(1 + foreign)])
