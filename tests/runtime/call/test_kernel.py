import gc
import json
import pickle
import resource
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import ml_dtypes
import numpy as np
import psutil
import pytest
import torch

import ray_msched as ms
from ray_msched import ir
from ray_msched.codegen.program import Argument
from ray_msched.errors import Error
from ray_msched.runtime import Kernel, compile_program, load_kernel
from tests.runtime.programs import add_one, f32, gather, kernel_of, program, start_python, weighted

X = np.arange(64, dtype="float32")
GRID = np.arange(6, dtype="float32").reshape(3, 2)


@pytest.fixture(scope="module")
def plus_one():
    return Kernel(compile_program(add_one(3, 2, size=6)))


@pytest.fixture(scope="module")
def scale():
    return Kernel(compile_program(weighted()))


def misaligned(array):
    copy = np.ndarray(array.shape, array.dtype, np.zeros(array.nbytes + 1, "uint8"), 1)
    copy[...] = array
    return copy


LAYOUTS = {
    "plain": np.copy,
    "transposed": lambda a: a.T.copy().T,
    "reversed": lambda a: a[::-1].copy()[::-1],
    "stepped": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "misaligned": misaligned,
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unpickled": lambda a: pickle.loads(pickle.dumps(a)),
    "subclass": lambda a: a.copy().view(np.recarray),
    "tensor": torch.tensor,
    "transposed tensor": lambda a: torch.tensor(a.T.copy()).T,
    "offset tensor": lambda a: torch.tensor(np.concatenate([a, a]))[3:],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_read_and_written_rightly(plus_one, layout):
    x, out = LAYOUTS[layout](GRID), LAYOUTS[layout](0 * GRID)
    assert plus_one(x).tolist() == (GRID + 1).tolist()
    assert isinstance(plus_one(x), torch.Tensor) == ("tensor" in layout)
    assert plus_one(x, out=out) is out
    assert out.tolist() == (GRID + 1).tolist()


def test_contiguous_arguments_are_not_copied_and_large_results_are_aligned():
    where = kernel_of(
        [f32("x", 4)], [Argument("y", "int64", (4096,))], "a1[0] = (int64_t)a0; a1[1] = (int64_t)a1;"
    )
    x, tensor = np.frombuffer(bytes(16), "float32"), torch.zeros(4)
    for y in [where(x) for _ in range(5)]:
        assert (y[0], y[1], y[1] % 64) == (x.ctypes.data, y.ctypes.data, 0)
    y = where(tensor)
    assert y[:2].tolist() == [tensor.data_ptr(), y.data_ptr()]


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_an_output_may_overlap_an_input(wrap):
    reverse = kernel_of([f32("x", 4)], [f32("y", 4)], "for (int i = 0; i < 4; i++) a1[i] = a0[3 - i];")
    x = wrap(np.array([1, 2, 3, 4, 5], "float32"))
    assert reverse(x[:4], out=x[:4]).tolist() == [4, 3, 2, 1]
    assert reverse(x[:4], out=x[1:]).tolist() == [1, 2, 3, 4]


def test_several_outputs_and_no_inputs():
    kernel = kernel_of([], [f32("y", 2), f32("z", 2)], "a0[0] = a0[1] = 1; a1[0] = a1[1] = 2;")
    assert [a.tolist() for a in kernel()] == [[1, 1], [2, 2]]
    for container in (tuple, list):
        both = np.zeros((2, 2), "float32")
        assert isinstance(kernel(out=container(both)), tuple)
        assert both.tolist() == [[1, 1], [2, 2]]
    with pytest.raises(Error, match="share memory"):
        kernel(out=(both[0], both[0]))
    with pytest.raises(Error, match="2 output"):
        kernel(out=both[0])


def test_rank_zero_and_empty():
    kernel = kernel_of([f32("x"), f32("e", 3, 0)], [f32("y"), f32("z", 0)], "*a2 = *a0 + 3;")
    for x in (2, 2.0, np.float32(2), np.array(2, "float32"), torch.tensor(2.0)):
        y, z = kernel(x, torch.empty(3, 0) if isinstance(x, torch.Tensor) else np.empty((3, 0), "float32"))
        assert (y.shape, float(y), z.shape) == ((), 5, (0,))


def test_bfloat16():
    x, y = Argument("x", "bfloat16", (2,)), Argument("y", "bfloat16", (2,))
    negate = kernel_of([x], [y], "for (int i = 0; i < 2; i++) a1[i] = a0[i] ^ 0x8000;")
    assert negate(np.array([1, 2], ml_dtypes.bfloat16)).tolist() == [-1, -2]
    tensor = torch.tensor([1, 5, 2, 5], dtype=torch.bfloat16)
    assert negate(tensor[::2]).tolist() == [-1, -2]
    assert negate(tensor[:2]).dtype is torch.bfloat16
    with pytest.raises(Error, match="float16"):
        negate(np.ones(2, "float16"))


@pytest.mark.parametrize(
    ("inputs", "out", "message"),
    [
        ((), None, "takes 1 input"),
        ((GRID, GRID), None, "out="),
        ((GRID.reshape(2, 3),), None, r"'x'.*\(2, 3\).*\(3, 2\)"),
        ((GRID[..., None],), None, "shape"),
        ((GRID.astype("int32"),), None, "int32.*float32"),
        ((GRID.tolist(),), None, "list"),
        ((12345,), None, "int"),
        ((np.ma.array(GRID),), None, "MaskedArray"),
        ((torch.zeros(3, 2, dtype=torch.float64),), None, "torch.float32"),
        ((torch.zeros(3, 2, device="meta"),), None, "meta"),
        ((torch.zeros(3, 2).to_sparse(),), None, "dense"),
        ((torch.zeros(3, 2),), (), "1 output"),
        ((torch.zeros(3, 2, requires_grad=True),), None, "no_grad"),
        ((GRID,), 12345, "Output 0"),
        ((GRID,), np.zeros((3, 2)), "float64"),
        ((GRID,), np.frombuffer(bytes(24), "float32").reshape(3, 2), "read-only"),
        ((GRID,), torch.zeros(2).expand(3, 2), "broadcast"),
    ],
)
def test_bad_arguments_are_explained(plus_one, inputs, out, message):
    with pytest.raises(Error, match=message):
        plus_one(*inputs, out=out)


def test_autograd_learns_that_an_output_was_overwritten(plus_one):
    weight, saved = torch.nn.Parameter(torch.ones(3, 2)), torch.ones(3, 2)
    loss = (weight * saved).sum()
    with torch.no_grad():
        assert plus_one(weight, out=saved).sum() == 12
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_a_bad_index_is_an_error():
    kernel = Kernel(compile_program(gather()))
    assert kernel(X[:5], np.full(9, 4, "int32")).tolist() == [4] * 9
    with pytest.raises(Error, match="table is out of range"):
        kernel(X[:5], np.full(9, 5, "int32"))


def test_constants_are_read_afresh_until_bound_and_a_snapshot_after(scale):
    w = np.ones(64, "float32")
    bound = scale.with_constants({"w": w})
    assert (scale(X, w) == 2 * X + 1).all()
    w[:] = 3
    assert (scale(X, w) == 6 * X + 1).all()
    assert (bound(X) == 2 * X + 1).all()
    assert (pickle.loads(pickle.dumps(bound))(X) == 2 * X + 1).all()
    for values, message in [({"x": w}, "constant=True"), ({"v": w}, "not an input"), ({"w": w[:3]}, "shape")]:
        with pytest.raises(Error, match=message):
            scale.with_constants(values)


def test_constants_of_one_name_are_told_apart_by_identity_and_bound_in_steps():
    a, b = (ir.placeholder((1,), name="w", constant=True) for _ in range(2))
    dag = ir.ComputeDAG([a, b], [ir.compute((1,), lambda i: a[i] - b[i])])
    inputs, pack = [f32("w", 1, constant=True)] * 2, "*(float *)packed = *a0 - *a1;"
    subtract = program(inputs, [f32("y", 1)], "*a2 = *(float *)packed;", pack=pack, packed_bytes=4)
    kernel = Kernel(compile_program(subtract), dag)
    half = kernel.with_constants({b: X[2:3]})
    assert half(X[7:8]) == half.with_constants({a: X[7:8]})() == 5
    with pytest.raises(Error, match="Several inputs"):
        kernel.with_constants({"w": X[:1]})


def test_concurrent_calls_have_their_own_workspaces(scale):
    def call(i):
        return all((scale(X, np.full(64, i, "float32")) == 2 * i * X + 1).all() for _ in range(5))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(call, range(8)))


