"""These tests need a GPU. With --stand-in, as tests/cuda runs them, a stand-in driver takes its place."""

import ctypes
import os
import sys
from types import SimpleNamespace

import pytest
import torch

from ray_msched import Error
from ray_msched.runtime.call.cuda.device import Module
from ray_msched.runtime.toolchain import build
from ray_msched.target import resolve_target
from tests.conftest import settings_for_tests  # noqa: F401


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true")


def pytest_sessionstart():
    try:
        resolve_target("cuda")
    except Error as error:
        pytest.exit(str(error), returncode=2)


@pytest.fixture(scope="session")
def is_real(request):
    return not request.config.getoption("--stand-in")


@pytest.fixture(autouse=True)
def gpu(is_real, monkeypatch):
    """The GPU's target."""
    if not is_real:
        from tests.cuda.stand_in import emulated_image

        monkeypatch.setitem(sys.modules, "ray", None)  # none of this may need it
        folder = os.environ["LD_LIBRARY_PATH"]
        monkeypatch.setattr(build, "_compile", lambda _, source, *__: emulated_image(source, folder))
    return resolve_target("cuda")


class Pretending(torch.Tensor):
    """The stand-in's device memory is the host's."""

    is_cuda, device = True, torch.device("cuda", 0)


@pytest.fixture
def tensors(is_real, monkeypatch):
    """`send` takes a tensor to the GPU, and `fetch` brings it back as an array."""
    if is_real:
        return SimpleNamespace(send=lambda x: x.cuda(), fetch=lambda x: x.cpu().numpy())
    driver = ctypes.CDLL("libcuda.so.1")
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=0x50))
    # Real copies between tensors would wait their turn on the stream, and these do not.
    run = Module.run
    monkeypatch.setattr(Module, "run", lambda *a, **k: (run(*a, **k), driver.cuCtxSynchronize()))
    return SimpleNamespace(
        send=lambda x: x.clone().as_subclass(Pretending),
        fetch=lambda x: x.as_subclass(torch.Tensor).numpy(),
        last_stream=lambda: ctypes.c_void_p.in_dll(driver, "last_stream").value,
    )
