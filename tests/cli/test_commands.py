import socket

import pytest

from ray_msched.experiment.plan import read_plan
from ray_msched.target import probe_cpu

SPEC = "matmul:m=16,n=24,k=8"
LOCALLY = ["--address", "in-process"]


def test_tune_then_show_and_export(cli, tmp_path):
    status, out, err = cli("tune", SPEC, "--trials", "3", *LOCALLY)
    assert status == 0 and "3 trials, 0 failed" in out and "GFLOP/s" in err and "\x1b" not in err
    status, out, _ = cli("show", SPEC)
    assert status == 0 and all(heading in out for heading in ("== trace ==", "== loops ==", "== source =="))
    source = cli("show", SPEC, "--only", "source")[1]
    assert cli("export", SPEC, "--out", "k", "--db", "tuning.db", "--name", "mm")[:2] == (
        0,
        "k/mm.c\nk/mm.h\n",
    )
    assert source.strip() in (tmp_path / "k/mm.c").read_text()


def test_export_without_a_database_is_untuned_and_for_any_target(cli, tmp_path):
    assert cli("export", SPEC, "--out", "k", "--target", "cpu:armv8-a")[0] == 0
    assert "armv8-a" in (tmp_path / "k/matmul.h").read_text()
    assert not (tmp_path / "tuning.db").exists()


def test_a_terminal_gets_live_progress_in_which_names_are_not_markup(cli, tmp_path, monkeypatch):
    (tmp_path / "[red]").mkdir()
    (tmp_path / "[red]/w.py").write_text(
        f"import ray_msched as ms\ndef f():\n    return ms.workload({SPEC!r})\n"
    )
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "120"}.items():
        monkeypatch.setenv(name, value)
    status, _, err = cli("tune", "[red]/w.py:f", "--trials", "2", *LOCALLY)
    assert status == 0 and "\x1b[" in err and "[red]/w.py:f" in err and "2 trials" in err


def test_space_shows_why_a_part_has_no_effect(cli, tmp_path):
    (tmp_path / "faulty.py").write_text(
        "class Faulty:\n    def apply(self, *_):\n        raise KeyError('[/oops]')\n"
    )
    status, out, _ = cli("space", SPEC, "--samples", "30", "--mutator", "faulty:Faulty")
    assert status == 0 and "MultiLevelTiling" in out and "[/oops]" in out
    assert int(next(line for line in out.splitlines() if "Faulty " in line).split()[-1]) > 0


def test_workloads_and_doctor_print_names_that_can_be_pasted(cli):
    listed = [line for line in cli("workloads")[1].splitlines() if line.startswith("softmax:")]
    assert cli("show", *listed, "--untuned", "--target", probe_cpu().name)[0] == 0
    assert probe_cpu().name in cli("doctor", *LOCALLY)[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tune", "matmul:q=1"], "no parameter 'q'"),
        (["tune", "[/bold]"], "[/bold]"),
        (["tune", SPEC, "--trials", "many"], "--trials"),
        (["tune", SPEC, "--seconds", "-1", "--json"], "positive"),
        (["tune", SPEC, "--cost-model", "nowhere:Model"], "could not be imported"),
        (["tune", SPEC, "--address", "nonsense"], "HOST:PORT"),
        (["show", SPEC], "no database"),
        (["export", SPEC, "--out", "k", "--name", "a;b"], "C function"),
        (["space", "missing.py:f"], "missing.py"),
    ],
)
def test_bad_input_exits_2_with_one_message(cli, arguments, message):
    status, out, err = cli(*arguments)
    assert (status, out) == (2, "") and message in err and "Traceback" not in err


def test_an_address_where_nothing_listens_is_refused_at_once(cli):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        status, _, err = cli("doctor", "--address", f"127.0.0.1:{ours.getsockname()[1]}")
    assert status == 2 and "No Ray answers" in err


def test_an_exported_model_is_a_workload(cli, tmp_path):
    import torch

    model, x = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.ReLU()), torch.randn(2, 8)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "net.pt2")
    status, out, _ = cli("tune", "net.pt2:weights=int8", "--trials", "1", *LOCALLY)
    assert status == 0 and "addmm+relu" in out
    status, out, _ = cli("export", "net.pt2:weights=int8", "--db", "tuning.db", "--out", "k")
    assert status == 0 and {"k/net.c", "k/net.weights"} < set(out.split())
    (tmp_path / "e.toml").write_text('format = 1\nworkloads = ["net.pt2:tolerance=1e-4"]\n')
    plan = read_plan(tmp_path / "e.toml")
    assert plan.files == ["net.pt2"] and [dag.tolerance for dag, _ in plan.workloads] == [1e-4]
    (tmp_path / "bad.pt2").write_text("no model")
    for spec, message in (("bad.pt2", "is damaged"), ("net.pt2:bits=4", "no parameter 'bits'")):
        status, _, err = cli("export", spec, "--out", "k")
        assert status and message in err
