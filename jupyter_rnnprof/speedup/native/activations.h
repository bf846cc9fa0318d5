// Sigmoid and tanh, each within a few units in the last place, with exact limits at infinity.
#pragma once
#include "vector.h"

// exp(x) is power * (1 + excess). The excess is kept apart, because near zero adding 1 would round it away.
typedef struct {
  Vector power, excess;
} Exponential;

// For x from -87 to 89. From 88.4 on, the power is infinite.
INLINE Exponential exponential(Vector x) {
  // Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the lowest bits, here with the exponent's bias.
  const float rounder = 12582912.F + 127, log2_e = 1.44269504F, ln_2_head = 0.693359375F, ln_2_tail = -2.12194440e-4F;
  Vector rounded = x * log2_e + rounder, whole = rounded - rounder;
  Vector r = x - whole * ln_2_head - whole * ln_2_tail, square = r * r;
  // A minimax fit of (exp(r) - 1 - r) / r^2 for |r| up to ln(2) / 2.
  Vector curve =
      (0.49999997F + 0.166665435F * r) + square * ((0.0416672006F + 0.00836652052F * r) + square * 0.00138825213F);
  return (Exponential){(Vector)((Bits)rounded << 23), r + square * curve};
}

INLINE Vector sigmoid(Vector x) {
  Exponential e = exponential(clamp(-x, -87.F, 89.F));
  return 1.F / (1.F + e.power * (1.F + e.excess));
}

INLINE Vector hyperbolic_tangent(Vector x) {
  Exponential e = exponential(clamp(x + x, -20.F, 20.F));
  Vector less_one = e.power * e.excess + (e.power - 1.F);
  return less_one / (less_one + 2.F);
}
