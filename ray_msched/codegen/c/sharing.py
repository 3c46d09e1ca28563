"""How a kernel's threads start, meet, and share the iterations of a parallel loop.

Each starts on a range of its own, so its data stays in its cache from call to call. When it is done it
takes what its neighbours have left, so that a slow or busy core does not hold the others up.
"""

from __future__ import annotations

from ray_msched.codegen.lower import Nest

CURSORS_PER_THREAD = 8  # one cache line, with a cursor for each loop that is shared this way
_PIECES_PER_THREAD = 16
_LEAST_OPERATIONS_PER_THREAD = 100_000  # a few microseconds: in less, the cursors cost more than they save

TEAM = """\
typedef void ms_task(void *context, int64_t thread, int64_t threads);
typedef void ms_launcher(ms_task *task, void *context, int threads);

#ifdef _OPENMP
#include <omp.h>
int sched_yield(void);
#endif

static void ms_openmp(ms_task *task, void *context, int threads) {
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  task(context, omp_get_thread_num(), omp_get_num_threads());
#else
  task(context, 0, 1);
#endif
}

/* A barrier: it returns once there have been that many arrivals. */
MS_HELPER void ms_meet(int64_t *arrivals, int64_t awaited) {
#ifdef _OPENMP
  __atomic_fetch_add(arrivals, 1, __ATOMIC_RELEASE);
  for (uint32_t turn = 1; __atomic_load_n(arrivals, __ATOMIC_ACQUIRE) < awaited; turn++)
    if (turn % 32768 == 0) sched_yield();
#endif
}"""

STEALING = f"""\
typedef int64_t ms_cursors[{CURSORS_PER_THREAD}];
typedef struct {{ int64_t count, piece, cursor, visited, begin, end; }} ms_jobs;

static inline int ms_take(ms_jobs *jobs, ms_cursors *taken, int64_t thread, int64_t threads) {{
  for (; jobs->visited < threads && jobs->visited < 4; jobs->visited++) {{
    const int64_t owner = (thread + jobs->visited) % threads, last = jobs->count * (owner + 1) / threads;
    const int64_t done = __atomic_fetch_add(&taken[owner][jobs->cursor], jobs->piece, __ATOMIC_RELAXED);
    jobs->begin = jobs->count * owner / threads + done;
    jobs->end = jobs->begin + jobs->piece < last ? jobs->begin + jobs->piece : last;
    if (jobs->begin < last) return 1;
  }}
  return 0;
}}"""


def is_worth_stealing(nest: Nest, threads: int) -> bool:
    jobs = nest.parallel_extent or 0
    return jobs > 2 * threads and nest.operations >= _LEAST_OPERATIONS_PER_THREAD * threads


def call_type(arguments: int, threads: int, steals: bool) -> str:
    """What the threads of one call share. Each counter has a cache line of its own.

    It holds the arguments themselves, since each pointer followed into the caller's cache is a wait.
    """
    fields = ["int status;", f"void *packed, *workspace, *args[{arguments}];"]
    counters = ["int64_t arrivals", *[f"ms_cursors taken[{threads}]"] * steals]
    fields += (f"{counter} __attribute__((aligned(64)));" for counter in counters)
    return "\n".join(["typedef struct {", *(f"  {field}" for field in fields), "} ms_call;"])


def stealing_loop(jobs: int, threads: int, cursor: int) -> str:
    """The head of a loop whose body runs `jobs.begin` to `jobs.end`."""
    piece = max(1, jobs // (_PIECES_PER_THREAD * threads))
    start = f"{{{jobs}, {piece}, {cursor}, 0, 0, 0}}"
    return f"for (ms_jobs jobs = {start}; ms_take(&jobs, call->taken, thread, threads);)"
