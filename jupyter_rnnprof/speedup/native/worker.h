// One thread's part of a pass.
//
// Directions are independent, and so are rows. A team takes one direction and one group of rows: every `groups`-th,
// so that all groups have long rows and short ones. A team's members divide the hidden units, and meet at every step.
#pragma once
#include <stddef.h>

#include "call.h"
#include "threads.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) ((void)0)
#endif

// In floats: a cache line, and the unit in which members divide columns.
enum { LINE = 16, GRAIN = 32 };

// Scratch memory, handed out in order. With no `start`, it only adds up what is asked for.
typedef struct {
  float *start;
  int64_t used;
} Arena;

static inline float *take(Arena *arena, int64_t floats) {
  float *taken = arena->start ? arena->start + arena->used : NULL;
  arena->used += (divide_up(floats, LINE) + 1) * LINE;
  if (taken) ASAN_POISON_MEMORY_REGION(taken + floats, LINE * sizeof(float));
  return taken;
}

// Room for so many floats in an odd number of cache lines, so that rows this far apart fall in different cache sets.
static inline int64_t stride_for(int64_t floats) { return (divide_up(floats, LINE) | 1) * LINE; }

typedef struct {
  int64_t first, count, most; // `most` is the largest count of any member
} Share;

static inline Share share_of(int64_t columns, int64_t member, int64_t members) {
  int64_t grains = divide_up(columns, GRAIN), first = grains * member / members * GRAIN;
  int64_t end = smaller(columns, grains * (member + 1) / members * GRAIN);
  return (Share){first, end - first, smaller(columns, divide_up(grains, members) * GRAIN)};
}

typedef struct {
  const Call *call;
  int64_t direction, group, groups, members;
  Share units, inputs;
  Barrier *barrier;
  Arena own, team;
  // Where a backward pass puts its sums. Those that several teams form go to spare memory, and are added up later.
  Weights weight_gradients;
  float *x_gradient;
  bool adds_to_x_gradient;
} Worker;

static inline void wait_for_team(const Worker *worker) { wait_for_all(worker->barrier, worker->members); }

// How many of the team's rows have this step.
static inline int64_t rows_at(const Worker *worker, int64_t step) {
  if (step < 0 || step >= worker->call->steps) return 0;
  int64_t size = worker->call->batch_sizes[step];
  return worker->groups == 1 ? size : divide_up(size - worker->group, worker->groups);
}

// Where the state of one of the team's rows begins in h0, hn and the like, for this member's units.
static inline int64_t state_offset(const Worker *worker, int64_t row) {
  const Call *call = worker->call;
  int64_t in_batch = worker->group + row * worker->groups;
  return (worker->direction * call->batch_sizes[0] + in_batch) * call->hidden + worker->units.first;
}

// A place on a walk through the steps, which goes `by` 1 or -1. `start` is the step's first packed position.
typedef struct {
  int64_t step, start, by;
} Cursor;

static inline Cursor start_walk(const Call *call, bool from_end) {
  if (!from_end) return (Cursor){0, 0, 1};
  return (Cursor){call->steps - 1, call->positions - call->batch_sizes[call->steps - 1], -1};
}

static inline bool is_over(const Call *call, Cursor cursor) { return cursor.step < 0 || cursor.step >= call->steps; }

static inline Cursor advance(const Call *call, Cursor cursor) {
  if (cursor.by > 0) cursor.start += call->batch_sizes[cursor.step];
  if (cursor.by < 0 && cursor.step > 0) cursor.start -= call->batch_sizes[cursor.step - 1];
  cursor.step += cursor.by;
  return cursor;
}

static inline int64_t position_of(const Worker *worker, Cursor cursor, int64_t row) {
  return cursor.start + worker->group + row * worker->groups;
}

// Products that do not depend on the state are formed for a chunk of steps at a time, which stays in the cache.
static inline int64_t chunk_capacity(const Worker *worker, int64_t wanted) {
  const Call *call = worker->call;
  return larger(divide_up(call->batch_sizes[0], worker->groups), smaller(wanted, call->positions));
}

static inline Cursor end_of_chunk(const Worker *worker, Cursor cursor, int64_t capacity) {
  while (!is_over(worker->call, cursor) && (capacity -= rows_at(worker, cursor.step)) >= 0)
    cursor = advance(worker->call, cursor);
  return cursor;
}

// loops.c, as compiled for one instruction set.
typedef struct {
  int64_t (*record_floats)(const Call *call);
  void (*measure)(Worker *worker); // takes from the worker's arenas what `run` will
  void (*run)(Worker *worker);
} Loops;

extern const Loops portable_loops, avx2_loops, avx512_loops;
