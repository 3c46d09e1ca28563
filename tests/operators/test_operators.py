import numpy as np
import pytest

import ray_msched as ms
from experiments.peers import PEERS, torch_peer
from ray_msched.ir.dtypes import numpy_dtype
from ray_msched.ir.reference import evaluate, expect
from ray_msched.operators import SUITE, list_workloads
from ray_msched.operators.common import ACTIVATIONS
from tests.ir.simulate import simulate

SMALL = [
    "matmul:m=5,n=7,k=9",
    "batch_matmul:batch=2,m=5,n=7,k=9",
    "dense:m=5,n=7,k=9,bias=false,activation=none",
    *(f"dense:m=5,n=7,k=9,activation={activation}" for activation in ACTIVATIONS),
    "transpose_batch_matmul:batch=2,seq=5,heads=3,dim=4",
    "attention:batch=2,heads=3,seq=5,dim=4",
    "attention:batch=2,heads=3,seq=5,dim=4,causal=true",
    "conv1d:n=2,w=11,ci=4,co=6,stride=2,dilation=2,groups=2",
    "conv2d:n=2,h=7,w=9,ci=3,co=4,padding=0",
    "conv2d:h=9,w=8,ci=4,co=6,stride=2,padding=2,dilation=2,groups=2,bias=true,activation=relu",
    "conv3d:d=4,h=5,w=6,ci=2,co=3,stride=2",
    "depthwise_conv2d:h=6,w=7,c=3",
    "depthwise_conv2d:h=6,w=7,c=3,multiplier=2,stride=2,dilation=2",
    "conv2d_transpose:n=2,h=3,w=4,ci=3,co=2",
    "conv2d_transpose:h=3,w=4,ci=3,co=2,kernel=2,stride=3,padding=0",
    "conv2d_transpose:h=3,w=4,ci=3,co=2,kernel=3,stride=1",
    "conv2d_bn_relu:h=7,w=6,ci=3,co=4,stride=2",
    "max_pool2d:h=7,w=8,c=3",
    "avg_pool2d:h=7,w=8,c=3",
    "norm:batch=2,m=5,n=7",
    "softmax:m=5,n=7",
    "layer_norm:m=5,n=7",
    "rms_norm:m=5,n=7,eps=0.01",
]


def inputs_for(dag):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(t.shape).astype(numpy_dtype(t.dtype)) for t in dag.inputs]


def test_every_operator_has_a_case_and_a_peer():
    assert {w.name for w in list_workloads()} == {spec.split(":")[0] for spec in SMALL} == set(PEERS)


@pytest.mark.parametrize("spec", SMALL)
def test_agrees_with_pytorch(spec):
    dag = ms.workload(spec + ",dtype=float64")
    arrays = inputs_for(dag)
    np.testing.assert_allclose(
        evaluate(dag, arrays)[0], torch_peer(spec, arrays)().numpy(), 1e-11, 1e-12, strict=True
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("spec", SMALL)
def test_stages_compute_the_same_within_a_useful_bound(spec, dtype):
    dag = ms.workload(f"{spec},dtype={dtype}")
    arrays = inputs_for(dag)
    (expected,) = expect(dag, arrays)
    assert dag.outputs[0].dtype == dtype
    assert expected.mismatch(simulate(dag, arrays)[0]) is None
    useful = {"float32": 1e-4, "float16": 0.05, "bfloat16": 0.5}[dtype]
    assert expected.tolerance.max() < useful * abs(expected.value).max()


IMAGE, FILTERS = (1, 224, 224, 3), (7, 7, 3, 64)
SHAPES = {
    "C1D": [(1, 256, 64), (3, 64, 128), (1, 128, 128)],
    "C2D": [IMAGE, FILTERS, (1, 112, 112, 64)],
    "C3D": [(1, 16, 224, 224, 3), (7, 7, 7, 3, 64), (1, 8, 112, 112, 64)],
    "DEP": [(1, 112, 112, 32), (1, 3, 3, 32), (1, 112, 112, 32)],
    "DIL": [IMAGE, FILTERS, (1, 109, 109, 64)],
    "GMM": [(1, 128, 128)] * 3,
    "GRP": [(1, 56, 56, 64), (3, 3, 16, 128), (1, 28, 28, 128)],
    "T2D": [(1, 4, 4, 512), (4, 4, 512, 256), (1, 8, 8, 256)],
    "CBR": [IMAGE, FILTERS, (64,), (64,), (64,), (1, 112, 112, 64)],
    "TBG": [(1, 128, 12, 64), (1, 128, 12, 64), (1, 12, 128, 128)],
    "NRM": [(1, 256, 256), (1,)],
    "SFM": [(256, 256), (256, 256)],
}


@pytest.mark.parametrize("name", SUITE)
def test_the_suite(name):
    dag = ms.workload(name.lower())
    assert [tensor.shape for tensor in dag.inputs + dag.outputs] == SHAPES[name]
    if name != "C3D":  # which takes seconds
        arrays = inputs_for(dag)
        assert expect(dag, arrays)[0].mismatch(torch_peer(name, arrays)().numpy()) is None


def test_padding_is_a_stage_only_when_there_is_some():
    assert [stage.name for stage in ms.workload("conv2d:padding=1").stages] == ["padded", "conv"]
    assert [stage.name for stage in ms.workload("conv2d:padding=0").stages] == ["conv"]


def test_weights_can_be_constant():
    assert [tensor.constant for tensor in ms.workload("dense:constant=true").inputs] == [False, True, True]
    assert not any(tensor.constant for tensor in ms.workload("dense").inputs)
