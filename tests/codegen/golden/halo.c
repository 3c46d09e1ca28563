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

MS_HELPER int64_t ms_minimum_i64(int64_t a, int64_t b) {
  return a < b ? a : b;
}

MS_ENTRY int ms_pack(void *const *args, void *packed, void *workspace, int threads) {
  (void)args, (void)packed, (void)workspace, (void)threads;
  int status = 0;
  return status;
}

MS_NEST void ms_nest0(const float *restrict in0, float *restrict out0) {
  for (int64_t i0 = 0; i0 < 3; i0++) {
    float temp0[10] __attribute__((aligned(64)));
    MS_PARTLY_FILLED(temp0);
    for (int64_t i1 = 0; i1 < ms_minimum_i64(10, -8 * i0 + 22); i1++) {
      temp0[i1] = in0[8 * i0 + i1] * 2.0f;
    }
    for (int64_t i1 = 0; i1 < ms_minimum_i64(8, -8 * i0 + 20); i1++) {
      out0[8 * i0 + i1] = temp0[i1] + temp0[i1 + 2];
    }
  }
}

MS_ENTRY int ms_run(void *const *args, void *packed, void *workspace, int threads) {
  (void)args, (void)packed, (void)workspace, (void)threads;
  int status = 0;
  ms_nest0(args[0], args[1]);
  return status;
}
