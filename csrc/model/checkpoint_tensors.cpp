#include "model/checkpoint_tensors.h"

#include <optional>

#include "model/quantised_reader.h"
#include "model/safetensors.h"

namespace reasoning_core {
namespace {

class CheckpointTensors final : public TensorSource {
 public:
  CheckpointTensors(const std::filesystem::path& folder, const ModelSpec& spec)
      : stored_(open_safetensors(folder)) {
    if (spec.quantisation) reader_.emplace(*stored_, *spec.quantisation);
  }

  bool contains(const std::string& name) const override {
    return stored_->contains(name) || sign_of_quantisation(*stored_, stem_of(name));
  }

  Tensor get(const std::string& name, const std::vector<int>& shape) const override {
    const int rows = shape.size() == 2 ? shape.front() : 1;
    const auto sign =
        shape.size() == 2 ? sign_of_quantisation(*stored_, stem_of(name)) : std::nullopt;
    if (sign && reader_)
      return as_tensor(reader_->find(stem_of(name), rows, shape.back()), rows, shape.back());
    if (sign) {
      sign->reject(
          "belongs to a quantised matrix, but config.json declares no scheme for it. If the "
          "model has its settings in a file of their own, put them into config.json as "
          "\"quantization_config\", with a \"quant_method\".");
    }
    const StoredTensor tensor = stored_->get(name);
    tensor.of_type({"BF16", "F16", "F32"}).of_shape({shape.begin(), shape.end()});
    const DType dtype = tensor.type == "BF16"  ? DType::kBf16
                        : tensor.type == "F16" ? DType::kF16
                                               : DType::kF32;
    return {dtype, rows, shape.back(), tensor.read};
  }

  std::vector<std::int64_t> integers(const std::string& name, int count) const override {
    return stored_->get(name).of_type({"I64"}).of_shape({count}).elements<std::int64_t>();
  }

 private:
  static std::string stem_of(const std::string& name) {
    return name.substr(0, name.rfind(".weight"));
  }

  std::unique_ptr<StoredTensors> stored_;
  std::optional<QuantisedReader> reader_;
};

}  // namespace

std::unique_ptr<TensorSource> open_tensors(const std::filesystem::path& folder,
                                           const ModelSpec& spec) {
  return std::make_unique<CheckpointTensors>(folder, spec);
}

}  // namespace reasoning_core
