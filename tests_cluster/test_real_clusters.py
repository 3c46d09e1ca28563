"""What a real cluster does and a private Ray does not: it ends idle workers, and grows on demand."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import ray

from ray_msched.cluster import connect, local_cluster
from tests.search.stand_ins import simulate
from tests_cluster.sandbox import wait_for


def test_the_timing_worker_outlives_idleness():
    impatient = {
        "RAY_kill_idle_workers_interval_ms": "100",
        "RAY_idle_worker_killing_time_threshold_ms": "100",
    }
    with local_cluster() as cluster:
        cluster.add_node(1, impatient | {"RAY_num_workers_soft_limit": "0"})
        with connect() as workers:
            (node,) = workers.nodes()
            ordinary = psutil.Process(workers.submit(node, os.getpid).result())
            assert not psutil.wait_procs([ordinary], timeout=20)[1]
            timer = workers.submit_timing(node, os.getpid).result()
            time.sleep(3)
            assert workers.submit_timing(node, os.getpid).result() == timer


def unmet_demand():
    from ray._raylet import GcsClient
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    state = get_cluster_resource_state(GcsClient(address=ray.get_runtime_context().gcs_address))
    return [dict(each.request.resources_bundle) for each in state.pending_resource_requests]


def test_a_cluster_with_no_workers_is_asked_for_one_and_then_for_another(tmp_path):
    """The test stands in for an autoscaler, and reads the demand that one reads."""
    has_trial, has_grown = threading.Event(), threading.Event()

    class UntilGrown:
        def apply(self, task, record):
            has_trial.set()
            time.sleep(0.05)
            if has_grown.is_set():
                task.stop("grown")

    with local_cluster() as cluster, ThreadPoolExecutor() as pool:
        options = {"address": None, "target": "cpu:*", "trials": 400, "wait_for_nodes": 60}
        run = pool.submit(simulate, tmp_path / "db", callbacks=[UntilGrown], **options)
        try:
            wait_for(lambda: unmet_demand() == [{"CPU": 1}])
            cluster.add_node(1)
            assert has_trial.wait(60)
            for _ in range(3):
                wait_for(lambda: {"CPU": 1} in unmet_demand())
                time.sleep(0.3)
        finally:
            has_grown.set()
        assert run.result().ended == "grown"
    assert not ray.is_initialized()
