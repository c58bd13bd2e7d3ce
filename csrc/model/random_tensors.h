#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "model/quantisation.h"
#include "model/tensor.h"

namespace reasoning_core {

// Seeded weights of any shape, made as they are read, for tests and benchmarks. A matrix's outputs
// are about as large as its inputs, and most vectors' elements lie around 1.
class RandomTensors final : public TensorSource {
 public:
  // If there are `schemes`, each matrix is quantised in one of them, which its name picks. A third
  // of those of integers also have their inputs in an order of their own, as GPTQ's may.
  explicit RandomTensors(std::uint64_t seed, DType dtype = DType::kBf16,
                         std::vector<Scheme> schemes = {})
      : seed_(seed), dtype_(dtype), schemes_(std::move(schemes)) {}

  // This source has no optional tensors, so tied embeddings stay tied.
  bool contains(const std::string& /*name*/) const override { return false; }
  Tensor get(const std::string& name, const std::vector<int>& shape) const override;
  std::vector<std::int64_t> integers(const std::string& /*name*/, int count) const override {
    return std::vector<std::int64_t>(count);
  }

 private:
  std::uint64_t seed_;
  DType dtype_;
  std::vector<Scheme> schemes_;
};

}  // namespace reasoning_core
