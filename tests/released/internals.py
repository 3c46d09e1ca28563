"""Private definitions by name, since their modules move between releases."""

import functools
import importlib
import re
from pathlib import Path

import ray_msched

ROOT = Path(ray_msched.__file__).parents[1]


@functools.cache
def sources():
    """The text of each of the product's modules, by its name."""
    paths = [path for package in ("ray_msched", "cost_models") for path in (ROOT / package).rglob("*.py")]
    names = (".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths)
    return {
        name.removesuffix(".__init__"): path.read_text("utf-8")
        for name, path in sorted(zip(names, paths, strict=True))
    }


@functools.cache
def internal(name, file=""):
    """The one top-level function or class of that name, in a module whose name ends with `file`."""
    definition = re.compile(rf"\n(def|class) {name}\b")
    homes = [
        module for module, text in sources().items() if module.endswith(file) and definition.search(text)
    ]
    assert len(homes) == 1, f"{name} should have one definition, and is in {homes}"
    return getattr(importlib.import_module(homes[0]), name)
