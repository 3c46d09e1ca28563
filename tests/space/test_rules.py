"""What each rule makes possible. Which sizes it prefers is the benchmarks' concern."""

import numpy as np
import pytest

import ray_msched as ms
from ray_msched import space
from ray_msched.codegen import generate
from ray_msched.schedule.state import LoopKind
from ray_msched.space import TuneContext
from ray_msched.target import resolve_target
from tests.space.workloads import (
    THREADS,
    assert_right,
    blur,
    centred,
    channels_first,
    context_of,
    distances,
    kinds_of,
    row_sums,
    samples,
    stage_named,
    target,
)


def forks(dag, rule, on=None):
    """The schedules that one rule gives by itself."""
    return space.TuneContext(dag, on or target(), rules=[rule]).space.generate_design_space(dag)


def names(sch):
    return [stage.name for stage in sch.state.stages]


def loops_of_kind(sch, kind):
    return [loop for loop in sch.state.owners if sch.state.kind(loop) is kind]


def test_a_custom_rule_is_found_by_stage_name_or_by_annotation():
    class Label:
        def apply(self, sch, stage):
            sch.annotate(stage, "mine", key="schedule_rule")
            return [sch]

    def unroll_last(sch, stage):
        sch.unroll(sch.get_loops(stage)[-1])

    (sch,) = forks(centred(), space.ApplyCustomRule({"low": unroll_last}))
    assert [sch.state.owner(loop).name for loop in loops_of_kind(sch, LoopKind.UNROLLED)] == ["low"]
    (trace,) = context_of(centred(), rules=[Label(), space.ApplyCustomRule({"mine": unroll_last})]).generate()
    assert kinds_of(trace).count("unroll") == 3
    with pytest.raises(ms.Error, match="no custom rule 'mine'"):
        context_of(centred(), rules=[Label(), space.ApplyCustomRule()]).generate()


def test_constant_scalars_are_inlined_and_nothing_else():
    X = ms.placeholder((9,))
    half = ms.compute((), lambda: np.float32(0.5), name="half")
    twice = ms.compute((9,), lambda i: X[i] * 2, name="twice")
    dag = ms.ComputeDAG([X], [ms.compute((9,), lambda i: twice[i] + half[()], name="Y")])
    (sch,) = forks(dag, space.InlineConstantScalars())
    assert names(sch) == ["twice", "Y"]
    assert_right(sch)


def test_views_and_cheap_stages_are_inlined_but_never_an_output():
    X = ms.placeholder((6, 10))
    kept = ms.compute((6, 10), lambda i, j: X[i, j] + 1, name="kept")
    flat = ms.reshape(ms.compute((6, 10), lambda i, j: kept[i, j] * 2), (60,))
    dag = ms.ComputeDAG([X], [kept, ms.compute((60,), lambda i: flat[i] - 3, name="Y")])
    (sch,) = forks(dag, space.AutoInline())
    assert names(sch) == ["kept", "Y"]
    assert_right(sch)


@pytest.mark.parametrize("make", [blur, centred])
def test_reused_costly_stages_and_reductions_are_not_inlined(make):
    dag = make()
    (sch,) = forks(dag, space.AutoInline())
    assert names(sch) == names(ms.Schedule(dag))


def test_padding_inside_a_reduction_becomes_a_stage():
    (sch,) = forks(channels_first(), space.ExtractPadding())
    assert len(sch.state.stages) == 2
    assert not any(op.op == "where" for op in stage_named(sch, "Y").definition.operations)
    assert_right(sch)


