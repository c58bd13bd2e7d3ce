#include "model/expert_tensors.h"

#include <initializer_list>

#include "base/fail.h"

namespace reasoning_core {
namespace {

// Returns the first of the names that the layer has a tensor for. If it has none, this returns the
// first, which is then reported as missing.
std::string first_stored(const TensorLoader& loader, const std::string& prefix,
                         std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (loader.contains(prefix + name)) return prefix + name;
  }
  return prefix + *names.begin();
}

MlpWeights find_routed(TensorLoader& loader, const std::string& prefix, const ExpertsSpec& spec,
                       int hidden_size, const ExpertNames& names, int expert) {
  const std::string gate_up = first_stored(
      loader, prefix,
      {names.fused_gate_up, "mlp.experts.gate_up_proj", "block_sparse_moe.experts.gate_up_proj"});
  const std::string down = first_stored(
      loader, prefix,
      {names.fused_down, "mlp.experts.down_proj", "block_sparse_moe.experts.down_proj"});
  const auto is_fused = [&](const std::string& name) {
    return !names.experts || loader.contains(name);
  };
  const auto own = [&](const char* name) {
    return concat(prefix, names.experts, expert, ".", name);
  };
  const int count = spec.routing.experts;
  MlpWeights weights;
  if (spec.activation.kind != Activation::Kind::kGated) {
    const std::string up = concat(prefix, names.experts, names.up);
    weights.up = is_fused(up) ? Linear{loader.slice(up, expert, count, spec.size, hidden_size)}
                              : loader.linear(own(names.up), spec.size, hidden_size);
  } else if (is_fused(gate_up)) {
    const Tensor both = loader.slice(gate_up, expert, count, 2 * spec.size, hidden_size);
    weights.gate = {both.some_rows(0, spec.size)};
    weights.up = {both.some_rows(spec.size, spec.size)};
  } else {
    weights.gate = loader.linear(own(names.gate), spec.size, hidden_size);
    weights.up = loader.linear(own(names.up), spec.size, hidden_size);
  }
  weights.down = is_fused(down) ? Linear{loader.slice(down, expert, count, hidden_size, spec.size)}
                                : loader.linear(own(names.down), hidden_size, spec.size);
  return weights;
}

ExpertNorms find_norms(TensorLoader& loader, const std::string& prefix, int experts,
                       int hidden_size) {
  const auto norm = [&](const char* name) { return loader.vector(prefix + name, hidden_size); };
  return {.router_input = norm("router.scale"),
          .routed_input = norm("pre_feedforward_layernorm_2.weight"),
          .routed_output = norm("post_feedforward_layernorm_2.weight"),
          .shared_output = norm("post_feedforward_layernorm_1.weight"),
          .expert_scales = loader.vector(prefix + "router.per_expert_scale", experts)};
}

}  // namespace

MlpWeights find_network(TensorLoader& loader, const std::string& stem, const MlpSpec& spec,
                        int hidden_size) {
  const bool gated = spec.activation.kind == Activation::Kind::kGated;
  return {.gate = gated ? loader.linear(stem + "gate_proj", spec.size, hidden_size, spec.bias)
                        : Linear{},
          .up = loader.linear(stem + "up_proj", spec.size, hidden_size, spec.bias),
          .down = loader.linear(stem + "down_proj", hidden_size, spec.size, spec.bias)};
}

ExpertsWeights find_experts(TensorLoader& loader, const std::string& prefix,
                            const ExpertsSpec& spec, int hidden_size, const ExpertNames& names) {
  const int count = spec.routing.experts;
  const std::string router = first_stored(
      loader, prefix, {names.router, "mlp.gate.weight", "block_sparse_moe.router.weight"});
  // The router is small, and the least error in it can change the choice.
  ExpertsWeights weights{
      .router = {.weight = loader.matrix(router, count, hidden_size), .may_quantise = false}};
  if (spec.routing.selection_bias) {
    weights.selection_bias = loader.vector(
        first_stored(loader, prefix, {names.selection_bias, "mlp.e_score_correction_bias"}), count);
  }
  for (int expert = 0; expert < count; ++expert)
    weights.routed.push_back(find_routed(loader, prefix, spec, hidden_size, names, expert));
  if (spec.shared_size > 0)
    weights.shared = find_network(loader, prefix + names.shared, spec.shared(), hidden_size);
  if (spec.gates_shared) {
    weights.shared_gate = loader.linear(prefix + "mlp.shared_expert_gate", 1, hidden_size);
    weights.shared_gate->may_quantise = false;
  }
  if (spec.has_own_norms) weights.norms = find_norms(loader, prefix, count, hidden_size);
  return weights;
}

}  // namespace reasoning_core