def test_a_workspace_is_aligned_and_reused():
    kernel = kernel_of([], [Argument("y", "int64", ())], "*a0 = (int64_t)workspace;", workspace_bytes=100)
    first = int(kernel())
    between = [np.empty(164, "uint8") for _ in range(4)]
    assert (int(kernel()), first % 64, len(between)) == (first, 0, 4)


def test_dropped_kernels_are_unloaded(scale):
    def mapped():
        gc.collect()
        return sum("ray-msched-" in region.path for region in psutil.Process().memory_maps())

    before = mapped()
    for _ in range(20):
        assert Kernel(scale.artifact)(X, X)[1] == 3
    assert mapped() <= before


def test_a_saved_kernel_runs_with_no_compiler_and_after_a_fork(scale, tmp_path):
    scale.with_constants({"w": X}).save(tmp_path / "k")
    script = """
    import os, signal, sys, numpy as np
    from ray_msched.runtime import load_kernel
    kernel, x = load_kernel(sys.argv[1]), np.ones(64, "float32")
    print(kernel(x)[3], "torch" in sys.modules, "ray" in sys.modules, flush=True)
    if os.fork() == 0:
        signal.alarm(20)
        os._exit(int(kernel(x)[4]))
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    process = start_python(script, tmp_path / "k", PATH="", RAY_MSCHED_CACHE=str(tmp_path / "none"))
    assert process.communicate()[0].split() == ["7.0", "False", "False", "9"]
    assert load_kernel(tmp_path / "k").source == scale.source


def test_a_child_that_imports_after_the_fork_does_not_hang(scale, tmp_path):
    scale.save(tmp_path / "k")
    (tmp_path / "k.so").write_bytes(scale.artifact.library)
    script = """
    import ctypes, os, signal, sys
    block = ctypes.create_string_buffer(1024)
    args = (ctypes.c_void_p * 3)(*[ctypes.addressof(block)] * 3)
    ctypes.CDLL(sys.argv[1] + ".so").ms_run(args, block, block, 2)
    if os.fork() == 0:
        signal.alarm(30)
        import numpy as np
        from ray_msched.runtime import load_kernel
        os._exit(int(load_kernel(sys.argv[1])(*np.ones((2, 64), "float32"))[0]))
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert start_python(script, tmp_path / "k").communicate()[0].strip() == "3"


