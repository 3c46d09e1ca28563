/* Threads that wait for kernels by spinning. OpenMP makes system calls in every region, and so takes
 * several microseconds to start one, which is more than a small kernel's whole time. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <time.h>

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_SEQ_CST)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_SEQ_CST)
#define SWAP(place, from, to) __sync_bool_compare_and_swap(&(place), from, to)

/* Waking a thread takes tens of microseconds, so spinning for longer than that would save little. */
enum { MOST_THREADS = 4096, SPIN_NANOSECONDS = 50000, SPINS_PER_LOOK = 64 };
enum { IDLE, INVITED, WORKING };

/* Must complete its work with any of the threads absent, except thread 0. */
typedef void Task(void *context, int64_t thread, int64_t threads);

typedef struct {
    _Alignas(128) int state;
    Task *task;
    void *context;
    int threads, callers_cpu, is_asleep;
} Helper;

static Helper helpers[MOST_THREADS]; /* by thread; the caller is thread 0 */
static int started = 1, is_lent;
static pthread_mutex_t bed = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t bell = PTHREAD_COND_INITIALIZER;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

/* Whether the helper's state came to be `awaited` within the time for spinning. */
static int spin_until(Helper *helper, int awaited) {
    for (int64_t turn = 1, deadline = 0; LOAD(helper->state) != awaited; turn++) {
        if (turn == SPINS_PER_LOOK) deadline = now() + SPIN_NANOSECONDS;
        if (turn % SPINS_PER_LOOK == 0 && now() > deadline) return 0;
#if defined(__aarch64__)
        __asm__ volatile("isb");
#else
        __builtin_ia32_pause();
#endif
    }
    return 1;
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

static void await_invitation(Helper *self) {
    while (!spin_until(self, INVITED)) {
        pthread_mutex_lock(&bed);
        STORE(self->is_asleep, 1);
        if (LOAD(self->state) != INVITED) pthread_cond_wait(&bell, &bed);
        STORE(self->is_asleep, 0);
        pthread_mutex_unlock(&bed);
        leave(LOAD(self->callers_cpu));
    }
}

static void *serve(void *helper) {
    for (Helper *self = helper;;) {
        await_invitation(self);
        leave(LOAD(self->callers_cpu)); /* before it accepts, since the other core may be busy */
        if (!SWAP(self->state, INVITED, WORKING)) continue;
        self->task(self->context, self - helpers, self->threads);
        __atomic_store_n(&self->state, IDLE, __ATOMIC_RELEASE);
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
        helper->task = task, helper->context = context, helper->threads = threads, helper->callers_cpu = cpu;
        STORE(helper->state, INVITED);
        is_any_asleep |= LOAD(helper->is_asleep);
    }
    if (is_any_asleep) {
        pthread_mutex_lock(&bed);
        pthread_mutex_unlock(&bed);
        pthread_cond_broadcast(&bell);
    }
    task(context, 0, threads);
    for (Helper *helper = helpers + 1; helper < helpers + threads; helper++)
        if (LOAD(helper->state) != INVITED || !SWAP(helper->state, INVITED, IDLE))
            while (!spin_until(helper, IDLE)) sched_yield();
}
