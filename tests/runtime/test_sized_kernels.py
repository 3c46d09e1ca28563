"""One kernel for a range of sizes: calling, saving, exporting and tuning it."""

import dataclasses
import pickle
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ray_msched as ms
from ray_msched.experiment.plan import read_plan
from ray_msched.runtime import Measurer, Problem, check_kernel, kernel_flags

SPEC = "matmul:m=1..40,n=24,k=10,constant=true"
WEIGHTS = np.arange(240, dtype="float32").reshape(10, 24) % 7


def rows(m):
    return np.arange(10 * m, dtype="float32").reshape(m, 10) % 5


@pytest.fixture(scope="module")
def kernel():
    return ms.build(SPEC)


@pytest.fixture(scope="module")
def layer(kernel):
    return kernel.with_constants({"B": WEIGHTS})


def test_every_size_in_range_is_served(kernel, layer):
    assert [band.limits for band in kernel.artifact.program.bands] == [(1,), (5,), (40,)]
    for m in (*range(1, 41), 3, 3):
        out = np.empty((m, 24), "float32")
        assert layer(rows(m), out=out) is out
        for result in (out, layer(rows(m)), kernel(rows(m), WEIGHTS), layer(torch.tensor(rows(m))).numpy()):
            assert (result == rows(m) @ WEIGHTS).all()


def test_threads_may_call_at_different_sizes(layer):
    sizes = list(range(1, 41)) * 5
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda m: layer(rows(m), out=np.empty((m, 24), "float32")), sizes)
    assert all((result == rows(m) @ WEIGHTS).all() for m, result in zip(sizes, results, strict=True))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer: layer(rows(41)), "make m 41, and this kernel serves m=1..40"),
        (lambda layer: layer(rows(0)), "make m 0"),
        (lambda layer: layer(rows(3)[:, :9]), r"Pass one of shape \(3, 10\)"),
        (lambda layer: layer(rows(3)[0]), r"Pass an array of shape \(m, 10\)"),
        (lambda layer: layer(rows(3), out=np.empty((4, 24), "float32")), r"must have shape \(3, 24\)"),
        (lambda layer: layer(), "takes 1 input"),
    ],
)
def test_shapes_that_disagree_or_leave_the_range_are_refused(layer, call, message):
    with pytest.raises(ms.Error, match=message):
        call(layer)


def test_a_size_that_only_an_output_has_is_read_from_out():
    kernel = ms.build(ms.ComputeDAG([], ms.compute(ms.size("n", 2, 6), lambda i: i * i)))
    assert kernel(out=np.empty(4, "int64")).tolist() == [0, 1, 4, 9]
    with pytest.raises(ms.Error, match="Pass the outputs too"):
        kernel()


def test_an_index_from_data_is_checked_against_the_actual_size():
    table, places = ms.placeholder(ms.size("n", 4, 12)), ms.placeholder(1, "int64")
    kernel = ms.build(ms.ComputeDAG([table, places], ms.compute(1, lambda i: table[places[i]])))
    assert kernel(np.arange(6, dtype="float32"), np.array([5])) == 5
    with pytest.raises(ms.Error, match="outside"):
        kernel(np.arange(5, dtype="float32"), np.array([5]))


def test_the_workspace_follows_the_band():
    program = ms.build("norm:batch=1..4096,m=8,n=8").artifact.program
    assert program.at({"batch": 3}).workspace_bytes <= program.bands[1].workspace_bytes <= 4096


def test_saving_and_pickling_keep_the_range(layer, tmp_path):
    layer.save(tmp_path / "layer.kernel")
    for loaded in (ms.load_kernel(tmp_path / "layer.kernel"), pickle.loads(pickle.dumps(layer))):
        assert all((loaded(rows(m)) == rows(m) @ WEIGHTS).all() for m in (1, 4, 33))


