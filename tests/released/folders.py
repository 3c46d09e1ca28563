"""The releases' folders, and the comparison of what a release recorded with what is found today."""

import json
import math
import platform
from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected"))

needs_x86 = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="the records are for x86-64 Linux"
)


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def expected(release, topic):
    return read_json(release / "expected" / f"{topic}.json")


def differences(recorded, today, tolerance=0.0, where=""):
    """Where `today` departs from `recorded`. Dicts may gain keys; `tolerance` is relative, for floats."""
    if isinstance(recorded, dict) and isinstance(today, dict):
        for key, value in recorded.items():
            if key in today:
                yield from differences(value, today[key], tolerance, f"{where}/{key}")
            else:
                yield f"{where}/{key} is gone"
    elif isinstance(recorded, list) and isinstance(today, list | tuple) and len(recorded) == len(today):
        for position, pair in enumerate(zip(recorded, today, strict=True)):
            yield from differences(*pair, tolerance, f"{where}/{position}")
    elif not _same(recorded, today, tolerance):
        yield f"{where} was {recorded!r:.300} and is {today!r:.300}"


def assert_kept(recorded, today, tolerance=0.0):
    assert recorded, "the release recorded nothing here"
    found = list(differences(recorded, today, tolerance))
    assert not found, "\n".join(found[:20])


def _same(recorded, today, tolerance):
    if isinstance(recorded, float) and isinstance(today, float):
        return math.isclose(recorded, today, rel_tol=tolerance) or (
            math.isnan(recorded) and math.isnan(today)
        )
    return type(recorded) is type(today) and recorded == today
