import numpy as np
import pytest

import ray_msched as ms
from ray_msched.ir.domain import IterDomain
from ray_msched.schedule import AttachMap
from tests.codegen.running import check, run
from tests.schedule.examples import chain, dense_relu, diamond, matmul, start, stencil, total


def extents(sch, stage):
    return [sch.get(loop).extent for loop in sch.get_loops(stage)]


def lines(sch):
    return [line.strip() for line in str(sch).splitlines()]


@pytest.mark.parametrize(
    ("factors", "expected", "has_tail"),
    [
        ([None, 4], [3, 4], False),
        ([None, 5], [3, 5], True),
        ([5, None], [4, 3], False),
        ([2, None, 2], [2, 3, 2], False),
        ([None, 16], [1, 16], True),
    ],
)
def test_split(factors, expected, has_tail):
    sch, c, i, _, _ = start(matmul(), "C")
    sch.split(i, factors)
    assert extents(sch, c) == [*expected, 10, 6]
    assert ("< 12" in str(sch)) == has_tail
    check(sch)


def test_fuse_reorder_and_marks():
    sch, _, i, j, k = start(matmul(), "C")
    outer, inner = sch.split(sch.fuse(i, j), [None, 7])
    sch.reorder(k, inner)
    sch.parallel(outer)
    sch.unroll(k)
    sch.vectorize(inner)
    assert lines(sch)[:3] == ["parallel i_j0 in 18:", "unrolled k in 6:", "vectorized i_j1 in 7:"]
    check(sch)


def test_compute_at_holds_the_tile_and_its_halo():
    sch, _, i = start(stencil(), "C")
    outer, _ = sch.split(i, [None, 8])
    sch.compute_at(sch.get_stage("B"), outer)
    assert str(sch).splitlines() == [
        "for i0 in 3:",
        "  allocate B[10]",
        "  for i in 10:",
        "    B[8 * i0 + i] = f(A) if 8 * i0 + i < 22",
        "  for i1 in 8:",
        "    C[8 * i0 + i1] = f(B) if 8 * i0 + i1 < 20",
    ]
    check(sch)


def test_compute_at_serves_all_consumers_and_follows_a_later_split():
    sch, _, i = start(diamond(24), "D")
    outer, _ = sch.split(i, [None, 4])
    for name in "CB":
        sch.compute_at(sch.get_stage(name), outer)
    _, middle = sch.split(outer, [None, 4])
    assert [stage.name for stage in sch.state.attach_map.stages_at(sch.get(middle))] == ["C", "B"]
    check(sch)


def test_reverse_compute_at_finishes_each_tile():
    sch, _, i, j, k = start(dense_relu(), "C")
    (i0, i1), (j0, j1) = sch.split(i, [None, 5]), sch.split(j, [None, 4])
    sch.reorder(i0, j0, k, i1, j1)
    sch.vectorize(j1)
    d = sch.get_stage("D")
    sch.reverse_compute_at(d, j0)
    assert extents(sch, d) == [3, 3, 5, 4]
    assert "allocate C[5, 4], in loop order" in lines(sch)
    assert lines(sch).count("vectorized j1 in 4:") == 2
    check(sch)


def test_inlining_either_way_leaves_one_stage():
    forward, b, _, _ = start(chain(), "B")
    forward.compute_inline(b)
    backward, _, i, _ = start(chain(), "B")
    backward.split(i, [None, 5])
    backward.reverse_compute_inline(c := backward.get_stage("C"))
    assert extents(backward, c) == [3, 5, 6]
    for sch in forward, backward:
        assert [stage.name for stage in sch.state.stages] == ["C"]
        check(sch)


@pytest.mark.parametrize("scope", ["register", "stack", "global"])
def test_caches(scope):
    sch, c, i, _, _ = start(matmul(), "C")
    write, read = sch.cache_write(c, scope), sch.cache_read(c, "A", scope)
    sch.reverse_compute_at(write, i)
    sch.compute_at(read, i)
    assert {"allocate A_read[1, 6]", "allocate C[10], in loop order"} <= set(lines(sch))
    check(sch)


@pytest.mark.parametrize("constant", [False, True])
def test_rewrite_layout_follows_the_readers_loops(constant):
    sch, c, i, j, k = start(matmul(constant=constant), "C")
    j0, j1 = sch.split(j, [None, 4])
    sch.reorder(j0, i, k, j1)
    sch.rewrite_layout(sch.cache_read(c, "B"))
    assert lines(sch)[0] == "allocate B_read[3, 6, 4], in loop order"
    check(sch)


