"""Integer products are exact over their whole range, whichever instruction takes them."""

import itertools
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import ray_msched as ms
from ray_msched.codegen import generate
from ray_msched.ir import rewrites
from ray_msched.runtime import compile_program, kernel_flags
from ray_msched.target import can_run, resolve_target
from tests.fuzz.standalone import Executable, Toolchain
from tests.toolchains import COMPILERS, require


def product(left="int8", right="int8", depth=67):
    x, w, k = (
        ms.placeholder((5, depth), left),
        ms.placeholder((depth, 35), right, constant=True),
        ms.reduce_axis(depth),
    )
    y = ms.compute((5, 35), lambda i, j: ms.sum(x[i, k].astype("int32") * w[k, j].astype("int32"), k))
    return ms.ComputeDAG([x, w], y)


def extremes(dag):
    """The first row and column are all least, and the second all greatest: what would saturate."""
    rng, limits = np.random.default_rng(0), [np.iinfo(each.dtype) for each in dag.inputs]
    x, w = (
        rng.integers(n.min, n.max, t.shape, t.dtype, True) for t, n in zip(dag.inputs, limits, strict=True)
    )
    (x[0], x[1]), (w[:, 0], w[:, 1]) = ((each.min, each.max) for each in limits)
    return [x, w], x.astype(np.int32) @ w.astype(np.int32)


def tiled(dag, target, name, **options):
    context = ms.space.TuneContext(dag, target, **options)
    return context.realize(next(each for each in context.design_spaces() if name in (each.variant or "")))


@pytest.mark.parametrize("types", list(itertools.product(["int8", "uint8"], repeat=2)), ids="×".join)
@pytest.mark.parametrize(
    "rewrite",
    [rewrites.PairIntegers(), rewrites.QuadIntegers(), rewrites.QuadIntegers(True)],
    ids=["pairs", "signed", "unsigned"],
)
def test_products_are_exact(rewrite, types):
    inputs, wanted = extremes(dag := product(*types))
    np.testing.assert_array_equal(
        ms.build(tiled(dag, "cpu", "Integers", rewrites=[rewrite]))(*inputs), wanted
    )


def test_arms_sdot_is_exact():
    inputs, wanted = extremes(dag := product("uint8"))
    target = resolve_target("cpu:armv8-a+dotprod", 1)
    program = generate(tiled(dag, target, "Quad"), target)
    assert program.isa == "armv8-a+dotprod"
    with Executable([program], Toolchain(program.isa)) as executable:
        np.testing.assert_array_equal(executable.run(0, inputs)[1][0], wanted)


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(("isa", "bits"), [("x86-64-v3+avxvnni", 256), ("x86-64-v4+avx512vnni", 512)])
def test_vnni_gets_its_operands_as_the_compilers_own_intrinsic_does(isa, bits, compiler):
    require(COMPILERS[compiler])
    if (target := resolve_target(f"cpu:{isa}", 1)).architecture != resolve_target().architecture:
        pytest.skip("needs an x86 compiler")
    vector, wide = f"i32x{bits // 32}", f"__m{bits}i"
    intrinsic = f"_mm{bits}_dpbusd_{'avx_' * (bits == 256)}epi32"
    source = f"""{generate(tiled(product(), target, "Quad"), target).source}
    #include <immintrin.h>
    {vector} ours({vector} t, {vector} a, {vector} b) {{ return ms_udot8_onto_{vector}(t, a, b); }}
    {wide} theirs({wide} t, {wide} a, {wide} b) {{ return {intrinsic}(t, a, b); }}"""
    command = [compiler, *kernel_flags(isa, openmp=False), "-S", "-o", "-", "-x", "c", "-"]
    assembly = subprocess.run(command, input=source, text=True, capture_output=True, check=True).stdout
    ours, theirs = (
        assembly.partition(f"\n{name}:")[2].partition("vpdpbusd")[2].split()[:3]
        for name in ("ours", "theirs")
    )
    assert ours == theirs != []


def test_a_saved_kernel_needs_only_the_extensions_that_it_uses(tmp_path, monkeypatch):
    target = resolve_target("cpu:x86-64-v3+avxvnni", 1)
    if not can_run(replace(target, extensions=())):
        pytest.skip("needs AVX2")
    monkeypatch.setattr("ray_msched.target.probe.Processor.extensions", lambda self, isa: ())
    ms.Kernel(compile_program(generate(ms.Schedule(product()), target))).save(tmp_path / "plain")
    assert ms.load_kernel(tmp_path / "plain").target == target
    with pytest.raises(ms.Error, match=r"needs x86-64-v3\+avxvnni"):
        ms.Kernel(compile_program(generate(tiled(product(), target, "Quad"), target)))


def test_extensions_leave_a_targets_key_alone():
    plain, extended = (resolve_target(f"cpu:armv8-a{more},model=some") for more in ("", "+dotprod"))
    assert (plain.key, plain.as_json()["format"]) == (extended.key, 1)
    assert ms.Target.from_json(extended.as_json()).extensions == ("dotprod",)
    with pytest.raises(ms.Error, match="no extension 'dotprod'"):
        resolve_target("cpu:x86-64-v3+dotprod")


@pytest.mark.parametrize("tolerance", [None, 1e-4])
def test_four_bit_weights_stay_small(tolerance):
    dag = ms.workload("experiments/real_work.py:matvec_int4:n=256").with_tolerance(tolerance)
    given = 256 * 128 + 256 * 2 * 4
    assert (
        generate(ms.space.default_schedule(dag, resolve_target()), resolve_target()).packed_bytes
        <= 1.25 * given
    )
