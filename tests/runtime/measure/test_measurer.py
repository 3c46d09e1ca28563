import os
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from ray_msched import ir
from ray_msched.errors import Error
from ray_msched.runtime import Kernel, Measurer, Problem, check_kernel, compile_program, device_lock
from ray_msched.runtime.measure.timing import time_calls
from ray_msched.target import probe_cpu
from tests.runtime.programs import eventually, f32, gather, is_gone, program, start_python, weighted

RIGHT = "for (int i = 0; i < 8; i++) a1[i] = a0[i] + 1;"
HANG = "for (;;) usleep(1000);"


def plus_one(*shape, **options):
    x = ir.placeholder(shape, name="x")
    return Problem(ir.ComputeDAG([x], [ir.compute(shape, lambda *i: x[i] + 1, name="y")]), **options)


def candidate(run, shape=(8,), **fields):
    return compile_program(program([f32("x", *shape)], [f32("y", *shape)], run, **fields))


def keepers():
    return [p for p in psutil.Process().children() if not is_gone(p) and "keeper" in " ".join(p.cmdline())]


@pytest.fixture(scope="module")
def measurer():
    with Measurer() as measurer:
        yield measurer


FAULTS = [
    ("for (int i = 0; i < 4; i++) a1[i] = a0[i] + 1;", "wrong", "of y are wrong"),
    ("for (int i = 0; i < 8; i++) a1[i] += a0[i] + 1;", "wrong", "of y are wrong"),
    (RIGHT + "a1[0] += *(float *)workspace;", "wrong", "of y are wrong"),
    (RIGHT + "a1[8] = 0;", "wrong", "outside its output"),
    (RIGHT + "a1[-1] = 0;", "wrong", "outside its output"),
    (RIGHT + "((float *)workspace)[4] = 0;", "wrong", "outside its workspace"),
    (RIGHT + "a0[7] = 0;", "wrong", "changed its input"),
    (RIGHT + "return 1;", "wrong", "reported"),
    (RIGHT + "((volatile float *)a0)[8];", "crashed", "SIGSEGV|SIGBUS"),
    ("__builtin_abort();", "crashed", "SIGABRT"),
    ("__builtin_exit(0);", "crashed", "exit status 0"),
    ("int missing(void); return missing();", "build_failed", "missing"),
    (HANG, "timeout", "more than"),
]


@pytest.mark.parametrize(("run", "status", "cause"), FAULTS)
def test_a_bad_candidate_is_named_and_harms_no_other(measurer, run, status, cause):
    x = np.arange(8, dtype="float32")
    problem = plus_one(8, inputs=[x])
    assert measurer.measure(problem, candidate(RIGHT)).status == "ok"
    before = keepers()
    bad = measurer.measure(problem, candidate(run, workspace_bytes=16), timeout=0.2 if run == HANG else None)
    assert (bad.status, bad.seconds) == (status, None)
    assert any(word in bad.error for word in cause.split("|"))
    good = measurer.measure(problem, candidate(RIGHT))
    assert (good.status, good.seconds > 0, good.calls > 1) == ("ok", True, True)
    assert keepers() == before
    assert not before[0].children()
    assert x.tolist() == list(range(8))


@pytest.mark.parametrize("dropped", [-1, 0, 40_000, 65_535])
def test_one_dropped_term_in_65536(measurer, dropped):
    a, b, k = ir.placeholder((65536,)), ir.placeholder((65536,)), ir.reduce_axis(65536)
    problem = Problem(ir.ComputeDAG([a, b], [ir.compute((), lambda: ir.sum(a[k] * b[k], axis=k))]))
    run = f"double s = 0; for (int k = 65535; k >= 0; k--) if (k != {dropped}) s += a0[k] * a1[k]; *a2 = s;"
    artifact = compile_program(program([f32("a", 65536), f32("b", 65536)], [f32("y")], run))
    assert measurer.measure(problem, artifact).status == ("ok" if dropped < 0 else "wrong")


def test_a_large_output_is_sampled_at_its_edges_and_a_finalist_is_compared_whole(measurer):
    shape, right = (1001, 1003), "for (int i = 0; i < 1001 * 1003; i++) a1[i] = a0[i] + 1;"
    problem = plus_one(*shape)
    corner = candidate(right + "a1[1002] = 7;", shape)
    hole = candidate(right.replace("a1[i] =", "if (i != 500500) a1[i] ="), shape)
    assert [measurer.measure(problem, each).status for each in (corner, hole)] == ["wrong"] * 2
    middle, good = candidate(right + "a1[500500] = 7;", shape), candidate(right, shape)
    assert [each.status for each in measurer.compare(problem, [middle, good])] == ["wrong", "ok"]
    check_kernel(Kernel(good), problem)
    with pytest.raises(Error, match="of y are wrong"):
        check_kernel(Kernel(middle), problem)


def test_a_slow_first_call_is_not_held_against_a_kernel(measurer):
    warming = candidate(RIGHT + "static int calls; usleep(calls++ ? 1000 : 50000);")
    measurement = measurer.measure(plus_one(8), warming, best_seconds=0.008)
    assert (measurement.stopped_early, measurement.seconds < 0.025) == (False, True)


