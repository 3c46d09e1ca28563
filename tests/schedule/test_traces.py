import copy
import json
import pickle
from collections import Counter
from math import prod
from random import Random

import pytest

import ray_msched as ms
from ray_msched.schedule import Trace
from tests.codegen.running import source
from tests.schedule.examples import chain, dense_relu, matmul, start


def tiled(seed=0):
    sch = ms.Schedule(dense_relu(), seed)
    c = sch.get_stage("C")
    i, j, k = sch.get_loops(c)
    i0, i1 = sch.split(i, sch.sample_perfect_tile(i, 2))
    j0, j1 = sch.split(j, sch.sample_tile(j))
    sch.reorder(*sch.sample_order([i0, j0]), k, i1, j1)
    cache = sch.cache_read(c, "A")
    sch.compute_at(cache, sch.sample_compute_location(cache, decision=-1))
    sch.annotate(c, sch.sample_categorical([0, 16], [0.5, 0.5]), key="unroll")
    sch.annotate(c, 'l2 "quoted"\n', key="note")
    sch.enter_postproc()
    sch.vectorize(j1)
    return sch


def replayed(trace, dag=None, seed=0, repair=False):
    sch = ms.Schedule(dag or dense_relu(), seed)
    trace.apply_to_schedule(sch, repair=repair)
    return sch


def test_json_python_pickle_and_copy_give_the_same_schedule():
    sch, retyped = tiled(3), ms.Schedule(dense_relu())
    exec(sch.trace.as_python(), {"sch": retyped})
    loaded = replayed(Trace.from_json(json.loads(json.dumps(sch.trace.as_json()))))
    for other in retyped, loaded, pickle.loads(pickle.dumps(sch)), sch.copy():
        assert (other.trace, other.fingerprint(), source(other)) == (
            sch.trace,
            sch.fingerprint(),
            source(sch),
        )


def test_a_copy_is_independent_and_shares_handles():
    sch, _, i, _, _ = start(matmul(), "C")
    other = sch.copy()
    other.parallel(i)
    assert "parallel" in str(other) and "parallel" not in str(sch)


def test_a_seed_fixes_the_decisions_and_absent_ones_are_drawn():
    assert tiled(1).trace == tiled(1).trace
    open_trace = tiled().trace.remove_postproc().without_decisions()
    drawn = {replayed(open_trace, seed=seed).trace.decisions[2] for seed in range(60)}
    assert drawn == {(1, 12), (2, 6), (3, 4), (4, 3), (6, 2), (12, 1)}


def test_with_decision_replaces_one_and_drops_the_postproc():
    trace = tiled().trace
    before = dict(trace.decisions)
    changed = trace.with_decision(trace.instructions[2], [3, 4])
    assert changed.decisions == {**before, 2: (3, 4)} and trace.decisions == before
    assert changed.instructions == trace.instructions[:-2] == trace.remove_postproc().instructions
    assert trace.with_decision(2, [3, 4], remove_postproc=False).instructions == trace.instructions
    assert changed.named_decisions()["perfect_tile_0"] == (3, 4)
    for position, decision in (0, 1), (99, 1), (2, "3"), (2, [1.5, 8]):
        with pytest.raises(ms.Error, match="decision"):
            trace.with_decision(position, decision)


def test_simplified_drops_only_what_nothing_uses():
    sch, c, i, j, _ = start(matmul(), "C")
    sch.sample_perfect_tile(j, 2)
    sch.get_loops(c)
    sch.split(i, sch.sample_perfect_tile(i, 2, decision=[4, 3]))
    short = sch.trace.simplified()
    assert [step.kind for step in short.instructions] == [
        "get_stage",
        "get_loops",
        "sample_perfect_tile",
        "split",
    ]
    assert short.decisions == {2: (4, 3)}
    assert str(replayed(short, matmul())) == str(sch)


def test_a_trace_is_refused_where_it_does_not_belong():
    with pytest.raises(ms.IllegalStep, match="another computation"):
        replayed(tiled().trace, chain())
    with pytest.raises(ms.IllegalStep, match="taken steps already"):
        tiled().trace.apply_to_schedule(tiled())


@pytest.mark.parametrize("data", [None, [], {}, {"version": 2, "instructions": [], "decisions": []}])
def test_another_format_is_refused(data):
    with pytest.raises(ms.Error, match="not a trace of format 1"):
        Trace.from_json(data)


def places(value):
    if isinstance(value, list | dict):
        for key in range(len(value)) if isinstance(value, list) else value:
            yield value, key
            yield from places(value[key])


