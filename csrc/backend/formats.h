// The format of the KV cache, and the name of all the choices that decide a result's bits.
#pragma once

#include <algorithm>
#include <string>

#include "backend/key_smoothing.h"
#include "backend/load_plan.h"
#include "backend/weight_format.h"
#include "base/fail.h"
#include "reasoning_core/options.h"

namespace reasoning_core {

constexpr KvFormat kv_format(Precision precision) {
  return precision == Precision::kInt8 ? KvFormat::kInt8 : KvFormat::kF16;
}

// Returns whether a GPU's products take bfloat16 rather than float16.
inline bool multiplies_bfloat16(const ModelSpec& spec, const EngineOptions& options) {
  return options.operands == OperandPrecision::kAuto
             ? spec.overflows_float16
             : options.operands == OperandPrecision::kBfloat16;
}

// Returns the arithmetic id, which names all that decides the bits of a checkpoint's results.
inline std::string arithmetic_id(const std::string& kernels, const ModelSpec& spec,
                                 const LoadPlan& weights, KvFormat kv, int kernel_version) {
  const bool smoothed = std::ranges::any_of(spec.attentions(), [&](const AttentionSpec* layer) {
    return subtracts_key_bias(*layer, kv) || balances_key_norm(*layer, kv);
  });
  return concat(kernels, weights.name(), kv == KvFormat::kInt8 ? "-kv_int8" : "-kv_f16",
                smoothed ? "_smoothed" : "", "-v", kernel_version);
}

}  // namespace reasoning_core
