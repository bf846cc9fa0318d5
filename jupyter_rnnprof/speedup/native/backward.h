// One worker's walk back through the steps. It forms only the products that a wanted gradient needs.
//
// The team shares the gates' gradients. From them, each member forms its own columns of every other gradient.
#pragma once
#include "cells.h"
#include "rows.h"

enum { BACKWARD_CHUNK = 192, PIECE_ROWS = 256, PIECE_COLUMNS = 128, STEPS_WORTH_STRIPS = 3 };
enum { ROWS_COPIED_TOGETHER = 8 };

typedef struct {
  int64_t capacity, gate_rows;
  float *piece, *w_hh, *x, *h_before; // in strips; w_hh is null for a very short call
  Rows dh, dc, dx;
  Rows input_gates, state_gates; // the team's, and the same rows unless the cell is a GRU
} Backward;

static float *take_strips(Worker *worker, int64_t rows, int64_t columns) {
  return take(&worker->own, strips_in(columns) * strip_stride(rows));
}

static Backward take_backward(Worker *worker) {
  const Call *call = worker->call;
  int64_t rows = divide_up(call->batch_sizes[0], worker->groups), capacity = chunk_capacity(worker, BACKWARD_CHUNK);
  Backward pass = {.capacity = capacity, .gate_rows = gates_of(call->cell) * call->hidden};
  int64_t widest = larger(worker->inputs.most, worker->units.most);
  pass.piece = take_strips(worker, smaller(PIECE_ROWS, pass.gate_rows), smaller(PIECE_COLUMNS, widest));
  if (call->steps >= STEPS_WORTH_STRIPS) pass.w_hh = take_strips(worker, pass.gate_rows, worker->units.most);
  pass.x = take_strips(worker, capacity, worker->inputs.most);
  pass.h_before = take_strips(worker, capacity, worker->units.most);
  pass.dh = take_rows(&worker->own, rows, worker->units.most);
  pass.dc = take_rows(&worker->own, rows, worker->units.most);
  pass.dx = take_rows(&worker->own, capacity, worker->inputs.most);
  pass.input_gates = pass.state_gates =
      take_rows(&worker->team, capacity, pass.gate_rows * (call->cell == GRU ? 2 : 1));
  if (call->cell == GRU && pass.state_gates.start) pass.state_gates.start += pass.gate_rows;
  return pass;
}

// Several rows at a time, so that each visit to a strip fills whole cache lines.
static void weight_to_strips(float *strips, const float *weight, int64_t rows, int64_t width, Share columns) {
  for (int64_t first = 0; first < rows; first += ROWS_COPIED_TOGETHER)
    for (int64_t j = 0; j < columns.count; j += LANES) {
      float *strip = strips + j / LANES * strip_stride(rows);
      for (int64_t row = first; row < smaller(rows, first + ROWS_COPIED_TOGETHER); row++)
        store(strip + row * LANES, load_up_to(weight + row * width + columns.first + j, columns.count - j));
    }
}

// to = gates * weight, in whole vectors: the rows of `to` have room for them. It still lacks the weight.
static Product through_weight(const Backward *pass, Rows gates, int64_t rows, Rows to, Share columns) {
  return (Product){
      .rows = rows,
      .columns = strips_in(columns.count) * LANES,
      .depth = pass->gate_rows,
      .a = gates.start,
      .a_row = gates.stride,
      .a_term = 1,
      .b_strip = strip_stride(pass->gate_rows),
      .c = to.start,
      .c_row = to.stride,
      .addend_row = to.stride,
  };
}