def test_loading_refuses_what_it_cannot_run(plus_one, tmp_path):
    path = tmp_path / "k"
    with pytest.raises(Error, match="No such file"):
        load_kernel(path)
    with pytest.raises(Error, match="Cannot save"):
        plus_one.save(path / "k")
    plus_one.save(path)
    good = path.read_bytes()
    for damaged in (b"", good[: len(good) // 2], good[:3000] + b"\x01\x02\x03" + good[3003:]):
        path.write_bytes(damaged)
        with pytest.raises(Error, match="damaged"):
            load_kernel(path)
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("kernel.json", json.dumps({"format": 3}))
    with pytest.raises(Error, match="format 3"):
        load_kernel(path)
    with pytest.raises(Error, match="on plan9"):
        Kernel(replace(plus_one.artifact, system="plan9"))


def test_loading_refuses_a_lesser_processor(plus_one, tmp_path, monkeypatch):
    if not plus_one.target.isa.startswith("x86-64-v"):
        pytest.skip("this machine has no lower instruction set")
    plus_one.save(tmp_path / "k")
    monkeypatch.setenv("RAY_MSCHED_ISA", "x86-64")
    with pytest.raises(Error, match=f"needs {plus_one.target.isa}"):
        load_kernel(tmp_path / "k")


def test_an_output_too_large_for_memory_says_so():
    kernel = ms.build(ms.Schedule(ms.ComputeDAG([], [ms.compute((2**18, 2**19), lambda i, j: i + j)])))
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (2**39, limits[1]))  # or a system that overcommits would grant it
    try:
        with pytest.raises(ms.Error, match=r"1,024\.0 GiB .* does not fit in memory") as raised:
            kernel()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert isinstance(raised.value, MemoryError)
