// Matrices in scratch memory, whose rows are padded to whole vectors.
#pragma once
#include "vector.h"
#include "worker.h"

typedef struct {
  float *start;
  int64_t stride;
} Rows;

static Rows take_rows(Arena *arena, int64_t count, int64_t width) {
  return (Rows){take(arena, count * stride_for(width)), stride_for(width)};
}

INLINE float *row_of(Rows rows, int64_t index) { return rows.start + index * rows.stride; }

// Fills a row from a tensor, or with zeros if that is null.
INLINE void read_row(float *row, const float *tensor, int64_t offset, int64_t count) {
  for (int64_t j = 0; j < count; j += LANES)
    store(row + j, tensor ? load_up_to(tensor + offset + j, count - j) : splat(0));
}

// Copies a row to a tensor, unless that is null.
INLINE void write_row(const float *row, float *tensor, int64_t offset, int64_t count) {
  if (!tensor) return;
  for (int64_t j = 0; j < count; j += LANES) store_up_to(tensor + offset + j, load(row + j), count - j);
}
