// Turns the precisions that the user asked for into the formats that a backend stores.
#pragma once

#include <algorithm>
#include <span>
#include <string>

#include "backend/weight_format.h"
#include "base/fail.h"
#include "model/weights.h"
#include "reasoning_core/options.h"

namespace reasoning_core {

constexpr WeightFormat weight_format(DType stored, Precision precision) {
  if (precision == Precision::kInt8) return WeightFormat::kInt8;
  if (stored == DType::kBf16) return WeightFormat::kBf16;
  return stored == DType::kF16 ? WeightFormat::kF16 : WeightFormat::kF32;
}

// Returns the format of a matrix that is made of several parts. Parts of different types are
// widened to float32, so that nothing is rounded unless the user asked for quantisation.
inline WeightFormat weight_format(std::span<const Linear* const> parts, Precision precision) {
  const Linear& first = *parts.front();
  const bool alike = std::ranges::all_of(
      parts, [&](const Linear* part) { return part->weight.dtype == first.weight.dtype; });
  return weight_format(alike ? first.weight.dtype : DType::kF32,
                       first.may_quantise ? precision : Precision::kAuto);
}

constexpr KvFormat kv_format(Precision precision) {
  return precision == Precision::kInt8 ? KvFormat::kInt8 : KvFormat::kF16;
}

// Returns the arithmetic id, which names all that decides the bits of a checkpoint's results.
inline std::string arithmetic_id(const std::string& kernels, Precision weights, KvFormat kv,
                                 int kernel_version) {
  return concat(kernels, weights == Precision::kInt8 ? "-int8" : "",
                kv == KvFormat::kInt8 ? "-kv_int8" : "-kv_f16", "-v", kernel_version);
}

}  // namespace reasoning_core
