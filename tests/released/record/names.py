"""Which names and words a release offers."""

import ast
import importlib
import re
from importlib import metadata

import cost_models
from ray_msched.operators import SUITE, list_workloads
from tests.released.internals import ROOT, sources

# Results whose classes no package exports.
_RETURNED = ("Defaults", "ModelSummary", "Race", "SubgraphSummary")
# Helpers that the bundled scripts borrow, and that move with them. No page offers these.
_BORROWED = ("ray_msched.frontend.progress:duration", "ray_msched.runtime.memory:aligned_copy")


def exports():
    modules = [name for name, text in sources().items() if "\n__all__ = " in text]
    return {name: importlib.import_module(name).__all__ for name in modules}


def offered():
    names = {f"{module}:{name}" for module, its in exports().items() for name in its}
    pages = "\n".join(path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    names |= {f"ray_msched:{name}" for name in re.findall(r"\bms\.(\w+)", pages)}
    programs = re.findall(r"^from \S+ import [\w, ]+$", pages, re.MULTILINE)
    programs += [path.read_text("utf-8") for path in (ROOT / "experiments").rglob("*.py")]
    for node in (node for program in programs for node in ast.walk(ast.parse(program))):
        if isinstance(node, ast.ImportFrom) and node.module in sources():
            names |= {f"{node.module}:{alias.name}" for alias in node.names}
    return sorted(names - set(_BORROWED)) + [f":{name}" for name in _RETURNED]


def vocabulary():
    text = "\n".join(sources().values())
    return {
        "exports": exports(),
        "environment": sorted(set(re.findall(r'environ\.get\("(\w+)"', text)) - {"PATH"}),
        "entry points": [
            [each.group, each.name] for each in metadata.distribution("ray-msched").entry_points
        ],
        "extras": metadata.metadata("ray-msched").get_all("Provides-Extra"),
        "features": list(cost_models.FEATURE_NAMES),
        "suite": SUITE,
        "operators": {each.name: each.parameters for each in list_workloads()},
    }
