import subprocess
import sys
import tempfile
from pathlib import Path

from ray_msched.runtime.toolchain.scratch import clear_abandoned, scratch_folder

KILLED = """
import os, sys
from ray_msched.runtime.toolchain.scratch import scratch_folder
with scratch_folder(sys.argv[1]):
    os._exit(0)
"""


def test_only_the_folders_of_dead_processes_are_cleared(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "msched-notes").mkdir()
    subprocess.run([sys.executable, "-c", KILLED, tmp_path], check=True)
    with scratch_folder() as live:
        assert len(list(tmp_path.iterdir())) == 3
        clear_abandoned()
        assert set(tmp_path.iterdir()) == {tmp_path / "msched-notes", Path(live)}