def test_damaged_json_is_refused_or_still_a_schedule():
    whole, dag, rng, outcomes = tiled().trace.as_json(), dense_relu(), Random(0), Counter()
    damage = [
        None,
        True,
        -1,
        0,
        3,
        2**70,
        1.5,
        float("nan"),
        "",
        "l2",
        "l9",
        "s0",
        "v8",
        "split",
        [],
        [[]],
        {},
    ]
    for _ in range(1500):
        data = copy.deepcopy(whole)
        holder, key = rng.choice(list(places(data)))
        if rng.random() < 0.2:
            del holder[key]
        else:
            holder[key] = rng.choice(damage)
        try:
            trace = Trace.from_json(data)
            sch = replayed(trace, dag)
        except ms.Error:
            outcomes["refused"] += 1
            continue
        retyped = ms.Schedule(dag)
        exec(sch.trace.as_python(), {"sch": retyped})
        assert str(retyped) == str(sch)
        outcomes["kept"] += 1
    assert outcomes["refused"] > 1000 and outcomes["kept"] > 20


def draws(count, extent, sample):
    sch, _, i, _, _ = start(matmul(m=extent), "C")
    return Counter(tuple(sch.get(factor) for factor in sample(sch, i)) for _ in range(count))


def test_perfect_tiles_are_uniform_under_their_cap():
    counts = draws(3000, 12, lambda sch, i: sch.sample_perfect_tile(i, 3, max_innermost_factor=4))
    assert set(counts) == {
        (a, b, c) for a in range(13) for b in range(13) for c in range(5) if a * b * c == 12
    }
    assert all(140 < count < 260 for count in counts.values())  # 200 each


def test_partitioned_tiles_hold_their_inner_factor():
    counts = draws(300, 24, lambda sch, i: sch.sample_partitioned_tile(i, 3, 1, 4))
    assert all(prod(factors) == 24 for factors in counts)
    assert {prod(factors[1:]) for factors in counts} == {4, 8, 12, 24}


def test_tiles_of_a_prime_cover_it_with_no_empty_tile():
    counts = draws(300, 229, lambda sch, i: sch.sample_tile(i, max_innermost_factor=64))
    assert len(counts) > 10
    assert all((outer - 1) * inner < 229 <= outer * inner and inner <= 64 for outer, inner in counts)


def test_categories_follow_their_weights():
    counts = draws(400, 1, lambda sch, _: sch.sample_categorical([(1, 2), (3, 4), (5, 6)], [3, 0, 1]))
    assert set(counts) == {(1, 2), (5, 6)} and 250 < counts[1, 2] < 350


@pytest.mark.parametrize(
    ("sample", "stale", "repaired"),
    [
        (lambda sch, i: sch.sample_perfect_tile(i, 3), (2, 4, 2), (1, 6, 2)),
        (lambda sch, i: sch.sample_perfect_tile(i, 2), (9, 4), (3, 4)),
        (lambda sch, i: sch.sample_perfect_tile(i, 2, 4), (1, 12), (3, 4)),
        (lambda sch, i: sch.sample_partitioned_tile(i, 2, 1, 2), (5, 4), (3, 4)),
        (lambda sch, i: sch.sample_tile(i), (2, 11), (2, 6)),
    ],
)
def test_a_stale_tile_is_refused_unless_repair_is_asked_for(sample, stale, repaired):
    sch, _, i, _, _ = start(matmul(), "C")
    sample(sch, i)
    trace = sch.trace.with_decision(2, stale)
    with pytest.raises(ms.IllegalStep, match="does not fit"):
        replayed(trace, matmul())
    assert replayed(trace, matmul(), repair=True).trace.decisions == {2: repaired}


@pytest.mark.parametrize(("stale", "repaired"), [(-9, -1), (-2, -2), (0, 0), (1, 0), (2, 2), (9, 2)])
def test_a_stale_location_falls_to_the_next_one_out(stale, repaired):
    sch, _, i, _ = start(chain(), "C")
    sch.split(i, [None, 1])
    sch.sample_compute_location(sch.get_stage("B"))
    assert replayed(sch.trace.with_decision(4, stale), chain(), repair=True).trace.decisions == {4: repaired}


@pytest.mark.parametrize(
    "sample",
    [
        lambda sch, i: sch.sample_categorical([1, 2], decision=2),
        lambda sch, i: sch.sample_categorical([1, 2], decision=-1),
        lambda sch, i: sch.sample_categorical([]),
        lambda sch, i: sch.sample_categorical([1, 2], [0, 0]),
        lambda sch, i: sch.sample_perfect_tile(i, 2, decision=[12]),
        lambda sch, i: sch.sample_perfect_tile(i, 1),
        lambda sch, i: sch.sample_tile(i, 2, 0),
        lambda sch, i: sch.sample_partitioned_tile(i, 2, 1, 5),
        lambda sch, i: sch.sample_order([i], decision=[1]),
    ],
)
def test_an_impossible_sample_is_refused_and_not_recorded(sample):
    sch, _, i, _, _ = start(matmul(), "C")
    before = sch.trace
    with pytest.raises(ms.IllegalStep):
        sample(sch, i)
    assert sch.trace == before
