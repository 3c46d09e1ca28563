import base64
from html.parser import HTMLParser

import pytest

from ray_msched import analysis
from ray_msched.codegen import generate
from ray_msched.database import Database
from ray_msched.errors import Error
from tests.database.samples import DAG, X, Y, tiled, write_run

pytestmark = pytest.mark.filterwarnings("error")
HOSTILE = r'_<script>&amp;"$\frac{$ \$'
PLOTS = [analysis.plot_convergence, analysis.plot_predictions, analysis.plot_roofline, analysis.plot_timeline]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def database(tmp_path):
    with Database(tmp_path / "tuning.db") as database:
        run = database.begin_run({HOSTILE: [HOSTILE, 1]})
        for start, (name, outcome) in enumerate(
            [(HOSTILE, 4e-3), (HOSTILE, 2e-3), ("b", 1e-3), ("b", "wrong")]
        ):
            names = dict.fromkeys(("node", "arm", "cost_model", "origin", "error"), name)
            times = {"started": 1e9 + start, "run_seconds": 0.5, "elapsed": start + 1, "predicted": start}
            write_run(database, [outcome], run=run, **names, **times)
        with database.file.writing() as connection:
            connection.execute("UPDATE workloads SET name = ?", (HOSTILE,))
        yield database


def test_plots_show_the_data(database):
    frame = analysis.load(database.path)
    (axes,) = analysis.plot_convergence(frame).axes
    assert [line.get_xydata().tolist() for line in axes.lines] == [[[1, 4], [2, 2]], [[1, 1], [2, 1]]]
    assert len(axes.get_legend().get_texts()) == 2
    assert analysis.plot_convergence(frame, "wall_seconds").axes[0].lines[1].get_xdata().tolist() == [3, 4]
    first, _ = analysis.plot_predictions(frame).axes
    assert first.collections[0].get_offsets().tolist() == [[0, 4], [1, 2]]
    assert first.get_xlabel().endswith("rank correlation 1.00")
    (axes,) = analysis.plot_roofline(frame, peak_gflops=100, peak_gbytes=10).axes
    assert axes.lines[0].get_xydata()[1].tolist() == [10, 100]
    assert axes.collections[1].get_offsets()[0].tolist() == pytest.approx(
        [DAG.flop_count / 768, DAG.flop_count / 1e6]
    )
    (axes,) = analysis.plot_timeline(frame).axes
    assert [[bar.get_extents().x0 for bar in node.get_paths()] for node in axes.collections] == [
        [0, 1],
        [2, 3],
    ]


@pytest.mark.parametrize("plot", PLOTS)
def test_plots_say_when_there_is_nothing_to_show(database, plot):
    assert [text.get_text() for text in plot(analysis.load(database.path).iloc[:0]).texts] == [
        "Nothing to show"
    ]


def test_the_page_is_self_contained_and_names_stay_text(database, tmp_path):
    write_run(database, ["crashed"], error=HOSTILE + "汉\x1b", node="汉\x1b", started=1e9, run_seconds=1)
    write_run(database, [1.0], target=Y, trace={"version": HOSTILE})
    schedule = tiled()
    program = generate(schedule, X)
    write_run(database, [1e-4], trace=schedule.trace.as_json(), program=program.digest)
    page = Page(analysis.write_report(database.path, tmp_path / "report.html"))
    assert all(text in page.text for text in (str(schedule), schedule.trace.as_python(), program.source))
    assert "generates other source" not in page.text
    assert "100\N{NO-BREAK SPACE}µs" in page.text
    assert "script" not in page.tags
    assert len(page.links) == 5
    assert all(
        base64.b64decode(link.removeprefix("data:image/png;base64,"))[1:4] == b"PNG" for link in page.links
    )
    for text in (f"{HOSTILE} on {X.name}", HOSTILE + "汉", f"settings.{HOSTILE}", "Arms", "cannot be shown"):
        assert text in page.text


def test_an_empty_database_gives_a_page_and_is_never_overwritten_by_it(tmp_path):
    Database(tmp_path / "empty.db").close()
    assert "0 trials" in Page(analysis.write_report([tmp_path / "empty.db"], tmp_path / "report.html")).text
    with pytest.raises(Error, match="is a database"):
        analysis.write_report(tmp_path / "empty.db", tmp_path / "empty.db")
