"""Several Ray nodes on this machine, restricted so that they differ."""

import os
import subprocess
import sys

import pytest

import ray_msched as ms
from ray_msched.cluster import choose_targets, connect, local_cluster
from ray_msched.search import Node
from ray_msched.target import host_architecture, probe_cpu
from tests.search.stand_ins import MATMUL, QUICK, Replaying, rows_of, simulate

pytestmark = pytest.mark.skipif(host_architecture() != "x86_64", reason="needs instruction sets to step down")

BASELINE = {"RAY_MSCHED_ISA": "x86-64", "RAY_MSCHED_CORES": "1"}
NO_COMPILER = {"RAY_MSCHED_ISA": "x86-64-v2", "RAY_MSCHED_CORES": "1", "CC": "/no/such/compiler"}


@pytest.fixture(scope="module")
def cluster():
    with local_cluster() as cluster:
        cluster.add_node(1)
        cluster.add_node(1, NO_COMPILER)
        yield cluster


def names_by_target():
    with connect() as workers:
        return {node.target.key: node.name for node in workers.nodes()}


def test_each_kind_is_timed_on_its_own_node_though_one_has_no_compiler(cluster, tmp_path):
    db, real = tmp_path / "db", {"builder": None, "runner": None}
    results = ms.tune_many(
        [MATMUL], targets=["cpu:*"], trials=6, db=db, task_scheduler="round-robin", **QUICK | real
    )
    names = names_by_target()
    assert {result.target.isa for result in results} == {probe_cpu().isa, "x86-64-v2"}
    assert sum(result.trials for result in results) == 6
    for result in results:
        assert {(row.status, row.node) for row in rows_of(db, result)} == {("ok", names[result.target.key])}
    assert ms.load(MATMUL, db, target="cpu:x86-64-v2").target.threads == 1


def test_a_target_that_nobody_offers_is_refused_with_those_on_offer(cluster, tmp_path):
    with pytest.raises(ms.Error, match=r"(?s)No node offers.*cpu:x86-64-v2,threads=1.*wait_for_nodes"):
        simulate(tmp_path / "db", address=None, target="cpu:armv8-a")
    with pytest.raises(ms.Error, match="2 kinds of node"):
        simulate(tmp_path / "db", address=None, target="cpu:*")


def test_another_process_joins_by_address_and_the_doctor_lists_the_nodes(cluster):
    command = [sys.executable, "-m", "ray_msched", "doctor", "--address", cluster.address]
    done = subprocess.run(command, env=os.environ | cluster.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert probe_cpu().name in done.stdout and "/no/such/compiler" in done.stdout


class Script:
    """Takes each step when its condition first holds."""

    def __init__(self, *steps):
        self.steps = list(steps)

    def apply(self, task, record):
        if self.steps and self.steps[0][0](task, record):
            self.steps.pop(0)[1]()


def test_a_node_may_join_and_die_and_no_candidate_is_blamed(cluster, tmp_path):
    known, added = set(names_by_target().values()), []
    script = Script(
        (lambda task, record: True, lambda: added.append(cluster.add_node(1))),
        (lambda task, record: record.node not in known, lambda: cluster.kill_node(added[0])),
    )

    class UntilRecovered:
        left = 8

        def apply(self, task, record):
            self.left -= not script.steps
            if self.left <= 0:
                task.stop("recovered")

    options = {
        "runner": Replaying(pause=0.05),
        "callbacks": [script, UntilRecovered],
        "strategy": "replay-trace",
    }
    result = simulate(tmp_path / "db", address=None, trials=400, **options)
    assert (result.ended, result.failed) == ("recovered", 0)


def test_a_target_that_loses_its_last_node_ends_and_the_others_go_on(cluster, tmp_path):
    node = cluster.add_node(1, BASELINE)
    script = Script((lambda task, record: task.target.isa == "x86-64", lambda: cluster.kill_node(node)))
    options = QUICK | {"callbacks": [script], "task_scheduler": "round-robin", "deterministic": True}
    kept, lost = ms.tune_many(
        [MATMUL], targets=["cpu", "cpu:x86-64"], trials=24, db=tmp_path / "db", **options
    )
    assert "no node is left" in lost.ended and lost.record.seconds
    assert (kept.trials + lost.trials, kept.failed + lost.failed) == (24, 0)


def test_wait_for_nodes_gives_a_node_time_to_join():
    class Autoscaled:
        def __init__(self):
            self.looks = 0

        def nodes(self):
            self.looks += 1
            return [Node.here()] if self.looks > 3 else []

    assert choose_targets(Autoscaled(), "cpu", wait_for_nodes=60) == [probe_cpu()]
    with pytest.raises(ms.Error, match="nothing"):
        choose_targets(Autoscaled(), "cpu")


def test_there_is_room_for_a_population_on_each_node(cluster):
    with connect() as workers:
        assert len(workers.nodes()) == workers.population_limit() == 2
