// The nonlinear functions that several kernels share.
#pragma once

#include "backend/cuda/kernels/common.h"
#include "model/activation.h"

namespace reasoning_core::cuda {

RC_DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(x * -kLog2E)); }

// These two are the factors of an Activation. The comparisons let a NaN through.
RC_DEVICE float activate_gate(const Activation& activation, float gate) {
  if (activation.kind == Activation::Kind::kSquaredRelu) return gate < 0 ? 0 : gate * gate;
  if (gate > activation.limit) gate = activation.limit;
  return gate * sigmoid(gate * fmaf(activation.cubic * gate, gate, activation.slope));
}

RC_DEVICE float activate_up(const Activation& activation, float up) {
  return (fabsf(up) > activation.limit ? copysignf(activation.limit, up) : up) +
         activation.up_offset;
}

RC_DEVICE float gate_factor(Gating gating, float gate) {
  constexpr float kSlope = kGelu.slope;
  constexpr float kCubic = kGelu.cubic;
  if (gating == Gating::kGelu) return gate * sigmoid(gate * fmaf(kCubic * gate, gate, kSlope));
  return gating == Gating::kSilu ? gate * sigmoid(gate) : sigmoid(gate);
}

}  // namespace reasoning_core::cuda
