"""The index algebra and its translation from expressions, against enumeration."""

import pickle
import random

import numpy as np
import pytest

import ray_msched as ms
from ray_msched.ir.affine import as_conditions, as_index, from_index
from ray_msched.ir.domain import IterDomain, merge, split
from ray_msched.ir.expr import Axis
from ray_msched.ir.index import Index
from tests.ir import random_indices

i, j = Axis(IterDomain(9, "i")), Axis(IterDomain(4, "j"))
GRID = np.indices((9, 4))
AT = {i.domain: GRID[0], j.domain: GRID[1]}


def values(index, at=AT):
    total = np.full(GRID[0].shape, index.constant)
    for atom, coefficient in index.terms.items():
        if isinstance(atom, IterDomain):
            total += coefficient * at[atom]
        else:
            total += coefficient * np.vectorize(atom.at)(values(atom.operand, at))
    return total


def test_an_index_has_its_expressions_values():
    for seed in range(400):
        function = random_indices.affine(random.Random(seed), depth=4)
        index, want = as_index(function(i, j)), function(*GRID)
        assert (values(index) == want).all(), seed
        low, high = index.bounds()
        assert low <= want.min() and want.max() <= high, seed
        assert (values(as_index(from_index(index, {i.domain: i, j.domain: j}))) == want).all(), seed
        moved = index.substitute({i.domain: Index.of(j.domain) * 2 + 1})
        assert (values(moved) == function(GRID[1] * 2 + 1, GRID[1])).all(), seed


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_any_other_integer_is_right_or_none():
    answers = []
    for seed in range(400):
        function = random_indices.integer(random.Random(seed))
        answers.append(as_index(function(i, j)))
        assert answers[-1] is None or (values(answers[-1]) == function(*GRID)).all(), seed
    assert 100 < sum(answer is None for answer in answers) < 350


def test_conditions_hold_exactly_where_their_expression_does():
    translated = 0
    for seed in range(400):
        function = random_indices.condition(random.Random(seed), seed % 3)
        if (conditions := as_conditions(function(i, j))) is not None:
            translated += 1
            assert (np.all([values(c) >= 0 for c in conditions], axis=0) == function(*GRID)).all(), seed
    assert translated > 150


def test_what_has_no_affine_form():
    data = ms.placeholder(9, "int64")[i]
    assert [
        as_index(e) for e in (i * j, i // j, i // 0, data, i / 2, i * 2**62, (i * 50).astype("int8"))
    ] == [None] * 7
    assert [as_conditions(e) for e in ((i < 2) | (j < 2), i != 3, data > 0, i / 2 < 1)] == [None] * 4
    assert as_conditions(~((i < 2) | (j >= 3))) == (Index.of(i.domain) - 2, -Index.of(j.domain) + 2)


def test_divisions_fold_through_a_split():
    whole = Index.of(i.domain) * 4 + Index.of(j.domain)
    assert (whole // 4, whole % 4) == (Index.of(i.domain), Index.of(j.domain))
    assert as_index(i // 4 * 4 + i % 4) == Index.of(i.domain)
    assert (whole.stride(i.domain), (whole % 3).stride(i.domain)) == (4, None)
    assert pickle.loads(pickle.dumps(whole % 3)).bounds() == (0, 2)


def test_split_and_merge():
    pieces = split(IterDomain(10, is_reduction=True), 4)
    assert (pieces.outer.extent, pieces.inner.extent) == (3, 4)
    assert pieces.outer.is_reduction and pieces.inner.is_reduction
    assert split(IterDomain(12), 4, inside=False).outer.extent == 4
    merged = merge(IterDomain(1, is_broadcast=True), IterDomain(5)).whole
    assert merged.extent == 5 and not merged.is_broadcast
    with pytest.raises(ms.IllegalStep, match="one is a reduction"):
        merge(pieces.inner, merged)
    with pytest.raises(ms.IllegalStep, match="from 1 up"):
        split(merged, 0)
    with pytest.raises(ms.IllegalStep, match="only a loop may have a tail"):
        split(merged, 2, rfactor_product=True)