def test_interleaved_zeros_can_be_skipped():
    X, W, k = ms.placeholder((20, 9)), ms.placeholder((4,)), ms.reduce_axis(4)
    spread = ms.compute((40, 9), lambda t, c: ms.where(t % 2 == 0, X[t // 2, c], 0))
    Y = ms.compute((37, 9), lambda t, c: ms.sum(spread[t + k, c] * W[k], axis=k), name="Y")
    spaces = forks(ms.ComputeDAG([X, W], [Y]), space.SkipZeros())
    (sch,) = (each for each in spaces if "skip_zeros" in kinds_of(each.trace))
    assert_right(sch)


def test_row_fusion_puts_a_rows_stages_under_one_loop():
    sch = forks(centred(), space.RowFusion())[-1]
    places = {sch.state.attach_map.loop_of(stage_named(sch, name)) for name in ("low", "energy")}
    assert places == {stage_named(sch, "Y").loops[0]}
    assert_right(sch)


def test_row_fusion_leaves_a_shifted_read_alone():
    X, k = ms.placeholder((20, 16)), ms.reduce_axis(16)
    sums = ms.compute((20,), lambda i: ms.sum(X[i, k], axis=k))
    Y = ms.compute((20, 16), lambda i, j: X[i, j] - sums[i] - ms.where(i > 0, sums[i - 1], 0))
    for sch in forks(ms.ComputeDAG([X], [Y]), space.RowFusion()):
        assert "compute_at" not in kinds_of(sch.trace)


def test_rfactor_forks_a_long_reduction_with_few_outputs():
    plain, *factored = forks(row_sums(2, 5003), space.AddRFactor())
    assert "rfactor" not in kinds_of(plain.trace) and factored
    for sch in factored:
        assert "rfactor" in kinds_of(sch.trace)
        assert_right(sch)


@pytest.mark.parametrize("shape", [(4096, 2048), (2, 30)])
def test_rfactor_skips_wide_or_short_reductions(shape):
    assert len(forks(row_sums(*shape), space.AddRFactor())) == 1


def test_a_contiguous_reduction_runs_on_vectors_and_a_strided_one_does_not():
    sch = forks(row_sums(), space.VectorizeReduction())[-1]
    (loop,) = loops_of_kind(sch, LoopKind.VECTORIZED)
    assert loop.is_reduction
    assert_right(sch)
    (sch,) = forks(distances(), space.VectorizeReduction())
    assert not loops_of_kind(sch, LoopKind.VECTORIZED)


def test_tiling_leaves_sizes_order_and_packing_to_the_search():
    spaces = forks(distances(130, 150, 300), space.MultiLevelTiling())
    assert len(spaces) > 1
    for sch in spaces:
        assert {"tile", "order", "compute_location"} <= set(sch.trace.decision_topics().values())
        assert loops_of_kind(sch, LoopKind.VECTORIZED)
    assert_right(spaces[-1])


@pytest.mark.parametrize("isa", ["x86-64-v2", "x86-64-v3", "x86-64-v4", "armv8-a"])
def test_register_tiles_fit_the_targets_registers(isa):
    on = resolve_target(f"cpu:{isa}", THREADS)
    lanes = on.vector_bytes // 4
    context = space.TuneContext(distances(256, 256, 64), on, rules=[space.MultiLevelTiling()], postprocs=[])
    for sch in samples(context, 20):
        (vector,) = loops_of_kind(sch, LoopKind.VECTORIZED)
        rows = np.prod([loop.extent for loop in loops_of_kind(sch, LoopKind.UNROLLED)])
        assert vector.extent % lanes == 0
        assert 4 <= rows * vector.extent // lanes < on.vector_registers


def test_tiling_fuses_an_epilogue():
    dag = distances()
    (D,) = dag.outputs
    dag = ms.ComputeDAG(dag.inputs, [ms.compute(D.shape, lambda i, j: ms.sqrt(D[i, j]), name="Y")])
    sch = forks(dag, space.MultiLevelTiling())[0]
    assert "reverse_compute_at" in kinds_of(sch.trace)
    assert_right(sch)


def test_a_transpose_is_tiled():
    X = ms.placeholder((150, 170))
    (sch,) = forks(
        ms.ComputeDAG([X], [ms.compute((170, 150), lambda i, j: X[j, i])]), space.MultiLevelTiling()
    )
    assert len(sch.state.stages[0].loops) == 4
    assert_right(sch)


def test_annotations_change_no_loop_and_take_the_users_options():
    dag = distances(64, 64, 64)
    (sch,) = forks(dag, space.ParallelizeVectorizeUnroll(jobs_per_thread=[3], unroll_limits=[7]))
    assert str(sch) == str(ms.Schedule(dag))
    assert stage_named(sch, "D").annotations == {"parallel": 3, "unroll": 7}


@pytest.mark.parametrize(("size", "threads"), [(4, 2), (64, 1)])
def test_threads_are_not_offered_where_they_cannot_help(size, threads):
    rule = space.ParallelizeVectorizeUnroll()
    (sch,) = forks(distances(size, size, size), rule, resolve_target(threads=threads))
    assert "parallel" not in stage_named(sch, "D").annotations


def test_a_stage_may_be_inline_at_the_root_or_under_any_loop():
    found = samples(context_of(blur(), rules=[space.RandomComputeLocation()], postprocs=[]), 50)
    by_place = {sch.trace.named_decisions()["compute_location_0"]: sch for sch in found}
    assert set(by_place) == {-2, -1, 0, 1}
    for sch in by_place.values():
        assert_right(sch)


@pytest.mark.parametrize("dag", [row_sums(229, 229), distances(229, 229, 229)], ids=["sums", "distances"])
def test_a_prime_size_has_tiles_that_do_not_divide_it(dag):
    found = samples(context_of(dag), 30)
    inner = {use.inner.extent for sch in found for use in sch.state.uses.values()}
    assert len(inner - {1, 229}) >= 3
    assert_right(found[0])


def test_row_sums_of_a_prime_size():
    x = np.tile(np.arange(229, dtype=np.float32), (229, 1))
    for sch in samples(context_of(row_sums()), 3):
        assert (ms.build(sch, threads=THREADS)(x) == 26106).all()


@pytest.mark.parametrize("names", ["xyzabc", "AAAiii", ["conv", "softmax", "*/ int", "", "", "for"]])
def test_names_change_no_space_and_no_source(names):
    def outcome(dag):
        context = context_of(dag)
        found = samples(context, 3)
        return context.design_spaces(), [(sch.trace, generate(sch, target()).source) for sch in found]

    assert outcome(distances(names=names)) == outcome(distances())


def test_a_users_matmul_gets_the_named_operators_space():
    left, right, t = ms.placeholder((48, 300)), ms.placeholder((300, 80)), ms.reduce_axis(300, name="t")
    mine = ms.compute((48, 80), lambda row, col: ms.sum(left[row, t] * right[t, col], axis=t))
    spaces = context_of(ms.ComputeDAG([left, right], [mine])).design_spaces()
    assert spaces == context_of(ms.workload("matmul:m=48,n=80,k=300")).design_spaces()


def test_long_attention_packs_one_head_at_a_time():
    dag, target = (
        ms.workload("attention:seq=8192,heads=8,causal=true,tolerance=1e-4"),
        resolve_target("cpu", 2),
    )
    context = TuneContext(dag, target)
    schedules = filter(None, map(context.realize, context.design_spaces()))
    assert min(generate(each, target).workspace_bytes for each in schedules) < 16e6
