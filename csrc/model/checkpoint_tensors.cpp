#include "model/checkpoint_tensors.h"

#include <optional>

#include "base/fail.h"
#include "model/quantised_reader.h"
#include "model/safetensors.h"

namespace reasoning_core {
namespace {

// Fused experts are one tensor of three dimensions, and so are their scales. This presents one
// expert's slices of them under the names that a matrix of its own would have.
class OneSlice final : public StoredTensors {
 public:
  OneSlice(const StoredTensors& whole, std::string stem, int index, int count)
      : whole_(&whole), stem_(std::move(stem)), index_(index), count_(count) {}

  bool contains(const std::string& name) const override { return whole_->contains(stored(name)); }

  StoredTensor get(const std::string& name) const override {
    StoredTensor tensor = whole_->get(stored(name));
    if (tensor.shape.empty() || tensor.shape.front() != count_) {
      tensor.reject(concat("has the shape ", format_shape(tensor.shape),
                           ", but config.json calls for ", count_, " experts"));
    }
    tensor.label += concat("[", index_, "]");
    tensor.shape.erase(tensor.shape.begin());
    // gpt-oss gives each group of MXFP4's codes a dimension of its own.
    if (whole_->contains(stem_ + "_blocks") && tensor.shape.size() == 3)
      tensor.shape = {tensor.shape[0], tensor.shape[1] * tensor.shape[2]};
    tensor.bytes /= count_;
    tensor.read = [read = tensor.read, start = index_ * tensor.bytes](
                      std::uint64_t offset, std::size_t bytes, void* out) {
      read(start + offset, bytes, out);
    };
    return tensor;
  }

 private:
  // transformers leaves ".weight" out of the name of a fused tensor, and of its scales.
  std::string stored(const std::string& name) const {
    const std::string usual = stem_ + ".weight";
    if (whole_->contains(stem_ + "_blocks") && (name == usual || name == usual + "_scale"))
      return stem_ + (name == usual ? "_blocks" : "_scales");
    return whole_->contains(stem_) && name.starts_with(usual) ? stem_ + name.substr(usual.size())
                                                              : name;
  }

  const StoredTensors* whole_;
  std::string stem_;
  int index_, count_;
};

class CheckpointTensors final : public TensorSource {
 public:
  CheckpointTensors(std::unique_ptr<StoredTensors> stored, const ModelSpec& spec)
      : stored_(std::move(stored)) {
    if (spec.quantisation) reader_.emplace(*spec.quantisation);
  }

  bool contains(const std::string& name) const override {
    return stored_->contains(name) || sign_of_quantisation(*stored_, stem_of(name));
  }

  Tensor get(const std::string& name, const std::vector<int>& shape) const override {
    return find(*stored_, name, shape);
  }

  Tensor get_slice(const std::string& name, int index, int count, int rows,
                   int columns) const override {
    const std::string stem = stem_of(name);
    return find(OneSlice(*stored_, stem, index, count), stem + ".weight", {rows, columns});
  }

  Tensor get_flat(const std::string& name, int count) const override {
    return stored_->get(name).as_flat(count);
  }

  std::vector<std::int64_t> integers(const std::string& name, int count) const override {
    return stored_->get(name).of_type({"I64"}).of_shape({count}).elements<std::int64_t>();
  }

 private:
  static std::string stem_of(const std::string& name) {
    return name.substr(0, name.rfind(".weight"));
  }

  Tensor find(const StoredTensors& tensors, const std::string& name,
              const std::vector<int>& shape) const {
    const int rows = shape.size() == 2 ? shape.front() : 1;
    const auto sign =
        shape.size() == 2 ? sign_of_quantisation(tensors, stem_of(name)) : std::nullopt;
    if (sign && reader_)
      return as_tensor(reader_->find(tensors, stem_of(name), rows, shape.back()), rows,
                       shape.back());
    if (sign) {
      sign->reject(
          "belongs to a quantised matrix, but config.json declares no scheme for it. If the "
          "model has its settings in a file of their own, put them into config.json as "
          "\"quantization_config\", with a \"quant_method\".");
    }
    return tensors.get(name).as_floats(shape);
  }

  std::unique_ptr<StoredTensors> stored_;
  std::optional<QuantisedReader> reader_;
};

}  // namespace

std::unique_ptr<TensorSource> open_tensors(const std::filesystem::path& folder,
                                           const ModelSpec& spec) {
  return open_tensors(open_safetensors(folder), spec);
}

std::unique_ptr<TensorSource> open_tensors(std::unique_ptr<StoredTensors> stored,
                                           const ModelSpec& spec) {
  return std::make_unique<CheckpointTensors>(std::move(stored), spec);
}

}  // namespace reasoning_core
