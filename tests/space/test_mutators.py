from collections import Counter
from math import prod

import pytest

import ray_msched as ms
from ray_msched import space
from tests.space.workloads import context_of, distances, samples


def changed_topics(before, after):
    return {
        topic for i, topic in before.decision_topics().items() if before.decisions[i] != after.decisions[i]
    }


@pytest.mark.parametrize(
    ("mutator", "topics"),
    [
        (space.MutateTileSize(), {"tile", "categorical"}),
        (space.MutateLoopOrder(), {"order"}),
        (space.MutateComputeLocation(), {"compute_location"}),
        (space.MutateUnroll(), {"unroll"}),
        (space.MutateParallel(), {"parallel"}),
    ],
)
def test_each_changes_decisions_of_its_own_kind(mutator, topics):
    context = context_of(distances(96, 96, 96), mutators=[mutator])
    seen = set()
    for sch in samples(context, 30):
        if mutant := context.mutators[0].apply(sch.trace):
            seen |= changed_topics(sch.trace, mutant)
    assert seen == topics
    assert context.mutators[0].apply(ms.Schedule(context.dag).trace) is None


def one_tile(sampler, **options):
    def schedule(sch):
        rows = sch.get_loops(sch.get_stage("D"))[0]
        sch.split(rows, getattr(sch, sampler)(rows, **options))

    return schedule


def walk(context, steps):
    """The tiles that repeated mutation visits."""
    (sch,) = samples(context, 1)
    visited = set()
    for _ in range(steps):
        sch, _ = context.mutate(sch.trace)
        visited.update(sch.trace.decisions.values())
    return visited


def test_mutation_reaches_every_perfect_tile_within_the_cap():
    tile = one_tile("sample_perfect_tile", n=3, max_innermost_factor=3)
    visited = walk(context_of(distances(m=12), space=tile, mutators=[space.MutateTileSize()]), 400)
    sizes = range(1, 13)
    assert visited == {(a, b, c) for a in sizes for b in sizes for c in (1, 2, 3) if a * b * c == 12}


def test_mutation_keeps_a_partitioned_tiles_promise():
    tile = one_tile("sample_partitioned_tile", n=3, partition_pos=1, innerpart_factor=4)
    visited = walk(context_of(distances(m=48), space=tile, mutators=[space.MutateTileSize()]), 100)
    assert len(visited) > 5 and all(prod(each) == 48 and prod(each[1:]) % 4 == 0 for each in visited)


def test_mutation_moves_between_tiles_of_a_prime_extent():
    context = context_of(distances(m=229), space=one_tile("sample_tile"), mutators=[space.MutateTileSize()])
    visited = walk(context, 200)
    assert len(visited) > 10
    assert all((count - 1) * size < 229 <= count * size for count, size in visited)


def test_mutators_are_picked_by_weight():
    mutators = [space.MutateTileSize(weight=9), space.MutateLoopOrder(weight=1), space.MutateUnroll(weight=0)]
    context = context_of(distances(96, 96, 96), mutators=mutators)
    trace = samples(context, 5)[0].trace
    picked = Counter(result[1] for _ in range(200) if (result := context.mutate(trace)))
    assert picked["MutateTileSize"] > 4 * picked["MutateLoopOrder"] > 0 == picked["MutateUnroll"]


@pytest.mark.parametrize("mutators", [[], [space.MutateTileSize(weight=0)]])
def test_without_mutators_nothing_mutates(mutators):
    context = context_of(distances(), mutators=mutators)
    assert context.mutate(samples(context, 5)[0].trace) is None


@pytest.mark.parametrize("weight", [-1, float("nan"), float("inf"), "3"])
def test_a_bad_weight_is_refused(weight):
    with pytest.raises(ms.Error, match="weight of MutateUnroll"):
        context_of(distances(), mutators=[space.MutateUnroll(weight)])


def test_neighbours_are_distinct_and_each_differs_in_one_decision():
    context = context_of(distances(96, 96, 96))
    trace = samples(context, 5)[0].trace
    neighbours = list(context.neighbours(trace))
    assert len(set(neighbours)) == len(neighbours)
    assert all(sum(each.decisions[i] != d for i, d in trace.decisions.items()) == 1 for each in neighbours)
    moved = set().union(*(changed_topics(trace, each) for each in neighbours))
    assert moved == set(trace.decision_topics().values())
