"""A leading ~ is the home folder, although a shell leaves --out=~/k as it is."""

import cost_models
import ray_msched as ms

SPEC = "matmul:m=4,n=4,k=4"


def test_files_are_written_to_and_read_from_the_home_folder(cli, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    for command in (
        f"tune {SPEC} --trials=1 --address=in-process --cost-model=analytic --db=~/t.db",
        f"export {SPEC} --out=~/k --db=~/t.db",
        "db export --db=~/t.db --out=~/t.jsonl",
        "db import ~/t.jsonl --db=~/u.db",
    ):
        assert not cli(*command.split())[0]
    ms.load(SPEC, "~/u.db").save("~/saved")
    assert ms.load_kernel("~/saved").measured and len(ms.analysis.load("~/u.db")) == 1
    for model in cost_models.MlpModel(), cost_models.AnalyticModel():
        model.save("~/model"), model.load("~/model")
    assert [each.name for each in tmp_path.iterdir()] == ["home"] and (home / "k/matmul.c").exists()


def test_version(cli):
    status, printed, _ = cli("--version")
    assert not status and printed.startswith("ray-msched 0.")