@pytest.mark.parametrize("op", [ms.sum, ms.max, ms.min])
@pytest.mark.parametrize("piece", [0, 1])
def test_rfactor_with_a_tail(op, piece):
    sch, s, _, k = start(total((2, 13), 1, op), "S")
    partial = sch.rfactor(sch.split(k, [None, 5])[piece])
    assert extents(sch, partial) == [[2, 3, 5], [2, 5, 3]][piece]
    assert extents(sch, s) == [2, (3, 5)[piece]]
    x = np.arange(1, 27).reshape(2, 13) * [[1], [-1]]  # a padding of zeros would win in one row
    assert run(sch, x).tolist() == getattr(x, op.__name__)(axis=1).tolist()


@pytest.mark.parametrize("position", [0, 1, 2])
def test_decompose_reduction(position):
    sch, c, *loops = start(matmul(), "C")
    sch.decompose_reduction(c, loops[position])
    assert lines(sch).index("initialise C") == position
    check(sch)


def test_an_annotation_changes_nothing_else():
    sch, c, *_ = start(matmul(), "C")
    sch.annotate(c, sch.sample_categorical([16, 64], decision=1), key="unroll")
    assert sch.get(c).annotations == {"unroll": 64}
    assert str(sch) == str(ms.Schedule(matmul()))


def test_a_tensor_names_its_own_stage_though_labels_repeat():
    a = ms.placeholder(4)
    b = ms.compute(4, lambda i: a[i] + 1)
    c = ms.compute(4, lambda i: b[i] * 2)
    d = ms.compute(4, lambda i: b[i] - c[i])
    sch = ms.Schedule(ms.ComputeDAG([a], [d]))
    assert [sch.get(sch.get_stage(tensor)) for tensor in (b, c, d)] == sch.state.stages
    cache = sch.get(sch.cache_read(sch.get_stage(d), c))
    assert sch.state.producers(cache) == [sch.get(sch.get_stage(c))]


def test_a_cache_is_widened_only_if_every_read_is():
    x = ms.placeholder(9, "int32", "X")
    for body, dtype in (lambda i: x[i].astype("int64") * 2, "int64"), (lambda i: x[x[i]], "int32"):
        sch, stage, i = start(ms.ComputeDAG([x], [ms.compute(9, body, "C")]), "C")
        sch.vectorize(i)
        assert sch.get(sch.cache_read(stage, x)).tensor.dtype == dtype
        assert run(sch, np.arange(9)[::-1]).tolist() == [
            *(range(9) if dtype == "int32" else range(16, -1, -2))
        ]


def padded_window():
    x, w, k = ms.placeholder(6, name="X"), ms.placeholder(3, name="W"), ms.reduce_axis(3, "k")
    out = ms.compute(6, lambda i: ms.sum(ms.where((i + k > 0) & (i + k < 7), x[i + k - 1], 0) * w[k], k), "C")
    return ms.ComputeDAG([x, w], [out])


@pytest.mark.parametrize("step", ["cache_padding", "skip_zeros"])
@pytest.mark.parametrize("w", [[1, 2, 3], [np.inf, 2, 3]])
def test_padding_is_cached_or_skipped_and_zero_times_infinity_stays_nan(step, w):
    sch, c, _, _ = start(padded_window(), "C")
    added = getattr(sch, step)(c)
    assert extents(sch, added) == ([8] if step == "cache_padding" else [6, 3])
    x = np.arange(1.0, 7)
    with np.errstate(invalid="ignore"):
        expected = (np.lib.stride_tricks.sliding_window_view(np.pad(x, 1), 3) * w).sum(axis=1)
    np.testing.assert_array_equal(run(sch, x, w), expected)


def gather(places):
    """C[i] = A[B[i]], where B is computed by `places` from the axis and the input I."""
    a, given = ms.placeholder(8, name="A"), ms.placeholder(8, "int64", "I")
    b = ms.compute(8, lambda i: places(i, given), "B")
    return ms.ComputeDAG([a, given], [ms.compute(8, lambda i: a[b[i]], "C")])


