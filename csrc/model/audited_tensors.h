#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "base/thread_pool.h"
#include "model/tensor.h"

namespace reasoning_core {

// A few tensors are never trained, and PyTorch calls them buffers. named_parameters() leaves them
// out, so an engine keeps their values, by layer and kind, for the updates that lack them.
using UntrainedTensors = std::map<std::string, Tensor>;

// Stands between a family and a checkpoint, and notes each tensor that the family takes.
class AuditedTensors final : public TensorSource {
 public:
  // `earlier` supplies the untrained tensors that the source lacks.
  explicit AuditedTensors(const TensorSource& source, UntrainedTensors earlier = {})
      : source_(&source), untrained_(std::move(earlier)) {}

  bool contains(const std::string& name) const override { return source_->contains(name); }
  Tensor get(const std::string& name, const std::vector<int>& shape) const override;
  Tensor get_slice(const std::string& name, int index, int count, int rows,
                   int columns) const override;
  Tensor get_flat(const std::string& name, int count) const override;
  std::vector<std::int64_t> integers(const std::string& name, int count) const override {
    return source_->integers(name, count);
  }

  // Reads all the tensors that were taken. It throws an error that names the first with a value
  // that is not finite, or the first matrix with one beyond `largest_weight`. It calls
  // `between_tensors`, which may be empty, on the caller's thread.
  void check_values(float largest_weight, ThreadPool& pool,
                    const std::function<void()>& between_tensors) const;
  bool was_taken(const std::string& name) const;
  // These have their values in memory of their own.
  const UntrainedTensors& untrained() const { return untrained_; }

 private:
  Tensor note(const std::string& name, const Tensor& tensor) const;

  const TensorSource* source_;
  mutable UntrainedTensors untrained_;
  mutable std::vector<std::pair<std::string, Tensor>> taken_;
};

}  // namespace reasoning_core
