// The nonlinear functions that several kernels share.
#pragma once

#include "backend/cpu/kernels/simd.h"
#include "model/activation.h"

namespace reasoning_core::cpu {
namespace {

// Returns value * sigmoid(x).
RC_INLINE Floats times_sigmoid(Floats value, Floats x) {
  return value / (1 + exp2(min(splat(126), x * -kLog2E)));
}

RC_INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

// Applies the gate's half of an Activation.
RC_INLINE Floats open_gate(const Activation& activation, Floats gate) {
  gate = min(splat(activation.limit), gate);
  const Floats slope = activation.cubic == 0
                           ? splat(activation.slope)
                           : fma(gate * gate, splat(activation.cubic), splat(activation.slope));
  return times_sigmoid(gate, gate * slope);
}

RC_INLINE Floats activate(const Activation& activation, Floats gate, Floats up) {
  const Floats limit = splat(activation.limit);
  return open_gate(activation, gate) * (max(-limit, min(limit, up)) + activation.up_offset);
}

RC_INLINE Floats squared_relu(Floats x) {
  x = max(Floats{}, x);
  return x * x;
}

// Returns log(1 + e^x). The logarithm is twice an inverse tanh, whose series converges quickly
// here.
RC_INLINE Floats softplus(Floats x) {
  const Floats small = exp2(min(x, -x) * kLog2E);
  const Floats z = small / (2 + small);
  Floats series{};
  RC_UNROLL for (int power = 13; power > 0; power -= 2) series =
      fma(series, z * z, splat(2.0F / static_cast<float>(power)));
  return fma(series, z, max(Floats{}, x));
}

}  // namespace
}  // namespace reasoning_core::cpu
