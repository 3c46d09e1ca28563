"""Reading experiment files and tables of shapes, and packing them for a cluster."""

import subprocess
import sys
from pathlib import Path

import pytest

import ray_msched as ms
from ray_msched.experiment.bundle import unpack_bundle, write_bundle
from ray_msched.experiment.plan import read_plan
from ray_msched.experiment.shapes import read_shapes
from ray_msched.operators import SUITE

ROOT = Path(__file__).parents[2]
TABLE = "workload,m,n,k,weight\nmatmul,1024,8,16,2.5\nsoftmax,4,32,,1\n"
SHAPES = {"matmul:m=1024,n=8,k=16": 2.5, "softmax:m=4,n=32": 1}


@pytest.fixture
def plan(tmp_path, monkeypatch):
    def read(toml='format = 1\nworkloads = ["shapes.csv"]\n', table=TABLE):
        (tmp_path / "shapes.csv").write_bytes(table.encode())
        (tmp_path / "mine.toml").write_bytes(toml.encode())
        return read_plan(tmp_path / "mine.toml")

    monkeypatch.setattr(sys, "path", list(sys.path))
    return read


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace(",", ";").replace("2.5", "2,5"),
        "sep=;\n" + TABLE.replace(",", ";"),
        TABLE.replace(",", "\t"),
        TABLE.replace("workload,m,n,k,weight", "Workload,M,N,K,WEIGHT"),
        TABLE.replace(",", ", "),
        TABLE.replace("\n", "\n\n,,,,\n"),
        TABLE.replace("\n", ",,\n"),
        "Shapes for n, the new model\n\n" + TABLE,
        "# exported\n" + TABLE + "# end\n",
        TABLE.replace("1024", '"1,024"').replace(",8,", ",8.0,"),
        TABLE.replace("1024", "1\xa0024"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(plan, table):
    assert plan(table=table).settings["workloads"] == SHAPES


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            TABLE.replace("weight", "wieght"),
            r"line 1: unknown column 'wieght'.*nearest valid one is 'weight'",
        ),
        ("Title\n" + TABLE.replace("4,32", "four,32"), "line 4: m is a whole number"),
        (TABLE.replace(",", ";").replace("1024", "1.024"), "line 2: m is '1.024', which reads two ways"),
        (TABLE.replace("1024", "1,024"), "line 2: '2.5' is in a column with no heading"),
        (TABLE[:-6], "line 3: it ends before"),
        (TABLE.replace(",,", ",3,"), "line 3: softmax has no parameter 'k'"),
        (TABLE.replace("2.5", "0"), "line 2: weight must be a positive"),
        (TABLE.replace(",n,", ",m,"), "appears twice"),
        (TABLE.replace("softmax", ""), "line 3: it names no workload"),
        (TABLE.partition("\n")[2], "no header"),
        (TABLE.partition("\n")[0], "no row follows"),
        ("", "no header"),
    ],
)
def test_a_bad_table_is_refused_by_its_line(plan, table, message):
    with pytest.raises(ms.Error, match=rf"shapes\.csv.*{message}"):
        plan(table=table)


def test_a_table_may_leave_its_operator_to_the_file_and_repeats_add_up(plan):
    entries = '[{csv = "shapes.csv", workload = "matmul:k=2", weight = 2}, "matmul:m=3,n=4,k=2"]'
    read = plan(
        f"\ufeffformat = 1\r\nworkloads = {entries}\r\n", "Layer;M;N\nfirst;3;4\nsecond;3;4\nthird;5;4"
    )
    assert read.settings["workloads"] == {"matmul:k=2,m=3,n=4": 5, "matmul:k=2,m=5,n=4": 2}
    assert (read.name, read.db) == ("mine", read.path.with_suffix(".db"))