def gathered_from_a_stage(shape):
    a, given = ms.placeholder(shape, name="A"), ms.placeholder(8, "int64", "I")
    b = ms.compute(shape, lambda i, j: a[i, j] * 2, "B")
    return ms.ComputeDAG([a, given], [ms.compute(8, lambda i: b[i, given[i]], "C")])


@pytest.mark.parametrize("step", ["compute_inline", "reverse_compute_inline"])
def test_an_inlined_index_is_still_checked(step):
    sch = ms.Schedule(gather(lambda i, given: given[i] + 1))
    getattr(sch, step)(sch.get_stage("B" if step == "compute_inline" else "C"))
    assert run(sch, np.arange(8), np.arange(8) - 1).tolist() == list(range(8))
    with pytest.raises(ms.Error, match=r"outside 0\.\.7"):
        run(sch, np.arange(8), np.arange(8))


def test_a_computed_index_is_checked_under_the_default_schedule():
    with pytest.raises(ms.Error, match=r"outside 0\.\.7"):
        ms.build(gather(lambda i, _: i * 1000))(np.zeros(8, "float32"), np.zeros(8, "int64"))


# Each script runs on the stages, by name, and on C's loops, by name. Its last step is refused.
REFUSALS = [
    (matmul, "split(i, [None, None])", "at most one is None"),
    (matmul, "split(i, [None, 0])", "from 1 up"),
    (matmul, "split(i, [12])", "two or more"),
    (matmul, "split(i, [None, 2**60])", r"below 2\*\*48"),
    (matmul, "split(i, [2, 5])", "cover only 10"),
    (matmul, "split(i, [None, 2.0])", "where it takes"),
    (matmul, "split(C, [None, 2])", "where it takes a loop"),
    (matmul, "split(i, [None, 2]); split(i, [None, 2])", "no longer a loop"),
    (matmul, "unroll(i); split(i, [None, 2])", "already unrolled"),
    (matmul, "fuse()", "at least one"),
    (matmul, "fuse(j, i)", "not adjacent"),
    (matmul, "fuse(i, j, k)", "one is a reduction"),
    (matmul, "parallel(i); fuse(i, j)", "already parallel"),
    (matmul, "decompose_reduction(C, j); fuse(i, j)", "initialised between"),
    (chain, "compute_at(B, i); fuse(i, j)", "B is computed between"),
    (matmul, "reorder(i, i)", "distinct loops"),
    (chain, "reorder(i, get_loops(B)[0])", "of one stage"),
    (chain, "compute_at(B, i); reorder(j, i)", "no loop may cross"),
    (matmul, "parallel(i); reorder(j, i)", "it is parallel"),
    (matmul, "vectorize(k); reorder(k, j)", "it is vectorized"),
    (matmul, "decompose_reduction(C, j); reorder(k, j)", "initialisation of C again"),
    (matmul, "reorder(k, i); parallel(k)", "Use rfactor"),
    (matmul, "parallel(j)", "only the outermost"),
    (chain, "compute_at(B, i); parallel(get_loops(B)[0])", "only the outermost"),
    (matmul, "vectorize(j)", "not the innermost"),
    (chain, "compute_at(B, j); vectorize(j)", "B is computed under it"),
    (lambda: matmul(m=513), "unroll(i)", "limit is 512"),
    (chain, "compute_at(C, get_loops(B)[0])", "it is an output"),
    (chain, "compute_at(B, get_loops(B)[0])", "consumer C runs outside"),
    (chain, "vectorize(j); compute_at(B, j)", "vectorised"),
    (chain, "unroll(get_loops(B)[1]); compute_at(B, i)", "already been scheduled"),
    (chain, "compute_inline(B); compute_at(B, i)", "has been inlined"),
    (diamond, "compute_at(B, get_loops(D)[0])", "consumer C runs outside"),
    (diamond, "n = get_loops(D)[0]; compute_at(C, n); compute_at(B, n); compute_at(C, n)", "has been placed"),
    (dense_relu, "reverse_compute_at(D, k)", "not finished there"),
    (dense_relu, "reorder(k, i, j); reverse_compute_at(D, i)", "not finished there"),
    (dense_relu, "decompose_reduction(C, i); reverse_compute_at(D, j)", "not finished there"),
    (chain, "n = get_loops(B)[1]; vectorize(n); reverse_compute_at(C, n)", "vectorised"),
    (stencil, "reverse_compute_at(C, get_loops(B)[0])", "element for element"),
    (diamond, "reverse_compute_at(C, get_loops(B)[0])", "only consumer"),
    (chain, "compute_inline(C)", "it is an output"),
    (dense_relu, "compute_inline(C)", "it is a reduction"),
    (chain, "compute_at(B, i); compute_inline(B)", "storage already follows"),
    (lambda: gathered_from_a_stage((8, 3)), "compute_inline(B)", "checked as it runs"),
    (lambda: gathered_from_a_stage((8, 1)), "reverse_compute_inline(C)", "element for element"),
    (lambda: gather(lambda i, _: i * 7), "compute_inline(B)", "uses it in an index"),
    (lambda: gather(lambda i, _: i * 7), "reverse_compute_inline(C)", "uses it in an index"),
    (dense_relu, "reverse_compute_inline(D)", "not a reduction"),
    (diamond, "reverse_compute_inline(D)", "exactly one"),
    (stencil, "reverse_compute_inline(C)", "element for element"),
    (matmul, "cache_read(C, 2)", r"It reads: 0 \(A\), 1 \(B\)"),
    (matmul, "cache_read(C, 'Z')", "not exactly one of: A, B"),
    (matmul, "cache_read(C, 'A', 'texture')", "unknown scope"),
    (chain, "compute_at(B, i); cache_read(C, 'B')", "storage already follows"),
    (matmul, "cache_write(C, 'texture')", "unknown scope"),
    (chain, "compute_at(B, i); cache_write(B)", "storage already follows"),
    (matmul, "rewrite_layout(C)", "it is an output"),
    (stencil, "rewrite_layout(B)", "at one affine index"),
    (diamond, "rewrite_layout(B)", "read by one stage"),
    (dense_relu, "rewrite_layout(C)", "must be elementwise"),
    (matmul, "cache_padding(C)", "it has no where"),
    (matmul, "skip_zeros(C)", "not a sum of where"),
    (padded_window, "unroll(k); skip_zeros(C)", "already been scheduled"),
    (padded_window, "skip_padding(C, 0)", "use cache_padding first"),
    (padded_window, "cache_padding(C); skip_padding(C, 1)", "pads its dimension 1"),
    (padded_window, "cache_padding(C); unroll(k); skip_padding(C, 0)", "already been scheduled"),
    (matmul, "rfactor(i)", "not a reduction loop"),
    (matmul, "decompose_reduction(C, i); rfactor(k)", "before decompose_reduction"),
    (matmul, "compute_at(cache_read(C, 'A'), i); rfactor(k)", "has been placed"),
    (chain, "decompose_reduction(C, i)", "not a reduction"),
    (dense_relu, "decompose_reduction(C, get_loops(D)[0])", "a loop of D"),
    (matmul, "reorder(k, j); decompose_reduction(C, j)", "would do so again"),
    (matmul, "get_stage('Z')", "not exactly one of: C"),
    (matmul, "get_stage(7)", "no stage 7"),
]


