#pragma once

#include <string>
#include <vector>

#include "model/random_tensors.h"

namespace reasoning_core::test {

// Random float32 tensors, in which one bit of the tensor `changed` is flipped.
class NudgedTensors final : public TensorSource {
 public:
  NudgedTensors(std::uint64_t seed, std::string changed)
      : plain_(seed, DType::kF32), changed_(std::move(changed)) {}

  bool contains(const std::string& name) const override { return plain_.contains(name); }
  std::vector<std::int64_t> integers(const std::string& name, int count) const override {
    return plain_.integers(name, count);
  }

  Tensor get(const std::string& name, const std::vector<int>& shape) const override {
    asked_for.push_back(name);
    Tensor tensor = plain_.get(name, shape);
    if (name != changed_) return tensor;
    tensor.read = [read = tensor.read, end = tensor.bytes()](std::uint64_t offset,
                                                             std::size_t bytes, void* out) {
      read(offset, bytes, out);
      if (offset + bytes == end) static_cast<char*>(out)[bytes - 4] ^= 1;
    };
    return tensor;
  }

  mutable std::vector<std::string> asked_for;

 private:
  RandomTensors plain_;
  std::string changed_;
};

}  // namespace reasoning_core::test