// Lays the weight out a piece at a time. If many rows use each piece, that is as fast as a copy of the whole weight.
static void multiply_by_weight(const Backward *pass, Product whole, const float *weight, int64_t width, Share columns) {
  for (int64_t term = 0; term < whole.depth && whole.rows > 0; term += PIECE_ROWS)
    for (int64_t column = 0; column < columns.count; column += PIECE_COLUMNS) {
      Share part = {.first = columns.first + column, .count = smaller(PIECE_COLUMNS, columns.count - column)};
      Product piece = whole;
      piece.columns = strips_in(part.count) * LANES;
      piece.depth = smaller(PIECE_ROWS, whole.depth - term);
      piece.a += term;
      piece.b = pass->piece;
      piece.b_strip = strip_stride(piece.depth);
      piece.c += column;
      piece.addend = term > 0 || whole.addend ? piece.c : NULL;
      weight_to_strips(pass->piece, weight + term * width, piece.depth, width, part);
      multiply(&piece);
    }
}

// The step's rows follow `done` others in the chunk.
static void step_backward(const Worker *worker, const Backward *pass, Cursor at, int64_t done) {
  const Call *call = worker->call;
  const int64_t rows = rows_at(worker, at.step), first = worker->units.first, units = worker->units.count;
  const int64_t stride = strip_stride(pass->capacity), slots = slots_of(call->cell);
  for (int64_t row = 0; row < rows; row++) {
    int64_t position = position_of(worker, at, row);
    int64_t in_y = (position * call->directions + worker->direction) * call->hidden + first;
    BackwardRow cell = {
        .units = units,
        .hidden = call->hidden,
        .record = record_of(worker, position),
        .y = call->gradients.y ? call->gradients.y + in_y : NULL,
        .h = row_of(pass->dh, row),
        .c = row_of(pass->dc, row),
        .gates = row_of(pass->input_gates, done + row) + first,
    };
    backward_cell(call->cell, cell);
    for (int64_t unit = 0; unit < units; unit += LANES)
      store(pass->h_before + unit / LANES * stride + (done + row) * LANES, slot(cell.record + slots * unit, H_BEFORE));
  }
  wait_for_team(worker);
  int64_t carried = call->gradients.h0 ? rows : smaller(rows, rows_at(worker, at.step + at.by));
  Product product = through_weight(pass, pass->state_gates, carried, pass->dh, worker->units);
  product.a += done * product.a_row;
  product.b = pass->w_hh;
  product.addend = call->cell == GRU ? product.c : NULL;
  product.last_columns_first = at.step & 1;
  if (pass->w_hh) {
    multiply(&product);
  } else {
    multiply_by_weight(pass, product, call->values.weights[worker->direction].w_hh, call->hidden, worker->units);
  }
}

// The steps from `at` to `end`, which have `count` positions. Sums begin with the first chunk, and the others add.
typedef struct {
  Cursor at, end;
  int64_t count;
  bool adds;
} Chunk;

// total += gates^T * values, for some columns of a total that is `width` wide.
static void sum_weight(const Backward *pass, Chunk chunk, Rows gates, const float *values, float *total, int64_t width,
                       Share columns) {
  multiply(&(Product){
      .rows = pass->gate_rows,
      .columns = columns.count,
      .depth = chunk.count,
      .a = gates.start,
      .a_row = 1,
      .a_term = gates.stride,
      .b = values,
      .b_strip = strip_stride(pass->capacity),
      .c = total + columns.first,
      .c_row = width,
      .addend = chunk.adds ? total + columns.first : NULL,
      .addend_row = width,
  });
}

INLINE void put(float *total, Vector value, int64_t count, bool adds) {
  store_up_to(total, adds ? value + load_up_to(total, count) : value, count);
}

// Either total may be null.
static void sum_biases(const Worker *worker, Chunk chunk, Rows gates, float *total, float *twin) {
  const Share units = worker->units;
  if (!total && !twin) return;
  for (int64_t gate = 0; gate < gates_of(worker->call->cell); gate++)
    for (int64_t unit = 0; unit < units.count; unit += LANES) {
      int64_t column = gate * worker->call->hidden + units.first + unit, count = units.count - unit;
      Vector sum = splat(0);
      for (int64_t row = 0; row < chunk.count; row++) sum += load_up_to(row_of(gates, row) + column, count);
      if (total) put(total + column, sum, count, chunk.adds);
      if (twin) put(twin + column, sum, count, chunk.adds);
    }
}

