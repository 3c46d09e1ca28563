"""compile_model: a whole model as one kernel."""

import copy
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import ray_msched as ms
from ray_msched.pytorch import programs
from ray_msched.space import TuneContext
from tests.pytorch import tiny

TOKENS = torch.tensor([[3, 69, 0, 17, 5, 8, 41, 2, 9]])
UP_TO_4 = ({1: Dim("n", min=1, max=4)},)


@pytest.fixture(scope="module", autouse=True)
def first_schedules():
    """Ranking candidates would take most of these tests' time."""

    def first(dag, target):
        context = TuneContext(dag, target)
        return next(filter(None, map(context.realize, context.design_spaces())))

    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(programs, "_default", first)
        yield


def seeded(kind, *arguments):
    torch.manual_seed(0)
    return kind(*arguments).eval()


def assert_close(ours, eager, atol=2e-5):
    torch.testing.assert_close(ours, eager, atol=atol, rtol=1e-4)


@pytest.fixture(scope="module")
def compiled_decoder():
    return ms.compile_model(seeded(tiny.Decoder), TOKENS[:, :3], None, UP_TO_4)


@pytest.fixture
def decoder(compiled_decoder):
    return compiled_decoder.copy()


@pytest.mark.parametrize("kind", [tiny.UNet, tiny.MobileBlock, tiny.Encoder])
def test_it_gives_eagers_results(kind):
    model, x = seeded(kind), torch.randn(1, 3, 9, 9)
    assert_close(ms.compile_model(model, torch.zeros_like(x), None)(x), model(x))


def test_a_recurrent_layer_is_unrolled():
    model, x = seeded(nn.LSTM, 4, 4), torch.randn(2, 1, 4)
    with warnings.catch_warnings(action="ignore"):  # torch.export's, of the layer's own attributes
        kernel = ms.compile_model(model, x, None)
    assert_close(kernel(x), (model(x)[0], *model(x)[1]))


def test_one_kernel_takes_a_prompt_and_then_decodes(decoder):
    model = seeded(tiny.Decoder)
    for part in TOKENS.split([4, 1, 1, 3], 1):
        assert_close(decoder(part), model(part))


def test_a_copy_has_its_own_state_and_reset_restores_it(decoder):
    first, twin = decoder(TOKENS[:, :2]), decoder.copy()
    second = decoder(TOKENS[:, :2])
    assert not torch.equal(first, second) and torch.equal(twin(TOKENS[:, :2]), second)
    decoder.reset()
    assert torch.equal(decoder(TOKENS[:, :2]), first)


def test_bad_tokens_and_a_full_cache_are_errors(decoder):
    for tokens, message in (([[70]], "out of range|outside"), ([[1] * 5], "serves")):
        with pytest.raises(ms.Error, match=message):
            decoder.copy()(np.array(tokens))
    for _ in range(3):
        decoder(TOKENS[:, :4])
    with pytest.raises(ms.Error, match="lies outside"):
        decoder(TOKENS[:, :1])


def test_a_profile_has_each_subgraph_and_leaves_the_state(decoder):
    twin, steps = decoder.copy(), decoder.profile(TOKENS[:, :1], repeats=20).steps
    assert sum(each.share for each in steps) == pytest.approx(1)
    assert any(each.subgraph.startswith("attention") and each.seconds > 0 for each in steps)
    assert torch.equal(decoder(TOKENS[:, :2]), twin(TOKENS[:, :2]))


