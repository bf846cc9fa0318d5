// Each cell's arithmetic at one position, forward and backward, for one member's hidden units.
//
// A position's record has all that its backward step needs. For each LANES units, it holds these vectors:
#pragma once
#include "activations.h"
#include "product.h"

enum { H_BEFORE, LSTM_I, LSTM_F, LSTM_G, LSTM_O, LSTM_C_BEFORE, LSTM_SLOTS };
enum { GRU_R = 1, GRU_Z, GRU_N, GRU_N_FROM_STATE, GRU_SLOTS };
enum { RNN_H = 1, RNN_SLOTS };

INLINE int64_t slots_of(int64_t cell) { return cell == LSTM ? LSTM_SLOTS : cell == GRU ? GRU_SLOTS : RNN_SLOTS; }

static int64_t record_floats(const Call *call) { return strips_in(call->hidden) * LANES * slots_of(call->cell); }

INLINE float *record_of(const Worker *worker, int64_t position) {
  const Call *call = worker->call;
  float *record = call->records + (worker->direction * call->positions + position) * record_floats(call);
  return record + worker->units.first * slots_of(call->cell);
}

INLINE Vector slot(const float *vectors, int64_t index) { return load(vectors + index * LANES); }
INLINE void set_slot(float *vectors, int64_t index, Vector value) { store(vectors + index * LANES, value); }

typedef struct {
  int64_t units;
  float *from_input; // may be overwritten
  const float *from_state, *h_before;
  float *h, *c, *record; // the record is null in inference
} ForwardRow;

// This leaves the output gate in h, for `lstm_output`. One long chain of dependent operations would stall the core.
INLINE void lstm_gates(ForwardRow row) {
  for (int64_t unit = 0; unit < row.units; unit += LANES) {
    const float *input = row.from_input + 4 * unit, *state = row.from_state + 4 * unit;
    Vector i = sigmoid(slot(input, 0) + slot(state, 0)), f = sigmoid(slot(input, 1) + slot(state, 1));
    Vector g = hyperbolic_tangent(slot(input, 2) + slot(state, 2)), o = sigmoid(slot(input, 3) + slot(state, 3));
    Vector c_before = load(row.c + unit);
    store(row.c + unit, f * c_before + i * g);
    store(row.h + unit, o);
    if (!row.record) continue;
    float *record = row.record + LSTM_SLOTS * unit;
    set_slot(record, H_BEFORE, load(row.h_before + unit));
    set_slot(record, LSTM_I, i);
    set_slot(record, LSTM_F, f);
    set_slot(record, LSTM_G, g);
    set_slot(record, LSTM_O, o);
    set_slot(record, LSTM_C_BEFORE, c_before);
  }
}

INLINE void lstm_output(ForwardRow row) {
  for (int64_t unit = 0; unit < row.units; unit += LANES)
    store(row.h + unit, load(row.h + unit) * hyperbolic_tangent(load(row.c + unit)));
}

// This leaves the update gate and the new gate's argument in `from_input`, for `gru_output`.
INLINE void gru_gates(ForwardRow row) {
  for (int64_t unit = 0; unit < row.units; unit += LANES) {
    float *input = row.from_input + 3 * unit;
    const float *state = row.from_state + 3 * unit;
    Vector r = sigmoid(slot(input, 0) + slot(state, 0)), z = sigmoid(slot(input, 1) + slot(state, 1));
    set_slot(input, 0, r);
    set_slot(input, 1, z);
    set_slot(input, 2, slot(input, 2) + r * slot(state, 2));
  }
}

INLINE void gru_output(ForwardRow row) {
  for (int64_t unit = 0; unit < row.units; unit += LANES) {
    const float *gates = row.from_input + 3 * unit;
    Vector z = slot(gates, 1), n = hyperbolic_tangent(slot(gates, 2)), h_before = load(row.h_before + unit);
    store(row.h + unit, (h_before - n) * z + n);
    if (!row.record) continue;
    float *record = row.record + GRU_SLOTS * unit;
    set_slot(record, H_BEFORE, h_before);
    set_slot(record, GRU_R, slot(gates, 0));
    set_slot(record, GRU_Z, z);
    set_slot(record, GRU_N, n);
    set_slot(record, GRU_N_FROM_STATE, slot(row.from_state + 3 * unit, 2));
  }
}

