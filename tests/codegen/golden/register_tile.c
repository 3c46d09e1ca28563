#include <stdint.h>

#ifndef MS_ENTRY
#define MS_ENTRY
#endif
#define MS_HELPER static inline __attribute__((always_inline, unused))
#ifdef __has_builtin
#define MS_HAS(builtin) __has_builtin(builtin)
#else
#define MS_HAS(builtin) 0
#endif
#ifdef __clang__
#define MS_NEST static __attribute__((noinline))
#define MS_SHUFFLE(mask, x, ...) __builtin_shufflevector(x, x, __VA_ARGS__)
#define MS_BLEND(mask, x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)
#else
/* With mere noinline, gcc 12 can take a nest for one that writes nothing, and drop the call. */
#define MS_NEST static __attribute__((noipa))
#define MS_SHUFFLE(mask, x, ...) __builtin_shuffle(x, (mask){__VA_ARGS__})
#define MS_BLEND(mask, x, y, ...) __builtin_shuffle(x, y, (mask){__VA_ARGS__})
/* The first pass reads and writes back elements beyond a short loop's end, which may be another thread's.
   The second is slow to compile long blocks of addresses. */
#pragma GCC optimize("no-predictive-commoning", "no-tree-bit-ccp", "wrapv", "no-strict-aliasing")
#endif
#define MS_RELOAD __asm__ volatile("" ::: "memory")
#define MS_PARTLY_FILLED(array) __asm__("" : "=m"(array)) /* or a compiler warns that the rest may be read */

/* These warn of style, and of no fault. Each compiler lacks some, hence the first two lines. */
#pragma GCC diagnostic ignored "-Wpragmas"
#pragma GCC diagnostic ignored "-Wunknown-warning-option"
#pragma GCC diagnostic ignored "-Wbitwise-instead-of-logical"
#pragma GCC diagnostic ignored "-Wpsabi"
#pragma GCC diagnostic ignored "-Waggressive-loop-optimizations" /* of iterations that bounds rule out */
#pragma GCC diagnostic ignored "-Wunused-parameter" /* a read may be off in every lane */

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
}

typedef struct {
  int status;
  void *packed, *workspace, *args[3];
  ms_counter done, taken[2];
} ms_call;

typedef float f32x8 __attribute__((vector_size(32)));
typedef float f32x8_u __attribute__((vector_size(32), aligned(4)));
typedef int32_t i32x8 __attribute__((vector_size(32)));

#define ms_splat_f32x8(...) ((float)(__VA_ARGS__) - (f32x8){0})

MS_HELPER i32x8 ms_lt_f32x8(f32x8 a, f32x8 b) {
  return (i32x8)(a < b);
}

MS_HELPER f32x8 ms_select_f32x8(i32x8 mask, f32x8 a, f32x8 b) {
  return (f32x8)((mask & (i32x8)a) | (~mask & (i32x8)b));
}

MS_HELPER f32x8 ms_load4_f32x8(const float *p) {
#if defined(__AVX__) && MS_HAS(__builtin_ia32_maskloadps256)
  return (f32x8)__builtin_ia32_maskloadps256((const f32x8 *)p, (i32x8){-1, -1, -1, -1});
#else
  return (f32x8){p[0], p[1], p[2], p[3]};
#endif
}

MS_HELPER void ms_store4_f32x8(float *p, f32x8 x) {
  __builtin_memcpy(p, &x, 4 * sizeof *p);
}

MS_ENTRY int ms_pack_with(void *const *args, void *packed, void *workspace, int threads, ms_launcher *launch) {
  (void)args, (void)packed, (void)workspace, (void)threads;
  int status = 0;
  return status;
}

MS_ENTRY int ms_pack(void *const *args, void *packed, void *workspace, int threads) {
  return ms_pack_with(args, packed, workspace, threads, ms_openmp);
}

