#include "model/eagle.h"

#include <algorithm>
#include <numeric>

#include "base/numeric.h"
#include "model/checkpoint.h"
#include "model/json.h"
#include "model/llama_tensors.h"

namespace reasoning_core {
namespace {

constexpr int kMostLayers = 1024;
constexpr const char* kLayersKey = "eagle_aux_hidden_state_layer_ids";

// At the top of the config, the list names the layers that the features enter. In "eagle_config",
// it names the layers that they leave.
std::vector<int> read_feature_layers(const Fields& config) {
  const bool at_top = config.find(kLayersKey) != nullptr;
  const Fields holder = at_top ? config : config.object("eagle_config");
  std::vector<int> layers;
  for (const Json& layer : holder.array(kLayersKey)) {
    layers.push_back(holder.as_integer(layer, kLayersKey, 0, kMostLayers) + (at_top ? 0 : 1));
  }
  if (!layers.empty() && layers.size() != 3)
    holder.reject(kLayersKey, "a list of three layers", holder.array(kLayersKey));
  return layers;
}

void check_fits(const EagleConfig& config, const ModelSpec& target) {
  const auto require = [](bool fits, const char* what, int its, int targets) {
    if (fits) return;
    fail(ErrorCode::kModel, "the EAGLE-3 head was made for another model: it expects ", what, its,
         ", and the model has ", targets);
  };
  require(config.target_vocab_size == target.vocab_size, "a vocabulary of ",
          config.target_vocab_size, target.vocab_size);
  require(config.target_hidden_size == target.hidden_size, "a hidden size of ",
          config.target_hidden_size, target.hidden_size);
  for (const int layer : config.feature_layers)
    require(layer <= target.layer_count(), "a number of layers of at least ", layer,
            target.layer_count());
}

std::vector<Token> read_target_ids(const TensorSource& source, int count, int target_vocab_size) {
  std::vector<Token> ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  if (count == target_vocab_size && !source.contains("d2t")) return ids;
  const std::vector<std::int64_t> offsets = source.integers("d2t", count);
  for (int i = 0; i < count; ++i) {
    if (offsets[i] < -i || offsets[i] >= target_vocab_size - i) {
      fail(ErrorCode::kModel, "the EAGLE-3 head's d2t[", i, "] is ", offsets[i],
           ", which leads outside the vocabulary of ", target_vocab_size);
    }
    ids[i] += static_cast<Token>(offsets[i]);
  }
  return ids;
}

// The head's attention reads the token's embedding and the hidden state side by side.
AttentionWeights find_eagle_attention(TensorLoader& loader, const std::string& prefix,
                                      const AttentionSpec& spec, int hidden_size) {
  return find_attention_over(2 * hidden_size, loader, prefix, spec, hidden_size);
}

// A product with [embedding, hidden state] is the sum of two products. The first keeps the bias.
Linear split_off_second_half(Linear& both) {
  const Tensor whole = both.weight;
  const int half = whole.columns / 2;
  both.weight = whole.some_columns(0, half);
  return {whole.some_columns(half, half), std::nullopt};
}

}  // namespace

std::vector<int> usual_feature_layers(const ModelSpec& target) {
  const int last = target.layer_count() - 1;
  return {std::min(2, last), target.layer_count() / 2, std::max(0, target.layer_count() - 3)};
}

bool is_eagle_config(const std::filesystem::path& config_path) {
  const Json json = read_json(config_path);
  const Fields config(json, config_path.string());
  return config.find("draft_vocab_size") ||
         config.array("architectures").dump().find("Eagle3") != std::string::npos;
}

EagleConfig read_eagle_config(const std::filesystem::path& config_path) {
  const Json json = read_json(config_path);
  const Fields config(json, config_path.string());
  // Heads go by many architectures' names, and all have a Llama layer.
  Json layer = config.find("transformer_layer_config")
                   ? config.object("transformer_layer_config").json()
                   : json;
  layer.erase("architectures");
  layer["model_type"] = "llama";
  const Fields layer_config(layer, config.source());

  EagleConfig head{.spec = read_model_spec(layer_config),
                   .feature_layers = read_feature_layers(config),
                   .norm_before_residual = config.flag("norm_before_residual").value_or(false)};
  if (head.spec.layer_count() != 1)
    config.reject("num_hidden_layers", "1 in an EAGLE-3 head", head.spec.layer_count());
  head.target_vocab_size = head.spec.vocab_size;
  head.target_hidden_size =
      config.integer("target_hidden_size", 1, kMaxVocabulary).value_or(head.spec.hidden_size);
  head.spec.vocab_size = config.integer("draft_vocab_size", 1, head.target_vocab_size)
                             .value_or(head.target_vocab_size);
  return head;
}

EagleHead find_eagle_head(const EagleConfig& config, const TensorSource& source,
                          const ModelSpec& target, const Linear& target_embedding) {
  check_fits(config, target);
  const ModelSpec& spec = config.spec;
  const int hidden = spec.hidden_size;
  const std::string prefix =
      source.contains("layers.0.hidden_norm.weight") ? "layers.0." : "midlayer.";
  Weights weights;
  TensorLoader loader(source, weights.inventory);
  LayerWeights& layer = weights.layers.emplace_back(
      find_layer(loader, prefix, spec.layers.front(), hidden, {.attention = find_eagle_attention}));
  auto& attention = std::get<AttentionWeights>(layer.mixer);
  weights.eagle = {.fuse = {.weight = loader.matrix("fc.weight", hidden, 3 * target.hidden_size),
                            .may_quantise = false},
                   .hidden_norm = loader.vector(prefix + "hidden_norm.weight", hidden),
                   .query = split_off_second_half(attention.query),
                   .key = split_off_second_half(attention.key),
                   .value = split_off_second_half(attention.value),
                   .norm_before_residual = config.norm_before_residual};
  weights.final_norm = loader.vector("norm.weight", hidden);
  weights.head = loader.linear("lm_head", spec.vocab_size, hidden);
  if (source.contains("embed_tokens.weight") || hidden != target.hidden_size) {
    weights.embedding = loader.linear("embed_tokens", target.vocab_size, hidden);
  } else {
    weights.embedding = target_embedding;
    weights.inventory.matrices.push_back(target_embedding.weight);
  }
  return {spec, std::move(weights),
          config.feature_layers.empty() ? usual_feature_layers(target) : config.feature_layers,
          read_target_ids(source, spec.vocab_size, target.vocab_size)};
}

}  // namespace reasoning_core
