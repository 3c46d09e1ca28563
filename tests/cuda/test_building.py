"""NVRTC and nvcc take generated CUDA, with no GPU."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import ray_msched as ms
from ray_msched.cli.app import main
from ray_msched.codegen import generate
from ray_msched.ir.dtypes import DTYPES
from ray_msched.operators import SUITE
from ray_msched.runtime import BuildError, compile_program
from ray_msched.search import LocalBuilder
from ray_msched.target import available_cpus, resolve_target
from tests.cuda.emulation import HOPPER
from tests.cuda.schedules import fragments, half_product, samples, shared_tiles, sums_across
from tests.cuda.workloads import HALVES
from tests.toolchains import NVCC, NVRTC, require


@pytest.fixture(autouse=True)
def nvrtc():
    require(NVRTC)


def compiled(programs):
    with ThreadPoolExecutor(available_cpus()) as pool:
        artifacts = list(pool.map(compile_program, programs))
    assert all(artifact.library.startswith(b"\x7fELF") for artifact in artifacts)
    return artifacts


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_sampled_schedules_of_the_twelve_operators_compile(architecture):
    target = resolve_target(f"cuda:{architecture}")
    pick = 0 if architecture == "sm_80" else -1
    compiled([generate(samples(spec, 2, target)[pick], target) for spec in [*SUITE, HALVES[1], HALVES[3]]])


def every_operation():
    inputs = [ms.placeholder((4,), dtype) for dtype in DTYPES]
    floats = (ms.exp, ms.log, ms.sqrt, ms.sin, ms.cos, ms.tanh, ms.erf, ms.floor, ms.round, ms.abs)

    def element(x, i):
        a, b = x[i], x[3 - i]
        if x.dtype == "bool":
            return (a & b) | ~a
        mixed = ms.maximum(a // b + a % b, ms.minimum(a * b, a - b)) + ms.pow(
            a, b if "float" in x.dtype else 5
        )
        if "float" not in x.dtype:
            return (
                mixed
                + (a << b)
                + (a >> b)
                + ms.abs(-a)
                + a.astype("float64").astype("float16").astype(x.dtype)
            )
        return ms.where(a < float("inf"), sum((f(a) for f in floats), mixed), float("nan"))

    return ms.ComputeDAG(inputs, [ms.compute((4,), lambda i, x=x: element(x, i)) for x in inputs])


def test_every_operation_type_and_instruction_compiles():
    schedules = [
        ms.Schedule(every_operation()),
        sums_across(ms.min, "int64", 64, 1),
        sums_across(ms.max, "bool", 8, 1),
    ]
    schedules += [fragments(half_product(32, 16, 32, True, True)), fragments(half_product(32, 16, 32))]
    turing = generate(shared_tiles(2), resolve_target("cuda:sm_75"))
    compiled([turing, *(generate(sch, HOPPER) for sch in schedules)])


def test_the_default_tiles_of_a_large_product_stay_in_registers():
    specs = [f"matmul:m=4096,n=4096,k=4096,dtype={dtype}" for dtype in ("float32", "float16")]
    programs = [generate(ms.space.default_schedule(ms.workload(spec), HOPPER), HOPPER) for spec in specs]
    assert [artifact.spilled_bytes for artifact in compiled(programs)] == [0, 0]
    assert all("ms_fetch<16>" in program.source for program in programs)
    assert "ms_mma_float16" in programs[1].source


def test_a_candidate_that_spills_is_dropped_by_the_builder():
    x = ms.placeholder((4, 2000))
    tripled = ms.compute(x.shape, lambda i, j: x[i, j] * 3)
    sch = ms.Schedule(
        ms.ComputeDAG([x], [ms.compute(x.shape, lambda i, j: tripled[i, 1999 - j] + tripled[i, j])])
    )
    sch.compute_at(sch.get_stage(0), sch.get_loops(sch.get_stage(1))[0])
    with pytest.raises(BuildError, match="spills 8000 bytes"):
        LocalBuilder().build(generate(sch, HOPPER))


def test_a_compiler_error_comes_with_its_source_and_command():
    program = generate(shared_tiles(1), HOPPER)
    with pytest.raises(BuildError, match=r"(?s)nonsense.*Source: .*\.cu\nReproduce: .*nvrtc\.py.* sm_90"):
        compile_program(replace(program, source=program.source + "nonsense"))


@pytest.mark.parametrize("count", ["16", "ms.size('n', 3, 16)"])
def test_export_writes_a_launcher_that_nvcc_compiles(tmp_path, count):
    require(NVCC)
    from cuda.pathfinder import find_nvidia_binary_utility

    (tmp_path / "lookup.py").write_text(
        "import ray_msched as ms\n"
        "def lookup():\n"
        f"    n = {count}\n"
        "    w, at = ms.placeholder((64, 32), 'float16', constant=True), ms.placeholder((n,), 'int32')\n"
        "    x, k = ms.placeholder((32, 32), 'float16'), ms.reduce_axis(32)\n"
        "    table = ms.compute((64, 32), lambda i, j: ms.sum(w[i, k] * x[k, j], axis=k))\n"
        "    peaks = ms.compute((n,), lambda i: ms.max(table[at[i], k], axis=k))\n"
        "    return ms.ComputeDAG([w, x, at], [peaks])\n"
    )
    with pytest.raises(SystemExit, match="0"):
        main(["export", f"{tmp_path}/lookup.py:lookup", "--target", "cuda:sm_90", "--out", str(tmp_path)])
    assert "int lookup_pack(" in (tmp_path / "lookup.h").read_text()
    command = [
        find_nvidia_binary_utility("nvcc"),
        "-arch=sm_90",
        "-Werror",
        "all-warnings",
        "-c",
        "lookup.cu",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