def test_lists_form_a_grid_and_defaults_are_resolved(plan):
    read = plan(
        """format = 1
        workloads = "GMM"
        strategies = ["replay-trace", {name = "evolutionary", population = 16}]
        seeds = [0, 1]
        trials = [4, 8]
        [[cost_models]]
        name = "mlp"
        width = [8, 16]
        """
    )
    arms = read.settings["arms"]
    assert len(arms) == 2 * 2 + 2 * 2 * 2 and arms["replay-trace/seed=1/trials=4"]["cost_model"] is None
    arm = arms["evolutionary(population=16)/mlp(width=8)/seed=1/trials=8"]
    assert (arm["seed"], arm["trials"], arm["cost_model"]["options"]["width"]) == (1, 8, 8)
    assert {"steps", "learning_rate"} <= arm["cost_model"]["options"].keys()
    assert len({id(arm.options.cost_model) for arm in read.arms if "mlp" in arm.label}) == 8


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("# trails = 1\ntrails = 8", "line 4: unknown key 'trails'. The nearest valid one is 'trials'"),
        ("Seeds = 1", "line 3: unknown key 'Seeds'. The nearest valid one is 'seeds'"),
        ("[budget]\ntrials = 1", "line 3: unknown key 'budget'"),
        ('cost_models = [\n"random",\n{name = "mlp", widht = 3}]', "line 5: .*'widht'.* is 'width'"),
        ('[[strategies]]\nname = "evolutionary"\npopulaton = 3', "line 5: .* is 'population'"),
        ('cost_models = {name = "mlp", width = 0}', "line 3: .*out of range"),
        ('cost_models = [\n"mpl"]', "line 4: Unknown cost model"),
        ("cost_models = {width = 3}", "line 3: .*has no name"),
        ('strategies = "annealing"', "line 3: Unknown strategy"),
        ('trials = "64"', "line 3: trials must be a whole number"),
        ("seeds = []", "line 3: seeds is an empty list"),
        ("seconds = [1, 0]", "line 3: seconds must be a positive number"),
        ('deterministic = "no"', "line 3: deterministic is true or false"),
        ('targets = ["cuda:h100"]', "line 3: .*sm_90"),
        ('rules = ["nowhere:Rule"]', "line 3: .*could not be imported"),
        ('name = "../up"', "line 3: .*no slash"),
        ('files = ["gone.bin"]', "line 3: there is no gone.bin"),
        ("trials = ", "not valid TOML.*line 3"),
    ],
)
def test_a_bad_key_or_value_is_refused_by_its_line(plan, lines, message):
    with pytest.raises(ms.Error, match=rf"mine\.toml.*{message}"):
        plan(f'format = 1\nworkloads = ["GMM"]\n{lines}\n')


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ('workloads = ["GMM"]', "states no format"),
        ("format = 2\nnew_key = 1", "line 1: it has format 2.*Upgrade"),
        ("format = 1", "no workloads"),
        ('format = 1\nworkloads = [\n"GMM",\n"matmull"]', "line 4: .*Did you mean matmul"),
        ('format = 1\nworkloads = [\n{workload = "GMM", wait = 2}]', "line 3: .* is 'weight'"),
        ('format = 1\nworkloads = ["gone.csv"]', "line 2: Cannot read gone.csv"),
    ],
)
def test_the_format_and_the_workloads_are_checked(plan, toml, message):
    with pytest.raises(ms.Error, match=message):
        plan(toml)


def test_the_shipped_experiments_are_the_networks_that_they_claim_to_be(cli, tmp_path):
    def shipped(name):
        return read_plan(ROOT / "experiments" / f"{name}.toml")

    resnet, bert = shipped("resnet50").workloads, shipped("bert-base").workloads
    assert sum(weight for dag, weight in resnet if dag.name.startswith("conv2d")) == 53
    assert sum(dag.flop_count * weight for dag, weight in resnet) == pytest.approx(2 * 4.1e9, rel=0.02)
    products = 12 * 128 * (4 * 768 * 768 + 2 * 768 * 3072 + 2 * 128 * 768)
    assert sum(dag.flop_count * weight for dag, weight in bert) == pytest.approx(2 * products, rel=0.02)
    assert list(shipped("suite").settings["workloads"]) == list(SUITE)
    status, out, _ = cli("run", str(ROOT / "experiments/strategies.toml"), "--check")
    assert (status, out.count("seed=")) == (0, 12) and not list(tmp_path.iterdir())


