import signal
import sys

import pytest

from ray_msched.codegen import verify


@pytest.fixture(autouse=True, scope="session")
def settings_for_tests(tmp_path_factory):
    """Tests neither fill the user's compile cache nor hold up a real run, and verify every lowering."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_MSCHED_CACHE", str(tmp_path_factory.getbasetemp() / "kernel cache"))
        patch.setenv("RAY_MSCHED_LOCK_DIR", str(tmp_path_factory.getbasetemp() / "locks"))
        patch.setenv(verify.SWITCH, "1")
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
    handler = signal.getsignal(signal.SIGINT)
    yield run
    signal.signal(signal.SIGINT, handler)  # an interrupted command ignores it from then on
