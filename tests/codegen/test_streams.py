"""Large operands of products are asked for ahead of their use."""

from itertools import islice

import pytest

import ray_msched as ms
from ray_msched.codegen.passes import streams
from ray_msched.codegen.passes.streams import _sharing
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.index import Index
from ray_msched.runtime import Problem, check_kernel
from ray_msched.space import TuneContext
from ray_msched.space.postprocs.layout import Prefetch
from ray_msched.target import probe_cpu
from ray_msched.tuning.kernels import best_choice


def in_panels(rows, panels):
    x, w, k = ms.placeholder((rows, 256)), ms.placeholder((panels, 256, 16)), ms.reduce_axis(256)
    y = ms.compute((rows, 16 * panels), lambda i, j: ms.sum(x[i, k] * w[j // 16, k, j % 16], k))
    sch = ms.Schedule(ms.ComputeDAG([x, w], [y]))
    i, j, k = sch.get_loops(sch.get_stage(y))
    outer, inner = sch.split(j, [None, 16])
    sch.reorder(outer, i, k, inner)
    sch.vectorize(inner)
    return sch


@pytest.mark.parametrize(("rows", "panels", "hints"), [(1, 8, 1), (8, 8, 1), (8, 2, 0)])
def test_only_a_large_operand_is_prefetched(rows, panels, hints):
    sch = in_panels(rows, panels)
    assert "__builtin_prefetch" not in ms.build(sch).source
    Prefetch().apply(sch)
    kernel = ms.build(sch)
    assert kernel.source.count("__builtin_prefetch") == hints
    check_kernel(kernel, Problem(sch.dag))


def test_a_fused_loop_shares_a_panel_among_its_inner_iterations():
    fused, other = IterDomain(60), IterDomain(5)
    assert [_sharing(Index.of(fused) // 10 * 64, each) for each in (fused, other)] == [10, 5]


def test_cold_tuning_prefetches_and_its_record_replays_so(tmp_path):
    dag, db = in_panels(8, 8).dag, tmp_path / "db"
    ms.tune(dag, trials=2, db=db, cache="cold", default_start=False, address="in-process")
    assert any(
        "prefetch" in each.annotations
        for each in best_choice(dag, db, None, None, "cold").schedule.state.stages
    )


@pytest.mark.parametrize(
    "spec",
    ["matmul:m=1..40,n=400,k=50,constant=true", "conv2d:h=9,w=9,ci=20,co=40,constant=true,tolerance=1e-4"],
)
def test_hints_change_no_result(spec, monkeypatch):
    for name in ("_LEAST_BUFFER", "_LEAST_PANEL", "_AHEAD"):
        monkeypatch.setattr(streams, name, 64)
    context = TuneContext(dag := ms.workload(spec), probe_cpu())
    spaces, hints = context.design_spaces(), 0
    for sch in islice(filter(None, (context.sample(spaces) for _ in range(40))), 4):
        Prefetch().apply(sch)
        check_kernel(kernel := ms.build(sch), Problem(dag))
        hints += kernel.source.count("__builtin_prefetch")
    assert hints
