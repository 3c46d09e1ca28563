"""What a run with a private Ray does to the process that calls it, and what it leaves behind."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from ray_msched.database import Database

SPEC = "matmul:m=48,n=48,k=48"
ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[2])}

SCRIPT = f"""
import ipaddress, os, random, resource, signal, sys
import numpy as np, psutil, ray, threadpoolctl, torch
import ray_msched as ms

class Mine:
    def apply(self, sch):
        open("postproc ran in " + str(os.getpid()), "w").close()
        return True

class Watch:
    family, peers = set(), set()
    def apply(self, task, record):
        self.family.update(psutil.Process().children(recursive=True))
        for process in [psutil.Process(), *self.family]:
            try:
                self.peers.update(c.raddr.ip for c in process.net_connections() if c.raddr)
            except psutil.NoSuchProcess:
                pass

def state():
    return (
        dict(os.environ), random.getstate(), np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(), torch.get_num_threads(),
        [signal.getsignal(s) for s in (signal.SIGINT, signal.SIGTERM)], sys.excepthook,
        resource.getrlimit(resource.RLIMIT_NOFILE), ray._private.ray_constants.ENABLE_RAY_CLUSTER,
        [pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"],
    )

before = state()
for _ in range(2):
    result = ms.tune({SPEC!r}, trials=9, postprocs=[Mine(), "default"], callbacks=[Watch()])
    assert (result.trials, result.failed) == (9, 0)
    assert state() == before and not ray.is_initialized()
assert any(name.startswith("postproc") and not name.endswith(" " + str(os.getpid())) for name in os.listdir())
assert not [p for p in Watch.family if p.is_running() and p.status() != "zombie"]
assert Watch.peers and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in Watch.peers)
"""


def test_a_script_tunes_twice_on_loopback_and_is_left_as_it_was(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    home = tmp_path / "home"
    home.mkdir()
    environment = os.environ | ENVIRONMENT | {"HOME": str(home)}
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr.decode()) == (0, b"", "")
    assert not list(home.iterdir())


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGINT, 130), (signal.SIGHUP, 129), (signal.SIGTERM, 143), (signal.SIGKILL, -9)],
)
def test_a_signal_keeps_what_was_reported_and_leaves_nothing_behind(tmp_path, number, status):
    command = [sys.executable, *f"-m ray_msched tune {SPEC} --trials 9999 --cost-model analytic".split()]
    (temporary := tmp_path / "tmp").mkdir()
    environment = os.environ | ENVIRONMENT | {"TMPDIR": str(temporary), "RAY_MSCHED_CACHE": str(tmp_path)}
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True, process_group=0
    ) as driver:
        assert " trial" in driver.stderr.readline()
        family = psutil.Process(driver.pid).children(recursive=True)
        if number in (signal.SIGINT, signal.SIGHUP):
            # To the whole job, as from a terminal, whose user may be impatient.
            for pause in (0.05, 0.05, 0) if number == signal.SIGINT else (0,):
                os.killpg(driver.pid, number)
                time.sleep(pause)
        else:
            driver.send_signal(number)
        assert [line for line in driver.stderr if " trial" not in line and "Interrupted." not in line] == []
        assert driver.wait() == status
    assert number == signal.SIGKILL or not list(temporary.iterdir())
    deadline = time.monotonic() + 20
    while living := [process for process in family if is_alive(process)]:
        assert time.monotonic() < deadline, living
        time.sleep(0.1)
    with Database(tmp_path / "tuning.db") as database:
        assert database.count() >= 1


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_json_is_alone_on_stdout_whatever_users_parts_print(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os\nprint('imported')\nclass Noisy:\n"
        "    def apply(self, *_):\n        os.write(1, b'noise')\n        return True\n"
    )
    arguments = ["--trials", "2", "--json", "--address", "in-process", "--callback", "mine:Noisy"]
    command = [sys.executable, "-P", "-m", "ray_msched", "tune", SPEC, *arguments, "--postproc", "mine:Noisy"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    facts = json.loads(done.stdout)
    assert (facts["trials"], facts["failed"]) == (2, 0)
    assert min(facts["best_seconds"], facts["gflops"], facts["wall_seconds"]) > 0
    assert "noise" in done.stderr


def test_a_ray_that_cannot_start_is_one_sentence(tmp_path):
    script = """
import ray, sys
from ray_msched.cli.app import main
def refuse(**_): raise ValueError("Many lines.\\nNo port is free.")
ray.init = refuse
main(sys.argv[1:])
"""
    command = [sys.executable, "-c", script, "tune", SPEC, "--trials", "1"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and "failed to start (No port is free)" in line and "in-process" in line
