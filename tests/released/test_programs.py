"""All that a release offered to programs and scripts is still offered."""

import importlib
from importlib import metadata

import pytest

import cost_models
from ray_msched.operators import SUITE, list_workloads
from tests.released import surface
from tests.released.folders import RELEASES, assert_kept, differences, expected
from tests.released.internals import sources


def breaks(released, today, where):
    if "parameters" in released:
        calls = surface.broken_calls(released["parameters"], today.get("parameters", []))
        yield from (f"{where}: {reason}" for reason in calls)
    for name, member in released.get("members", {}).items():
        if name in today.get("members", {}):
            yield from breaks(member, today["members"][name], f"{where}.{name}")
        else:
            yield f"{where}.{name} is gone"
    rest = {key: value for key, value in released.items() if key not in ("parameters", "members")}
    yield from differences(rest, today, where=where)


def test_there_is_a_release():
    assert RELEASES


def test_every_name_is_offered_and_takes_the_same_calls(release):
    found = []
    for name, released in expected(release, "names").items():
        try:
            found += breaks(released, surface.describe(surface.resolve(name)), name)
        except (ImportError, AttributeError) as error:
            found.append(f"{name}: {error}")
    assert not found, "\n".join(found)


def test_star_imports_give_the_same_names(release):
    for module, names in expected(release, "vocabulary")["exports"].items():
        assert set(names) <= set(importlib.import_module(module).__all__), module


def test_every_command_keeps_its_flags_and_needs_no_new_one(release):
    released, today = expected(release, "commands"), surface.commands()
    assert_kept(released, today)
    for command, flags in released.items():
        assert [
            flag for flag, facts in today[command].items() if facts["required"] and flag not in flags
        ] == []


def test_json_output_keeps_its_keys(release, tmp_path):
    assert_kept(expected(release, "json_keys"), surface.json_keys(tmp_path / "new.db"))


def test_entry_points_load_and_extras_exist(release):
    vocabulary, installed = expected(release, "vocabulary"), metadata.distribution("ray-msched")
    for group, name in vocabulary["entry points"]:
        assert callable(installed.entry_points.select(group=group)[name].load())
    assert set(vocabulary["extras"]) <= set(installed.metadata.get_all("Provides-Extra"))


def test_environment_variables_are_still_named_in_the_source(release):
    text = "\n".join(sources().values())
    assert [name for name in expected(release, "vocabulary")["environment"] if f'"{name}"' not in text] == []


def test_workloads_keep_their_parameters_and_features_their_columns(release):
    vocabulary = expected(release, "vocabulary")
    assert_kept(vocabulary["suite"], SUITE)
    assert_kept(vocabulary["operators"], {each.name: each.parameters for each in list_workloads()})
    assert_kept(vocabulary["features"], cost_models.FEATURE_NAMES[: len(vocabulary["features"])])


@pytest.mark.parametrize(
    ("today", "is_compatible"),
    [
        (lambda a, b=1, *, c=2, **rest: None, True),
        (lambda a=0, b=1, c=2, d=3, *more, e=4, **others: None, True),
        (lambda z, b=1, *, c=2, **rest: None, False),
        (lambda a, b, *, c=2, **rest: None, False),
        (lambda a, b=1, *, c=3, **rest: None, False),
        (lambda a, d=0, b=1, *, c=2, **rest: None, False),
        (lambda a, *, b=1, c=2, **rest: None, False),
        (lambda a, /, b=1, *, c=2, **rest: None, False),
        (lambda a, b=1, *, c=2, d, **rest: None, False),
        (lambda a, b=1, *, c=2: None, False),
    ],
)
def test_only_optional_additions_count_as_compatible(today, is_compatible):
    reasons = list(surface.broken_calls(["a", "b=1", "*", "c=2", "**rest"], surface.parameters(today)))
    assert (not reasons) == is_compatible
