"""Tuning from a notebook, under a real ipykernel."""

import os
from pathlib import Path

import psutil
import pytest
from jupyter_client import KernelManager

import ray_msched as ms
from experiments.swap_cost_model import compare, verdict
from tests.search.stand_ins import MATMUL, QUICK

SET_UP = """
import ray_msched as ms
from ray_msched.runtime import Measurement
from tests.search.stand_ins import MATMUL, QUICK

class InACell:
    def run(self, job):
        import os, time
        time.sleep(0.05)
        return Measurement("ok", os.getpid() * 1e-9)

def tune(trials):
    return ms.tune(MATMUL, trials=trials, db=DB, progress=True, **QUICK | {"runner": InACell})
"""


@pytest.fixture
def notebook(tmp_path):
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.start_kernel(cwd=Path(__file__).parents[2], env=os.environ | {"IPYTHONDIR": str(tmp_path)})
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(60)
        yield manager, client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_progress_stays_in_place_and_an_interrupted_run_goes_on(notebook, tmp_path):
    manager, client = notebook
    kernel, shown = psutil.Process(manager.provisioner.pid), []

    def run(code, on_output=lambda: None):
        def note(message):
            shown.append((message["msg_type"], message["content"]))
            on_output()

        shown.clear()
        return client.execute_interactive(code, timeout=120, output_hook=note, stop_on_error=False)["content"]

    def interrupt_once():
        if [kind for kind, _ in shown].count("update_display_data") == 1 and shown[-1][
            0
        ] == "update_display_data":
            manager.interrupt_kernel()

    assert run(f"DB = {str(tmp_path / 'db')!r}\n{SET_UP}")["status"] == "ok"
    assert run("tune(400)", interrupt_once)["ename"] == "KeyboardInterrupt"
    kept = len(ms.analysis.load(tmp_path / "db"))
    assert 0 < kept < 400 and not [child for child in kernel.children(True) if child.status() != "zombie"]

    assert run("result = tune(6)")["status"] == "ok"
    displays = [(kind, content) for kind, content in shown if kind.endswith("display_data")]
    assert [kind for kind, _ in displays].count("display_data") == 1 and "stream" not in dict(shown)
    assert len({content["transient"]["display_id"] for _, content in displays}) == 1
    assert "6 trials, best" in displays[-1][1]["data"]["text/plain"]
    frame = ms.analysis.load(tmp_path / "db")
    # The cell's class ran in a Ray worker, and gave that process's number as its time.
    assert len(frame) == kept + 6 and kernel.pid not in set((frame.seconds * 1e9).round())


def test_the_worked_example_says_which_model_did_better(tmp_path):
    options = {key: value for key, value in QUICK.items() if key != "cost_model"}
    table = compare(MATMUL, tmp_path / "db", trials=6, seeds=(0, 1), address="in-process", **options)
    assert sorted(table.cost_model) == ["mlp", "ridge"] and list(table.searches) == [2, 2]
    best = ms.analysis.load(tmp_path / "db").groupby(["cost_model", "seed"], observed=True).seconds.min()
    assert table.best_seconds[0] == pytest.approx(
        best.groupby("cost_model", observed=True).prod().min() ** 0.5
    )
    assert verdict(table).startswith(f"{table.cost_model[0]}'s kernels were")
