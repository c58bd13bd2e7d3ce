#pragma once

#include <cstddef>

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "base/memory.h"
#include "base/numeric.h"
#include "model/spec.h"

namespace reasoning_core::cpu {

inline HeadShape head_shape(const ModelSpec& spec, Precision precision) {
  const int padded = round_up(spec.head_dim, kPageTokens);
  const bool int8 = precision == Precision::kInt8;
  const std::size_t elements = spec.head_dim + padded;
  const std::size_t position_bytes = int8 ? elements + 2 * sizeof(float) : 2 * elements;
  return {spec.head_dim, padded, spec.group_size(), int8, position_bytes * kPageTokens};
}

inline std::size_t page_bytes(const ModelSpec& spec, Precision precision) {
  return round_up(head_shape(spec, precision).bytes * spec.layers * spec.kv_heads, kPageAlignment);
}

// The pool's memory: [slot][layer][kv head][HeadShape].
class KvPages {
 public:
  KvPages(const ModelSpec& spec, Precision precision, int slots)
      : shape_(head_shape(spec, precision)),
        kv_heads_(spec.kv_heads),
        page_bytes_(cpu::page_bytes(spec, precision)),
        slots_(slots),
        memory_(page_bytes_ * slots) {}

  const HeadShape& shape() const { return shape_; }
  int kv_heads() const { return kv_heads_; }
  std::size_t page_bytes() const { return page_bytes_; }
  int slots() const { return slots_; }

  std::byte* head(Slot slot, int layer, int kv_head) const {
    return memory_.data() + slot * page_bytes_ + (layer * kv_heads_ + kv_head) * shape_.bytes;
  }

 private:
  HeadShape shape_;
  int kv_heads_;
  std::size_t page_bytes_;
  int slots_;
  Mapping memory_;
};

}  // namespace reasoning_core::cpu