static void sum_parameters(const Worker *worker, const Backward *pass, Chunk chunk) {
  const Call *call = worker->call;
  const Weights totals = worker->weight_gradients;
  if (call->cell == GRU) {
    sum_biases(worker, chunk, pass->input_gates, totals.b_ih, NULL);
    sum_biases(worker, chunk, pass->state_gates, totals.b_hh, NULL);
  } else {
    sum_biases(worker, chunk, pass->input_gates, totals.b_ih, totals.b_hh);
  }
  if (totals.w_hh) sum_weight(pass, chunk, pass->state_gates, pass->h_before, totals.w_hh, call->hidden, worker->units);
  if (!totals.w_ih) return;
  int64_t filled = 0;
  for (Cursor at = chunk.at; at.step != chunk.end.step; at = advance(call, at))
    for (int64_t row = 0, rows = rows_at(worker, at.step); row < rows; row++) {
      const float *x = call->values.x + position_of(worker, at, row) * call->inputs + worker->inputs.first;
      row_to_strips(pass->x, strip_stride(pass->capacity), filled++, x, worker->inputs.count);
    }
  sum_weight(pass, chunk, pass->input_gates, pass->x, totals.w_ih, call->inputs, worker->inputs);
}

static void pass_to_inputs(const Worker *worker, const Backward *pass, Chunk chunk) {
  const Call *call = worker->call;
  const Share inputs = worker->inputs;
  Product product = through_weight(pass, pass->input_gates, chunk.count, pass->dx, inputs);
  multiply_by_weight(pass, product, call->values.weights[worker->direction].w_ih, call->inputs, inputs);
  int64_t done = 0;
  for (Cursor at = chunk.at; at.step != chunk.end.step; at = advance(call, at))
    for (int64_t row = 0, rows = rows_at(worker, at.step); row < rows; row++, done++) {
      float *to = worker->x_gradient + position_of(worker, at, row) * call->inputs + inputs.first;
      for (int64_t j = 0; j < inputs.count; j += LANES)
        put(to + j, load(row_of(pass->dx, done) + j), inputs.count - j, worker->adds_to_x_gradient);
    }
}

static void run_backward(Worker *worker) {
  const Call *call = worker->call;
  const Tensors *gradients = &call->gradients;
  const Weights *weights = &call->values.weights[worker->direction];
  const int64_t rows = rows_at(worker, 0), units = worker->units.count;
  Backward pass = take_backward(worker);
  if (pass.w_hh) weight_to_strips(pass.w_hh, weights->w_hh, pass.gate_rows, call->hidden, worker->units);
  for (int64_t row = 0; row < rows; row++) {
    read_row(row_of(pass.dh, row), gradients->hn, state_offset(worker, row), units);
    read_row(row_of(pass.dc, row), gradients->cn, state_offset(worker, row), units);
  }
  Cursor at = start_walk(call, worker->direction == 0);
  for (bool adds = false; !is_over(call, at); adds = true) {
    Chunk chunk = {at, end_of_chunk(worker, at, pass.capacity), 0, adds};
    for (; at.step != chunk.end.step; at = advance(call, at)) {
      step_backward(worker, &pass, at, chunk.count);
      chunk.count += rows_at(worker, at.step);
    }
    sum_parameters(worker, &pass, chunk);
    if (gradients->x) pass_to_inputs(worker, &pass, chunk);
    wait_for_team(worker);
  }
  for (int64_t row = 0; row < rows; row++) {
    write_row(row_of(pass.dh, row), gradients->h0, state_offset(worker, row), units);
    write_row(row_of(pass.dc, row), gradients->c0, state_offset(worker, row), units);
  }
}
