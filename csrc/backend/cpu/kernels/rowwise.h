// Kernels that work on one row, or on one head of it.
#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/activation.h"
#include "backend/cpu/kernels/simd.h"

namespace reasoning_core::cpu {
namespace {

void rms_norm(const float* in, const float* weight, int size, float epsilon, float* out) {
  const int whole = size / kLanes * kLanes;
  Floats squares{};
  for (int i = 0; i < whole; i += kLanes) squares = fma(load(in + i), load(in + i), squares);
  float sum = sum_lanes(squares);
  for (int i = whole; i < size; ++i) sum += in[i] * in[i];
  const float scale = 1 / __builtin_sqrtf(sum / static_cast<float>(size) + epsilon);
  for (int i = 0; i < whole; i += kLanes) store(out + i, load(in + i) * scale * load(weight + i));
  for (int i = whole; i < size; ++i) out[i] = in[i] * scale * weight[i];
}

// Dimension i pairs with i + size / 2, as in transformers.
void rotate(float* __restrict head, const float* __restrict angles, int size) {
  const int half = size / 2;
  for (int i = 0; i < half; ++i) {
    const float x = head[i];
    const float y = head[half + i];
    head[i] = x * angles[i] - y * angles[half + i];
    head[half + i] = y * angles[i] + x * angles[half + i];
  }
}

void apply_gates(const float* gates, int gate_step, Gating gating, int size, float* values) {
  const Activation activation = gating == Gating::kGelu ? kGelu : Activation{};
  for (int i = 0; i < size; i += kLanes) {
    const Floats gate = gate_step == 0 ? splat(*gates) : load(gates + i);
    const Floats value = load(values + i);
    const Floats gated = gating == Gating::kSigmoid ? times_sigmoid(value, gate)
                                                    : value * open_gate(activation, gate);
    store(values + i, lane_numbers() + i < size ? gated : value);
  }
}

// tanh(x) is 2 * sigmoid(2x) - 1.
void soft_cap(float cap, int size, float* values) {
  for (int i = 0; i < size; i += kLanes)
    store(values + i, times_sigmoid(splat(2 * cap), load(values + i) * (2 / cap)) - cap);
}

void combine(const ChosenOutputs& chosen, float multiplier, float* out) {
  constexpr int kVectors = 4;
  static_assert(kRowPadding % (kVectors * kLanes) == 0);
  for (int at = 0; at < chosen.size; at += kVectors * kLanes) {
    Floats sums[kVectors] = {};
    for (int i = 0; i < chosen.count; ++i) {
      const float* output = chosen.outputs + chosen.places[i] * chosen.stride + at;
      RC_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[v] = fma(splat(chosen.weights[i]), load(output + v * kLanes), sums[v]);
      }
    }
    RC_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(out + at + v * kLanes, sums[v] * multiplier + load(out + at + v * kLanes));
    }
  }
}

}  // namespace
}  // namespace reasoning_core::cpu