def test_times_are_medians_after_a_warm_up():
    script = iter([0.05, *[0.001, 0.002, 0.002, 0.009] * 100])

    def batch(calls):
        threading.Event().wait(0.002)
        return calls * next(script)

    assert time_calls(batch).seconds == 0.002


def test_a_hopeless_candidate_gets_two_calls(measurer):
    slow = candidate(RIGHT + "static int calls; if (++calls > 2) __builtin_abort(); usleep(20000);")
    measurement = measurer.measure(plus_one(8), slow, best_seconds=1e-4)
    assert (measurement.status, measurement.stopped_early, measurement.seconds >= 0.02) == ("ok", True, True)


def test_a_time_out_starts_once_the_lock_is_held(measurer):
    problem, artifact = plus_one(8), candidate(RIGHT)
    measurer.prepare(problem)
    with ThreadPoolExecutor(1) as pool:
        with device_lock().shared():
            waiting = pool.submit(measurer.measure, problem, artifact, timeout=0.5)
            with pytest.raises(TimeoutError):
                waiting.result(0.7)
        assert waiting.result().status == "ok"


@pytest.mark.parametrize("cache", ["warm", "cold"])
def test_constants_workspaces_and_threads(measurer, cache):
    x, w = ir.placeholder((64,)), ir.placeholder((64,), constant=True)
    problem = Problem(ir.ComputeDAG([x, w], [ir.compute((64,), lambda i: x[i] * (2 * w[i]) + 1)]))
    measurement = measurer.measure(problem, compile_program(weighted()), cache=cache)
    assert (measurement.status, measurement.seconds >= 200e-6) == ("ok", True)


@pytest.mark.skipif(sys.platform != "linux" or probe_cpu().threads < 2, reason="needs two cores on Linux")
def test_the_team_is_whole_whatever_the_environment(monkeypatch):
    run = """int omp_get_thread_num(void), came[2] = {0, 0};
    #pragma omp parallel num_threads(threads)
    came[omp_get_thread_num()] = 1;
    if (!came[1]) __builtin_abort();"""
    monkeypatch.setenv("OMP_THREAD_LIMIT", "1")
    with Measurer() as measurer:
        assert measurer.measure(plus_one(8), candidate(run + RIGHT, parallel=True)).status == "ok"


def test_indices_from_data_are_drawn_in_range(measurer):
    table, ids = ir.placeholder((5,)), ir.placeholder((9,), "int32")
    dag = ir.ComputeDAG([table, ids], [ir.compute((9,), lambda i: table[ids[i]])])
    assert measurer.measure(Problem(dag), compile_program(gather())).status == "ok"
    with pytest.raises(Error, match=r"range|outside"):
        measurer.prepare(Problem(dag, inputs=[np.ones(5, "float32"), np.full(9, 5, "int32")]))


def test_misuse_is_an_error_and_not_a_measurement(measurer):
    with pytest.raises(Error, match="warm"):
        measurer.measure(plus_one(8), candidate(RIGHT), cache="hot")
    with pytest.raises(Error, match="from that DAG"):
        measurer.measure(plus_one(9), candidate(RIGHT))


def test_a_killed_keeper_is_replaced_and_closing_leaves_nothing():
    others = keepers()
    with Measurer() as measurer:
        measurer.prepare(plus_one(8))
        (first,) = set(keepers()) - set(others)
        assert not any("libtorch" in m.path or "_raylet" in m.path for m in first.memory_maps())
        first.send_signal(signal.SIGINT)
        assert measurer.measure(plus_one(8), candidate(RIGHT)).status == "ok"
        assert first in keepers()
        first.kill()
        assert measurer.measure(plus_one(8), candidate(RIGHT)).status == "ok"
    assert keepers() == others


def test_closing_from_another_thread_ends_a_hanging_measurement():
    others = keepers()
    with ThreadPoolExecutor(1) as pool, Measurer() as measurer:
        hanging = pool.submit(measurer.measure, plus_one(8), candidate(HANG), timeout=30)
        (trial,) = eventually(lambda: [t for p in set(keepers()) - set(others) for t in p.children()])
    with pytest.raises(Error, match="closed"):
        hanging.result()
    eventually(lambda: is_gone(trial))
    assert keepers() == others


def test_old_problems_are_dropped_and_loaded_again_when_needed(measurer):
    artifact = candidate(RIGHT)
    for seed in range(140):
        measurer.prepare(plus_one(8, seed=seed))
    assert measurer.measure(plus_one(8, seed=0), artifact).status == "ok"


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_hanging_kernel_dies_with_the_driver(tmp_path, how):
    (tmp_path / "job").write_bytes(pickle.dumps((plus_one(8), candidate(HANG))))
    script = """
    import pathlib, pickle, signal, sys
    from ray_msched.runtime import Measurer
    signal.signal(signal.SIGINT, signal.default_int_handler)
    Measurer().measure(*pickle.loads(pathlib.Path(sys.argv[1]).read_bytes()), timeout=100)
    """
    with start_python(script, tmp_path / "job") as driver:
        family = eventually(lambda: len(found := psutil.Process(driver.pid).children(True)) == 2 and found)
        os.kill(driver.pid, how)
    eventually(lambda: all(map(is_gone, family)))