MS_NEST void ms_nest0(const float *restrict in0, const float *restrict in1, float *restrict out0, int64_t begin, int64_t end) {
  for (int64_t i0 = begin; i0 < end; i0++) {
    for (int64_t i1 = 0; i1 < 1; i1++) {
      f32x8 temp0 = {0};
      f32x8 temp1 = {0};
      f32x8 temp2 = {0};
      f32x8 temp3 = {0};
      {
        f32x8 acc0 = {0};
        f32x8 acc1 = {0};
        f32x8 acc2 = {0};
        f32x8 acc3 = {0};
        acc0 = ms_splat_f32x8(0.0f);
        acc1 = ms_splat_f32x8(0.0f);
        acc2 = ms_splat_f32x8(0.0f);
        acc3 = ms_splat_f32x8(0.0f);
        for (int64_t k2 = 0; k2 < 6; k2++) {
          MS_RELOAD;
          const float t0 = in0[12 * i0 + k2];
          const f32x8 t1 = *(const f32x8_u *)&in1[16 * i1 + 20 * k2];
          acc0 = acc0 + (t0 * t1);
          const f32x8 t2 = *(const f32x8_u *)&in1[16 * i1 + 20 * k2 + 8];
          acc1 = acc1 + (t0 * t2);
          const float t3 = in0[12 * i0 + k2 + 6];
          acc2 = acc2 + (t3 * t1);
          acc3 = acc3 + (t3 * t2);
        }
        temp0 = acc0;
        temp1 = acc1;
        temp2 = acc2;
        temp3 = acc3;
      }
      *(f32x8_u *)&out0[40 * i0 + 16 * i1] = ms_select_f32x8(ms_lt_f32x8(temp0, ms_splat_f32x8(0.0f)), ms_splat_f32x8(0.0f), temp0);
      *(f32x8_u *)&out0[40 * i0 + 16 * i1 + 8] = ms_select_f32x8(ms_lt_f32x8(temp1, ms_splat_f32x8(0.0f)), ms_splat_f32x8(0.0f), temp1);
      *(f32x8_u *)&out0[40 * i0 + 16 * i1 + 20] = ms_select_f32x8(ms_lt_f32x8(temp2, ms_splat_f32x8(0.0f)), ms_splat_f32x8(0.0f), temp2);
      *(f32x8_u *)&out0[40 * i0 + 16 * i1 + 28] = ms_select_f32x8(ms_lt_f32x8(temp3, ms_splat_f32x8(0.0f)), ms_splat_f32x8(0.0f), temp3);
    }
    for (int64_t i1 = 1; i1 < 2; i1++) {
      f32x8 temp4 = {0};
      f32x8 temp5 = {0};
      {
        f32x8 acc4 = {0};
        f32x8 acc5 = {0};
        acc4 = ms_splat_f32x8(0.0f);
        acc5 = ms_splat_f32x8(0.0f);
        for (int64_t k2 = 0; k2 < 6; k2++) {
          MS_RELOAD;
          const float t4 = in0[12 * i0 + k2];
          const f32x8 t5 = ms_load4_f32x8(&in1[16 * i1 + 20 * k2]);
          acc4 = acc4 + (t4 * t5);
          const float t6 = in0[12 * i0 + k2 + 6];
          acc5 = acc5 + (t6 * t5);
        }
        temp4 = acc4;
        temp5 = acc5;
      }
      ms_store4_f32x8(&out0[40 * i0 + 16 * i1], ms_select_f32x8(ms_lt_f32x8(temp4, ms_splat_f32x8(0.0f)), ms_splat_f32x8(0.0f), temp4));
      ms_store4_f32x8(&out0[40 * i0 + 16 * i1 + 20], ms_select_f32x8(ms_lt_f32x8(temp5, ms_splat_f32x8(0.0f)), ms_splat_f32x8(0.0f), temp5));
    }
  }
}

static void ms_run_team(void *context, int64_t thread, int64_t threads) {
  ms_call *const call = context;
  void *const *const args = call->args, *const packed = call->packed, *const workspace = call->workspace;
  (void)args, (void)packed, (void)workspace;
  int status = 0;
  for (ms_jobs jobs = {0, 4, 4, 1, 0, 0, 0, 0}; ms_take(&jobs, call->taken, &call->done, thread, threads, thread == 0);) ms_nest0(args[0], args[1], args[2], jobs.begin, jobs.end);
  if (status) __atomic_store_n(&call->status, status, __ATOMIC_RELAXED);
}

MS_ENTRY int ms_run_with(void *const *args, void *packed, void *workspace, int threads, ms_launcher *launch) {
  (void)args, (void)packed, (void)workspace, (void)threads;
  int status = 0;
  ms_call call = {.status = status, .packed = packed, .workspace = workspace};
  __builtin_memcpy(call.args, args, sizeof call.args);
  if (threads > 1) launch(ms_run_team, &call, threads);
  else ms_run_team(&call, 0, 1);
  status = call.status;
  return status;
}

MS_ENTRY int ms_run(void *const *args, void *packed, void *workspace, int threads) {
  return ms_run_with(args, packed, workspace, threads, ms_openmp);
}
