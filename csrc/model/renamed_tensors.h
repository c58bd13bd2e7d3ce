#pragma once

#include <string>
#include <utility>
#include <vector>

#include "model/tensor.h"

namespace reasoning_core {

// Presents a checkpoint under Llama's names, for a family whose own differ only in some words.
class RenamedTensors final : public TensorSource {
 public:
  // Each change replaces a piece of Llama's name with the family's. They are made in order.
  using Changes = std::vector<std::pair<std::string, std::string>>;

  RenamedTensors(const TensorSource& source, Changes changes)
      : source_(&source), changes_(std::move(changes)) {}

  bool contains(const std::string& name) const override { return source_->contains(own(name)); }
  Tensor get(const std::string& name, const std::vector<int>& shape) const override {
    return source_->get(own(name), shape);
  }
  Tensor get_slice(const std::string& name, int index, int count, int rows,
                   int columns) const override {
    return source_->get_slice(own(name), index, count, rows, columns);
  }
  Tensor get_flat(const std::string& name, int count) const override {
    return source_->get_flat(own(name), count);
  }
  std::vector<std::int64_t> integers(const std::string& name, int count) const override {
    return source_->integers(own(name), count);
  }

 private:
  std::string own(std::string name) const {
    for (const auto& [from, to] : changes_) {
      if (const std::size_t at = name.find(from); at != std::string::npos)
        name.replace(at, from.size(), to);
    }
    return name;
  }

  const TensorSource* source_;
  Changes changes_;
};

}  // namespace reasoning_core
