"""Every named operator's kernels, untuned and tuned, against PyTorch."""

import numpy as np
import pytest

import ray_msched as ms
from experiments.peers import torch_peer
from ray_msched.operators import list_workloads

ODD_SHAPES = [
    "matmul:m=13,n=37,k=19",
    "batch_matmul:batch=3,m=7,n=19,k=11",
    "dense:m=7,n=21,k=35,activation=gelu,constant=true",
    "transpose_batch_matmul:batch=2,seq=11,heads=3,dim=9",
    "attention:batch=1,heads=3,seq=11,dim=9,causal=true",
    "conv1d:n=2,w=23,ci=6,co=10,stride=2,dilation=2,groups=2",
    "conv2d:h=9,w=7,ci=3,co=11,bias=true,activation=relu",
    "conv3d:d=3,h=5,w=7,ci=2,co=5,stride=2",
    "depthwise_conv2d:h=7,w=9,c=11,stride=2",
    "conv2d_transpose:h=3,w=5,ci=5,co=9",
    "conv2d_bn_relu:h=9,w=7,ci=3,co=9,stride=2",
    "max_pool2d:h=9,w=7,c=11",
    "avg_pool2d:h=9,w=7,c=11",
    "norm:batch=3,m=17,n=23",
    "softmax:m=13,n=37",
    "layer_norm:m=13,n=37",
    "rms_norm:m=13,n=37",
]


def tuned(dag):
    """The best of a few random candidates; a search would often return the untuned kernel."""
    result = ms.tune(dag, trials=2, strategy="replay-trace", rules=["default"], db=None, address="in-process")
    assert result.trials and not result.failed
    return result.kernel()


def test_every_operator_has_a_case():
    assert {spec.split(":")[0] for spec in ODD_SHAPES} == {each.name for each in list_workloads()}


@pytest.mark.parametrize("make", [ms.build, tuned])
@pytest.mark.parametrize("spec", ODD_SHAPES)
def test_agrees_with_pytorch(spec, make):
    dag, rng = ms.workload(spec), np.random.default_rng(0)
    inputs = [rng.standard_normal(tensor.shape, np.float32) for tensor in dag.inputs]
    expected = torch_peer(spec, [array.astype(np.float64) for array in inputs])().numpy()
    actual = make(dag)(*inputs)
    assert (actual.shape, actual.dtype) == (expected.shape, np.float32)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_a_small_batch_in_half_precision_tunes():
    kernel = tuned(ms.workload("dense:m=4,n=768,k=2048,bias=false,activation=none,dtype=float16"))
    actual = kernel(np.ones((4, 2048), np.float16), np.ones((768, 2048), np.float16))
    np.testing.assert_array_equal(actual, np.full((4, 768), 2048, np.float16), strict=True)


@pytest.mark.parametrize("make", [ms.build, tuned])
def test_rank_0(make):
    X, k = ms.placeholder((10,)), ms.reduce_axis(10)
    total = make(ms.ComputeDAG([X], [ms.compute((), lambda: ms.sum(X[k], axis=k))]))
    np.testing.assert_array_equal(total(np.arange(1, 11, dtype=np.float32)), np.float32(55), strict=True)

    a, b = ms.placeholder(()), ms.placeholder(())
    assert make(ms.ComputeDAG([a, b], [ms.compute((), lambda: a[()] + b[()])]))(2.0, 3.0) == 5


@pytest.mark.parametrize("make", [ms.build, tuned])
def test_no_input(make):
    assert make(ms.ComputeDAG([], [ms.compute((4,), lambda i: 2 * i)]))().tolist() == [0, 2, 4, 6]
