import shutil
import sys

import pytest

from ray_msched.target import probe
from tests.released import machines
from tests.released.folders import RELEASES, read_json


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    """A copy of a release's folder, since opening a file may change it."""
    monkeypatch.setattr(sys, "path", list(sys.path))  # experiments and commands add to it
    return shutil.copytree(request.param, tmp_path / "release")


@pytest.fixture
def on_the_recorder(release, tmp_path, monkeypatch):
    """The probe finds the processor that the release's records were timed on, held to what any x86-64 has."""
    processor = machines.processor(read_json(release / "machines.json")["recorder"], tmp_path / "machine")
    monkeypatch.setattr(probe, "_processor", lambda: processor)
    monkeypatch.setenv("RAY_MSCHED_ISA", "x86-64")
    monkeypatch.setenv("RAY_MSCHED_CORES", "1")
