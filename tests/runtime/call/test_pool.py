"""Which threads a parallel kernel runs on."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import threadpoolctl
import torch

import ray_msched as ms
from ray_msched.runtime import Kernel, compile_program
from ray_msched.target import probe_cpu
from tests.runtime.programs import f32, program, start_python

pytestmark = pytest.mark.skipif(sys.platform != "linux" or probe_cpu().threads < 2, reason="needs two cores")

WITH_LAUNCHER = """
int sched_getcpu(void);
int usleep(unsigned);
static void note(void *out, int64_t thread, int64_t threads) {
  volatile float *cores = out;
  cores[thread] = sched_getcpu();
  for (int turn = 0; threads > 1 && turn < 20000 && cores[1] < 0; turn++) usleep(100);
}
int ms_run_with(void *const *args, void *packed, void *workspace, int threads,
                void (*launch)(void (*)(void *, int64_t, int64_t), void *, int)) {
  ((float *)args[1])[1] = -2;
  launch(note, args[1], threads);
  return 0;
}"""


def telling_kernel():
    """Gives each of the pool's threads' cores, -2 for one that took no part, or -1 if OpenMP ran."""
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


def test_the_processs_limit_on_threads_holds():
    script = """
    import numpy as np
    from tests.runtime.call.test_pool import telling_kernel
    print(telling_kernel()(np.ones(1, "float32"))[1])
    """
    assert start_python(script, OMP_NUM_THREADS="1").communicate()[0].strip() == "-2.0"
    kernel = telling_kernel()
    with threadpoolctl.threadpool_limits(1, "openmp"):
        assert kernel(np.ones(1, "float32"))[1] == -2
    assert kernel(np.ones(1, "float32"))[1] >= 0


def test_a_kernel_finishes_when_its_helpers_never_come():
    sch = two_parallel_nests()
    source = ms.codegen.generate(sch, ms.target.resolve_target(None, 2))
    absent = source.source.replace(
        "  task(context, omp_get_thread_num()", "  if (!omp_get_thread_num()) task(context, 0"
    )
    assert absent != source.source
    assert (Kernel(compile_program(replace(source, source=absent)))(torch.ones(64, 64)) == 3).all()


def test_attention_runs_on_a_thread_with_a_small_stack():
    script = """
    import threading, numpy as np, ray_msched as ms
    kernel, x = ms.build("attention:heads=2,seq=256,dim=64"), np.ones((1, 2, 256, 64), "float32")
    threading.stack_size(64 << 10)
    threading.Thread(target=lambda: print(kernel(x, x, x).min())).start()
    """
    assert start_python(script).communicate()[0].strip() == "1.0"


def test_an_idle_pool_takes_no_time():
    telling_kernel()(np.ones(1, "float32"))
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - before < 0.1


def two_parallel_nests():
    x = ms.placeholder((64, 64))
    doubled = ms.compute(x.shape, lambda i, j: x[i, j] * 2)
    sch = ms.Schedule(ms.ComputeDAG([x], [ms.compute(x.shape, lambda i, j: doubled[63 - i, j] + 1)]))
    for stage in range(2):
        sch.parallel(sch.get_loops(sch.get_stage(stage))[0])
    return sch


def test_calls_from_several_threads_meet_at_their_own_barriers():
    kernel = ms.build(two_parallel_nests(), threads=2)

    def is_right(value):
        return (kernel(np.full((64, 64), value, "float32")) == 2 * value + 1).all()

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(is_right, range(300)))
