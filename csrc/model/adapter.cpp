#include "model/adapter.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/file.h"
#include "base/numeric.h"
#include "model/safetensors.h"
#include "model/text_model.h"

namespace reasoning_core {
namespace {

constexpr const char* kConfig = "adapter_config.json";
constexpr const char* kEmbedding = "model.embed_tokens";
constexpr const char* kHead = "lm_head";
constexpr int kLargestRank = 1 << 14;

// Returns the one name by which a tensor is known, whether PEFT or a checkpoint named it.
std::string plain_name(std::string name) {
  for (const std::string_view piece : {"base_model.model.", "base_layer."}) {
    if (const std::size_t at = name.find(piece); at != std::string::npos)
      name.erase(at, piece.size());
  }
  if (name.starts_with("backbone.")) name.replace(0, std::strlen("backbone"), "model");
  return name_in_text_model(name).value_or(name);
}

// Each of these settings makes an adapter more than a sum with the weights as they were published.
void check_is_plain_lora(const Fields& config) {
  config.require_if_given("peft_type", "LORA");
  for (const char* key : {"use_dora", "fan_in_fan_out", "lora_bias", "use_qalora"})
    config.require_if_given(key, false);
  for (const char* key : {"layer_replication", "alora_invocation_tokens", "target_parameters"})
    config.require_if_given(key, Json::array());
  const Json* start = config.find("init_lora_weights");
  if (start && start->is_string() && *start != "gaussian" && *start != "eva" &&
      *start != "orthogonal") {
    config.reject("init_lora_weights", "a kind that leaves the base model as it was", *start);
  }
}

// The factors of what is added to a matrix. They are read with each range of rows, since those of
// all the matrices together could take gigabytes.
struct LowRankDelta {
  // Adds the delta's rows from `first` on to `rows`, which has the shape [row][column].
  void add_to(int first, std::span<float> rows) const {
    const std::size_t columns = right.columns;
    const int count = static_cast<int>(rows.size() / columns);
    const std::vector<float> lefts = left.some_rows(first, count).floats();
    const std::vector<float> rights = right.floats();
    std::vector<float> sums(columns);
    for (int row = 0; row < count; ++row) {
      std::ranges::fill(sums, 0.0F);
      for (int k = 0; k < right.rows; ++k) {
        const float factor = lefts[row * right.rows + k];
        for (std::size_t i = 0; i < columns; ++i) sums[i] += factor * rights[k * columns + i];
      }
      for (std::size_t i = 0; i < columns; ++i) rows[row * columns + i] += sums[i] * scale;
    }
  }

