// One member's part of a forward product: rows * weight^T + bias, for its own hidden units.
//
// A row of results has a vector for each gate of the first LANES units, then the same for the next LANES, and so on.
#pragma once
#include "product.h"
#include "rows.h"

typedef struct {
  const float *weight; // from this member's first unit
  int64_t depth, gates, hidden, units;
  float *bias, *strips; // with no strips, the weight is read where it lies
} Linear;

static Linear take_linear(Worker *worker, int64_t depth, bool in_strips) {
  Linear linear = {.depth = depth,
                   .gates = gates_of(worker->call->cell),
                   .hidden = worker->call->hidden,
                   .units = worker->units.count};
  int64_t strips = linear.gates * strips_in(worker->units.most);
  linear.bias = take(&worker->own, strips * LANES);
  linear.strips = in_strips ? take(&worker->own, strips * strip_stride(depth)) : NULL;
  return linear;
}

// The weight's rows for one gate of LANES units. Lanes beyond the last unit repeat it, and their results go unused.
INLINE void find_rows(const Linear *linear, int64_t unit, int64_t gate, const float *rows[LANES]) {
  UNROLLED for (int i = 0; i < LANES; i++)
    rows[i] = linear->weight + (gate * linear->hidden + smaller(unit + i, linear->units - 1)) * linear->depth;
}

static void fill_strip(float *strip, const float *rows[LANES], int64_t depth) {
  int64_t term = 0;
  for (; term + LANES <= depth; term += LANES) {
    Vector square[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(rows[i] + term);
    transpose(square);
    UNROLLED for (int i = 0; i < LANES; i++) store(strip + (term + i) * LANES, square[i]);
  }
  for (; term < depth; term++)
    for (int i = 0; i < LANES; i++) strip[term * LANES + i] = rows[i][term];
}

static void set_weights(Linear *linear, const float *weight, const float *bias, int64_t first_unit) {
  linear->weight = weight + first_unit * linear->depth;
  for (int64_t unit = 0, strip = 0; unit < linear->units; unit += LANES)
    for (int64_t gate = 0; gate < linear->gates; gate++, strip++) {
      int64_t at = gate * linear->hidden + first_unit + unit;
      store(linear->bias + strip * LANES, bias ? load_up_to(bias + at, linear->units - unit) : splat(0));
      if (!linear->strips) continue;
      const float *rows[LANES];
      find_rows(linear, unit, gate, rows);
      fill_strip(linear->strips + strip * strip_stride(linear->depth), rows, linear->depth);
    }
}

INLINE Vector dot_each(const float *a, const float *rows[LANES], int64_t depth) {
  Vector sums[LANES];
  UNROLLED for (int i = 0; i < LANES; i++) sums[i] = splat(0);
  int64_t term = 0;
  for (; term + LANES <= depth; term += LANES)
    UNROLLED for (int i = 0; i < LANES; i++) sums[i] += load(a + term) * load(rows[i] + term);
  Vector total = sum_each(sums);
  for (; term < depth; term++) {
    Vector column;
    UNROLLED for (int i = 0; i < LANES; i++) column[i] = rows[i][term];
    total += a[term] * column;
  }
  return total;
}

// For a call so short that laying the weight out in strips would cost more than the products.
static void multiply_in_place(const Linear *linear, const Product *p) {
  const int64_t blocks = strips_in(linear->units);
  for (int64_t index = 0; index < blocks; index++)
    for (int64_t gate = 0; gate < linear->gates; gate++) {
      int64_t block = p->last_columns_first ? blocks - 1 - index : index;
      int64_t column = (block * linear->gates + gate) * LANES;
      const float *rows[LANES];
      find_rows(linear, block * LANES, gate, rows);
      for (int64_t i = 0; i < p->rows; i++)
        store(p->c + i * p->c_row + column, dot_each(p->a + i * p->a_row, rows, p->depth) + load(p->addend + column));
    }
}

static void apply(const Linear *linear, Rows from, Rows to, int64_t count, bool last_columns_first) {
  Product product = {
      .rows = count, .columns = linear->gates * strips_in(linear->units) * LANES, .depth = linear->depth,
      .a = from.start, .a_row = from.stride, .a_term = 1,
      .b = linear->strips, .b_strip = strip_stride(linear->depth),
      .c = to.start, .c_row = to.stride,
      .addend = linear->bias, .last_columns_first = last_columns_first,
  };
  if (linear->strips) {
    multiply(&product);
  } else {
    multiply_in_place(linear, &product);
  }
}
