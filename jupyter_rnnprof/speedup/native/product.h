// Matrix products on one thread, in tiles whose sums stay in registers.
#pragma once
#include "vector.h"
#include "worker.h"

// c = a * b + addend, where c has `rows` by `columns` and each sum has `depth` terms.
//
// b is stored in strips: a strip is LANES columns wide, and its rows follow each other. So a tile can take any number
// of strips, and one with few rows takes many, to keep enough independent sums in flight.
typedef struct {
  int64_t rows, columns, depth;
  const float *a;
  int64_t a_row, a_term; // the strides between rows, and between the terms of a sum
  const float *b;
  int64_t b_strip;
  float *c;
  int64_t c_row;
  const float *addend; // may be null, or c itself; with a stride of 0 it is a bias
  int64_t addend_row;
  bool last_columns_first; // if b is too large for the cache, the next product can start with what this one leaves
} Product;

#if LANES == 16 || defined(__aarch64__)
enum { SUM_REGISTERS = 24 };
#else
enum { SUM_REGISTERS = 12 };
#endif
// A tile's part of a stays in the first-level cache, and a block of b in the second.
enum { TILE_ROWS = 6, TILE_STRIPS = 8, BLOCK_DEPTH = 256, BLOCK_FLOATS = 32 * 1024 };

INLINE int64_t strip_stride(int64_t depth) { return stride_for(depth * LANES); }
INLINE int64_t strips_in(int64_t columns) { return divide_up(columns, LANES); }

// `rows` and `strips` are constants wherever this is inlined.
INLINE void tile(const Product *p, int64_t column, const int rows, const int strips) {
  const int64_t a_row = p->a_row, a_term = p->a_term, b_strip = p->b_strip;
  const float *a = p->a, *b = p->b + column / LANES * b_strip, *end = b + p->depth * LANES;
  Vector sums[TILE_ROWS][TILE_STRIPS];
  UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < strips; j++) sums[i][j] = splat(0);
  _Pragma("GCC unroll 2") do {
    // Whichever operand has fewer values is the one that is held in registers.
    if (rows < strips) {
      UNROLLED for (int j = 0; j < strips; j++)
        UNROLLED for (int i = 0; i < rows; i++) sums[i][j] += a[i * a_row] * load(b + j * b_strip);
    } else {
      UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < strips; j++) sums[i][j] += a[i * a_row] * load(b + j * b_strip);
    }
    a += a_term;
    b += LANES;
  } while (b != end);
  const int64_t c_row = p->c_row, addend_row = p->addend_row;
  if (p->addend) {
    const float *addend = p->addend + column;
    UNROLLED for (int i = 0; i < rows; i++)
      UNROLLED for (int j = 0; j < strips; j++) sums[i][j] += load(addend + i * addend_row + j * LANES);
  }
  float *c = p->c + column;
  UNROLLED for (int i = 0; i < rows; i++)
    UNROLLED for (int j = 0; j < strips; j++) store(c + i * c_row + j * LANES, sums[i][j]);
}

INLINE void tiles_across(const Product *p, const int rows) {
  int64_t column = 0;
  UNROLLED for (int halvings = 0; halvings < 4; halvings++) {
    const int strips = TILE_STRIPS >> halvings;
    if (rows * strips > SUM_REGISTERS) continue;
    for (; column + strips * LANES <= p->columns; column += strips * LANES) tile(p, column, rows, strips);
  }
}

// For up to TILE_ROWS rows, and whole strips only.
static __attribute__((noinline)) void multiply_band(const Product *p) {
  switch (p->rows) {
  case 1: tiles_across(p, 1); break;
  case 2: tiles_across(p, 2); break;
  case 3: tiles_across(p, 3); break;
  case 4: tiles_across(p, 4); break;
  case 5: tiles_across(p, 5); break;
  default: tiles_across(p, TILE_ROWS);
  }
}

// The columns beyond the last whole strip go through a buffer, since the rows of c may end there.
static void multiply_band_end(Product band) {
  int64_t column = band.columns / LANES * LANES, count = band.columns - column;
  float sums[TILE_ROWS * LANES];
  Product end = band;
  end.b += column / LANES * band.b_strip;
  end.c = sums;
  end.columns = end.c_row = LANES;
  end.addend = NULL;
  multiply_band(&end);
  for (int64_t i = 0; i < band.rows; i++) {
    Vector sum = load(sums + i * LANES);
    if (band.addend) sum += load_few(band.addend + i * band.addend_row + column, count);
    store_few(band.c + i * band.c_row + column, sum, count);
  }
}

static void multiply_block(Product band) {
  for (int64_t left = band.rows; left > 0; left -= band.rows) {
    // The last bands are evened out, as a very low one would wait on its loads.
    band.rows = left > 3 * TILE_ROWS ? TILE_ROWS : left > 2 * TILE_ROWS ? left / 3 : left > TILE_ROWS ? left / 2 : left;
    multiply_band(&band);
    if (band.columns % LANES) multiply_band_end(band);
    band.a += band.rows * band.a_row;
    band.c += band.rows * band.c_row;
    if (band.addend) band.addend += band.rows * band.addend_row;
  }
}

static void multiply(const Product *p) {
  if (p->depth <= BLOCK_DEPTH && p->depth * p->columns <= BLOCK_FLOATS) {
    multiply_block(*p);
    return;
  }
  const int64_t depth = divide_up(p->depth, divide_up(p->depth, BLOCK_DEPTH)), unit = TILE_STRIPS * LANES;
  const int64_t width = larger(1, BLOCK_FLOATS / depth / unit) * unit, blocks = divide_up(p->columns, width);
  for (int64_t index = 0; index < blocks; index++) {
    int64_t column = (p->last_columns_first ? blocks - 1 - index : index) * width;
    Product block = *p;
    block.columns = smaller(width, p->columns - column);
    block.c += column;
    if (block.addend) block.addend += column;
    for (int64_t term = 0; term < p->depth; term += depth) {
      block.depth = smaller(depth, p->depth - term);
      block.a = p->a + term * p->a_term;
      block.b = p->b + column / LANES * p->b_strip + term * LANES;
      multiply_block(block);
      block.addend = block.c;
      block.addend_row = block.c_row;
    }
  }
}

// Copies one row of a matrix into its place in the strips.
INLINE void row_to_strips(float *strips, int64_t stride, int64_t row, const float *from, int64_t columns) {
  for (int64_t j = 0; j < columns; j += LANES)
    store(strips + j / LANES * stride + row * LANES, load_up_to(from + j, columns - j));
}
