// What Python hands over for one pass through one layer. library.py has the same structure.
#pragma once
#include <stdint.h>

enum { LSTM, GRU, RNN_TANH, RNN_RELU };
enum { PORTABLE, AVX2, AVX512 };

typedef struct {
  float *w_ih, *w_hh, *b_ih, *b_hh;
} Weights;

// Each is contiguous and has PyTorch's shape. It is null if the layer has none, or if no gradient is given or wanted.
typedef struct {
  float *y, *hn, *cn;
  float *x, *h0, *c0;
  Weights weights[2];
} Tensors;

typedef struct {
  int64_t cell, directions, steps, positions, inputs, hidden;
  const int64_t *batch_sizes;
  int64_t instructions, threads, backward;
  Tensors values, gradients;
  // rnn_measure sets the sizes. The forward pass leaves records for the backward pass, unless they are null.
  int64_t scratch_floats, record_floats;
  float *scratch, *records;
} Call;

static inline int64_t gates_of(int64_t cell) { return cell == LSTM ? 4 : cell == GRU ? 3 : 1; }
static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
