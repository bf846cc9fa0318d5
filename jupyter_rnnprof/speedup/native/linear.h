// One member's part of a forward product: rows * weight^T + bias, for its own hidden units.
//
// A row of results has a vector for each gate of the first LANES units, then the same for the next LANES, and so on.
#pragma once
#include "product.h"
#include "rows.h"

// Laying a weight out in strips costs as much as multiplying several rows by it. For fewer, it is read where it lies.
// If only one product needs it, a piece at a time will do, and that stays in the cache.
typedef enum { IN_PLACE, IN_PIECES, IN_STRIPS } Layout;

typedef struct {
  Layout layout;
  const float *weight; // from this member's first unit
  int64_t depth, gates, hidden, units;
  float *bias, *strips;
} Linear;

static Linear take_linear(Worker *worker, int64_t depth, Layout layout) {
  const Call *call = worker->call;
  Linear linear = {layout, NULL, depth, gates_of(call->cell), call->hidden, worker->units.count, NULL, NULL};
  int64_t strips = linear.gates * strips_in(worker->units.most);
  linear.bias = take(&worker->own, strips * LANES);
  if (layout == IN_PIECES) strips = smaller(strips, TILE_STRIPS);
  if (layout != IN_PLACE) linear.strips = take(&worker->own, strips * strip_stride(depth));
  return linear;
}

INLINE int64_t strips_of(const Linear *linear) { return linear->gates * strips_in(linear->units); }

// The weight's rows for one gate of LANES units. Lanes beyond the last unit repeat it, and their results go unused.
INLINE void find_rows(const Linear *linear, int64_t strip, const float *rows[LANES]) {
  const int64_t unit = strip / linear->gates * LANES, gate = strip % linear->gates;
  UNROLLED for (int i = 0; i < LANES; i++)
    rows[i] = linear->weight + (gate * linear->hidden + smaller(unit + i, linear->units - 1)) * linear->depth;
}

static void fill_strip(const Linear *linear, int64_t index, float *strip) {
  const int64_t depth = linear->depth;
  const float *rows[LANES];
  find_rows(linear, index, rows);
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
      if (linear->layout == IN_STRIPS) fill_strip(linear, strip, linear->strips + strip * strip_stride(linear->depth));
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

static void multiply_in_place(const Linear *linear, const Product *p) {
  const int64_t strips = strips_of(linear);
  for (int64_t index = 0; index < strips; index++) {
    const int64_t strip = p->last_columns_first ? strips - 1 - index : index;
    const Vector bias = load(p->addend + strip * LANES);
    const float *rows[LANES];
    find_rows(linear, strip, rows);
    for (int64_t i = 0; i < p->rows; i++)
      store(p->c + i * p->c_row + strip * LANES, dot_each(p->a + i * p->a_row, rows, p->depth) + bias);
  }
}

static void multiply_in_pieces(const Linear *linear, Product piece) {
  for (int64_t first = 0; first < strips_of(linear); first += TILE_STRIPS) {
    const int64_t strips = smaller(TILE_STRIPS, strips_of(linear) - first);
    for (int64_t i = 0; i < strips; i++) fill_strip(linear, first + i, linear->strips + i * piece.b_strip);
    piece.columns = strips * LANES;
    multiply(&piece);
    piece.c += piece.columns;
    piece.addend += piece.columns;
  }
}

static void apply(const Linear *linear, Rows from, Rows to, int64_t count, bool last_columns_first) {
  Product product = {
      .rows = count, .columns = strips_of(linear) * LANES, .depth = linear->depth,
      .a = from.start, .a_row = from.stride, .a_term = 1,
      .b = linear->strips, .b_strip = strip_stride(linear->depth),
      .c = to.start, .c_row = to.stride,
      .addend = linear->bias, .last_columns_first = last_columns_first,
  };
  if (linear->layout == IN_STRIPS) {
    multiply(&product);
  } else if (linear->layout == IN_PIECES) {
    multiply_in_pieces(linear, product);
  } else {
    multiply_in_place(linear, &product);
  }
}
