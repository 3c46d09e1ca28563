"""Which threads a parallel kernel runs on."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

import ray_msched as ms
from ray_msched.runtime import Kernel, compile_program
from ray_msched.target import probe_cpu
from tests.runtime.programs import f32, program, start_python

pytestmark = pytest.mark.skipif(sys.platform != "linux" or probe_cpu().threads < 2, reason="needs two cores")

WITH_LAUNCHER = """
int sched_getcpu(void);
static void note(void *out, int64_t thread, int64_t threads) { ((float *)out)[thread] = sched_getcpu(); }
int ms_run_with(void *const *args, void *packed, void *workspace, int threads,
                void (*launch)(void (*)(void *, int64_t, int64_t), void *, int)) {
  launch(note, args[1], threads);
  return 0;
}"""


def telling_kernel():
    """Gives each of the pool's threads' cores, or -1 where OpenMP would have run."""
    run = "int omp_get_max_threads(void); a1[0] = a1[1] = -!!omp_get_max_threads();"
    plain = program([f32("x", 1)], [f32("cores", 2)], run, parallel=True)
    return Kernel(compile_program(replace(plain, source=plain.source + WITH_LAUNCHER)))


def test_arrays_get_the_pool_on_separate_cores_even_after_it_has_slept():
    kernel, x = telling_kernel(), np.ones(1, "float32")
    for pause in (0, 0, 0.05, 0):
        time.sleep(pause)
        cores = kernel(x)
        assert cores.min() >= 0
    assert any(len(set(kernel(x))) == 2 for _ in range(10))


def test_tensors_share_the_threads_that_torch_has():
    kernel = telling_kernel()
    assert kernel(torch.ones(1)).tolist() == kernel(torch.ones(2)[::2]).tolist() == [-1, -1]


def test_threads_that_the_user_has_bound_are_used():
    script = """
    import numpy as np
    from tests.runtime.call.test_pool import telling_kernel
    print(telling_kernel()(np.ones(1, "float32"))[0])
    """
    assert start_python(script, OMP_PROC_BIND="true").communicate()[0].strip() == "-1.0"


def test_an_idle_pool_takes_no_time():
    telling_kernel()(np.ones(1, "float32"))
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - before < 0.1


def test_calls_from_several_threads_meet_at_their_own_barriers():
    x = ms.placeholder((64, 64))
    doubled = ms.compute(x.shape, lambda i, j: x[i, j] * 2)
    sch = ms.Schedule(ms.ComputeDAG([x], [ms.compute(x.shape, lambda i, j: doubled[63 - i, j] + 1)]))
    for stage in range(2):
        sch.parallel(sch.get_loops(sch.get_stage(stage))[0])
    kernel = ms.build(sch, threads=2)

    def is_right(value):
        return (kernel(np.full((64, 64), value, "float32")) == 2 * value + 1).all()

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(is_right, range(300)))
