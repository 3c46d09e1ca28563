"""The normal form, storage and limits."""

import json
import pickle
import sys

import numpy as np
import pytest

import ray_msched as ms
from ray_msched.ir import limits
from ray_msched.ir.dtypes import HALF_FLOATS
from ray_msched.ir.expr import Axis, Read, Reduce, is_op, post_order
from ray_msched.ir.reference import evaluate, expect
from ray_msched.operators import SUITE
from tests.ir.simulate import simulate
from tests.ir.test_reference import random_case

A = ms.placeholder((4, 4), name="A")
a = np.arange(16, dtype=np.float32).reshape(4, 4)
k = ms.reduce_axis(4, "k")


def assert_normal(dag):
    readable, axes = set(dag.inputs), set()
    for stage in dag.stages:
        *inner, top = nodes = post_order(stage.body)
        assert not any(isinstance(node, Reduce) for node in inner)
        own = {*stage.axes, *getattr(top, "axes", ())}
        if isinstance(top, Reduce):
            assert top.dtype not in HALF_FLOATS and all(axis.extent for axis in top.axes)
        assert {node for node in nodes if isinstance(node, Axis)} <= own and not own & axes
        assert {node.tensor for node in nodes if isinstance(node, Read)} <= readable
        readable.add(stage)
        axes |= own
    assert len({stage.name for stage in dag.stages}) == len(dag.stages)
    assert len(set(dag.results)) == len(dag.outputs) and set(dag.results) <= set(dag.stages)


def stage_forms(dag):
    return ms.ComputeDAG(dag.inputs, dag.stages).structural_hash


def test_random_programs_are_normal_and_survive_storage():
    for dag in [random_case(seed)[0] for seed in range(60)] + [ms.workload(name) for name in SUITE]:
        assert_normal(dag)
        copy = ms.ComputeDAG.from_json(json.loads(json.dumps(dag.as_json(), allow_nan=False)))
        assert copy.as_json() == dag.as_json() and str(copy) == str(dag)
        assert stage_forms(copy) == stage_forms(dag)


def test_every_output_has_its_own_stage_and_every_stage_its_own_name():
    B = ms.compute((4, 4), lambda i, j: A[i, j] + 1, "A")
    dag = ms.ComputeDAG([A], [B, A, B])
    assert_normal(dag)
    assert [stage.name for stage in dag.stages] == ["A_1", "A_copy", "A_copy_1"] and B.name == "A"
    assert np.array_equal(simulate(dag, [a]), [a + 1, a, a + 1])
    assert np.array_equal(evaluate(dag, [a]), [a + 1, a, a + 1])


def test_a_hoisted_reduction_spans_only_its_axes_and_keeps_the_guards_that_it_needs():
    def stages(body):
        dag = ms.ComputeDAG([A], [ms.compute((4, 4), body)])
        assert expect(dag, [a])[0].mismatch(simulate(dag, [a])[0]) is None
        return dag.stages

    free, _ = stages(lambda i, j: ms.where(j > 0, ms.sum(A[i, k], k), 0))
    assert free.shape == (4,) and isinstance(free.body.source, Read)
    guarded, _ = stages(lambda i, j: ms.where(i == 0, 0, ms.max(A[i - 1, k], k)))
    assert is_op(guarded.body.source, "where") and guarded.body.source.args[2].value == -np.inf

    def used_as_its_own_guard(i, j):
        total = ms.sum(A[i - 1, k], k)
        return ms.where(i > 0, ms.where(A[i - 1, j] + total > 20, total, 1), 0)

    assert len(stages(used_as_its_own_guard)) == 2


def test_a_guarded_reduction_that_both_arms_use_is_hoisted_once():
    def body(i, j):
        x = ms.sum(A[i - 1, k], k)
        for _ in range(60):
            x = ms.where(A[i, j] > 5, x + 1, x - 1)
        return ms.where(i > 0, x, 0)

    assert len(ms.ComputeDAG([A], [ms.compute((4, 4), body)]).stages) == 2


