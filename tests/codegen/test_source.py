"""What generated source looks like. `REFRESH_GOLDEN=1 pytest` writes the golden files anew."""

import os
from pathlib import Path

import pytest

import ray_msched as ms
from ray_msched.codegen import generate
from ray_msched.runtime import compile_program
from ray_msched.space import default_schedule
from ray_msched.target import Target
from tests.codegen.running import check
from tests.schedule.examples import dense_relu, start, stencil
from tests.toolchains import COMPILERS, require

AVX2 = Target(isa="x86-64-v3", threads=2)


def register_tile():
    sch, _, i, j, k = start(dense_relu(8, 20, 6), "C")
    (i0, i1), (j0, j1) = sch.split(i, [None, 2]), sch.split(j, [None, 16])
    sch.reorder(i0, j0, k, i1, j1)
    sch.parallel(i0)
    sch.unroll(i1)
    sch.vectorize(j1)
    sch.reverse_compute_at(sch.get_stage("D"), j0)
    return sch


def halo():
    sch, _, i = start(stencil(), "C")
    sch.compute_at(sch.get_stage("B"), sch.split(i, [None, 8])[0])
    return sch


@pytest.mark.parametrize("make", [register_tile, halo])
def test_golden_source(make):
    golden, source = Path(__file__).with_name("golden") / f"{make.__name__}.c", generate(make(), AVX2).source
    if os.environ.get("REFRESH_GOLDEN"):
        golden.write_text(source)
    assert source == golden.read_text()
    check(make())


def labelled(names):
    x, w = ms.placeholder((19, 33), name=names[0]), ms.placeholder((33, 40), name=names[1], constant=True)
    ids, k = ms.placeholder(19, "int32", names[2]), ms.reduce_axis(33, names[3])
    y = ms.compute((19, 40), lambda i, j: ms.sum(x[ids[i], k] * w[k, j], k), names[4])
    out = ms.compute((19, 40), lambda row, column: ms.tanh(y[row, column]), names[5])
    return ms.ComputeDAG([x, w, ids], [out])


def test_labels_never_change_the_program():
    labels = [
        "abcdef",
        "fedcba",
        ["same"] * 6,
        [None] * 6,
        ["int", "*/ é", '"\n#error', "i", "ms_run", "in0"],
    ]
    programs = [generate(default_schedule(labelled(names), AVX2), AVX2) for names in labels]
    assert len({program.digest for program in programs}) == 1


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("spec", ["dense:m=13,n=45,k=20", "softmax:m=5,n=77,dtype=float16"])
def test_source_for_avx512_compiles(spec, compiler, monkeypatch):
    require(COMPILERS[compiler])
    monkeypatch.setenv("CC", compiler)
    target = Target(isa="x86-64-v4", threads=2)
    program = generate(default_schedule(ms.workload(spec), target), target)
    assert "f32x16" in program.source
    assert compile_program(program).library.startswith(b"\x7fELF")


def test_unrolling_without_bound_is_refused():
    sch, _, *loops = start(dense_relu(20, 20, 20), "C")
    for loop in loops:
        sch.unroll(loop)
    with pytest.raises(ms.Error, match="Unroll fewer loops"):
        generate(sch, AVX2)


def test_a_tile_that_lies_in_the_padding_is_not_computed():
    x = ms.placeholder(4)
    doubled = ms.compute(4, lambda i: x[i] * 2, "B")
    padded = ms.compute(8, lambda i: ms.where(i < 4, doubled[i], 1), "C")
    sch, _, i = start(ms.ComputeDAG([x], [padded]), "C")
    outer, inner = sch.split(i, [None, 4])
    sch.unroll(outer)
    sch.unroll(inner)
    sch.compute_at(sch.get_stage("B"), outer)
    assert generate(sch, AVX2).source.count("float temp") == 1
    check(sch)