def test_a_saved_model_maps_its_weights_and_needs_no_torch(decoder, tmp_path):
    np.save(tmp_path / "expected.npy", decoder(TOKENS[:, :3].numpy()))
    decoder.save(tmp_path / "decoder.kernel")
    script = """
import sys, numpy as np, ray_msched as ms
kernel = ms.load_kernel("decoder.kernel")
assert np.array_equal(kernel(np.array([[3, 69, 0]])), np.load("expected.npy"))
assert "torch" not in sys.modules and "decoder.kernel" in open("/proc/self/maps").read()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_an_exported_model_builds_with_cc_alone(decoder, tmp_path):
    sources = [each.name for each in decoder.export(tmp_path, "lm") if each.suffix == ".c"]
    TOKENS[:, :3].numpy().tofile(tmp_path / "in")
    subprocess.run(["cc", "-Wall", "-Werror", *sources, "-o", "lm", "-lm"], cwd=tmp_path, check=True)
    subprocess.run(["./lm", "lm.weights", "3", "in", "out"], cwd=tmp_path, check=True)
    assert_close(np.fromfile(tmp_path / "out", np.float32).reshape(1, 3, 70), decoder(TOKENS[:, :3].numpy()))


@pytest.mark.parametrize(
    ("weights", "bits", "error"), [("bfloat16", 16, 0.004), ("int8", 8.5, 0.008), ("int4", 5, 0.1)]
)
def test_smaller_weights_are_smaller_and_about_right(weights, bits, error):
    model, x = seeded(nn.Linear, 128, 128, False), torch.randn(2, 128)
    kernel = ms.compile_model(model, x, None, weights=weights)
    assert kernel.artifact.program.inputs[-2].shape[0] == pytest.approx(128 * 128 * bits / 8, abs=64)
    assert error / 10 < (kernel(x) - model(x)).norm() / model(x).norm() < error


def test_a_tied_embedding_is_stored_once(decoder):
    tables, others = 4 * 128 * 64, 4 * 64 * 3 * 64
    assert decoder.artifact.program.inputs[-2].shape[0] < tables + others + 4096


def test_a_bfloat16_checkpoint_keeps_its_types():
    model = seeded(lambda: nn.Sequential(nn.Linear(8, 16), nn.RMSNorm(16), nn.SiLU()).bfloat16())
    x = torch.randn(3, 8).bfloat16()
    torch.testing.assert_close(ms.compile_model(model, x, None)(x), model(x), atol=0.02, rtol=0.02)


def test_compiling_leaves_the_model_and_starts_from_its_state():
    class Running(nn.Module):
        def forward(self, x):
            before = self.total.clone()
            self.total[1:].add_(x)
            return before, self.total, x

    model, x = Running(), torch.ones(2)
    model.total = nn.Buffer(torch.tensor([5.0, 6, 7]))
    twin, kernel = copy.deepcopy(model), ms.compile_model(model, x, None)
    assert torch.equal(model.total, twin.total)
    for _ in range(2):
        assert_close(kernel(x), twin(x))


def test_every_operator_that_is_not_imported_is_listed():
    with pytest.raises(ms.Error, match=r"(?s)aten.sort.*aten.lgamma"):
        ms.compile_model(lambda x: x.sort().values.lgamma() + 1, torch.randn(4), None)


def test_a_model_that_branches_on_a_size_within_its_range_is_refused(monkeypatch):
    from ray_msched.pytorch import operators

    lgamma = {torch.ops.aten.lgamma.default: lambda x: x + 1 if x.shape[1] > 2 else x + 2}
    monkeypatch.setattr(operators, "_decompositions", lambda: lgamma)
    with pytest.raises(ms.Error, match="only where"):
        ms.compile_model(lambda x: x.lgamma(), torch.randn(1, 3), None, UP_TO_4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int2"}, "weights is None"),
        ({"dynamic_shapes": ({0: Dim("n")},)}, "no upper bound"),
        ({"target": "cuda:sm_90"}, "CPUs only"),
        ({"model": "absent.pt2"}, "There is no file"),
        ({"model": lambda x: x.mul_(2)}, "changes its input"),
        ({"model": nn.Dropout()}, "training mode"),
    ],
)
def test_bad_input_names_its_fix(options, message):
    with pytest.raises(ms.Error, match=message):
        ms.compile_model(**{"model": nn.ReLU(), "example_inputs": torch.randn(3), "db": None} | options)