def test_a_bundle_holds_all_that_the_experiment_reads(tmp_path, monkeypatch):
    files = {
        "data/shapes.csv": TABLE,
        "exp/ops/mine.py": "import ray_msched as ms\nfrom sizes_of_mine import N\n"
        "def op(m):\n    return ms.workload(f'matmul:m={m},n={N},k=2')\n",
        "exp/ops/sizes_of_mine.py": "N = 5\n",
        "exp/own.csv": "m\n3\n",
        "exp/weights/a.bin": "",
        "exp/secret.txt": "",
        "elsewhere/parts_of_mine/__init__.py": "",
        "elsewhere/parts_of_mine/checks.py": "class Fine:\n    def apply(self, sch):\n        return True\n",
        "exp/e.toml": 'format = 1\npostprocs = ["parts_of_mine.checks:Fine", "default"]\nfiles = "weights"\n'
        'workloads = ["../data/shapes.csv", {csv = "own.csv", workload = "ops/mine.py:op"}]',
    }
    for name, text in files.items():
        (tmp_path / "here" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "here" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "here/elsewhere")
    assert write_bundle(tmp_path / "here/exp/e.toml", tmp_path / "e.pyz") == "e"
    (tmp_path / "here").rename(tmp_path / "gone")
    toml = unpack_bundle(tmp_path / "e.pyz", tmp_path / "head")
    command = [sys.executable, "-m", "ray_msched", "run", toml, "--check"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "ops/mine.py:op:m=3" in done.stdout and "softmax:m=4,n=32" in done.stdout, done.stderr
    assert toml.with_name("weights").exists() and not toml.with_name("secret.txt").exists()


def test_submitting_checks_before_it_connects(cli, tmp_path):
    (tmp_path / "e.toml").write_text(f'format = 1\nworkloads = ["{tmp_path}/shapes.csv"]')
    (tmp_path / "shapes.csv").write_text(TABLE)
    assert "no cluster file" in cli("submit", "cluster.yaml", "e.toml")[2]
    (tmp_path / "cluster.yaml").touch()
    assert "The cluster will have no" in cli("submit", "cluster.yaml", "e.toml")[2]
    assert "copies only the script" in cli("head", "gone.toml")[2]


def shapes_of(tmp_path, table, default=None):
    (tmp_path / "t.csv").write_text(table)
    return [dag.name for dag, _ in read_shapes(tmp_path / "t.csv", default)]


def test_every_table_of_a_file_is_read_and_a_note_may_span_lines(tmp_path):
    table = 'workload,m,n\nsoftmax,2,3\n\nworkload,m,n,k,note\nmatmul,4,5,6,"one, two\nthree"\n'
    assert shapes_of(tmp_path, table) == ["softmax:m=2,n=3", "matmul:m=4,n=5,k=6"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("layer,m,n\n#1,2,3\n#2,4,5\nlast,6,7\n", "line 2: '#1' could be a label"),
        ('m,n,note\n2,3,ok\n4,5,"wide\n6,7,narrow\n', "line 3: a quote opens"),
        ('m,n,note\n4,5,"wide\n6,7,narrow"\n8,9,\n', "line 2: a quote opens"),
        ("layer,weight,m,n\na,2,3,4\nAll,2,,\n", "line 3: it gives no workload or shape"),
        ("layer,m,n\na,3,4\nb,5,6\nTotal,8,10\n", "line 4: .* a total"),
        ("m,n\n2.000,1.000\n", "line 2: m is '2.000', which reads two ways"),
        ('workload\n"matmul:m=2.000,n=1.000"\n', "line 2: .*2.000"),
        ("2,3\nm,n\n4,5\n", "line 1: .* no header above"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, table, message):
    with pytest.raises(ms.Error, match=message):
        shapes_of(tmp_path, table, "matmul")