def doubled(name="A", dtype="float32", constant=False, factor=2.0, shared=True):
    X = ms.placeholder(4, dtype, name, constant=constant)

    def body(i):
        term = X[i] * factor
        return term + (term if shared else X[i] * factor)

    return ms.ComputeDAG([X], [ms.compute(4, body, name + "2")], name=name)


def test_the_hash_sees_structure_only():
    assert doubled().structural_hash == doubled(name='"; /* é', shared=False).structural_hash
    variants = [{}, {"dtype": "float64"}, {"constant": True}, *({"factor": f} for f in (0.0, -0.0, np.nan))]
    assert len({doubled(**variant).structural_hash for variant in variants}) == len(variants)


def test_the_hash_is_the_same_in_every_release():
    assert ms.workload("matmul:m=2,n=3,k=4").structural_hash == "623093d9c567dd3bced5bf32903de61c"


def test_pickling_keeps_names_and_structure():
    dag = ms.workload("attention:causal=true")
    assert pickle.loads(pickle.dumps(dag)).as_json() == dag.as_json()


def places(obj):
    for key, child in obj.items() if isinstance(obj, dict) else enumerate(obj):
        yield obj, key
        if isinstance(child, dict | list):
            yield from places(child)


def test_damaged_json_is_refused_or_still_a_safe_program():
    stored = ms.workload("avg_pool2d:h=2,w=2,c=1").as_json()
    refused = 0
    for parent, key in list(places(stored)):
        original = parent[key]
        for junk in (None, -1, 3, "sum", []):
            parent[key] = junk
            try:
                dag = ms.ComputeDAG.from_json(stored)
            except ms.Error:
                refused += 1
            else:
                simulate(dag, [np.zeros(tensor.shape, tensor.dtype) for tensor in dag.inputs])
        parent[key] = original
    assert refused > 500
    with pytest.raises(ms.Error, match=r"format 99.*Upgrade"):
        ms.ComputeDAG.from_json(stored | {"version": 99})


def chain(length):
    tensor = A
    for _ in range(length):
        tensor = ms.compute((4, 4), lambda i, j, before=tensor: before[i, j] + 1)
    return ms.ComputeDAG([A], [tensor])


def nested(depth, step=lambda x, i: x + 1):
    def body(i, j):
        x = ms.where(i > 0, A[i - 1, j], 0)
        for _ in range(depth):
            x = step(x, i)
        return x

    return ms.ComputeDAG([A], [ms.compute((4, 4), body)])


def branching(depth):
    """Each level uses the last three times, so there are 3**depth paths to the read."""
    return nested(depth, lambda x, i: ms.where(x > i, x, ms.minimum(x + 1, 3)))


def analyse(dag):
    dag.analyzer.num_common_outer_iterator(A, dag.outputs[0])
    return pickle.loads(pickle.dumps(dag)).structural_hash, dag.flop_count, str(dag), evaluate(dag, [a])[0]


def test_long_and_deep_programs_need_no_recursion():
    assert (analyse(chain(1200))[-1] == a + 1200).all()
    assert (analyse(nested(limits.MAX_DEPTH - 10))[-1][1:] == a[:-1] + limits.MAX_DEPTH - 10).all()
    assert analyse(branching(500))[-1][0].tolist() == [1] * 4
    assert len(nested(150, lambda x, i: ms.sum(x, ms.reduce_axis(1))).stages) == 150


@pytest.mark.parametrize("build", [chain, nested, branching])
def test_ten_times_the_program_costs_about_ten_times_the_calls(build):
    def calls(size):
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            analyse(build(size))
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(200) < 12 * calls(20)


def test_past_the_limits(monkeypatch):
    with pytest.raises(ms.Error, match=r"nested .* deep, and the limit is 2,000"):
        nested(limits.MAX_DEPTH)
    with pytest.raises(ms.Error, match="17 axes, and the limit is 16"):
        ms.placeholder([1] * 17)
    with pytest.raises(ms.Error, match="limit of 1 TiB"):
        ms.compute((2**20, 2**20), lambda i, j: 0.0)
    monkeypatch.setattr(limits, "MAX_STAGES", 50)
    with pytest.raises(ms.Error, match="more than 50 stages"):
        chain(51)
