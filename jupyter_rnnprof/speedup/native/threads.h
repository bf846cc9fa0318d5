// Running one function on several threads at once.
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

typedef void Task(void *context, int64_t thread);

// Runs the task on `count` threads side by side. If so many cannot be had, it runs nothing and returns false.
bool run_together(Task *task, void *context, int64_t count);

// All zeros is a fresh one.
typedef struct {
  atomic_int arrived, round;
} Barrier;

void wait_for_all(Barrier *barrier, int64_t count);