  Tensor left;   // [rows, rank]
  Tensor right;  // [rank, columns]
  float scale;
};

std::vector<std::uint16_t> as_float16(std::span<const float> values) {
  std::vector<std::uint16_t> narrow(values.size());
  std::ranges::transform(values, narrow.begin(), float_to_f16);
  return narrow;
}

// A sum in bfloat16 would round away most of a small delta. float16 is as small and as fast, and
// has three more bits.
Tensor merged(const Tensor& base, const LowRankDelta& delta) {
  const bool is_wide = !base.quantised && base.dtype == DType::kF32;
  Tensor sum{is_wide ? DType::kF32 : DType::kF16, base.rows, base.columns};
  const auto wide = [base, delta](int first, int count) {
    std::vector<float> rows = base.some_rows(first, count).floats();
    delta.add_to(first, rows);
    return rows;
  };
  const auto narrow = [wide](int first, int count) { return as_float16(wide(first, count)); };
  sum.read = is_wide ? read_by_rows(sum.row_bytes(), wide) : read_by_rows(sum.row_bytes(), narrow);
  return sum;
}

}  // namespace

bool is_adapter_folder(const std::filesystem::path& folder) {
  return file_exists(folder / kConfig) && !file_exists(folder / "model.safetensors") &&
         !file_exists(folder / "model.safetensors.index.json");
}

AdaptedTensors::AdaptedTensors(const TensorSource& base, const std::filesystem::path& folder)
    : base_(&base), config_name_((folder / kConfig).string()) {
  const std::filesystem::path file = folder / "adapter_model.safetensors";
  if (!file_exists(folder / kConfig) || !file_exists(file)) {
    fail(ErrorCode::kNotFound, folder.string(), " is not an adapter, which is a folder with ",
         kConfig, " and adapter_model.safetensors. PyTorch .bin files are not read.");
  }
  config_ = read_json(folder / kConfig);
  check_is_plain_lora(Fields(config_, config_name_));
  for (const auto& [name, tensor] : list_safetensors_file(file)) {
    // The engine runs no vision model, so what is for that changes nothing here.
    if (name.find(".visual.") == std::string::npos && name.find(".vision_") == std::string::npos)
      tensors_[plain_name(name)] = tensor;
  }
  if (tensors_.empty()) fail(ErrorCode::kModel, file.string(), " has no tensor of a text model");
}

const StoredTensor* AdaptedTensors::take(const std::string& name) const {
  const auto found = tensors_.find(plain_name(name));
  if (found == tensors_.end()) return nullptr;
  merged_.insert(found->first);
  return &found->second;
}

bool AdaptedTensors::changes_module(const std::string& module) const {
  const auto next = tensors_.lower_bound(module + ".");
  return next != tensors_.end() && next->first.starts_with(module + ".");
}

// An adapter that changes one of two tied matrices unties them.
bool AdaptedTensors::contains(const std::string& name) const {
  return base_->contains(name) || (name == concat(kHead, ".weight") &&
                                   (changes_module(kHead) || changes_module(kEmbedding)));
}

Tensor AdaptedTensors::unmerged(const std::string& name, const std::vector<int>& shape) const {
  if (const StoredTensor* whole = take(name)) return whole->as_floats(shape);
  const bool is_tied = contains(name) && !base_->contains(name);
  return base_->get(is_tied ? concat(kEmbedding, ".weight") : name, shape);
}

Tensor AdaptedTensors::get_flat(const std::string& name, int count) const {
  if (const StoredTensor* whole = take(name)) return whole->as_flat(count);
  return base_->get_flat(name, count);
}

Tensor AdaptedTensors::get(const std::string& name, const std::vector<int>& shape) const {
  Tensor base = unmerged(name, shape);
  if (shape.size() != 2) return base;
  const std::string module = name.substr(0, name.rfind(".weight"));
  const bool is_embedding = tensors_.contains(plain_name(module + ".lora_embedding_A"));
  const StoredTensor* a = take(module + (is_embedding ? ".lora_embedding_A" : ".lora_A.weight"));
  if (!a) return base;
  const StoredTensor* b = take(module + (is_embedding ? ".lora_embedding_B" : ".lora_B.weight"));
  if (!b) a->reject("has no B to go with it");
  if (a->shape.size() != 2 || a->shape.front() < 1 || a->shape.front() > kLargestRank)
    a->reject(concat("has the shape ", format_shape(a->shape), ", which is not [rank, inputs]"));
  const auto rank = static_cast<int>(a->shape.front());
  const float scale = scale_of(module, rank);
  if (!is_embedding)
    return merged(base,
                  {b->as_floats({base.rows, rank}), a->as_floats({rank, base.columns}), scale});
  // An embedding's inputs are its rows, so it takes the transpose of the product.
  return merged(
      base,
      {a->as_floats({rank, base.rows}).transposed(std::make_shared<LastTranspose>()),
       b->as_floats({base.columns, rank}).transposed(std::make_shared<LastTranspose>()), scale});
}

// A key of alpha_pattern is the end of a module's name. PEFT would take a regular expression too.
float AdaptedTensors::scale_of(const std::string& module, int rank) const {
  const Fields config(config_, config_name_);
  const Fields patterns = config.object("alpha_pattern");
  double alpha = config.number("lora_alpha").value_or(8);
  int matches = 0;
  for (const auto& [key, value] : patterns.json().items()) {
    if (key.find_first_of("\\^$*+?()[]{}|") != std::string::npos)
      config.reject("each key of alpha_pattern", "a module's name", Json(key));
    if (!concat(".", plain_name(module)).ends_with(concat(".", plain_name(key)))) continue;
    const double own = patterns.required(patterns.number(key), key);
    if (++matches > 1 && own != alpha)
      fail(ErrorCode::kModel, config_name_, ": two keys of alpha_pattern match ", module);
    alpha = own;
  }
  return static_cast<float>(alpha /
                            (config.flag("use_rslora").value_or(false) ? std::sqrt(rank) : rank));
}

void AdaptedTensors::check_all_merged() const {
  for (const auto& [name, tensor] : tensors_) {
    if (merged_.contains(name)) continue;
    tensor.reject(
        "fits no tensor of this model that can be merged. Check that the adapter is for "
        "this model, or merge it with PEFT's merge_and_unload().");
  }
}

}  // namespace reasoning_core
