// Compiled once for each instruction set, with LANES as its vectors' length and LOOPS as the name to define.
#include <assert.h>

#include "backward.h"
#include "forward.h"

static void measure(Worker *worker) {
  if (worker->call->backward) {
    take_backward(worker);
  } else {
    take_forward(worker);
  }
}

static bool wants_a_gradient(const Worker *worker) {
  const Tensors *wanted = &worker->call->gradients;
  const Weights *weights = &wanted->weights[worker->direction];
  return wanted->x || wanted->h0 || wanted->c0 || weights->w_ih || weights->w_hh || weights->b_ih || weights->b_hh;
}

static void run(Worker *worker) {
  assert(worker->own.start && worker->team.start);
  if (!worker->call->backward) {
    run_forward(worker);
  } else if (wants_a_gradient(worker)) {
    run_backward(worker);
  }
}

const Loops LOOPS = {record_floats, measure, run};
