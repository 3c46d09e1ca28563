"""tune_model, and the torch.compile backend."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import ray_msched as ms
from ray_msched.pytorch import calling, choosing, tuning


class Sorted(nn.Module):
    def forward(self, x):
        return x.sort().values


def small_model():
    torch.manual_seed(0)
    block = [nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()]
    return nn.Sequential(
        *block,
        nn.Conv2d(8, 8, 3, padding=1),
        nn.ReLU(),
        Sorted(),
        nn.Flatten(),
        nn.Softmax(1),
    ).eval()


X = torch.randn(2, 8, 6, 6)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """The race is fixed, so that the convolutions win it and the softmax loses."""
    db, times = tmp_path_factory.mktemp("model") / "model.db", iter([(2e-3, 1e-3), (1e-3, 3e-3)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "least_seconds", lambda *calls: next(times))
        return db, ms.tune_model(small_model(), X, trials=2, db=db, address="in-process")


@pytest.fixture
def calls(monkeypatch):
    """How many stretches of our kernels have run."""
    torch.compiler.reset()
    made, call = [], calling.StretchCall.__call__
    monkeypatch.setattr(calling.StretchCall, "__call__", lambda *given: made.append(1) or call(*given))
    return made


def test_the_summary_accounts_for_each_subgraph(tuned):
    frame = tuned[1].frame().set_index("subgraph")
    convolutions, softmax = (frame[frame.index.str.startswith(name)].iloc[0] for name in ("conv", "softmax"))
    assert (convolutions["count"], convolutions.speedup, convolutions.trials) == (2, 2, 1)
    assert softmax.left_to_pytorch == "measured slower" and frame.share.sum() == pytest.approx(1)
    assert frame.left_to_pytorch.str.startswith("unsupported").any() and 0.9 < tuned[1].flop_share < 1
    assert "left to PyTorch: measured slower" in str(tuned[1])


def test_results_stay_right_as_weights_and_shapes_change(tuned, calls):
    model = small_model()
    fast = torch.compile(model, backend="ray_msched", options={"db": tuned[0]})

    def kernels_used(x):
        calls.clear()
        torch.testing.assert_close(fast(x), model(x))
        return len(calls)

    with torch.no_grad():
        assert kernels_used(X) == 1
        model[1].running_var.mul_(4)
        model[3].weight = nn.Parameter(torch.randn(8, 8, 3, 3) / 8)
        assert kernels_used(X) == 1
        model[0].weight.data.mul_(-1)
        ms.refresh_weights()
        assert [kernels_used(x) for x in (X, torch.randn(3, 8, 6, 6), X)] == [1, 0, 1]


def test_an_input_may_lie_anywhere_in_memory(tuned, calls):
    model = small_model()
    fast = torch.compile(model, backend="ray_msched", options={"db": tuned[0]})
    odd = torch.frombuffer(bytearray(4 * X.numel() + 1), dtype=torch.float32, offset=1)
    misaligned = odd.view(2, 6, 6, 8).permute(0, 3, 1, 2).copy_(X)
    with torch.no_grad():
        for x in (misaligned, X.contiguous(memory_format=torch.channels_last), X.repeat(1, 1, 1, 2)[..., :6]):
            calls.clear()
            torch.testing.assert_close(fast(x), model(X))
            assert calls


def test_gradients_are_pytorchs(tuned, calls):
    model, twin = small_model(), small_model()
    with pytest.warns(UserWarning, match="no kernels for gradients"):
        torch.compile(model, backend="ray_msched", options={"db": tuned[0]})(X)[0, 0].backward()
    twin(X)[0, 0].backward()
    torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad)


def test_it_warns_when_nothing_matches(tuned, calls, tmp_path):
    for db in (tuned[0], tmp_path / "absent.db"):
        with torch.no_grad(), pytest.warns(UserWarning, match="has no kernel for this"):
            assert (
                torch.compile(lambda x: x.exp(), backend="ray_msched", options={"db": db})(torch.zeros(1))
                == 1
            )


def test_a_second_process_compiles_nothing_and_starts_no_ray(tuned, calls):
    with torch.no_grad():
        torch.compile(small_model(), backend="ray_msched", options={"db": tuned[0]})(X)
    script = """
import sys, torch
from ray_msched.runtime.toolchain import build
from tests.pytorch.test_models import X, small_model
build._run = None
with torch.no_grad():
    torch.compile(small_model(), backend="ray_msched", options={"db": sys.argv[1]})(X)
assert "ray" not in sys.modules and "ray-msched-" in open("/proc/self/maps").read()
"""
    subprocess.run([sys.executable, "-c", script, tuned[0]], cwd=Path(__file__).parents[2], check=True)


def test_a_model_in_training_mode_is_refused(tmp_path):
    with pytest.raises(ms.Error, match=r"model.eval\(\)"):
        ms.tune_model(small_model().train(), X, db=tmp_path / "db")


def test_a_tolerance_reaches_each_subgraph_and_the_backend_finds_its_kernel(tmp_path, calls, monkeypatch):
    monkeypatch.setattr(tuning, "least_seconds", lambda *calls: (2e-3, 1e-3))
    model, db = nn.Linear(6, 8).eval(), tmp_path / "loose.db"
    ms.tune_model(model, X, trials=1, db=db, tolerance=1e-4, address="in-process")
    with ms.database.Database(db, readonly=True) as database:
        assert [dag.tolerance for dag in database.workloads()] == [1e-4]
    calls.clear()
    with torch.no_grad():
        fast = torch.compile(model, backend="ray_msched", options={"db": db})
        torch.testing.assert_close(fast(X), model(X))
    assert len(calls) == 1


def test_one_tuning_serves_every_size_in_range(tmp_path, calls, monkeypatch):
    monkeypatch.setattr(tuning, "least_seconds", lambda *calls: (2e-3, 1e-3))
    model, db = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.LayerNorm(8)).eval(), tmp_path / "sized.db"
    shapes, links, link = ({1: torch.export.Dim("n", min=2, max=8)},), [], choosing.Library.link
    ms.tune_model(model, torch.randn(2, 5, 6), trials=2, db=db, dynamic_shapes=shapes, address="in-process")
    monkeypatch.setattr(choosing.Library, "link", lambda *given: links.append(1) or link(*given))
    fast, used = torch.compile(model, backend="ray_msched", options={"db": db}), []
    with torch.no_grad():
        for x in (torch.randn(2, length, 6) for length in (4, 7, 2, 8, 9, 3)):
            calls.clear()
            torch.testing.assert_close(fast(x), model(x))
            used.append(len(calls))
    assert used == [1, 1, 1, 1, 0, 1] and len(links) == 2  # torch.compile fixes the first call's sizes


def test_a_budget_that_is_too_small_is_called_so(tmp_path):
    model = nn.Sequential(nn.Linear(6, 256), nn.Linear(256, 256), nn.AdaptiveAvgPool2d(1)).eval()
    with pytest.warns(UserWarning, match="too small a budget"):
        summary = ms.tune_model(model, X, seconds=0.01, db=tmp_path / "db", address="in-process")
    assert [
        each.trials for each in summary.subgraphs if "pool" in each.subgraph or "mean" in each.subgraph
    ] == [0]
