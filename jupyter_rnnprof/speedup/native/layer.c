// The library's entry points: they divide one pass through one layer among threads.
#include <assert.h>
#include <string.h>
#include <sys/mman.h>

#include "worker.h"

#define EXPORTED __attribute__((visibility("default")))

// In MACs: the least that pays for waking a thread, and for a meeting of the team at every step.
enum { WORK_WORTH_A_THREAD = 400000, WORK_WORTH_A_MEETING = 60000 };
enum { ROWS_WORTH_A_GROUP = 4 };

typedef struct {
  const Call *call;
  const Loops *loops;
  // `sides` directions run at once, each on `groups` teams of `members` threads.
  int64_t sides, groups, members, first_direction;
  int64_t own_floats, team_floats, weight_floats;
  float *barriers, *own, *team, *spare_weights, *spare_x;
} Schedule;

EXPORTED bool rnn_supports(int64_t instructions) {
#ifdef __x86_64__
  bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (instructions == AVX2) return has_avx2;
  if (instructions == AVX512) return has_avx2 && __builtin_cpu_supports("avx512f");
#endif
  return instructions == PORTABLE;
}

static const Loops *loops_for(const Call *call) {
#ifdef __x86_64__
  if (call->instructions != PORTABLE) return call->instructions == AVX2 ? &avx2_loops : &avx512_loops;
#endif
  (void)call;
  return &portable_loops;
}

static void divide_work(Schedule *schedule) {
  const Call *call = schedule->call;
  const int64_t gate_rows = gates_of(call->cell) * call->hidden, depth = call->inputs + call->hidden;
  const int64_t work = call->positions * gate_rows * depth;
  const int64_t threads = larger(1, smaller(call->threads, call->directions * work / WORK_WORTH_A_THREAD));
  const int64_t most_members =
      larger(1, smaller(divide_up(call->hidden, GRAIN), work / call->steps / WORK_WORTH_A_MEETING));
  // Each group has its own copy of the weights and of their gradients, which must stay small beside its records.
  const int64_t most_groups =
      larger(1, smaller(call->batch_sizes[0] / ROWS_WORTH_A_GROUP, call->positions / depth / 2));
  int64_t most_busy = 0;
  // Of the divisions that keep most threads busy, the first needs the fewest meetings.
  for (int64_t sides = smaller(call->directions, threads); sides > 0; sides--)
    for (int64_t groups = smaller(most_groups, threads / sides); groups > 0; groups--) {
      int64_t members = larger(1, smaller(most_members / groups, threads / sides / groups));
      if (sides * groups * members <= most_busy) continue;
      most_busy = sides * groups * members;
      schedule->sides = sides;
      schedule->groups = groups;
      schedule->members = members;
    }
}

static Worker worker_for(const Schedule *schedule, int64_t team, int64_t member) {
  const Call *call = schedule->call;
  return (Worker){
      .call = call,
      .direction = schedule->first_direction + team / schedule->groups,
      .group = team % schedule->groups,
      .groups = schedule->groups,
      .members = schedule->members,
      .units = share_of(call->hidden, member, schedule->members),
      .inputs = share_of(call->inputs, member, schedule->members),
  };
}

static Schedule make_schedule(const Call *call, Arena *scratch) {
  Schedule schedule = {.call = call, .loops = loops_for(call), .sides = 1, .groups = 1, .members = 1};
  divide_work(&schedule);
  Worker any = worker_for(&schedule, 0, 0);
  schedule.loops->measure(&any);
  schedule.own_floats = any.own.used;
  schedule.team_floats = any.team.used;
  if (call->backward) schedule.weight_floats = gates_of(call->cell) * call->hidden * (call->inputs + call->hidden + 2);
  const int64_t teams = schedule.sides * schedule.groups;
  schedule.barriers = take(scratch, teams * LINE);
  schedule.own = take(scratch, teams * schedule.members * schedule.own_floats);
  schedule.team = take(scratch, teams * schedule.team_floats);
  schedule.spare_weights = take(scratch, (teams - schedule.sides) * schedule.weight_floats);
  if (call->gradients.x && schedule.sides == 2) schedule.spare_x = take(scratch, call->positions * call->inputs);
  return schedule;
}

// Where a group sums the weights' gradients that are wanted. The first does so in the tensors themselves.
static Weights weight_gradients(const Schedule *schedule, int64_t side, int64_t group) {
  const Call *call = schedule->call;
  const Weights wanted = call->gradients.weights[schedule->first_direction + side];
  if (group == 0) return wanted;
  const int64_t rows = gates_of(call->cell) * call->hidden;
  float *w_ih = schedule->spare_weights + (side * (schedule->groups - 1) + group - 1) * schedule->weight_floats;
  float *w_hh = w_ih + rows * call->inputs, *b_ih = w_hh + rows * call->hidden, *b_hh = b_ih + rows;
  return (Weights){wanted.w_ih ? w_ih : NULL, wanted.w_hh ? w_hh : NULL, wanted.b_ih ? b_ih : NULL,
                   wanted.b_hh ? b_hh : NULL};
}

