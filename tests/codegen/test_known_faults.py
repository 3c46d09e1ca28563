"""Kinds of fault that tensor compilers have had, each with its neighbours."""

import json

import numpy as np
import pytest

import ray_msched as ms
from ray_msched.codegen import generate
from ray_msched.corpus.recorded import read_spaces
from ray_msched.runtime import compile_program
from ray_msched.runtime.measure.verify import GuardedRun
from ray_msched.schedule import Trace
from ray_msched.search.workers.builder import replayed
from ray_msched.space import TuneContext
from ray_msched.target import Target, resolve_target
from tests.codegen.running import built, run
from tests.schedule.examples import chain, matmul, start, total


def both_ways(dag, *inputs):
    """The output, which the plain and the default schedule must agree on."""
    plain = run(ms.Schedule(dag), *inputs)
    arrays = [np.asarray(a, tensor.dtype) for a, tensor in zip(inputs, dag.inputs, strict=True)]
    np.testing.assert_array_equal(ms.build(dag)(*arrays), plain, strict=True)
    return plain


@pytest.mark.parametrize("extent", [1, 3, 9, 65, 128, 131])
def test_a_vectorised_reduction(extent):
    sch, _, k = start(total((extent,)), "S")
    sch.vectorize(k)
    assert run(sch, np.ones(extent)) == extent


def test_a_parallel_reduction_goes_through_rfactor():
    sch, _, i, j, k = start(matmul(2, 2, 4), "C")
    sch.reorder(k, i, j)
    with pytest.raises(ms.IllegalStep, match="rfactor"):
        sch.parallel(k)
    i, j, k = sch.get_loops(sch.rfactor(k))
    sch.reorder(k, i, j)
    sch.parallel(k)
    kernel, values = built(sch), np.arange(8, dtype="float32")
    for _ in range(20):
        assert kernel(values.reshape(2, 4), values.reshape(4, 2)).tolist() == [[28, 34], [76, 98]]


