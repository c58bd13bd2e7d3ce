// A LoRA adapter, as PEFT saves it. It adds scale * B * A to some of a model's matrices, where B
// and A have a low rank. It may also replace whole tensors.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "model/json.h"
#include "model/stored_tensor.h"

namespace reasoning_core {

// Says whether the folder has an adapter, and no model of its own.
bool is_adapter_folder(const std::filesystem::path& folder);

// Presents a checkpoint with an adapter merged into it. A matrix is merged as its rows are read,
// and is float16, or float32 if its base is.
class AdaptedTensors final : public TensorSource {
 public:
  AdaptedTensors(const TensorSource& base, const std::filesystem::path& folder);

  bool contains(const std::string& name) const override;
  Tensor get(const std::string& name, const std::vector<int>& shape) const override;
  Tensor get_slice(const std::string& name, int index, int count, int rows,
                   int columns) const override {
    return base_->get_slice(name, index, count, rows, columns);
  }
  Tensor get_flat(const std::string& name, int count) const override;
  std::vector<std::int64_t> integers(const std::string& name, int count) const override {
    return base_->integers(name, count);
  }

  // Call this once the model has taken its tensors. It throws if any of the adapter's was left out.
  void check_all_merged() const;

 private:
  // Returns the adapter's tensor that goes by this name of the model's, or null.
  const StoredTensor* take(const std::string& name) const;
  bool changes_module(const std::string& module) const;
  Tensor unmerged(const std::string& name, const std::vector<int>& shape) const;
  float scale_of(const std::string& module, int rank) const;

  const TensorSource* base_;
  std::string config_name_;
  Json config_;
  std::map<std::string, StoredTensor> tensors_;
  mutable std::set<std::string> merged_;
};

}  // namespace reasoning_core
