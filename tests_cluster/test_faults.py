"""Faults, on real Ray processes with real kernels."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

import ray_msched as ms
from ray_msched.cluster import local_cluster
from ray_msched.database import Database
from ray_msched.search import LocalBuilder, LocalRunner
from ray_msched.target import host_architecture
from tests.tuning.test_process import is_alive
from tests_cluster.sandbox import ROOT, wait_for

SPEC = "matmul:m=48,n=48,k=48"
REAL = {"cost_model": "analytic", "target": "cpu:*"}


@contextlib.contextmanager
def command(folder, *arguments, prefix=(), variables=None):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | (variables or {})
    line = [*prefix, sys.executable, "-m", "ray_msched", *arguments]
    with subprocess.Popen(
        line, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def assert_all_end(processes):
    wait_for(lambda: not any(map(is_alive, processes)), 30)


class Stalls:
    """The first call on a doomed node says where it is, and waits to be killed."""

    def __init__(self, marker):
        super().__init__()
        self.marker = marker

    def stall(self):
        if "DOOMED" in os.environ and not self.marker.exists():
            self.marker.with_suffix(".partial").write_text(str(os.getpid()))
            self.marker.with_suffix(".partial").rename(self.marker)
            threading.Event().wait()


class StallingRunner(Stalls, LocalRunner):
    def run(self, job):
        measurement = super().run(job)
        self.stall()
        return measurement


class StallingBuilder(Stalls, LocalBuilder):
    def build(self, program):
        self.stall()
        return super().build(program)


class StallingPostproc(Stalls):
    def apply(self, sch):
        self.stall()
        return True


@contextlib.contextmanager
def killing(marker, kill):
    """Yields a list that gets the stalled process and its children."""
    victims = []

    def strike():
        wait_for(marker.exists, 60)
        victim = psutil.Process(int(marker.read_text()))
        victims.extend([victim, *victim.children(recursive=True)])
        kill(victim)

    thread = threading.Thread(target=strike, daemon=True)
    thread.start()
    yield victims
    thread.join()
    assert victims


@pytest.mark.parametrize("part", ["runner", "builder", "postprocs"])
def test_a_killed_worker_or_actor_costs_no_trial(tmp_path, part):
    marker = tmp_path / "marker"
    parts = {
        "runner": StallingRunner(marker),
        "builder": StallingBuilder(marker),
        "postprocs": [StallingPostproc(marker), "default"],
    }
    with local_cluster() as cluster:
        cluster.add_node(1, {"DOOMED": "1"})
        with killing(marker, psutil.Process.kill) as victims:
            result = ms.tune(SPEC, trials=12, db=tmp_path / "db", **REAL, **{part: parts[part]})
        assert (result.trials, result.failed) == (12, 0)
        assert_all_end(victims)


def test_a_node_killed_in_mid_measurement_is_not_a_bad_candidate(tmp_path):
    marker = tmp_path / "marker"
    with local_cluster() as cluster:
        doomed = cluster.add_node(1, {"DOOMED": "1"})
        cluster.add_node(1)
        with killing(marker, lambda _: cluster.kill_node(doomed)) as victims:
            result = ms.tune(SPEC, trials=12, db=tmp_path / "db", runner=StallingRunner(marker), **REAL)
    assert len(victims) > 1  # the worker, and the process that runs kernels
    assert list(ms.analysis.load(tmp_path / "db")["status"]) == ["ok"] * 12
    assert result.record.confirmed_seconds


@pytest.mark.skipif(host_architecture() != "x86_64", reason="needs instruction sets to step down")
def test_an_experiment_that_loses_a_kind_of_node_is_finished_when_one_returns(tmp_path):
    old = {"RAY_MSCHED_ISA": "x86-64-v2", "RAY_MSCHED_CORES": "1"}
    (tmp_path / "e.toml").write_text(
        f'format = 1\nworkloads = "{SPEC}"\ncost_models = "analytic"\ntrials = 12'
    )

    def counts():
        frame = ms.analysis.load(tmp_path / "e.db")
        assert set(frame["status"]) == {"ok"} and not frame.duplicated(["target", "program"]).any()
        return sorted(frame.groupby("target", observed=True).size())

    with local_cluster() as cluster:
        arguments = tmp_path, "run", "e.toml", "--address", cluster.address
        cluster.add_node(1)
        node = cluster.add_node(1, old)
        with command(*arguments, variables=cluster.environment) as driver:
            next(line for line in driver.stdout if "x86-64-v2" in line and " trial" in line)
            cluster.kill_node(node)
            assert "no node is left" in driver.stdout.read() and driver.wait() == 1
        assert counts()[0] < counts()[1] == 12
        cluster.add_node(1, old)
        with command(*arguments, variables=cluster.environment) as driver:
            assert "24 trials in all" in driver.stdout.read() and driver.wait() == 0
    assert counts() == [12, 12]


REPORTER = (
    "class Reporter:\n    def apply(self, task, record):\n        print('reported', record.id, flush=True)\n"
)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("own_ray", [True, False])
def test_a_killed_driver_keeps_every_reported_trial_and_leaves_nothing_running(tmp_path, number, own_ray):
    (tmp_path / "mine.py").write_text(REPORTER)
    arguments = ["tune", SPEC, "--trials", "9999", "--cost-model", "analytic", "--callback", "mine:Reporter"]
    with contextlib.ExitStack() as stack:
        variables = {}
        if not own_ray:
            cluster = stack.enter_context(local_cluster())
            cluster.add_node(2)
            arguments += ["--address", cluster.address]
            variables = cluster.environment
        driver = stack.enter_context(command(tmp_path, *arguments, variables=variables))
        reports = (line for line in driver.stdout if line.startswith("reported"))
        reported = list(itertools.islice(reports, 5))
        started = []
        for process in psutil.Process(driver.pid if own_ray else None).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                title = " ".join(process.cmdline())
                started += [process] * (own_ray or "measure.keeper" in title or "PopulationActor" in title)
        assert len(started) >= 2
        driver.send_signal(number)
        reported += reports
        assert_all_end(started)
    assert {int(line.split()[1]) for line in reported} <= set(ms.analysis.load(tmp_path / "tuning.db")["id"])


def test_a_scheduler_that_signals_the_whole_job_ends_it_cleanly(tmp_path):
    arguments = ["tune", SPEC, "--trials", "9999", "--cost-model", "analytic"]
    with command(tmp_path, *arguments, prefix=["setsid"]) as driver:
        assert " trial" in driver.stdout.readline()
        started = psutil.Process(driver.pid).children(recursive=True)
        os.killpg(driver.pid, signal.SIGTERM)
        assert driver.wait(30) == 143
        assert_all_end(started)
    assert len(ms.analysis.load(tmp_path / "tuning.db")) >= 1


def test_two_runs_share_a_database_and_never_time_at_once(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import glob, os, time\nclass Together:\n    def apply(self, task, record):\n"
        "        open(f'{os.getpid()}.here', 'w').close()\n"
        "        while len(glob.glob('*.here')) < 2:\n            time.sleep(0.05)\n"
    )
    arguments = ["tune", SPEC, "--trials", "20", "--cost-model", "analytic", "--callback", "mine:Together"]
    with command(tmp_path, *arguments) as first, command(tmp_path, *arguments, "--seed", "1") as second:
        for driver in (first, second):
            assert "20 trials, 0 failed" in driver.communicate()[0]
    with Database(tmp_path / "tuning.db") as database:
        records = sorted(map(database.record, range(1, 41)), key=lambda record: record.started)
    assert len(list(itertools.groupby(record.run for record in records))) > 2
    assert all(a.started + a.run_seconds <= b.started + 1e-3 for a, b in itertools.pairwise(records))


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount a small disk")
def test_a_disk_that_fills_in_mid_run_gives_a_clear_message_and_keeps_the_trials(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "mine.py").write_text(REPORTER)
    script = 'mount -t tmpfs -o size=256k none disk && "$@"; status=$?; cp -r disk kept; exit $status'
    arguments = ["tune", SPEC, "--trials", "999", "--cost-model", "analytic", "--callback", "mine:Reporter"]
    prefix = ["unshare", "--mount", "sh", "-c", script, "sh"]
    with command(tmp_path, *arguments, "--db", "disk/tuning.db", prefix=prefix) as driver:
        printed = driver.communicate()[0]
    assert driver.returncode == 2 and "the disk is full" in printed and "Traceback" not in printed
    with Database(tmp_path / "kept/tuning.db") as database:
        assert database.count() == printed.count("reported") > 0
