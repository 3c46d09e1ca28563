"""A kernel as an operator of torch's."""

import pytest
import torch

import ray_msched as ms


def squares_and_sum(size):
    x, y, k = ms.placeholder((size,)), ms.placeholder((size,)), ms.reduce_axis(size)
    outputs = [
        ms.compute((size,), lambda i: x[i] * x[i] + y[i]),
        ms.compute((), lambda: ms.sum(y[k], axis=k)),
    ]
    return ms.build(ms.Schedule(ms.ComputeDAG([x, y], outputs)))


@pytest.fixture(scope="module")
def kernels():
    return squares_and_sum(4), squares_and_sum(6)


def test_it_dispatches_by_shape_passes_opcheck_and_compiles_whole(kernels):
    op = kernels[0].as_torch_op("tests::plain", kernels[1])
    compiled = torch.compile(lambda x: op(x, x + 1)[0] * 2, fullgraph=True, backend="aot_eager")
    for size in (4, 6):
        x = torch.arange(float(size))
        assert torch.equal(compiled(x), 2 * (x * x + x + 1))
    torch.library.opcheck(op, (x, x.flip(0)))
    assert torch.ops.tests.plain(x, x)[1] == 15
    with pytest.raises(ms.Error, match=r"(?s)no kernel for \(torch.float32\[5\].*fallback=.*float32\[6\]"):
        op(torch.ones(5), torch.ones(5))
    with pytest.raises(ms.Error, match="has no gradient"):
        op(x.requires_grad_(), x)[1].backward()


def test_a_fallback_serves_other_shapes_and_gradients(kernels):
    calls = []

    def fallback(x, y):
        calls.append(x.shape)
        return x * x + y, y.sum()

    op = kernels[0].as_torch_op("with_fallback", fallback=fallback)
    x = torch.arange(4.0, requires_grad=True)
    squares, _ = op(x, torch.ones(4))
    assert not calls
    squares.sum().backward()
    assert x.grad.tolist() == [0, 2, 4, 6] and op(torch.ones(3), torch.ones(3))[0].tolist() == [2, 2, 2]
    torch.library.opcheck(op, (x, torch.ones(4, requires_grad=True)))


def test_bad_arguments_are_refused(kernels):
    with pytest.raises(ms.Error, match="cannot name an operator"):
        kernels[0].as_torch_op("my op")
    with pytest.raises(ms.Error, match="same number of tensors"):
        kernels[0].as_torch_op("mixed", ms.build("softmax:m=2,n=2"))
