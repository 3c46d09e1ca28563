/* Threads that wait for kernels by spinning. OpenMP makes system calls in every region, and so takes
 * several microseconds to start one, which is more than a small kernel's whole time. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_SEQ_CST)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_SEQ_CST)

enum { MOST_THREADS = 4096, SPINS_PER_YIELD = 1024, YIELDS_BEFORE_SLEEP = 64 }; /* about a millisecond */

typedef void Task(void *context, int64_t thread, int64_t threads);

typedef struct {
    _Alignas(128) Task *task; /* null while the helper is idle */
    void *context;
    int threads, callers_cpu, is_asleep;
} Helper;

static Helper helpers[MOST_THREADS]; /* by thread; the caller is thread 0 */
static int started = 1, is_lent;
static pthread_mutex_t bed = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t bell = PTHREAD_COND_INITIALIZER;

static void spin(unsigned long turn) {
    if (turn % SPINS_PER_YIELD == 0) sched_yield();
#if defined(__aarch64__)
    __asm__ volatile("isb");
#else
    __builtin_ia32_pause();
#endif
}

#ifdef __linux__
static int current_cpu(void) { return sched_getcpu(); }

/* A thread often wakes on its waker's core, where the two would take turns. It moves, but is not pinned. */
static void leave(int cpu) {
    cpu_set_t allowed, others;
    if (cpu < 0 || cpu != current_cpu() || sched_getaffinity(0, sizeof allowed, &allowed)) return;
    others = allowed;
    CPU_CLR(cpu, &others);
    if (sched_setaffinity(0, sizeof others, &others) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
static int current_cpu(void) { return -1; }
static void leave(int cpu) { (void)cpu; }
#endif

static void await_task(Helper *self) {
    for (unsigned long turn = 1; turn < SPINS_PER_YIELD * YIELDS_BEFORE_SLEEP; spin(turn++))
        if (LOAD(self->task)) return;
    pthread_mutex_lock(&bed);
    STORE(self->is_asleep, 1);
    while (!LOAD(self->task)) pthread_cond_wait(&bell, &bed);
    STORE(self->is_asleep, 0);
    pthread_mutex_unlock(&bed);
}

static void *serve(void *helper) {
    for (Helper *self = helper;; __atomic_store_n(&self->task, 0, __ATOMIC_RELEASE)) {
        await_task(self);
        leave(self->callers_cpu);
        self->task(self->context, self - helpers, self->threads);
    }
    return 0;
}

static void start_helpers(int threads) {
    sigset_t all, callers;
    pthread_t thread;
    sigfillset(&all); /* signals are for Python's threads */
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    while (started < threads && pthread_create(&thread, 0, serve, &helpers[started]) == 0) started++;
    pthread_sigmask(SIG_SETMASK, &callers, 0);
}

/* The pool serves one call at a time. The GIL guards these two. */
static int borrow_pool(void) { return is_lent ? 0 : (is_lent = 1); }
static void return_pool(void) { is_lent = 0; }

static void launch_on_pool(Task *task, void *context, int threads) {
    if (started < threads) start_helpers(threads);
    if (started < threads) threads = started;
    int cpu = current_cpu(), is_any_asleep = 0;
    for (Helper *helper = helpers + 1; helper < helpers + threads; helper++) {
        helper->context = context, helper->threads = threads, helper->callers_cpu = cpu;
        STORE(helper->task, task);
        is_any_asleep |= LOAD(helper->is_asleep);
    }
    if (is_any_asleep) {
        pthread_mutex_lock(&bed);
        pthread_mutex_unlock(&bed);
        pthread_cond_broadcast(&bell);
        sched_yield(); /* so that one which woke on this core can leave it */
    }
    task(context, 0, threads);
    for (Helper *helper = helpers + 1; helper < helpers + threads; helper++)
        for (unsigned long turn = 1; LOAD(helper->task); turn++) spin(turn);
}
