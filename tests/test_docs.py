"""Every page's Python examples run, in order, as a reader would paste them.

The tutorial runs whole. A word after a block's language says what to do with it: `file=NAME` saves it, and
`not-run` skips it. A `text` block is what the block before it prints, exactly, unless it is marked `varies`.
"""

import re
import shlex
import sys
from pathlib import Path

import pytest

import ray_msched as ms

ROOT = Path(__file__).parents[1]
TUTORIAL = ROOT / "docs" / "tutorial.md"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*) ?(\S*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]*)(?:#([^)\s]*))?\)")


@pytest.fixture
def short_runs(monkeypatch, tmp_path):
    tune, tune_many, tune_model = ms.tune, ms.tune_many, ms.tune_model
    brief = {"seconds": None, "address": "in-process"}

    def briefly_tune_many(workloads, **options):
        return tune_many(workloads, **options | brief | {"trials": len(workloads)})

    monkeypatch.setattr(ms, "tune", lambda dag, **options: tune(dag, **options | brief | {"trials": 1}))
    monkeypatch.setattr(
        ms, "tune_model", lambda *given, db, **_: tune_model(*given, db=db, trials=1, **brief)
    )
    monkeypatch.setattr(ms, "tune_many", briefly_tune_many)
    # Choosing the default schedule is a search too, and would be half of each call.
    monkeypatch.setattr("ray_msched.space.untuned._STEPS_REPLAYED", 500)
    monkeypatch.chdir(tmp_path)


def blocks(page):
    """Each block's language, mark, text and line."""
    text = page.read_text()
    return [(*block.groups(), text.count("\n", 0, block.start(3))) for block in BLOCK.finditer(text)]


def run_python(page, code, line, namespace):
    exec(compile("\n" * line + code, page, "exec"), namespace)  # a traceback then gives the page's line


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p != TUTORIAL and "```python" in p.read_text()], ids=lambda p: p.name
)
def test_the_examples_run(page, short_runs):
    namespace = {"__name__": "__main__"}
    for language, _, code, line in blocks(page):
        if language == "python":
            run_python(page, code, line, namespace)


def test_the_tutorial_runs_and_prints_what_it_shows(short_runs, cli, capsys, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)  # as an interactive session does
    namespace, printed = {"__name__": "__main__"}, ""
    try:
        for language, mark, text, line in blocks(TUTORIAL):
            if mark.startswith("file="):
                text = re.sub(r"(?m)^seeds = .*", "seeds = [0]", text)
                Path(mark.removeprefix("file=")).write_text(re.sub(r"(?m)^trials = .*", "trials = 2", text))
            elif language == "python":
                run_python(TUTORIAL, text, line, namespace)
                printed = capsys.readouterr().out
            elif language == "text":
                assert printed.strip() if mark == "varies" else printed == text, f"line {line}: {printed}"
            elif mark != "not-run":
                program, *arguments = shlex.split(text)
                assert (language, program) == ("sh", "ray-msched"), f"line {line} cannot be run"
                address = ["--address", "in-process"] if arguments[0] in ("doctor", "run") else []
                status, printed, errors = cli(*arguments, *address)
                assert not status, errors
    finally:
        for file in tmp_path.glob("*.py"):
            sys.modules.pop(file.stem, None)
    assert set(namespace["table"]["cost_model"]) == {"mlp", "random", "Nearest"}
    assert Path("tutorial.png").exists() and Path("report.html").exists()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in LINK.findall(prose):
        destination = page.parent / path if path else page
        assert destination.exists(), path
        assert not anchor or anchor in anchors(destination), f"{path}#{anchor}"


@pytest.mark.parametrize(("page", "target"), [("spaces.md", "cpu"), ("gpu.md", "cuda")])
def test_the_docs_name_every_built_in_part(page, target):
    text, parts = (ROOT / "docs" / page).read_text(), ms.space.defaults(target)
    names = [type(part).__name__ for part in (*parts.rules, *parts.mutators, *parts.postprocs)]
    assert [name for name in names if f"`{name}" not in text] == []