static int64_t busy_threads(const Schedule *schedule) { return schedule->sides * schedule->groups * schedule->members; }

static void run_worker(void *context, int64_t thread) {
  const Schedule *schedule = context;
  if (thread >= busy_threads(schedule)) return;
  const int64_t team = thread / schedule->members, side = team / schedule->groups;
  Worker worker = worker_for(schedule, team, thread % schedule->members);
  worker.barrier = (Barrier *)(schedule->barriers + team * LINE);
  worker.own.start = schedule->own + thread * schedule->own_floats;
  worker.team.start = schedule->team + team * schedule->team_floats;
  worker.weight_gradients = weight_gradients(schedule, side, worker.group);
  worker.x_gradient = side == 0 ? schedule->call->gradients.x : schedule->spare_x;
  worker.adds_to_x_gradient = schedule->first_direction == 1;
  schedule->loops->run(&worker);
}

static void add_share(float *restrict total, const float *restrict part, int64_t floats, int64_t thread, int64_t of) {
  if (!total || !part) return;
  const Share share = share_of(floats, thread, of);
  for (int64_t i = share.first; i < share.first + share.count; i++) total[i] += part[i];
}

// Always in the same order, so that a run repeats exactly.
static void add_spares(void *context, int64_t thread) {
  const Schedule *schedule = context;
  const Call *call = schedule->call;
  const int64_t rows = gates_of(call->cell) * call->hidden, threads = call->threads;
  add_share(call->gradients.x, schedule->spare_x, call->positions * call->inputs, thread, threads);
  for (int64_t side = 0; side < schedule->sides; side++)
    for (int64_t group = 1; group < schedule->groups; group++) {
      Weights total = weight_gradients(schedule, side, 0), part = weight_gradients(schedule, side, group);
      add_share(total.w_ih, part.w_ih, rows * call->inputs, thread, threads);
      add_share(total.w_hh, part.w_hh, rows * call->hidden, thread, threads);
      add_share(total.b_ih, part.b_ih, rows, thread, threads);
      add_share(total.b_hh, part.b_hh, rows, thread, threads);
    }
}

// Linux hands out fresh memory 4 kB at a time, and those faults can cost as much as a small layer's arithmetic.
// NumPy asks the same for its arrays, from the same size.
static void ask_for_huge_pages(float *start, int64_t floats) {
#ifdef MADV_HUGEPAGE
  const int64_t huge_page = 2 << 20, bytes = floats * (int64_t)sizeof(float);
  const int64_t skip = (int64_t)(-(uintptr_t)start % huge_page);
  if (start && bytes >= 2 * huge_page)
    madvise((char *)start + skip, (bytes - skip) / huge_page * huge_page, MADV_HUGEPAGE);
#else
  (void)start, (void)floats;
#endif
}

EXPORTED void rnn_measure(Call *call) {
  Arena scratch = {0};
  Schedule schedule = make_schedule(call, &scratch);
  call->scratch_floats = scratch.used;
  call->record_floats = call->directions * call->positions * schedule.loops->record_floats(call);
}

// Returns false if the threads could not be had. The call can then be made again with one.
EXPORTED bool rnn_run(const Call *call) {
  Arena scratch = {.start = call->scratch};
  Schedule schedule = make_schedule(call, &scratch);
  assert(schedule.barriers);
  memset(schedule.barriers, 0, schedule.sides * schedule.groups * LINE * sizeof(float));
  ask_for_huge_pages(call->scratch, call->scratch_floats);
  ask_for_huge_pages(call->backward ? NULL : call->records, call->record_floats);
  ask_for_huge_pages(call->values.y, call->positions * call->directions * call->hidden);
  ask_for_huge_pages(call->gradients.x, call->positions * call->inputs);
  // OpenMP ends the workers that a smaller region leaves out, and PyTorch's next operator would start them again.
  const int64_t threads = busy_threads(&schedule) > 1 ? call->threads : 1;
  const bool has_spares = call->backward && (schedule.spare_x || schedule.groups > 1);
  bool ran = true;
  for (; ran && schedule.first_direction < call->directions; schedule.first_direction += schedule.sides)
    ran = run_together(run_worker, &schedule, threads) && (!has_spares || run_together(add_spares, &schedule, threads));
  ASAN_UNPOISON_MEMORY_REGION(call->scratch, call->scratch_floats * sizeof(float));
  return ran;
}
