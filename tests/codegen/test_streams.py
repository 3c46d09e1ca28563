"""Large operands of products are asked for ahead of their use."""

import pytest

import ray_msched as ms
from ray_msched.codegen.passes.streams import _sharing
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.index import Index
from ray_msched.runtime import Problem, check_kernel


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
    kernel = ms.build(sch)
    assert kernel.source.count("__builtin_prefetch") == hints
    check_kernel(kernel, Problem(sch.dag))


def test_a_fused_loop_shares_a_panel_among_its_inner_iterations():
    fused, other = IterDomain(60), IterDomain(5)
    assert [_sharing(Index.of(fused) // 10 * 64, each) for each in (fused, other)] == [10, 5]
