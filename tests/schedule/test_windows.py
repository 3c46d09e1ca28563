"""Sliding windows and extended edges, by hand."""

import pytest

import ray_msched as ms
from tests.codegen.running import check


def pipeline(row=lambda y: y):
    image = ms.placeholder((20, 24))
    doubled = ms.compute(image.shape, lambda y, x: 2 * image[y, x], "doubled")
    total = ms.compute(
        image.shape,
        lambda y, x: sum(doubled[ms.minimum(ms.maximum(row(y) + d, 0), 19), x] for d in (-1, 0, 1)),
    )
    sch = ms.Schedule(ms.ComputeDAG(image, total))
    return sch, sch.get_stage(doubled), sch.get_stage(total)


def test_a_window_keeps_only_its_rows():
    sch, doubled, total = pipeline()
    sch.compute_at(doubled, sch.get_loops(total)[0])
    sch.slide(doubled)
    assert "allocate doubled[3, 24], as a ring" in str(sch)
    check(sch)


def test_a_window_needs_a_serial_loop_that_moves_it_forwards():
    sch, doubled, total = pipeline()
    with pytest.raises(ms.IllegalStep, match="compute_at"):
        sch.slide(doubled)
    sch.parallel(rows := sch.get_loops(total)[0])
    sch.compute_at(doubled, rows)
    with pytest.raises(ms.IllegalStep, match="serial"):
        sch.slide(doubled)
    sch, doubled, total = pipeline(lambda y: 19 - y)
    sch.compute_at(doubled, sch.get_loops(total)[0])
    with pytest.raises(ms.IllegalStep, match="forwards"):
        sch.slide(doubled)


def test_a_window_slides_across_padded_rows_but_not_along_them():
    sch, doubled, total = pipeline()
    sch.compute_at(doubled, sch.get_loops(total)[0])
    sch.pad_storage(doubled, 3)
    sch.slide(doubled)
    check(sch)
    sch, doubled, total = pipeline()
    sch.compute_at(doubled, sch.get_loops(total)[1])
    sch.pad_storage(doubled, 3)
    with pytest.raises(ms.IllegalStep, match="padded"):
        sch.slide(doubled)


def test_edges_move_into_a_copy():
    sch, _, total = pipeline()
    assert sch.get(sch.cache_edges(total, "doubled")).tensor.shape == (22, 24)
    check(sch)
    with pytest.raises(ms.IllegalStep, match="clamp"):
        sch.cache_edges(total, 0)
