#include "model/costs.h"

#include <cmath>

#include "model/spec.h"

namespace reasoning_core {
namespace {

void add_pages(ModelCosts& costs, const AttentionSpec& spec) {
  costs.kv_values += spec.latent_dim > 0 ? spec.head_dim : 2 * spec.kv_size();
  costs.attention_flops += 2.0 * spec.heads * (spec.head_dim + spec.value_dim());
}

void add_costs(ModelCosts& /*costs*/, Absent /*spec*/, double /*hidden*/) {}

void add_costs(ModelCosts& costs, const AttentionSpec& spec, double hidden) {
  costs.dense_weights += 2 * hidden * (spec.query_size() + spec.kv_size());
  add_pages(costs, spec);
}

void add_costs(ModelCosts& costs, const LatentAttentionSpec& spec, double hidden) {
  const AttentionSpec& absorbed = spec.absorbed;
  costs.dense_weights += spec.query_rank > 0 ? spec.query_rank * (hidden + spec.query_size())
                                             : hidden * spec.query_size();
  costs.dense_weights += hidden * (absorbed.head_dim + spec.output_size());
  costs.dense_weights +=
      1.0 * absorbed.heads * absorbed.latent_dim * (spec.plain_dim + spec.value_dim);
  add_pages(costs, absorbed);
}

void add_costs(ModelCosts& costs, const MlpSpec& spec, double hidden) {
  costs.dense_weights += 3 * hidden * spec.size;
}

void add_costs(ModelCosts& costs, const ExpertsSpec& spec, double hidden) {
  costs.dense_weights += hidden * (spec.routing.experts + 3 * spec.shared_size);
  costs.routed_weights += 3 * hidden * spec.size * spec.routing.experts;
  costs.chosen_weights += 3 * hidden * spec.size * spec.routing.chosen;
}

}  // namespace

ModelCosts::ModelCosts(const ModelSpec& spec)
    : head_weights(1.0 * spec.vocab_size * spec.hidden_size) {
  const auto add = [&](const auto& part) { add_costs(*this, part, spec.hidden_size); };
  for (const LayerSpec& layer : spec.layers) {
    std::visit(add, layer.mixer);
    std::visit(add, layer.feed_forward);
  }
}

double ModelCosts::weights_read_by(double rows) const {
  if (routed_weights == 0) return dense_weights;
  const double left_out = std::pow(1 - chosen_weights / routed_weights, rows);
  return dense_weights + routed_weights * (1 - left_out);
}

}  // namespace reasoning_core