def test_exported_c_takes_the_sizes(kernel, tmp_path):
    ms.runtime.export_program(kernel.artifact.program, tmp_path, "product")
    (tmp_path / "main.c").write_text(
        """#include <stdio.h>
        #include <stdlib.h>
        #include "product.h"
        float a[400], b[240], c[960];
        int main(void) {
          for (int i = 0; i < 400; i++) a[i] = b[i % 240] = 1;
          void *packed = aligned_alloc(64, PRODUCT_PACKED_BYTES);
          product_pack(b, packed, aligned_alloc(64, PRODUCT_WORKSPACE_BYTES), 1);
          for (int m = 1; m < 50; m *= 7) {
            int status = product_run(a, b, c, m, packed, aligned_alloc(64, product_workspace_bytes(m)), 1);
            printf("%s %g %g\\n", product_error(status), c[7 * 24 - 1], c[7 * 24]);
          }
        }"""
    )
    flags = kernel_flags(kernel.artifact.program.isa, openmp=False)
    subprocess.run(["cc", *flags, "-Wall", "-Werror", "main.c", "product.c", "-lm"], cwd=tmp_path, check=True)
    printed = subprocess.check_output([tmp_path / "a.out"], text=True).splitlines()
    assert printed == ["no error 0 0", "no error 10 0", "a size is outside its bounds 10 0"]


def test_a_torch_operator_serves_the_range_in_one_graph(layer):
    op, graphs = layer.as_torch_op("sized_layer", fallback=lambda x: x @ torch.tensor(WEIGHTS)), []
    compiled = torch.compile(
        lambda x: op(x) + 1, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True
    )
    for m in (3, 17, 40):
        assert (compiled(torch.tensor(rows(m))).numpy() == rows(m) @ WEIGHTS + 1).all()
    assert len(graphs) == 1
    assert (op(torch.tensor(rows(50))).numpy() == rows(50) @ WEIGHTS).all()


def test_a_fault_at_one_edge_fails_the_final_and_the_check():
    dag = ms.workload("matmul:m=10..40,n=4,k=4")
    program = ms.build(dag, threads=1).artifact.program
    entry = "ms_run(void *const *args, void *packed, void *workspace, int threads) {"
    source = program.source.replace(entry, entry + " if ((intptr_t)args[3] == 40) return 0;")
    artifact = ms.runtime.compile_program(dataclasses.replace(program, source=source))
    with Measurer() as measurer:
        assert list(measurer.measure(Problem(dag), artifact).by_size) == ["m=13", "m=20", "m=32"]
        (final,) = measurer.compare(Problem(dag), [artifact])
    assert final.status == "wrong" and final.error.startswith("At m=40")
    with pytest.raises(ms.Error, match="At m=40"):
        check_kernel(ms.Kernel(artifact), Problem(dag))


def test_one_search_tunes_every_band_and_the_frame_gives_the_sizes(tmp_path):
    db = tmp_path / "tuning.db"
    result = ms.tune(SPEC, trials=4, db=db, address="in-process", cost_model="analytic", reference=np.matmul)
    assert result.trials == 4 and len(result.bands) == 3 and result.race.speedup > 0
    assert ms.load(SPEC, db).source == result.kernel().source
    assert (result.kernel()(rows(4), WEIGHTS) == rows(4) @ WEIGHTS).all()
    frame = ms.analysis.load(db)
    assert set(frame["workload"]) == {SPEC, f"{SPEC} [m≤5]", f"{SPEC} [m≤1]"}
    timings = ms.analysis.by_size(frame)
    assert (timings["flops"] == 480 * timings["size.m"]).all() and timings["size.m"].max() > 5
    assert "Speed against size" in ms.analysis.write_report(db, tmp_path / "report.html").read_text()


def test_a_band_without_records_is_left_to_a_wider_one(tmp_path):
    ms.tune(SPEC, trials=1, db=tmp_path / "db", address="in-process", cost_model="analytic")
    assert (ms.load(SPEC, tmp_path / "db")(rows(1), WEIGHTS) == rows(1) @ WEIGHTS).all()


def test_a_table_of_shapes_takes_ranges(tmp_path):
    (tmp_path / "shapes.csv").write_text("workload,m,n,k\nmatmul,1..16,8,8\nmatmul,1…4,8,8\n")
    (tmp_path / "study.toml").write_text('format = 1\nworkloads = ["shapes.csv"]\n')
    weights = {
        dag.inputs[0].capacity[0]: weight for dag, weight in read_plan(tmp_path / "study.toml").workloads
    }
    assert weights == {16: 0.5, 4: 1.5}
