#include "model/costs.h"

#include <algorithm>
#include <cmath>

#include "model/spec.h"

namespace reasoning_core {
namespace {

void add_pages(ModelCosts& costs, const AttentionSpec& spec, int window) {
  const int values = spec.latent_dim > 0 ? spec.head_dim : 2 * spec.kv_size();
  (window > 0 ? costs.window_values : costs.kv_values) += spec.kv_source ? 0 : values;
  (window > 0 ? costs.window_flops : costs.attention_flops) +=
      2.0 * spec.heads * (spec.head_dim + spec.value_dim());
  costs.window = std::max(costs.window, window);
}

double matrices_of(const Activation& activation) {
  return activation.kind == Activation::Kind::kGated ? 3 : 2;
}

void add_costs(ModelCosts& /*costs*/, Absent /*spec*/, double /*hidden*/) {}

void add_costs(ModelCosts& costs, const AttentionSpec& spec, double hidden) {
  costs.dense_weights += hidden * ((spec.gated ? 3 : 2) * spec.query_size() +
                                   (spec.kv_source ? 0 : 2 * spec.kv_size()));
}

// A row multiplies the state by its query, by its key for the delta rule, and once more in a fold.
void add_costs(ModelCosts& costs, const RecurrentSpec& spec, double hidden) {
  const double gates_and_decays = spec.value_size() + spec.value_heads * spec.decays_in_head();
  costs.dense_weights += hidden * (spec.channels() + spec.value_size());
  costs.dense_weights += spec.has_delta_rule() ? hidden * spec.value_heads : 0;
  costs.dense_weights += spec.kind == RecurrentSpec::Kind::kKda
                             ? spec.key_dim * (2 * hidden + gates_and_decays)
                             : hidden * gates_and_decays;
  const double state = 1.0 * spec.key_dim * spec.value_size();
  costs.state_values += state;
  costs.recurrent_flops += 2 * state * (spec.has_delta_rule() ? 3 : 2);
}

void add_costs(ModelCosts& costs, const LatentAttentionSpec& spec, double hidden) {
  const AttentionSpec& absorbed = spec.absorbed;
  costs.dense_weights += spec.query_rank > 0 ? spec.query_rank * (hidden + spec.query_size())
                                             : hidden * spec.query_size();
  costs.dense_weights += hidden * (absorbed.head_dim + spec.output_size());
  costs.dense_weights +=
      1.0 * absorbed.heads * absorbed.latent_dim * (spec.plain_dim + spec.value_dim);
}

void add_costs(ModelCosts& costs, const MlpSpec& spec, double hidden) {
  costs.dense_weights += matrices_of(spec.activation) * hidden * spec.size;
}

void add_costs(ModelCosts& costs, const ExpertsSpec& spec, double hidden) {
  const double for_each_unit = matrices_of(spec.activation) * hidden;
  costs.dense_weights += hidden * spec.routing.experts + for_each_unit * spec.shared_size;
  costs.routed_weights += for_each_unit * spec.size * spec.routing.experts;
  costs.chosen_weights += for_each_unit * spec.size * spec.routing.chosen;
}

}  // namespace

ModelCosts::ModelCosts(const ModelSpec& spec)
    : head_weights(1.0 * spec.vocab_size * spec.hidden_size) {
  const auto add = [&](const auto& part) { add_costs(*this, part, spec.hidden_size); };
  for (int index = 0; index < spec.layer_count(); ++index) {
    const LayerSpec& layer = spec.layers[index];
    std::visit(add, layer.mixer);
    std::visit(add, layer.feed_forward);
    dense_weights += 3.0 * spec.hidden_size * layer.own_input_size;
    if (layer.attention()) add_pages(*this, *layer.attention(), spec.sliding_window(index));
  }
}

double ModelCosts::mixing_flops(double depth) const {
  return attention_flops * depth + window_flops * std::min<double>(depth, window) + recurrent_flops;
}

double ModelCosts::bytes_read_at(double depth) const {
  return 2 * (kv_values * depth + window_values * std::min<double>(depth, window)) +
         4 * state_values;
}

double ModelCosts::weights_read_by(double rows) const {
  if (routed_weights == 0) return dense_weights;
  const double left_out = std::pow(1 - chosen_weights / routed_weights, rows);
  return dense_weights + routed_weights * (1 - left_out);
}

}  // namespace reasoning_core
