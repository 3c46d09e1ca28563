"""Calling CUDA kernels."""

import pickle
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ray_msched as ms
from ray_msched.codegen import generate
from ray_msched.runtime import Problem, check_kernel, compile_program, export_program
from tests.cuda.schedules import samples
from tests.cuda.workloads import HALVES, OTHERS, SMALL_SUITE

MATMUL = "matmul:m=20,n=24,k=28"
A, B = (
    np.arange(560, dtype="float32").reshape(20, 28) % 7,
    np.arange(672, dtype="float32").reshape(28, 24) % 5,
)


def test_sampled_schedules_match_the_reference(gpu, is_real):
    specs = [*SMALL_SUITE.values(), *OTHERS, *HALVES] if is_real else [OTHERS[0], HALVES[0]]
    schedules = [sch for spec in specs for sch in samples(spec, 8 if is_real else 1, gpu)]
    with ThreadPoolExecutor() as pool:
        artifacts = list(pool.map(compile_program, [generate(sch, gpu) for sch in schedules]))
    problems = {sch.dag: Problem(sch.dag) for sch in schedules}
    for sch, artifact in zip(schedules, artifacts, strict=True):
        check_kernel(ms.Kernel(artifact), problems[sch.dag])


def test_arrays_are_copied_there_and_back_from_any_thread():
    kernel, out = ms.build(MATMUL, target="cuda"), np.zeros((24, 20), "float32").T
    assert kernel(A, B, out=out) is out
    np.testing.assert_array_equal(out, A @ B)
    assert isinstance(kernel(torch.from_numpy(A), B), torch.Tensor)
    with ThreadPoolExecutor(3) as pool:
        for scale, result in enumerate(pool.map(lambda scale: kernel(A * scale, B), range(6))):
            np.testing.assert_array_equal(result, scale * A @ B)


def test_tensors_are_used_in_place(tensors):
    kernel = ms.build(MATMUL, target="cuda")
    a, b, out = (tensors.send(torch.from_numpy(x)) for x in (A, B, np.zeros((20, 24), "float32")))
    assert kernel(a, b, out=out) is out and kernel(a, b).is_cuda
    np.testing.assert_array_equal(tensors.fetch(out), A @ B)
    with pytest.raises(ms.Error, match=r"Input 1 .* not a dense tensor on cuda:0"):
        kernel(a, B)
    with pytest.raises(ms.Error, match="must have shape"):
        kernel(b, a)


def test_strided_misaligned_and_overlapping_tensors(tensors):
    x = ms.placeholder((8,))
    kernel = ms.build(ms.ComputeDAG([x], [ms.compute((8,), lambda i: x[7 - i] + 0)]), target="cuda")
    whole = tensors.send(torch.arange(17.0))
    assert tensors.fetch(kernel(whole[1:9])).tolist() == list(range(8, 0, -1))
    assert tensors.fetch(kernel(whole[:16:2])).tolist() == list(range(14, -1, -2))
    kernel(whole[:8], out=whole[:8])
    assert tensors.fetch(whole[:8]).tolist() == list(range(7, -1, -1))


def test_a_call_goes_on_the_current_stream(tensors, is_real):
    kernel = ms.build(MATMUL, target="cuda")
    a, b = (tensors.send(torch.from_numpy(x)) for x in (A, B))
    kernel(a, b)
    if not is_real:
        assert tensors.last_stream() == 0x50
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        np.testing.assert_array_equal(tensors.fetch(kernel(a * 2, b)), 2 * A @ B)


def test_constants_are_packed_once_and_travel_with_a_saved_kernel(tmp_path):
    x, w = ms.placeholder((8,)), ms.placeholder((8,), name="w", constant=True)
    roots = ms.compute((8,), lambda i: ms.sqrt(w[i]))
    sch = ms.Schedule(ms.ComputeDAG([w, x], [ms.compute((8,), lambda i: x[i] + roots[i])]))
    kernel, squares, ones = (
        ms.build(sch, target="cuda"),
        np.arange(8, dtype="float32") ** 2,
        np.ones(8, "float32"),
    )
    assert [launch.packs for launch in kernel.artifact.program.launches] == [True, False]
    bound = kernel.with_constants({w: squares})
    bound.save(tmp_path / "kernel")
    results = [
        kernel(squares, ones),
        ms.load_kernel(tmp_path / "kernel")(ones),
        pickle.loads(pickle.dumps(bound))(ones),
    ]
    assert [result.tolist() for result in results] == [list(range(1, 9))] * 3


def test_an_index_out_of_range_is_reported():
    table, at = ms.placeholder((5,), name="table"), ms.placeholder((3,), "int64")
    kernel = ms.build(ms.ComputeDAG([table, at], [ms.compute((3,), lambda i: table[at[i]])]), target="cuda")
    values = np.arange(5, dtype="float32")
    with pytest.raises(ms.Error, match="dimension 0 of table"):
        kernel(values, np.array([0, 5, 1]))
    assert kernel(values, np.array([4, 0, 1])).tolist() == [4, 0, 1]


def test_a_kernel_for_another_architecture_is_refused(gpu):
    with pytest.raises(ms.Error, match=f"needs a GPU of sm_75, and this machine has {gpu.isa}"):
        ms.build(MATMUL, target="cuda:sm_75")


def test_an_exported_kernel_runs(gpu, is_real, tmp_path):
    if not (is_real and shutil.which("nvcc")):
        pytest.skip("needs a real GPU and nvcc")
    export_program(ms.build("softmax:m=4,n=64", target="cuda").artifact.program, tmp_path, "rows")
    (tmp_path / "main.cu").write_text("""#include "rows.h"
        int main() {
          float *x, *y, *workspace;
          cudaMallocManaged(&x, 1024), cudaMallocManaged(&y, 1024);
          cudaMalloc(&workspace, ROWS_WORKSPACE_BYTES);
          for (int i = 0; i < 256; i++) x[i] = 3;
          return rows_run(x, y, workspace, 0) || cudaDeviceSynchronize() || y[255] != 1.0f / 64;
        }""")
    subprocess.run(["nvcc", f"-arch={gpu.isa}", "main.cu", "rows.cu", "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "main"]).returncode == 0


def test_one_kernel_serves_every_size():
    kernel = ms.build("matmul:m=1..20,n=24,k=28", target="cuda")
    for rows in (1, 7, 20):
        np.testing.assert_array_equal(kernel(A[:rows], B), A[:rows] @ B)
