import importlib
import sys

import pytest

import ray_msched as ms
from ray_msched.cluster.shipping import is_users_module


def test_a_mutator_that_always_raises_is_named():
    class Typo:
        def apply(self, trace):
            return trace.no_such_method()

    with pytest.warns(UserWarning, match="Typo raised"):
        result = ms.tune(
            "matmul:m=24,n=40,k=8",
            trials=3,
            mutators=[Typo()],
            cost_model="analytic",
            db=None,
            address="in-process",
        )
    assert result.trials == 3


@pytest.mark.parametrize("is_installed", [True, False])
def test_a_package_installed_in_any_folder_travels_by_name(is_installed, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "__init__.py").write_text("")
    (tmp_path / "elsewhere" / "part.py").write_text("")
    if is_installed:
        (tmp_path / "elsewhere-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("elsewhere.part")
    try:
        assert [is_users_module(name) for name in ("elsewhere", "elsewhere.part")] == [not is_installed] * 2
    finally:
        del sys.modules["elsewhere"], sys.modules["elsewhere.part"]
