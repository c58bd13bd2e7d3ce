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
  if (is_fused(gate_up)) {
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

}  // namespace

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
  if (const int size = spec.shared_size; size > 0) {
    const std::string stem = prefix + "mlp.shared_experts.";
    weights.shared = {.gate = loader.linear(stem + "gate_proj", size, hidden_size),
                      .up = loader.linear(stem + "up_proj", size, hidden_size),
                      .down = loader.linear(stem + "down_proj", hidden_size, size)};
  }
  return weights;
}

}  // namespace reasoning_core
