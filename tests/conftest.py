import sys

import pytest


@pytest.fixture(autouse=True, scope="session")
def private_cache_and_lock(tmp_path_factory):
    """Tests neither fill the user's compile cache nor hold up a real run on this host."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_MSCHED_CACHE", str(tmp_path_factory.getbasetemp() / "kernel cache"))
        patch.setenv("RAY_MSCHED_LOCK_DIR", str(tmp_path_factory.getbasetemp() / "locks"))
        yield


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    from ray_msched.cli.app import main  # not at the top: the GPU's tests run without typer

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ray-msched", *arguments])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return run
