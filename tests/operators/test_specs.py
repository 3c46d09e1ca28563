import sys

import pytest

import ray_msched as ms
from ray_msched.operators import list_workloads

USER_FILE = """
import ray_msched as ms
from neighbour_of_workload import FACTOR

def scale(n=4, dtype="float32"):
    X = ms.placeholder(n, dtype)
    return ms.ComputeDAG([X], [ms.compute(n, lambda i: X[i] * FACTOR)])

def broken():
    return 1 / 0

def tensor():
    return ms.placeholder(3)

if __name__ == "__main__":
    raise SystemExit("run as a script")
"""


@pytest.fixture
def file(tmp_path):
    folder = tmp_path / "my kernels"
    folder.mkdir()
    (folder / "neighbour_of_workload.py").write_text("FACTOR = 2")
    (folder / "mine.py").write_text(USER_FILE, encoding="utf-8-sig", newline="\r\n")
    yield folder / "mine.py"
    sys.modules.pop("neighbour_of_workload", None)


def test_a_spec_gives_parameters_and_the_name():
    dag = ms.workload("matmul:m=512,n=128,k=256")
    assert [tensor.shape for tensor in dag.inputs + dag.outputs] == [(512, 256), (256, 128), (512, 128)]
    assert (dag.name, dag.flop_count) == ("matmul:m=512,n=128,k=256", 2 * 512 * 128 * 256)
    assert ms.workload(" MatMul: k = 256, n=128, ").structural_hash == dag.structural_hash
    assert ms.workload("c2d:n=2").inputs[0].shape == (2, 224, 224, 3)


def test_every_listed_workload_builds_from_its_defaults():
    for name, parameters, description in list_workloads():
        spelled_out = name + ":" + ",".join(f"{key}={value}" for key, value in parameters.items())
        assert ms.workload(spelled_out).structural_hash == ms.workload(name).structural_hash
        assert description and "\n" not in description


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("matmull", "Did you mean matmul"),
        ("conv2d:strides=2", "Did you mean stride"),
        ("matmul:m=big", "m is a whole number"),
        ("matmul:m=-1", "from 0 up"),
        ("matmul:m=1.5", "whole number"),
        ("matmul:512", "cannot read"),
        ("matmul:m=1,m=2", "twice"),
        ("matmul:dtype=float8", "not a supported dtype"),
        ("matmul:m=9999999999,n=9999999999", "limit"),
        ("conv2d:stride=0", "from 1 up"),
        ("conv2d:groups=5", "must divide"),
        ("conv2d:h=2,kernel=7", "does not fit"),
        ("conv2d_transpose:padding=9", "less padding"),
        ("dense:bias=maybe", "true or false"),
        ("dense:activation=swish", "relu, gelu"),
        ("softmax:dtype=int8", "defined for floats"),
        ("rms_norm:eps=nan", "a number"),
        ("", "no workload"),
        (None, "string"),
    ],
)
def test_a_bad_spec_is_explained(spec, message):
    with pytest.raises(ms.Error, match=message):
        ms.workload(spec)


def test_a_users_file(file):
    path = list(sys.path)
    assert ms.workload(f"{file}:scale").inputs[0].shape == (4,)
    (x,) = ms.workload(f"{file}:scale:n=9,dtype=int8").inputs
    assert (x.shape, x.dtype) == ((9,), "int8")
    assert sys.path == path


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        ("", "name the function"),
        (":scael", "Did you mean scale"),
        (":broken", "line 10: ZeroDivisionError"),
        (":tensor", "returned a Tensor"),
        (":scale:size=3", "unexpected keyword argument 'size'"),
        (":scale:n=-3", "line 6: -3 is not a shape"),
        (".py:scale", "there is no file"),
    ],
)
def test_a_bad_file_is_explained(file, suffix, message):
    with pytest.raises(ms.Error, match=message):
        ms.workload(f"{file}{suffix}")
