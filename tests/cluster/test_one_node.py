"""Tuning on a Ray that the caller has started."""

import contextlib
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import ray_msched as ms
from ray_msched.cluster import local_ray
from ray_msched.search import LocalRunner, Measurement
from tests.search.stand_ins import NoCompiler, Replaying, rows_of, simulate


@pytest.fixture(scope="module", autouse=True)
def ray():
    with local_ray(cpus=2):
        import ray

        yield ray


class Noting:
    """Leaves an empty file for each process that it runs in: a kill could cut a write short."""

    def __init__(self, folder):
        self.folder = folder

    def note(self):
        import ray

        is_actor = ray.get_runtime_context().get_actor_id() is not None
        (self.folder / f"actor={is_actor} torch={'torch' in sys.modules}.{os.getpid()}").touch()

    def apply(self, sch):
        self.note()
        return True


class NotingRunner(Noting, Replaying):
    pause = 0

    def run(self, job):
        self.note()
        return super().run(job)


def test_actors_breed_without_torch_and_the_callers_ray_is_left_running(ray, tmp_path):
    notes = tmp_path / "notes"
    notes.mkdir()
    result = simulate(tmp_path / "db", address=None, trials=16, postprocs=[Noting(notes)], cost_model="mlp")
    assert result.trials == 16
    assert {note.stem for note in notes.iterdir()} == {"actor=True torch=False"}
    assert ray.get(ray.remote(lambda: 7).remote()) == 7


def test_a_nodes_timings_stay_in_one_worker(tmp_path):
    notes = tmp_path / "notes"
    notes.mkdir()
    simulate(tmp_path / "db", address=None, trials=48, runner=NotingRunner(notes), strategy="replay-trace")
    assert [note.stem for note in notes.iterdir()] == ["actor=False torch=False"]


def test_real_kernels_are_timed_and_the_measuring_process_ends_with_the_run(tmp_path):
    keepers = set()

    class Census:
        def apply(self, task, record):
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    if "measure.keeper" in " ".join(process.cmdline()):
                        keepers.add(process)

    result = simulate(
        tmp_path / "db", address=None, trials=3, builder=None, runner=LocalRunner, callbacks=[Census]
    )
    assert (result.trials, result.failed, len(keepers)) == (3, 0, 1)
    assert not psutil.wait_procs(keepers, timeout=10)[1]


def test_a_seeded_search_is_the_same_on_ray_as_in_process(tmp_path):
    def programs(db, address):
        return [
            row.program for row in rows_of(db, simulate(db, address=address, trials=20, deterministic=True))
        ]

    assert programs(tmp_path / "a", None) == programs(tmp_path / "b", "in-process")


class DiesOnce(NoCompiler, Replaying):
    """Kills the process that it first runs in, as a builder, a runner or a postproc."""

    pause = 0

    def __init__(self, marker):
        self.marker = marker

    def die(self):
        if not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def build(self, program):
        self.die()
        return super().build(program)

    def run(self, job):
        self.die()
        return super().run(job)

    def apply(self, sch):
        self.die()
        return True


def test_killed_workers_and_actors_are_replaced_and_no_candidate_is_blamed(tmp_path):
    builder, runner, postproc = (DiesOnce(tmp_path / name) for name in "brp")
    result = simulate(
        tmp_path / "db", address=None, trials=12, builder=builder, runner=runner, postprocs=[postproc]
    )
    assert all((tmp_path / name).exists() for name in "brp")
    assert (result.trials, result.failed) == (12, 0)


class Hangs:
    def __init__(self, marker):
        self.marker = marker

    def build(self, program):
        if self.marker.exists():
            time.sleep(600)
        return NoCompiler().build(program)

    def apply(self, task, record):
        self.marker.touch()


def test_work_that_hangs_does_not_outlast_the_budget(tmp_path):
    hangs = Hangs(tmp_path / "marker")
    result = simulate(tmp_path / "db", address=None, seconds=3, builder=hangs, callbacks=[hangs])
    assert result.trials >= 1 and result.record.confirmed_seconds


def test_errors_from_workers_and_unsendable_parts_are_clear(tmp_path):
    class Unprepared:
        def prepare(self, problem):
            raise ms.Error("the board is off")

        def run(self, job):
            return Measurement("ok", 1.0)

    with pytest.raises(ms.Error, match="the board is off"):
        simulate(tmp_path / "db", address=None, trials=1, runner=Unprepared)
    locked = Replaying()
    locked.lock = threading.Lock()
    with pytest.raises(ms.Error, match=r"Replaying.*cannot be sent"):
        simulate(tmp_path / "db", address=None, trials=1, runner=locked)
    with pytest.raises(ms.Error, match="connected to Ray at"):
        simulate(tmp_path / "db", address="127.0.0.1:1", trials=1)


def test_a_module_that_workers_cannot_import_travels_with_its_code(tmp_path, monkeypatch):
    (tmp_path / "my_helper.py").write_text("def seconds():\n    return 0.25\n")
    (tmp_path / "my_runner.py").write_text(
        "import my_helper\nfrom ray_msched.search import Measurement\n"
        "class Mine:\n    def run(self, job):\n        return Measurement('ok', my_helper.seconds())\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert simulate(tmp_path / "db", address=None, trials=2, runner="my_runner:Mine").best_seconds == 0.25


@pytest.mark.parametrize("page", ["tuning.md", "search.md"])
def test_the_manuals_examples_run_as_cells_of_a_notebook(page, tmp_path, monkeypatch, capsys):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(re.sub(r"trials=\d+", "trials=2", example), namespace)
    printed = capsys.readouterr().out
    assert printed and "no working kernel" not in printed
