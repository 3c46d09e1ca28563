"""Workloads that are drawn at random."""

import pytest

import ray_msched as ms
from ray_msched.corpus.collect import drawn_assignments
from ray_msched.corpus.drawn import FAMILIES, are_twins, drawn
from ray_msched.corpus.workloads import DRAWN


@pytest.mark.parametrize("family", FAMILIES)
def test_a_seed_gives_one_workload_and_other_seeds_give_others(family):
    first, again, *others = (drawn(family, seed).structural_hash for seed in (0, 0, 1, 2))
    assert first == again and len({first, *others}) == 3


@pytest.mark.parametrize(
    ("spec", "is_twin"),
    [
        ("batch_matmul:batch=1,m=144,n=112,k=128", True),
        ("batch_matmul:batch=1,m=256,n=128,k=128", False),
        ("softmax:m=128,n=128", False),
    ],
)
def test_twins_have_nearly_the_same_extents(spec, is_twin):
    assert are_twins(ms.workload(spec), ms.workload("GMM")) == is_twin


def test_a_near_twin_of_the_benchmark_is_drawn_again(monkeypatch):
    specs = iter(["softmax:m=250,n=260", "softmax:m=64,n=900"])
    monkeypatch.setitem(FAMILIES, "rows", lambda rng: next(specs))
    assert drawn("rows", 0).inputs[0].shape == (64, 900)


def test_a_collection_that_is_cut_short_has_every_family_warm_and_cold(monkeypatch):
    few = {"dense": (4, 2), "rows": (8, 0), "scan": (1, 0)}
    monkeypatch.setattr("ray_msched.corpus.collect.DRAWN", few)
    first = {(each.dag.name, each.cache) for each in drawn_assignments(1)[:4]}
    assert first == {(drawn(family, 0).name, "warm") for family in few} | {(drawn("dense", 4).name, "cold")}
    assert FAMILIES.keys() - DRAWN.keys() == {"conv3d", "pool"}
