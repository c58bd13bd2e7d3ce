// The short causal convolution of a recurrent layer, for one head of one chunk.
#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/activation.h"
#include "backend/cpu/kernels/simd.h"

namespace reasoning_core::cpu {
namespace {

// A value beyond float16 becomes NaN, which fails exactly the runs that depend on it.
RC_INLINE Halves to_record(Floats values) {
  return narrow(fits_half(values) ? values : splat(__builtin_nanf("")));
}

// Returns the input at an offset in the chunk, which is negative for the page before.
RC_INLINE Halves input_at(const Convolution& job, int offset, int dim) {
  const bool is_earlier = offset < 0;
  if (is_earlier && !job.previous) {
    return job.tail_before
               ? load<Halves>(job.tail_before + (offset + job.taps - 1) * job.padded + dim)
               : Halves{};
  }
  if (is_earlier) offset += kPageTokens;
  const int row = (is_earlier ? job.previous : job.chunk)->rows[offset];
  if (row >= 0) return to_record(load(job.inputs + row * job.input_stride + dim));
  return load<Halves>((is_earlier ? job.previous_records : job.records) + offset * job.padded +
                      dim);
}

// Writes the head at one offset, with zeros as its padding, and returns the sum of its squares.
RC_INLINE float convolve_at(const Convolution& job, int offset, float* head) {
  Floats squares{};
  for (int dim = 0; dim < job.padded; dim += kLanes) {
    Floats sum = load(job.biases + dim);
    for (int tap = 0; tap < job.taps; ++tap) {
      sum = fma(load(job.weights + tap * job.weight_stride + dim),
                widen(input_at(job, offset - job.taps + 1 + tap, dim)), sum);
    }
    sum = lane_numbers() + dim < job.dim ? silu(sum) : Floats{};
    squares = fma(sum, sum, squares);
    store(head + dim, sum);
  }
  return sum_lanes(squares);
}

void convolve(const Convolution& job) {
  const RecurrencePlan::Chunk& chunk = *job.chunk;
  alignas(64) float head[kMaxRecurrentDim];
  for (int offset = 0; offset < chunk.length; ++offset) {
    const int row = chunk.rows[offset];
    if (row < 0) continue;
    const float squares = convolve_at(job, offset, head);
    const float scale =
        job.length > 0 ? job.length / __builtin_sqrtf(squares + kUnitLengthEpsilon) : 1;
    const bool records = job.records && offset >= chunk.recorded;
    const bool is_own = (chunk.own_rows >> offset & 1) != 0;
    for (int dim = 0; dim < job.padded; dim += kLanes) {
      const Floats values = load(head + dim) * scale;
      const int place = offset * job.padded + dim;
      if (records) store(job.records + place, input_at(job, offset, dim));
      if (records && job.is_key) store(job.keys + place, to_record(values));
      if (is_own)
        store(job.out + row * job.out_stride + dim, job.is_key ? widen(to_record(values)) : values);
    }
  }
  for (int i = 0; job.tail_after && i < job.taps - 1; ++i) {
    for (int dim = 0; dim < job.padded; dim += kLanes)
      store(job.tail_after + i * job.padded + dim,
            input_at(job, kPageTokens - job.taps + 1 + i, dim));
  }
}

}  // namespace
}  // namespace reasoning_core::cpu
