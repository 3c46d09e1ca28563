import pytest


@pytest.fixture(autouse=True, scope="module")
def private_folders(tmp_path_factory):
    """These tests hold the lock while kernels hang, which must hold up nobody's tuning."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_MSCHED_CACHE", str(tmp_path_factory.getbasetemp() / "kernel cache"))
        patch.setenv("RAY_MSCHED_LOCK_DIR", str(tmp_path_factory.getbasetemp() / "locks"))
        yield
