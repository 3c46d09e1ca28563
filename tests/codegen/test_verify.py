"""A fault planted in one lowering pass is reported with that pass's name."""

from dataclasses import replace

import pytest

import ray_msched as ms
from ray_msched.codegen import generate, lower
from ray_msched.codegen.cuda import lower as gpu_lower
from ray_msched.codegen.statements import Allocate, For, If, Store, rebuilt
from ray_msched.codegen.values import Literal
from ray_msched.codegen.verify import BrokenProgram

CPU = ms.Target(isa="x86-64-v3", threads=1)


def with_a_tail(is_gpu=False):
    sch = ms.Schedule(ms.workload("matmul:m=7,n=8,k=5"))
    i, j, k = sch.get_loops(sch.get_stage(0))
    outer, inner = sch.split(i, [None, 4])
    if is_gpu:
        sch.bind(outer, "block")
        sch.bind(inner, "thread")
    else:
        sch.reorder(k, j)
        sch.vectorize(j)
    return sch


def planted(kind, change):
    def faulty_pass(block, _):
        return rebuilt(block, lambda each: change(each) if isinstance(each, kind) else (each,))

    return faulty_pass


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        (If, lambda branch: branch.body, "and its size is"),
        (Store, lambda store: (replace(store, index=store.index - 1),), "reaches -1"),
        (For, lambda loop: loop.body, "a loop that is not around it"),
        (Allocate, lambda scope: scope.body, "outside its scope"),
        (Store, lambda store: (replace(store, value=(Literal(0, "int32"),)),), "int32 is stored in"),
        (Store, lambda store: (replace(store, value=store.value[::-1]),), "used before it is computed"),
    ],
    ids=["lost guard", "index", "lost loop", "lost allocation", "type", "order"],
)
def test_a_fault_names_its_pass(monkeypatch, kind, change, words):
    first, *rest = lower.PASSES
    monkeypatch.setattr(lower, "PASSES", (first, planted(kind, change), *rest))
    with pytest.raises(BrokenProgram, match=f"^after faulty_pass: .*{words}"):
        generate(with_a_tail(), CPU)


def test_a_gpu_pass_is_verified_too(monkeypatch):
    monkeypatch.setattr(gpu_lower, "PASSES", (planted(If, lambda branch: branch.body), *gpu_lower.PASSES))
    with pytest.raises(BrokenProgram, match=r"^after faulty_pass: .*and its size is"):
        generate(with_a_tail(is_gpu=True), ms.target.GpuTarget())
