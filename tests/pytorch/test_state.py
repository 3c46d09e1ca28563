"""Kernels follow a model's weights, and tuning leaves the model as it was."""

import copy
import gc
import time
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ray_msched as ms
from ray_msched.pytorch import race
from ray_msched.pytorch.freshness import Fresh
from ray_msched.pytorch.undo import Undo
from tests.pytorch.evaluated import Backend, assert_alike

X = torch.randn(2, 3, 5, 5)


@pytest.fixture
def backend():
    torch.compiler.reset()
    return Backend()


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Linear(3, 2)).eval()


def in_foreign_memory(model):
    """As when weights are mapped from a file."""
    arrays = {name: torch.from_numpy(each.numpy().copy()) for name, each in model.state_dict().items()}
    model.load_state_dict(arrays, assign=True)
    return model


def training_pass(mode):
    def change(model):
        with mode():
            model.train()(X * 3 + 1)
        model.eval()

    return change


def step_of(kind, **options):
    def change(model):
        with torch.enable_grad():
            model(X).square().sum().backward()
        kind(model.parameters(), lr=0.1, **options).step()

    return change


class ThroughData(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(0.1)


def swap_in_other_weights(model):
    model[0].weight.data = model[0].weight.data * 2


CHANGES = [
    *map(training_pass, (torch.enable_grad, torch.no_grad, torch.inference_mode)),
    step_of(torch.optim.AdamW, fused=True),
    step_of(torch.optim.SGD, fused=True),
    step_of(torch.optim.Adagrad, foreach=True),
    step_of(ThroughData),
    swap_in_other_weights,
    lambda model: model.load_state_dict(network().state_dict()),
]


@pytest.mark.parametrize("place", [lambda model: model, in_foreign_memory, nn.Module.share_memory])
def test_ordinary_changes_are_followed_and_nothing_else_packs_again(backend, place):
    model = place(network())
    fast, other = (
        torch.compile(lambda x: model(x), backend=backend),
        torch.compile(lambda x: -model(x), backend=backend),
    )
    with torch.no_grad():
        for change in [lambda model: None, *CHANGES]:
            before = model(X)
            change(model)
            assert_alike((fast(X), -other(X)), (model(X), model(X)))
            assert not torch.allclose(before, model(X)) or change not in CHANGES
            packings = backend.packings
            fast(X), other(X)
            assert backend.packings == packings > 0


def test_writes_through_data_and_fused_functions_are_followed(backend):
    model = network()
    fast = torch.compile(model, backend=backend)
    with torch.no_grad():
        fast(X)
        model[0].weight.data[1, 2, 0, 1] = 7
        assert_alike(fast(X), model(X))
        options = {"weight_decay": 0, "momentum": 0, "dampening": 0, "nesterov": False, "maximize": False}
        torch._fused_sgd_([model[3].weight], [torch.ones(2, 3)], [], lr=1.0, is_first_step=True, **options)
        assert_alike(fast(X), model(X))


def test_a_write_through_numpy_needs_refresh_weights(backend):
    model = network()
    fast, view = torch.compile(model, backend=backend), model[0].weight.detach().numpy()
    with torch.no_grad():
        fast(X)
        view *= -1
        ms.refresh_weights()
        assert_alike(fast(X), model(X))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.calls, self.seen = nn.Buffer(torch.randn(4, 5)), 0, []
        self.last = torch.zeros(())

    def forward(self, x):
        y = F.linear(x.div_(2), self.weight).relu()
        torch._dynamo.graph_break()
        self.weight.mul_(1.5)
        self.calls, self.last = self.calls + 1, y.sum()
        return y


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("place", [lambda model: model, in_foreign_memory])
def test_a_model_may_update_its_own_state(backend, mode, place):
    with mode():
        model = place(Stateful())
        twin, fast = copy.deepcopy(model), torch.compile(model, backend=backend)
        for _ in range(3):
            assert_alike(fast(X.clone()), twin(X.clone()))
    assert backend.calls


def test_two_instances_of_a_class_are_each_packed_once(backend):
    fast, models = torch.compile(lambda model, x: model(x), backend=backend), [network(), network()]
    with torch.no_grad():
        for model in models * 3:
            assert_alike(fast(model, X), model(X))
    assert (len(backend.partitions), backend.packings) == (1, 2)


def test_what_was_packed_goes_with_its_weights():
    fresh, weight = Fresh(lambda weights: weights[0]), torch.ones(3)
    made = weakref.ref(fresh([weight]))
    assert made() is fresh([weight])
    del weight
    gc.collect()
    assert made() is None


def test_a_weight_that_is_reused_at_every_step_of_its_making_compiles(backend):
    weight = nn.Parameter(torch.eye(5) / 2)

    def orthogonalised(x):
        w = weight
        for _ in range(25):  # there are 4²⁵ paths back to the parameter
            w = 1.5 * w - 0.5 * w @ w.t() @ w
        return x @ w

    with torch.no_grad():
        assert_alike(torch.compile(orthogonalised, backend=backend)(X), orthogonalised(X))
    assert backend.packings == 1


def test_tuning_leaves_a_stateful_model_and_its_inputs_alone_and_trusts_its_kernels(tmp_path):
    model, x = Stateful(), X.clone()
    weight, last = model.weight.clone(), model.last
    summary = ms.tune_model(lambda x: model(x), x, trials=3, db=tmp_path / "db", address="in-process")
    assert torch.equal(x, X) and torch.equal(model.weight, weight) and (model.calls, model.last) == (0, last)
    assert any(row.subgraph.startswith("mm") and row.speedup for row in summary.subgraphs)
    assert not [row for row in summary.subgraphs if "differs" in (row.left_to_pytorch or "")]


def test_undo_restores_containers_replaced_memory_and_inference_tensors():
    with torch.inference_mode():
        model = Stateful()
    model.scale = nn.Parameter(torch.ones(2))
    weight = model.weight.clone()
    with Undo() as undo, torch.inference_mode():
        undo.watch(model)
        model.weight.zero_(), model.seen.append(1)
        model.scale.data, model.added = torch.zeros(5), 3
    assert torch.equal(model.weight, weight) and model.scale.tolist() == [1, 1]
    assert not model.seen and not hasattr(model, "added")


def test_stalls_do_not_decide_a_race(monkeypatch):
    """A simulated machine, on which most calls of the faster side stall."""
    stalls = iter([0.05] * 2 + [0, 0.02, 0.03, 0.01] * 1000)
    monkeypatch.setattr(race, "batch_of", lambda call, _: lambda calls: call())
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    assert race.least_seconds(lambda: 1e-4 + next(stalls), lambda: 3e-4) == [1e-4, 3e-4]
