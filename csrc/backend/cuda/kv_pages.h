#pragma once

#include "backend/backend.h"
#include "backend/cuda/layout.h"
#include "backend/cuda/runtime.h"
#include "base/numeric.h"
#include "model/spec.h"

namespace reasoning_core::cuda {

inline int padded_dim(const ModelSpec& spec) { return spec.head_dim <= 64 ? 64 : kLargestHead; }
inline Heads heads_of(const ModelSpec& spec) { return {spec.heads, spec.kv_heads, spec.head_dim}; }

// The pool's memory. It is never cleared: no kernel reads a position that was not written.
class KvPages {
 public:
  KvPages(const ModelSpec& spec, Precision precision)
      : padded_dim_(padded_dim(spec)),
        int8_(precision == Precision::kInt8),
        layer_bytes_(std::size_t{1} * spec.kv_heads * head_bytes(padded_dim_, int8_)),
        page_bytes_(round_up(layer_bytes_ * spec.layers, kPageAlignment)) {}

  void allocate(int slots) { memory_ = DeviceMemory(page_bytes_ * slots); }
  void allocate_on_host(int slots, std::optional<int> numa_node) {
    host_.allocate(page_bytes_ * slots, numa_node);
  }

  bool int8() const { return int8_; }
  std::size_t page_bytes() const { return page_bytes_; }
  int slots() const { return static_cast<int>(memory_.size() / page_bytes_); }
  LayerPages layer(int index) const {
    const std::size_t offset = index * layer_bytes_;
    return {memory_.data() + offset,
            host_.on_gpu() ? host_.on_gpu() + offset : nullptr,
            page_bytes_,
            slots(),
            static_cast<std::int16_t>(padded_dim_),
            static_cast<std::int16_t>(int8_)};
  }
  std::byte* device_address(Slot slot) const { return memory_.data() + slot * page_bytes_; }
  std::byte* host_address(Slot slot) const {
    return slot < slots() ? nullptr : host_.data() + (slot - slots()) * page_bytes_;
  }

 private:
  int padded_dim_;
  bool int8_;
  std::size_t layer_bytes_;
  std::size_t page_bytes_;
  DeviceMemory memory_;
  MappedMemory host_;
};

}  // namespace reasoning_core::cuda
