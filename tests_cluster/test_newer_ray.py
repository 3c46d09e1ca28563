"""A Ray whose private names have changed gives a working run or one sentence, and stays on loopback.

Each runs in a network namespace with no route out. The one other address there is the namespace's own.
"""

import json
import os
import subprocess
import sys

import pytest

from tests_cluster.sandbox import ROOT

ELSEWHERE = "192.0.2.1"
NETWORK = f'ip link set lo up && ip address add {ELSEWHERE}/32 dev lo && exec "$@"'
NAMESPACE = ["unshare", "--map-root-user", "--net", "sh", "-c", NETWORK, "sh"]
NEWER = {'version = "2.': 'version = "3.'}

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for a network namespace")

SCRIPT = f"""
import os, select, socket
import psutil
import ray_msched as ms
from tests.search.stand_ins import Replaying, simulate

class Runner(Replaying):
    def run(self, job):
        assert os.environ.get("https_proxy") == "http://127.0.0.1:1" and "http_proxy" not in os.environ
        return super().run(job)

class Watch:
    def apply(self, task, record):
        hosts = {{end.ip for each in psutil.net_connections("tcp") if each.raddr for end in each[3:5]}}
        assert {{host.removeprefix("::ffff:") for host in hosts}} == {{"127.0.0.1"}}, hosts

server = socket.create_server(({ELSEWHERE!r}, 8080))
try:
    result = simulate("t.db", address=None, trials=3, runner=Runner, callbacks=[Watch])
    print(result.trials, "trials,", result.failed, "failed")
except ms.Error as error:
    print(error)
assert not select.select([server], [], [], 0)[0], "a request left loopback"
"""


def renamed(*names):
    return {name: f"{name}_2" for name in names}


def tune(folder, edits):
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {
        "PYTHONPATH": f"{ROOT}/tests_cluster/changed_ray:{ROOT}",
        "EDITS_TO_RAY": json.dumps(edits),
        "https_proxy": "http://127.0.0.1:1",
        "no_proxy": ELSEWHERE,
    }
    command = [*NAMESPACE, sys.executable, "-c", SCRIPT]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=240)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize(
    "edits",
    [
        renamed("start_api_server") | {"start_ray_process(": "start_a_process("},
        renamed("env_bool", "RAY_ENABLE_UV_RUN_RUNTIME_ENV", "PROCESS_TYPE_RAYLET")
        | {".all_processes": ".children", "--num_prestart_python_workers": "-num_prestart_python_workers"},
    ],
    ids=["left whole", "trimmed in part"],
)
def test_it_works_without_the_names_that_only_save_time(tmp_path, edits):
    assert tune(tmp_path, edits) == "3 trials, 0 failed\n"


def test_a_request_that_no_setting_turns_off_gets_nowhere(tmp_path):
    line = "        self.usage_stats_enabled = ray_usage_lib.usage_stats_enabled()\n"
    request = (
        f"        try: requests.get('http://{ELSEWHERE}:8080', timeout=1)\n"
        f"        except Exception: open('{tmp_path}/tried', 'w').close()\n"
    )
    assert tune(tmp_path, NEWER | {line: request + line}) == "3 trials, 0 failed\n"
    assert (tmp_path / "tried").exists()


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "RAY_MULTI_NODE"}, "ignores the settings"),
        ({"ENABLE_RAY_CLUSTER ": "MULTI_NODE ", "ENABLE_RAY_CLUSTER:": "MULTI_NODE:"}, "lacks the settings"),
        ({"        return get_localhost_ip()\n": f"        return '{ELSEWHERE}'\n"}, "ignores the settings"),
        (renamed("RAY_USAGE_STATS_REPORT_URL"), "ignores the settings"),
        (renamed("RAY_USAGE_STATS_ENABLED"), "ignores the settings"),
        (renamed("internal_kv_get_gcs_client"), "lacks the store"),
        (renamed("ActorUnschedulableError"), "ActorUnschedulableError"),
    ],
)
def test_otherwise_one_sentence_says_what_to_install(tmp_path, edits, words):
    (sentence,) = tune(tmp_path, NEWER | edits).splitlines()
    assert sentence.startswith("Ray 3.") and words in sentence and "install 'ray==2.61.*'" in sentence
