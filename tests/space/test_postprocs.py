import numpy as np
import pytest

import ray_msched as ms
from ray_msched import space
from ray_msched.codegen import generate
from ray_msched.schedule.state import LoopKind, LoopOrder
from tests.space.workloads import (
    THREADS,
    assert_right,
    blur,
    context_of,
    distances,
    kinds_of,
    samples,
    stage_named,
    target,
)


def finish(dag, schedule, postproc):
    return context_of(dag, space=schedule, postprocs=[postproc]).sample()


def annotated(name, **notes):
    def schedule(sch):
        for key, value in notes.items():
            sch.annotate(sch.get_stage(name), value, key=key)

    return schedule


@pytest.mark.parametrize(("factor", "is_kept"), [(4, True), (5, False)])
def test_dynamic_loops_are_those_with_tails(factor, is_kept):
    def schedule(sch):
        sch.split(sch.get_loops(sch.get_stage("D"))[0], [None, factor])

    assert (finish(distances(m=12), schedule, space.DisallowDynamicLoop()) is not None) == is_kept


def test_recomputation_is_limited():
    X, k = ms.placeholder((64, 64)), ms.reduce_axis(64)
    sums = ms.compute((64,), lambda j: ms.sum(X[k, j], axis=k), name="sums")
    dag = ms.ComputeDAG([X], [ms.compute((64, 64), lambda i, j: X[i, j] / sums[j], name="Y")])

    def again_for_each_row(sch):
        sch.compute_at(sch.get_stage("sums"), sch.get_loops(sch.get_stage("Y"))[0])

    assert finish(dag, lambda sch: None, space.LimitRecomputation())
    assert not finish(dag, again_for_each_row, space.LimitRecomputation())
    assert finish(dag, again_for_each_row, space.LimitRecomputation(factor=100))


def test_notes_become_parallel_and_vector_loops():
    sch = finish(blur(), annotated("Y", parallel=4, vectorize=1), space.RewriteParallelVectorizeUnroll())
    stage = stage_named(sch, "Y")
    assert sch.state.kind(stage.loops[0]) is LoopKind.PARALLEL
    assert sch.state.kind(stage.loops[-1]) is LoopKind.VECTORIZED
    assert {sch.state.kind(loop) for loop in stage_named(sch, "E").loops} == {LoopKind.SERIAL}
    assert_right(sch)


def test_a_reduction_loop_is_never_made_parallel():
    sch = finish(distances(1, 1, 500), annotated("D", parallel=4), space.RewriteParallelVectorizeUnroll())
    assert "parallel" not in kinds_of(sch.trace)


@pytest.mark.parametrize("limit", [0, 3, 29, 64])
def test_unrolling_stays_within_its_limit(limit):
    sch = finish(distances(k=29), annotated("D", unroll=limit), space.RewriteParallelVectorizeUnroll())
    unrolled = [
        loop.extent for loop in stage_named(sch, "D").loops if sch.state.kind(loop) is LoopKind.UNROLLED
    ]
    assert np.prod(unrolled) <= max(limit, 1)
    assert (unrolled == [29]) == (limit >= 29)


def test_initialisation_is_hoisted_above_an_outer_reduction_loop():
    def reduction_first(sch):
        i, j, k = sch.get_loops(sch.get_stage("D"))
        sch.reorder(k, i, j)

    sch = finish(distances(), reduction_first, space.RewriteReductionBlock())
    stage = stage_named(sch, "D")
    assert stage.init_loop is stage.loops[0]
    assert_right(sch)


def test_an_operand_can_be_packed_within_the_call():
    found = samples(context_of(distances(64, 96, 48)), 30)
    packed = [sch for sch in found if any(isinstance(s.storage, LoopOrder) for s in sch.state.stages)]
    packed = [sch for sch in packed if "rewrite_layout" in kinds_of(sch.trace)]
    assert 0 < len(packed) < len(found)
    assert generate(packed[0], target()).packed_bytes == 0
    assert_right(packed[0])


def test_constants_are_packed_ahead_of_the_call():
    dag = distances(64, 96, 48, constant=True)
    others = [each for each in space.defaults().postprocs if not isinstance(each, space.RewriteLayout)]
    (unpacked,) = samples(context_of(dag, postprocs=others), 1)
    assert "rewrite_layout" not in kinds_of(unpacked.trace)

    found = samples(context_of(dag), 10)
    assert all("rewrite_layout" in kinds_of(sch.trace) for sch in found)
    assert generate(found[0], target()).packed_bytes >= 96 * 48 * 4
    rng = np.random.default_rng(0)
    p, q = (rng.integers(-4, 5, tensor.shape).astype(np.float32) for tensor in dag.inputs)
    kernel = ms.build(found[0], threads=THREADS).with_constants({"Q": q})
    np.testing.assert_array_equal(kernel(p), ((p[:, :, None] - q) ** 2).sum(1))
