"""How threads share the iterations of a parallel loop.

Each starts on a range of its own, so its data stays in its cache from call to call. When it is done it
takes what its neighbours have left, so that a slow or busy core does not hold the others up.
"""

from __future__ import annotations

CURSORS_PER_THREAD = 8  # one cache line, with a cursor for each loop that is shared this way
_PIECES_PER_THREAD = 16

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


def is_worth_stealing(jobs: int, threads: int) -> bool:
    return jobs > 2 * threads


def cursors_declaration(threads: int) -> str:
    return f"ms_cursors taken[{threads}] __attribute__((aligned(64))) = {{{{0}}}};"


def stealing_loop(jobs: int, threads: int, cursor: int) -> str:
    """The head of a loop whose body runs `jobs.begin` to `jobs.end`."""
    piece = max(1, jobs // (_PIECES_PER_THREAD * threads))
    start = f"{{{jobs}, {piece}, {cursor}, 0, 0, 0}}"
    return f"for (ms_jobs jobs = {start}; ms_take(&jobs, taken, thread, threads);)"