INLINE void rnn_output(ForwardRow row, bool relu) {
  for (int64_t unit = 0; unit < row.units; unit += LANES) {
    Vector sum = load(row.from_input + unit) + load(row.from_state + unit);
    Vector h = relu ? choose((Bits)(sum < 0), splat(0), sum) : hyperbolic_tangent(sum);
    store(row.h + unit, h);
    if (!row.record) continue;
    set_slot(row.record + RNN_SLOTS * unit, H_BEFORE, load(row.h_before + unit));
    set_slot(row.record + RNN_SLOTS * unit, RNN_H, h);
  }
}

INLINE void forward_cell(int64_t cell, ForwardRow row) {
  if (cell == LSTM) {
    lstm_gates(row);
    lstm_output(row);
  } else if (cell == GRU) {
    gru_gates(row);
    gru_output(row);
  } else {
    rnn_output(row, cell == RNN_RELU);
  }
}

// All but the record are gradients. `gates` gets those of the gates' arguments, in the order of the weights' rows.
// A GRU's differ between the input's side and the state's, so there the state's three follow the input's.
typedef struct {
  int64_t units, hidden;
  const float *record, *y; // y may be null
  float *h, *c, *gates;
} BackwardRow;

INLINE void set_gate(BackwardRow row, int64_t unit, int64_t gate, Vector value) {
  store_up_to(row.gates + gate * row.hidden + unit, value, row.units - unit);
}

INLINE Vector h_gradient(BackwardRow row, int64_t unit) {
  return row.y ? load(row.h + unit) + load_up_to(row.y + unit, row.units - unit) : load(row.h + unit);
}

INLINE void lstm_backward(BackwardRow row, int64_t unit) {
  const float *record = row.record + LSTM_SLOTS * unit;
  Vector i = slot(record, LSTM_I), f = slot(record, LSTM_F), g = slot(record, LSTM_G), o = slot(record, LSTM_O);
  Vector c_before = slot(record, LSTM_C_BEFORE), squashed = hyperbolic_tangent(f * c_before + i * g);
  Vector dh = h_gradient(row, unit), dc = load(row.c + unit) + dh * o * (1.F - squashed * squashed);
  store(row.c + unit, dc * f);
  set_gate(row, unit, 0, dc * g * (1.F - i) * i);
  set_gate(row, unit, 1, dc * c_before * (1.F - f) * f);
  set_gate(row, unit, 2, dc * i * (1.F - g * g));
  set_gate(row, unit, 3, dh * squashed * (1.F - o) * o);
}

// This leaves in h the part of the earlier state's gradient that bypasses the weights.
INLINE void gru_backward(BackwardRow row, int64_t unit) {
  const float *record = row.record + GRU_SLOTS * unit;
  Vector r = slot(record, GRU_R), z = slot(record, GRU_Z), n = slot(record, GRU_N), dh = h_gradient(row, unit);
  Vector dn = (dh - dh * z) * (1.F - n * n), dz = dh * (slot(record, H_BEFORE) - n) * (1.F - z) * z;
  Vector dr = dn * slot(record, GRU_N_FROM_STATE) * (1.F - r) * r;
  store(row.h + unit, dh * z);
  set_gate(row, unit, 0, dr);
  set_gate(row, unit, 1, dz);
  set_gate(row, unit, 2, dn);
  set_gate(row, unit, 3, dr);
  set_gate(row, unit, 4, dz);
  set_gate(row, unit, 5, dn * r);
}

INLINE void rnn_backward(BackwardRow row, int64_t unit, bool relu) {
  Vector h = slot(row.record + RNN_SLOTS * unit, RNN_H), dh = h_gradient(row, unit);
  set_gate(row, unit, 0, relu ? choose((Bits)(h <= 0), splat(0), dh) : dh * (1.F - h * h));
}

INLINE void backward_cell(int64_t cell, BackwardRow row) {
  for (int64_t unit = 0; unit < row.units; unit += LANES) {
    if (cell == LSTM) {
      lstm_backward(row, unit);
    } else if (cell == GRU) {
      gru_backward(row, unit);
    } else {
      rnn_backward(row, unit, cell == RNN_RELU);
    }
  }
}
