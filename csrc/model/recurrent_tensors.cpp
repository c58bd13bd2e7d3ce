#include "model/recurrent_tensors.h"

namespace reasoning_core {
namespace {

// Returns the queries', the keys' and the values' shares of a tensor with a row for each channel.
std::array<Tensor, 3> split_channels(const Tensor& all, const RecurrentSpec& spec) {
  const int keys = spec.key_size();
  return {all.some_rows(0, keys), all.some_rows(keys, keys),
          all.some_rows(2 * keys, spec.value_size())};
}

Tensor find_taps(TensorLoader& loader, const std::string& name, int channels, int taps) {
  return loader.flat(name, channels * taps).reshaped(channels, taps);
}

// Qwen3-Next has two matrices, in which all the rows that belong to one key head lie together.
void find_fused_projections(TensorLoader& loader, const std::string& stem,
                            const RecurrentSpec& spec, int hidden_size, RecurrentWeights& weights) {
  const int group = spec.group_size();
  const int values = group * spec.value_dim;
  const int period = 2 * (spec.key_dim + values);
  const Tensor wide =
      loader.matrix(stem + "in_proj_qkvz.weight", spec.key_heads * period, hidden_size);
  weights.query = {wide.periodic_rows(period, 0, spec.key_dim)};
  weights.key = {wide.periodic_rows(period, spec.key_dim, spec.key_dim)};
  weights.value = {wide.periodic_rows(period, 2 * spec.key_dim, values)};
  weights.gate = {wide.periodic_rows(period, 2 * spec.key_dim + values, values)};
  const Tensor narrow =
      loader.matrix(stem + "in_proj_ba.weight", 2 * spec.value_heads, hidden_size);
  weights.strength = {narrow.periodic_rows(2 * group, 0, group)};
  weights.decay = {narrow.periodic_rows(2 * group, group, group)};
}

RecurrentWeights find_gated_delta(TensorLoader& loader, const std::string& stem,
                                  const RecurrentSpec& spec, int hidden_size) {
  RecurrentWeights weights;
  if (loader.contains(stem + "in_proj_qkvz.weight")) {
    find_fused_projections(loader, stem, spec, hidden_size, weights);
  } else {
    const auto [query, key, value] = split_channels(
        loader.matrix(stem + "in_proj_qkv.weight", spec.channels(), hidden_size), spec);
    weights.query = {query};
    weights.key = {key};
    weights.value = {value};
    weights.gate = loader.linear(stem + "in_proj_z", spec.value_size(), hidden_size);
    weights.strength = loader.linear(stem + "in_proj_b", spec.value_heads, hidden_size);
    weights.decay = loader.linear(stem + "in_proj_a", spec.value_heads, hidden_size);
  }
  weights.taps =
      split_channels(find_taps(loader, stem + "conv1d.weight", spec.channels(), spec.taps), spec);
  weights.log_rates = loader.vector(stem + "A_log", spec.value_heads);
  weights.decay_bias = loader.vector(stem + "dt_bias", spec.value_heads);
  weights.norm = loader.vector(stem + "norm.weight", spec.value_dim);
  weights.output = loader.linear(stem + "out_proj", hidden_size, spec.value_size());
  return weights;
}

// transformers keeps the convolutions together and the decay's tensors under "forget_gate", and
// saves them so if it is asked to.
RecurrentWeights find_kda(TensorLoader& loader, const std::string& stem, const RecurrentSpec& spec,
                          int hidden_size) {
  const int keys = spec.key_size();
  const int values = spec.value_size();
  const std::string decay =
      loader.contains(stem + "forget_gate.A_log") ? stem + "forget_gate." : stem;
  RecurrentWeights weights;
  weights.query = loader.linear(stem + "q_proj", keys, hidden_size);
  weights.key = loader.linear(stem + "k_proj", keys, hidden_size);
  weights.value = loader.linear(stem + "v_proj", values, hidden_size);
  weights.strength = loader.linear(stem + "b_proj", spec.value_heads, hidden_size);
  weights.decay_down = loader.linear(decay + "f_a_proj", spec.key_dim, hidden_size);
  weights.decay_down->may_quantise = false;
  weights.decay = loader.linear(decay + "f_b_proj", spec.value_heads * spec.key_dim, spec.key_dim);
  weights.gate_down = loader.linear(stem + "g_a_proj", spec.key_dim, hidden_size);
  weights.gate = loader.linear(stem + "g_b_proj", values, spec.key_dim);
  if (loader.contains(stem + "conv1d.weight")) {
    weights.taps =
        split_channels(find_taps(loader, stem + "conv1d.weight", spec.channels(), spec.taps), spec);
  } else {
    weights.taps = {find_taps(loader, stem + "q_conv1d.weight", keys, spec.taps),
                    find_taps(loader, stem + "k_conv1d.weight", keys, spec.taps),
                    find_taps(loader, stem + "v_conv1d.weight", values, spec.taps)};
  }
  weights.log_rates = loader.flat(decay + "A_log", spec.value_heads);
  weights.decay_bias = loader.vector(decay + "dt_bias", spec.value_heads * spec.key_dim);
  weights.norm = loader.vector(stem + "o_norm.weight", spec.value_dim);
  weights.output = loader.linear(stem + "o_proj", hidden_size, values);
  return weights;
}

// Mamba2's channels are the values, the keys and then the queries. Its one projection has the gate
// before them, and the time steps after them.
RecurrentWeights find_mamba2(TensorLoader& loader, const std::string& stem,
                             const RecurrentSpec& spec, int hidden_size) {
  const int keys = spec.key_size();
  const int values = spec.value_size();
  const auto split = [&](const Tensor& all) {
    return std::array{all.some_rows(values + keys, keys), all.some_rows(values, keys),
                      all.some_rows(0, values)};
  };
  const Linear all = loader.linear(stem + "in_proj", values + spec.channels() + spec.value_heads,
                                   hidden_size, spec.projection_bias);
  RecurrentWeights weights;
  weights.gate = all.some_outputs(0, values);
  weights.value = all.some_outputs(values, values);
  weights.key = all.some_outputs(2 * values, keys);
  weights.query = all.some_outputs(2 * values + keys, keys);
  weights.decay = all.some_outputs(values + spec.channels(), spec.value_heads);
  weights.taps = split(find_taps(loader, stem + "conv1d.weight", spec.channels(), spec.taps));
  if (spec.convolution_bias)
    weights.tap_biases = split(loader.vector(stem + "conv1d.bias", spec.channels()).as_column());
  weights.log_rates = loader.vector(stem + "A_log", spec.value_heads);
  weights.decay_bias = loader.vector(stem + "dt_bias", spec.value_heads);
  weights.skip = loader.vector(stem + "D", spec.value_heads);
  weights.norm = loader.vector(stem + "norm.weight", values);
  weights.output = loader.linear(stem + "out_proj", hidden_size, values, spec.projection_bias);
  return weights;
}

RecurrentWeights find_kind(TensorLoader& loader, const std::string& prefix,
                           const RecurrentSpec& spec, int hidden_size) {
  if (spec.kind == RecurrentSpec::Kind::kGatedDelta)
    return find_gated_delta(loader, prefix + "linear_attn.", spec, hidden_size);
  if (spec.kind == RecurrentSpec::Kind::kKda)
    return find_kda(loader, prefix + "self_attn.", spec, hidden_size);
  return find_mamba2(loader, prefix + "mixer.", spec, hidden_size);
}

}  // namespace

RecurrentWeights find_recurrent(TensorLoader& loader, const std::string& prefix,
                                const RecurrentSpec& spec, int hidden_size) {
  RecurrentWeights weights = find_kind(loader, prefix, spec, hidden_size);
  // These two matrices are small, and an error in them compounds from position to position.
  weights.decay.may_quantise = false;
  if (weights.strength) weights.strength->may_quantise = false;
  return weights;
}

}  // namespace reasoning_core