@pytest.mark.parametrize(("first", "second"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("of_partial", [False, True])
def test_two_rfactors_with_a_tail(first, second, of_partial):
    sch, stage, k = start(total((129,)), "S")
    partial = sch.rfactor(sch.split(k, [None, 8])[first])
    sch.rfactor(sch.split(sch.get_loops(partial if of_partial else stage)[-1], [None, 2])[second])
    followed_by_nan = np.append(np.arange(1, 130), [np.nan] * 16).astype("float32")
    assert run(sch, followed_by_nan[:129]) == 8385


@pytest.mark.parametrize("factor", [4, 3])
def test_an_accumulator_under_an_outer_reduction_loop(factor):
    sch, stage, *loops = start(total((8, 8, 8), 1), "S")
    (i0, i1), (j0, j1), (k0, k1) = (sch.split(loop, [None, factor]) for loop in loops)
    sch.reorder(i0, k0, j0, i1, k1, j1)
    sch.vectorize(j1)
    write = sch.cache_write(stage)
    with pytest.raises(ms.IllegalStep, match="not finished"):
        sch.reverse_compute_at(write, j0)
    sch.reverse_compute_at(write, i0)
    assert (run(sch, np.broadcast_to(np.arange(1, 9)[:, None], (8, 8, 8))) == 36).all()


@pytest.mark.parametrize("factor", [3, 4, 9, 10, 12, 71])
def test_a_producer_under_a_fused_and_split_loop(factor):
    sch, _, i, j = start(chain(), "C")
    sch.compute_at(sch.get_stage("B"), sch.split(sch.fuse(i, j), [None, factor])[0])
    assert run(sch, np.arange(72).reshape(12, 6)).ravel().tolist() == list(range(3, 146, 2))


@pytest.mark.parametrize("piece", [0, 1])
def test_a_consumer_under_a_split_loop(piece):
    a = ms.placeholder(100)
    p = ms.compute(100, lambda i: a[i] * 2)
    q = ms.compute(100, lambda i: p[i] * 2, "Q")
    sch, _, i = start(ms.ComputeDAG([a], [ms.compute(100, lambda i: q[i] + a[i], "R")]), "Q")
    sch.reverse_compute_at(sch.get_stage("R"), sch.split(i, [None, 32])[piece])
    assert run(sch, np.arange(100)).tolist() == list(range(0, 500, 5))


@pytest.mark.parametrize(
    ("x", "factors", "expected"), [([3, 4], [1, 2], 7), ([3, 4], [2, 1], 7), ([[5], [6]], [None, 4], [5, 6])]
)
@pytest.mark.parametrize("vectorised", [False, True])
def test_reduction_loops_of_one_step(x, factors, expected, vectorised):
    sch, *_, k = start(total(np.shape(x), np.ndim(x) - 1), "S")
    pieces = sch.split(k, factors)
    assert all(sch.get(piece).is_reduction for piece in pieces)
    if vectorised:
        sch.vectorize(pieces[1])
    assert run(sch, x).tolist() == expected


def test_strided_inputs_and_an_output_over_the_input():
    x = ms.placeholder(4)
    kernel = ms.build(ms.ComputeDAG([x], [ms.compute(4, lambda i: x[3 - i])]))
    assert kernel(np.arange(8, dtype="float32")[::-2]).tolist() == [1, 3, 5, 7]
    values = np.array([1, 2, 3, 4], "float32")
    assert kernel(values, out=values).tolist() == [4, 3, 2, 1]


def test_a_small_batch_in_float16():
    a, b, k = (
        ms.placeholder((4, 2048), "float16"),
        ms.placeholder((768, 2048), "float16"),
        ms.reduce_axis(2048),
    )
    dag = ms.ComputeDAG([a, b], [ms.compute((4, 768), lambda i, j: ms.sum(a[i, k] * b[j, k], k))])
    result = ms.build(dag)(np.ones(a.shape, "float16"), np.ones(b.shape, "float16"))
    np.testing.assert_array_equal(result, np.full((4, 768), 2048, "float16"), strict=True)


def test_a_prime_size_has_tiles_that_do_not_divide_it():
    dag, x = total((229, 229), 1), np.broadcast_to(np.arange(229), (229, 229))
    context = TuneContext(dag)
    samples = filter(None, (context.sample() for _ in range(100)))
    tiled = next(sch for sch in samples if any(stage.guards for stage in sch.state.stages))
    assert (run(tiled, x) == 26106).all()


def test_empty_axes():
    assert both_ways(total((3, 0), 1), np.zeros((3, 0))).tolist() == [0, 0, 0]
    assert both_ways(matmul(2, 3, 0), np.zeros((2, 0)), np.zeros((0, 3))).tolist() == [[0] * 3] * 2
    x, y = ms.placeholder((1, 0)), ms.placeholder((2, 0, 4))
    broadcast = ms.ComputeDAG([x], [ms.compute((0, 0), lambda i, j: x[0, j])])
    assert both_ways(broadcast, np.zeros((1, 0))).shape == (0, 0)
    assert both_ways(ms.ComputeDAG([y], [ms.reshape(y, (0, 4))]), np.zeros(y.shape)).shape == (0, 4)


def test_rank_zero_and_no_input():
    assert both_ways(total((10,)), np.arange(1, 11)).tolist() == 55
    a, b = ms.placeholder(()), ms.placeholder(())
    assert both_ways(ms.ComputeDAG([a, b], [ms.compute((), lambda: a[()] + b[()])]), 2, 3).tolist() == 5
    assert both_ways(ms.ComputeDAG([], [ms.compute(4, lambda i: 2 * i)])).tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("vectorised", [False, True])
def test_offsets_above_two_to_the_31(vectorised):
    values = np.zeros((65537, 32768), "int8")  # pages that are only read take no memory
    values[-1, -1] = 7
    x, flat, rows = (
        ms.placeholder(values.shape, "int8"),
        ms.placeholder(values.size, "int8"),
        ms.placeholder(9, "int32"),
    )
    near_the_end = values.size - 5
    outputs = [
        ms.compute(65537, lambda i: x[i, 32767]),
        ms.compute(9, lambda i: x[rows[i], 32767]),
        ms.compute(9, lambda i: ms.where(i + near_the_end < values.size, flat[i + near_the_end], 1)),
    ]
    sch = ms.Schedule(ms.ComputeDAG([x, flat, rows], outputs))
    for number in range(3) if vectorised else ():
        sch.vectorize(sch.get_loops(sch.get_stage(number))[0])
    column, picked, padded = built(sch)(values, values.ravel(), np.arange(65528, 65537, dtype="int32"))
    assert (column[-1], np.count_nonzero(column)) == (7, 1)
    assert picked.tolist() == [0] * 8 + [7]
    assert padded.tolist() == [0, 0, 0, 0, 7, 1, 1, 1, 1]


def test_a_reshape_of_a_broadcast():
    x = ms.placeholder((4, 5))
    dag = ms.ComputeDAG([x], [ms.reshape(ms.compute((4, 5, 6), lambda i, j, _: x[i, j]), (40, 3))])
    assert both_ways(dag, np.arange(20).reshape(4, 5)).tolist() == [[row // 2] * 3 for row in range(40)]


def test_a_chain_of_reshapes_leaves_no_buffer_and_no_division():
    x = ms.placeholder((12, 20))
    view = ms.reshape(ms.reshape(x, (3, 4, 4, 5)), (3, 16, 5))
    dag = ms.ComputeDAG([x], [ms.reshape(ms.compute(view.shape, lambda *i: view[i] * view[i]), (12, 20))])
    values = np.arange(240).reshape(12, 20)
    np.testing.assert_array_equal(both_ways(dag, values), values**2)
    program = ms.build(dag).artifact.program
    assert program.workspace_bytes == 0 and "temp0" not in program.source
    sch = ms.Schedule(dag)
    for stage in sch.state.stages[:-1]:
        sch.compute_inline(sch.get_stage(stage))
    assert "in0[20 * i0 + i1]" in generate(sch, Target()).source


def test_a_reshape_after_a_reduction():
    sums = total((4, 3), 1)
    for shape in (4,), (2, 2):
        dag = ms.ComputeDAG(sums.inputs, [ms.reshape(sums.outputs[0], shape)])
        assert both_ways(dag, np.ones((4, 3))).tolist() == np.full(shape, 3).tolist()


def test_a_thread_does_not_write_back_its_neighbours_elements():
    """gcc's predictive commoning made these recorded programs do so, when the threads were on one row."""
    for space in read_spaces("shipped"):
        for recording in (each for each in space.recordings if each.status == "wrong"):
            sch = replayed(space.dag, Trace.from_json(json.loads(recording.trace)))
            guarded = GuardedRun(compile_program(generate(sch, resolve_target(threads=2))))
            caller, inputs = guarded.bind([np.ones(tensor.shape, "float32") for tensor in space.dag.inputs])
            for _ in range(400):
                guarded.outputs[0].fill(-1)
                caller.on_arrays(inputs, guarded.outputs)
                assert guarded.outputs[0].min() > 0
