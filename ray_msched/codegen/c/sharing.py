"""How a kernel's threads start, meet, and share the iterations of a parallel loop.

Each starts on a range of its own, so its data stays in its cache from call to call. When it is done it takes
what the others have left. A nest ends when its iterations are done, whoever did them, so a thread that has no
core holds nobody up, and one that comes late joins in.
"""

from __future__ import annotations

from ray_msched.codegen.c.names import Names
from ray_msched.codegen.lower import Nest
from ray_msched.ir.index import Index, piecewise
from ray_msched.ir.pieces import FAR, Piece

_PIECES_PER_THREAD = 16
_LEAST_OPERATIONS_PER_THREAD = 100_000  # a few microseconds: in less, pieces cost more than they save

TEAM = """\
typedef void ms_task(void *context, int64_t thread, int64_t threads);
typedef void ms_launcher(ms_task *task, void *context, int threads);

#ifdef _OPENMP
int omp_get_thread_num(void), omp_get_num_threads(void);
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

/* Counts iterations through all the nests of a call, so it never needs a reset. */
typedef struct { int64_t count __attribute__((aligned(64))); } ms_counter;
typedef struct { int64_t before, count, piece, reach, visited, begin, end, done; } ms_jobs;

/* Claims more iterations, from as many ranges as are in reach. With none left, waits for the nest's end. */
static inline int ms_take(ms_jobs *jobs, ms_counter *taken, ms_counter *done, int64_t thread, int64_t threads,
                          int waits) {
  for (uint32_t turn = 1;; turn++) {
    for (; jobs->visited < threads && jobs->visited < jobs->reach; jobs->visited++) {
      const int64_t owner = thread + jobs->visited - (thread + jobs->visited < threads ? 0 : threads);
      const int64_t first = jobs->count * owner / threads, last = jobs->count * (owner + 1) / threads;
      int64_t seen = __atomic_load_n(&taken[owner].count, __ATOMIC_RELAXED);
      while ((jobs->begin = seen - jobs->before > first ? seen - jobs->before : first) < last) {
        jobs->end = jobs->begin + jobs->piece < last ? jobs->begin + jobs->piece : last;
        if (__atomic_compare_exchange_n(&taken[owner].count, &seen, jobs->before + jobs->end, 0,
                                        __ATOMIC_RELAXED, __ATOMIC_RELAXED))
          return jobs->done += jobs->end - jobs->begin, 1;
      }
    }
    if (jobs->done) __atomic_fetch_add(&done->count, jobs->done, __ATOMIC_RELEASE), jobs->done = 0;
    if (!waits || __atomic_load_n(&done->count, __ATOMIC_ACQUIRE) >= jobs->before + jobs->count) return 0;
    if (turn == 2048) jobs->reach = threads; /* after about a microsecond, a thread counts as absent */
#ifdef _OPENMP
    if (turn % 262144 == 0) sched_yield();
#endif
  }
}"""


def call_type(arguments: int, threads: int) -> str:
    """What the threads of one call share.

    It holds the arguments themselves, since each pointer followed into the caller's cache is a wait.
    """
    fields = [
        "int status;",
        f"void *packed, *workspace, *args[{arguments}];",
        f"ms_counter done, taken[{threads}];",
    ]
    return "\n".join(["typedef struct {", *(f"  {field}" for field in fields), "} ms_call;"])


def sharing_loop(nest: Nest, before: Index, threads: int, is_last: bool, names: Names) -> str:
    """The head of a loop whose body runs `jobs.begin` to `jobs.end`, after nests of `before` jobs in all."""
    jobs = nest.parallel_extent or 1
    is_long = jobs > 2 * threads and nest.operations >= _LEAST_OPERATIONS_PER_THREAD * threads
    piece, reach = (nest.jobs // (_PIECES_PER_THREAD * threads), 4) if is_long else (nest.jobs, 1)
    piece = piecewise(piece, (Piece(-FAR, 0, 1), Piece(1, 1, 0)))
    numbers = ", ".join(map(names.index, (before, nest.jobs, piece)))
    # A serial nest is the first thread's, whose range is all of it if there seem to be no others.
    place = "thread, threads" if nest.parallel_extent else "0, thread == 0"
    take = f"ms_take(&jobs, call->taken, &call->done, {place}, {'thread == 0' if is_last else 1})"
    return f"for (ms_jobs jobs = {{{numbers}, {reach}, 0, 0, 0, 0}}; {take};)"
