"""Runs an untrimmed Ray, job server included, and writes what a client needs to the file in argv."""

import json
import os
import signal
import sys
from pathlib import Path

from ray_msched.cluster import loopback_settings

NODES = [{"RAY_MSCHED_ISA": isa, "RAY_MSCHED_CORES": "1"} for isa in ("x86-64-v2", "x86-64")]
OPTIONS = {"resources": {"TPU": 0}, "object_store_memory": 128 << 20}

with loopback_settings() as settings:
    os.environ.update(settings)
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    cluster.add_node(num_cpus=0, gcs_server_port=6379, include_dashboard=True, dashboard_port=8265, **OPTIONS)
    for restrictions in NODES:
        os.environ.update(restrictions)
        cluster.add_node(num_cpus=1, **OPTIONS)
    Path(sys.argv[1]).with_suffix(".partial").write_text(json.dumps(settings))
    Path(sys.argv[1]).with_suffix(".partial").rename(sys.argv[1])
    signal.pause()
