#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <stddef.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

enum { SPINS_BEFORE_YIELDING = 500 };

// PyTorch's OpenMP workers spin for a while after each operator, so threads of our own would fight them for the cores.
static struct {
  void (*parallel)(void (*)(void *), void *, unsigned, unsigned);
  int (*thread)(void);
  int (*count)(void);
} openmp;

__attribute__((visibility("default"))) void rnn_use_openmp(void (*parallel)(void (*)(void *), void *, unsigned,
                                                                            unsigned),
                                                           int (*thread)(void), int (*count)(void)) {
  openmp.parallel = parallel;
  openmp.thread = thread;
  openmp.count = count;
}

enum { UNDECIDED, COMPLETE, INCOMPLETE };

typedef struct {
  Task *task;
  void *context;
  int64_t count;
  atomic_int crew, tickets;
} Job;

// A vanishing gradient passes through the denormal numbers, on which many x86 cores are a hundred times slower.
static void run_without_denormals(const Job *job, int64_t thread) {
#ifdef __x86_64__
  enum { DENORMALS_ARE_ZERO = 0x40 };
  unsigned callers = _mm_getcsr();
  _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | DENORMALS_ARE_ZERO);
  job->task(job->context, thread);
  _mm_setcsr(callers);
#else
  job->task(job->context, thread);
#endif
}

static void wait_for_change(atomic_int *value, int old) {
  for (int64_t spins = 0; atomic_load_explicit(value, memory_order_acquire) == old; spins++) {
    if (spins >= SPINS_BEFORE_YIELDING) sched_yield();
#ifdef __x86_64__
    _mm_pause();
#endif
  }
}

void wait_for_all(Barrier *barrier, int64_t count) {
  if (count == 1) return;
  int round = atomic_load(&barrier->round);
  if (atomic_fetch_add(&barrier->arrived, 1) + 1 < count) {
    wait_for_change(&barrier->round, round);
  } else {
    atomic_store_explicit(&barrier->arrived, 0, memory_order_relaxed);
    atomic_store_explicit(&barrier->round, !round, memory_order_release);
  }
}

static void on_openmp_thread(void *argument) {
  Job *job = argument;
  if (openmp.count() != job->count) return;
  atomic_store(&job->crew, COMPLETE);
  run_without_denormals(job, openmp.thread());
}

static void *on_own_thread(void *argument) {
  Job *job = argument;
  wait_for_change(&job->crew, UNDECIDED);
  if (atomic_load(&job->crew) == COMPLETE) run_without_denormals(job, atomic_fetch_add(&job->tickets, 1));
  return NULL;
}

static void start_own_threads(Job *job) {
  pthread_t threads[job->count];
  int64_t started = 1;
  while (started < job->count && pthread_create(&threads[started], NULL, on_own_thread, job) == 0) started++;
  atomic_store(&job->crew, started == job->count ? COMPLETE : INCOMPLETE);
  on_own_thread(job);
  while (--started > 0) pthread_join(threads[started], NULL);
}

bool run_together(Task *task, void *context, int64_t count) {
  Job job = {.task = task, .context = context, .count = count};
  if (count > 1 && openmp.parallel) {
    openmp.parallel(on_openmp_thread, &job, (unsigned)count, 0);
  } else {
    start_own_threads(&job);
  }
  return atomic_load(&job.crew) == COMPLETE;
}
