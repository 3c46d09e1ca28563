"""What follows a kernel sees what it would see in eager PyTorch. `make fuzz` runs these checks long."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ray_msched.pytorch import calling
from tests.pytorch.against_eager import check_module, check_operator, operators
from tests.pytorch.evaluated import Backend, assert_alike


def grouped_attention(y):
    query, key, value = y.view(1, 8, 8, 16).split([4, 2, 2], 1)
    return F.scaled_dot_product_attention(query, key, value, enable_gqa=True)


@pytest.mark.parametrize(
    "after",
    [
        grouped_attention,
        lambda y: F.group_norm(y.flatten(2), 4),
        lambda y: (y, y[:, :2], y.mT),
        lambda y: (z := y.atan(), z[0, 1:], y.as_strided((4, 3), (5, 2), 7)),
        lambda y: y.view(torch.int32).view(-1)[::3] > 0,
    ],
)
def test_strides_offsets_and_shared_memory_are_eagers(after):
    convolution, x, backend = nn.Conv2d(3, 64, 3, padding=1), torch.randn(1, 3, 4, 4), Backend()
    torch.compiler.reset()
    with torch.no_grad():
        assert_alike(
            torch.compile(lambda x: after(convolution(x)), backend=backend)(x), after(convolution(x))
        )
    assert backend.calls


def test_some_of_pytorchs_operator_samples():
    checks = [check_operator(op, samples=1) for op in operators()[::20]]
    assert not [failure for failures, _ in checks for failure in failures]
    assert sum(ran for _, ran in checks) > 40


def test_some_random_modules():
    checks = [check_module(seed) for seed in range(8)]
    assert not [failure for failures, _ in checks for failure in failures]
    assert sum(ran for _, ran in checks) > 5


def test_both_checks_notice_lost_strides(monkeypatch):
    monkeypatch.setattr(calling, "keep_traced_strides", lambda *_: None)
    (operator,) = [op for op in operators() if op.full_name == "as_strided"]
    assert check_operator(operator, samples=1)[0]
    assert any(check_module(seed)[0] for seed in range(8))