@pytest.mark.parametrize(("make", "script", "reason"), REFUSALS, ids=[script for _, script, _ in REFUSALS])
def test_a_refusal_gives_its_reason_and_changes_nothing(make, script, reason):
    sch = ms.Schedule(make())
    names = {name: getattr(sch, name) for name in dir(sch) if not name.startswith("_")}
    names |= {stage.name: sch.get_stage(stage) for stage in sch.state.stages}
    names |= {sch.get(loop).name: loop for loop in sch.get_loops(names["C"])}
    allowed, _, refused = script.rpartition("; ")
    exec(allowed, names)
    before = str(sch), sch.fingerprint(), sch.trace.simplified()
    with pytest.raises(ms.IllegalStep, match=reason):
        exec(refused, names)
    assert (str(sch), sch.fingerprint(), sch.trace.simplified()) == before


def test_the_attach_map_keeps_both_directions():
    attached, (first, second) = AttachMap(), ms.Schedule(chain()).state.stages
    outer, inner = IterDomain(2), IterDomain(2)
    attached.attach(first, outer)
    attached.attach(second, outer)
    attached.attach(first, inner)
    assert (attached.loop_of(first), list(attached.stages_at(outer))) == (inner, [second])
    attached.move(outer, inner)
    assert outer not in attached
    assert (attached.loop_of(second), list(attached.stages_at(inner))) == (inner, [first, second])
    attached.attach(first, None)
    assert (attached.loop_of(first), list(attached.stages_at(inner))) == (None, [second])
