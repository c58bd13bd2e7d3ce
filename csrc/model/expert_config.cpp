#include "model/expert_config.h"

#include <cmath>

namespace reasoning_core {
namespace {

// transformers ignores these keys, and would run a model that has other values wrongly.
void require_deepseek_routing(const Fields& config) {
  config.require_if_given("scoring_func", "sigmoid");
  config.require_if_given("topk_method", "noaux_tc");
  config.require_if_given("moe_layer_freq", 1);
}

// A null turns a feature off, where a missing key leaves the family's default.
int count_or_null(const Fields& config, const std::string& key, int if_missing, int if_null) {
  return config.has_key(key) ? config.integer(key, if_null, kMaxExperts).value_or(if_null)
                             : if_missing;
}

void read_groups(const Fields& config, RoutingSpec& routing) {
  routing.groups = count_or_null(config, "n_group", routing.groups, 1);
  routing.kept_groups = count_or_null(config, "topk_group", routing.kept_groups, 1);
  const int size = routing.experts / routing.groups;
  if (routing.experts % routing.groups != 0 || (routing.groups > 1 && size < 2)) {
    config.reject(
        "n_group",
        concat("a number that divides ", routing.experts, " experts into groups of at least 2"),
        routing.groups);
  }
  if (routing.kept_groups > routing.groups || routing.kept_groups * size < routing.chosen) {
    config.reject("topk_group",
                  concat("at most n_group, and leave ", routing.chosen, " experts to choose"),
                  routing.kept_groups);
  }
}

}  // namespace

RoutingSpec read_expert_counts(const Fields& config, const std::string& key, RoutingSpec usual) {
  usual.experts =
      config.integer(key, 1, kMaxExperts)
          .value_or(config.integer("num_local_experts", 1, kMaxExperts).value_or(usual.experts));
  usual.chosen = config.integer("num_experts_per_tok", 1, kMaxExperts).value_or(usual.chosen);
  if (usual.chosen > usual.experts)
    config.reject("num_experts_per_tok", concat("at most the ", usual.experts, " experts"),
                  usual.chosen);
  return usual;
}

ExpertsSpec read_deepseek_experts(const Fields& config, const ExpertsSpec& usual) {
  require_deepseek_routing(config);
  RoutingSpec routing = read_expert_counts(config, "n_routed_experts", usual.routing);
  routing.scoring = RoutingSpec::Scoring::kSigmoid;
  routing.selection_bias = true;
  routing.normalise = config.flag("norm_topk_prob").value_or(!config.has_key("norm_topk_prob"));
  routing.scale =
      static_cast<float>(config.number("routed_scaling_factor").value_or(routing.scale));
  if (!std::isfinite(routing.scale))
    config.reject("routed_scaling_factor", "within float32", *config.find("routed_scaling_factor"));
  read_groups(config, routing);
  const int size = config.integer("moe_intermediate_size", 1, kMaxWidth).value_or(usual.size);
  return {routing, size, size * count_or_null(config, "n_shared_experts", 1, 0)};
}

void place_experts(const Fields& config, const ExpertsSpec& experts, int usual_dense_layers,
                   ModelSpec& spec) {
  const int dense =
      config.integer("first_k_dense_replace", 0, kMaxWidth).value_or(usual_dense_layers);
  for (int layer = dense; layer < spec.layer_count(); ++layer)
    spec.layers[layer].feed_forward = experts;
}

bool place_listed_experts(const Fields& config, const ExpertsSpec& experts, ModelSpec& spec) {
  const Json& types = config.array("mlp_layer_types");
  if (types.empty()) return false;
  for (int layer = 0; layer < spec.layer_count(); ++layer) {
    if (layer >= std::ssize(types) || (types[layer] != "dense" && types[layer] != "sparse"))
      config.reject("mlp_layer_types", R"(a list of "dense" or "sparse" for each layer)", types);
    if (types[layer] == "sparse") spec.layers[layer].feed_forward = experts;
  }
  return true;
}

void place_qwen_experts(const Fields& config, const ExpertsSpec& experts, ModelSpec& spec) {
  const int step = config.integer("decoder_sparse_step", 1, kMaxWidth).value_or(1);
  std::vector<int> dense;
  for (const Json& layer : config.array("mlp_only_layers"))
    dense.push_back(config.as_integer(layer, "mlp_only_layers", 0, kMaxWidth));
  for (int layer = 0; layer < spec.layer_count(); ++layer) {
    if ((layer + 1) % step == 0 && std::ranges::count(dense, layer) == 0)
      spec.layers[layer].feed_forward = experts;
  }
}

void read_mtp_layer(const Fields& config, const ExpertsSpec& experts, ModelSpec& spec) {
  const int by_new_name = config.integer("num_mtp_layers", 0, kMaxWidth).value_or(1);
  if (config.integer("num_nextn_predict_layers", 0, kMaxWidth).value_or(by_new_name) > 0)
    spec.mtp_layer = LayerSpec{spec.layers.back().mixer, experts};
}

}  // namespace reasoning_core
