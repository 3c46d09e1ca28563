"""What surrounds a GPU: its absence, the driver's API, and its place in a cluster."""

import ctypes.util
import json
import os
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import pytest

import ray_msched as ms
from ray_msched.cluster import connect, local_cluster
from ray_msched.experiment.plan import read_plan
from ray_msched.experiment.running import run_plan
from ray_msched.runtime import Measurement
from ray_msched.search import current_gpu
from tests.toolchains import NVRTC, require

REPOSITORY = Path(__file__).parents[2]


def python(*arguments, environment=()):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | dict(environment), cwd=REPOSITORY, capture_output=True, text=True
    )


def test_the_gpu_tests_pass_on_a_stand_in_driver(stand_in_driver):
    done = python("-m", "pytest", "tests_gpu", "--stand-in", "-q", "-x", environment=stand_in_driver)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="this machine has a driver")
def test_without_a_driver_tuning_says_what_to_install_before_it_starts_anything(tmp_path):
    require(NVRTC)
    done = python("-m", "ray_msched", "tune", "GMM", "--target", "cuda", "--db", tmp_path / "db")
    assert done.returncode == 2 and "no NVIDIA driver" in done.stderr and not (tmp_path / "db").exists()
    with pytest.raises(ms.Error, match="no NVIDIA driver"):
        ms.build("GMM", target="cuda")


def test_a_driver_without_a_gpu_says_so(stand_in_driver):
    hidden = stand_in_driver | {"CUDA_VISIBLE_DEVICES": ""}
    done = python(
        "-m", "ray_msched", "export", "GMM", "--target", "cuda", "--out", "unused", environment=hidden
    )
    assert done.returncode == 2 and "CUDA_ERROR_NO_DEVICE" in done.stderr


@pytest.mark.parametrize(
    ("machine", "answer"),
    [
        ({"STAND_IN_GPUS": "VHM"}, "[('GPU', 'sm_90', 1), ('MIG', 'sm_80', 2)]"),
        ({"STAND_IN_GPUS": "V"}, "architecture 'sm_70'"),
        (
            {"STAND_IN_OLD": "1"},
            "its driver supports CUDA 12.4, and kernels are compiled by CUDA 13. Upgrade",
        ),
    ],
)
def test_old_cards_old_drivers_and_parts_of_a_card(stand_in_driver, machine, answer):
    script = "from ray_msched.target import probe_gpus as f\n"
    script += "print([(gpu.uuid[:3], gpu.target.isa, gpu.ordinal) for gpu in f()])"
    done = python("-c", script, environment=stand_in_driver | machine)
    assert answer in done.stdout + done.stderr


def test_a_finaliser_leaves_the_driver_alone_until_the_next_allocation(stand_in_driver):
    script = """
import ctypes
from ray_msched.runtime.call.cuda.device import Memory, device_at
count, device = ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "synchronisations"), device_at(0)
with device.current():
    for _ in range(2):
        Memory(device, 8)
        print(count.value)
"""
    assert python("-c", script, environment=stand_in_driver).stdout.split() == ["0", "1"]


class Witness:
    """A stand-in runner, which notes where and when it ran."""

    def run(self, job):
        gpu, began = current_gpu(), time.time()
        time.sleep(0.05)
        note = [job.artifact.program.target.key, gpu and gpu.target.key, gpu and gpu.uuid, began, time.time()]
        with open(os.environ["WITNESS"], "a") as file:
            print(json.dumps(note), file=file)
        return Measurement("ok", 1e-3 if gpu else 2e-3)


def test_one_experiment_spans_processors_and_two_models_of_gpu(stand_in_driver, tmp_path):
    (tmp_path / "both.toml").write_text(
        """format = 1
        workloads = ["matmul:m=64,n=64,k=64"]
        targets = ["cpu", "cuda:*"]
        trials_per_task = 10
        cost_models = ["analytic"]
        builder = "tests.search.stand_ins:NoCompiler"
        runner = "tests.cuda.test_driver:Witness"
        """
    )
    notes = {"WITNESS": str(tmp_path / "notes")}
    with local_cluster() as cluster:
        cluster.add_node(1, notes)
        cluster.add_node(1, notes | stand_in_driver | {"STAND_IN_GPUS": "HHA"}, gpus=2)
        cluster.add_node(1, notes | stand_in_driver | {"STAND_IN_GPUS": "A"}, gpus=1)
        with connect() as workers:
            hosts = {node.target.key: node.name for node in workers.nodes() if node.host}
            assert sum(node.host is not None for node in workers.nodes()) == 3
        results = run_plan(read_plan(tmp_path / "both.toml"), tmp_path / "both.db")
    assert sorted(hosts) == ["cuda:sm_80,model=stand-in-ampere", "cuda:sm_90,model=stand-in-hopper"]
    assert [(result.trials, result.failed) for result in results] == [(10, 0)] * 3

    frame = ms.analysis.load(tmp_path / "both.db")
    for target, rows in frame.groupby("target", observed=True):
        assert len(rows) == 10 and set(rows.seconds) == {1e-3 if target in hosts else 2e-3}
        assert target not in hosts or set(rows.node) == {hosts[target]}
    turns = {}
    for target, gpu_target, uuid, *span in map(json.loads, (tmp_path / "notes").read_text().splitlines()):
        assert gpu_target == (target if target in hosts else None)
        turns.setdefault((gpu_target, uuid), []).append(span)
    for (gpu_target, _), spans in turns.items():
        spans.sort()
        assert not gpu_target or all(first[1] <= second[0] for first, second in pairwise(spans))
