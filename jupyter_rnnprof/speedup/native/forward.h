// One worker's walk through the steps.
#pragma once
#include "cells.h"
#include "linear.h"

enum { FORWARD_CHUNK = 96, ROWS_WORTH_STRIPS = 16 };

typedef struct {
  int64_t capacity;
  Linear input, recurrent;
  Rows x, from_input, from_state, c;
  // The team's. A member may write the next state while another still reads the last.
  Rows h[2];
} Forward;

static Layout layout_for(int64_t rows, bool in_one_product) {
  return rows < ROWS_WORTH_STRIPS ? IN_PLACE : in_one_product ? IN_PIECES : IN_STRIPS;
}

static Forward take_forward(Worker *worker) {
  const Call *call = worker->call;
  int64_t rows = divide_up(call->batch_sizes[0], worker->groups), capacity = chunk_capacity(worker, FORWARD_CHUNK);
  int64_t columns = gates_of(call->cell) * strips_in(worker->units.most) * LANES;
  Forward pass = {.capacity = capacity};
  pass.input = take_linear(worker, call->inputs, layout_for(call->positions, call->positions <= capacity));
  // A step with one row reads the whole weight for it, in either layout, and gains little from strips.
  int64_t gaining = call->positions - call->steps + call->steps / 8;
  pass.recurrent = take_linear(worker, call->hidden, layout_for(gaining, call->steps == 1));
  pass.x = take_rows(&worker->own, capacity, call->inputs);
  pass.from_input = take_rows(&worker->own, capacity, columns);
  pass.from_state = take_rows(&worker->own, rows, columns);
  pass.c = take_rows(&worker->own, rows, worker->units.most);
  for (int i = 0; i < 2; i++) pass.h[i] = take_rows(&worker->team, rows, call->hidden);
  return pass;
}

static void multiply_inputs(const Worker *worker, const Forward *pass, Cursor at, Cursor end) {
  const Call *call = worker->call;
  int64_t filled = 0;
  for (; at.step != end.step; at = advance(call, at))
    for (int64_t row = 0, rows = rows_at(worker, at.step); row < rows; row++)
      read_row(row_of(pass->x, filled++), call->values.x, position_of(worker, at, row) * call->inputs, call->inputs);
  apply(&pass->input, pass->x, pass->from_input, filled, false);
}

// The step's rows follow `done` others in the chunk.
static void step_forward(const Worker *worker, const Forward *pass, Cursor at, int64_t done) {
  const Call *call = worker->call;
  const int64_t rows = rows_at(worker, at.step), staying = rows_at(worker, at.step + at.by), odd = at.step & 1;
  const int64_t first = worker->units.first, units = worker->units.count;
  apply(&pass->recurrent, pass->h[odd], pass->from_state, rows, odd);
  for (int64_t row = 0; row < rows; row++) {
    int64_t position = position_of(worker, at, row);
    ForwardRow cell = {
        .units = units,
        .from_input = row_of(pass->from_input, done + row),
        .from_state = row_of(pass->from_state, row),
        .h_before = row_of(pass->h[odd], row) + first,
        .h = row_of(pass->h[!odd], row) + first,
        .c = row_of(pass->c, row),
        .record = call->records ? record_of(worker, position) : NULL,
    };
    forward_cell(call->cell, cell);
    write_row(cell.h, call->values.y, (position * call->directions + worker->direction) * call->hidden + first, units);
    if (row < staying) continue;
    write_row(cell.h, call->values.hn, state_offset(worker, row), units);
    write_row(cell.c, call->values.cn, state_offset(worker, row), units);
  }
  wait_for_team(worker);
}

static void run_forward(Worker *worker) {
  const Call *call = worker->call;
  const Weights *weights = &call->values.weights[worker->direction];
  const Share units = worker->units;
  Forward pass = take_forward(worker);
  set_weights(&pass.input, weights->w_ih, weights->b_ih, units.first);
  set_weights(&pass.recurrent, weights->w_hh, weights->b_hh, units.first);
  for (int64_t row = 0; row < rows_at(worker, 0); row++) {
    read_row(row_of(pass.c, row), call->values.c0, state_offset(worker, row), units.count);
    // In reverse, a row may join at an odd step or an even one.
    for (int i = 0; i < 2; i++)
      read_row(row_of(pass.h[i], row) + units.first, call->values.h0, state_offset(worker, row), units.count);
  }
  wait_for_team(worker);
  for (Cursor at = start_walk(call, worker->direction == 1); !is_over(call, at);) {
    Cursor end = end_of_chunk(worker, at, pass.capacity);
    multiply_inputs(worker, &pass, at, end);
    for (int64_t done = 0; at.step != end.step; at = advance(call, at)) {
      step_forward(worker, &pass, at, done);
      done += rows_at(worker, at.step);
    }
  }
}
