#include "reference_model.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

namespace reasoning_core::test {
namespace {

using Rows = std::vector<Doubles>;

std::vector<float> values_of(const Tensor& tensor) {
  std::vector<float> values(static_cast<std::size_t>(tensor.rows) * tensor.columns);
  tensor.read_rows_as_floats(0, tensor.rows, values.data());
  return values;
}

Rows project(const Linear& linear, const Rows& in) {
  const std::vector<float> weight = values_of(linear.weight);
  const auto bias = linear.bias ? values_of(*linear.bias) : std::vector<float>(linear.weight.rows);
  Rows out;
  for (const Doubles& x : in) {
    Doubles& y = out.emplace_back(bias.begin(), bias.end());
    for (std::size_t i = 0; i < y.size(); ++i) {
      y[i] += std::inner_product(x.data(), x.data() + x.size(), &weight[i * x.size()], 0.0);
    }
  }
  return out;
}

// Each stretch of the weight's length by itself, so it serves for heads too.
Rows normalise(Rows rows, const Tensor& tensor, double epsilon) {
  const std::vector<float> weight = values_of(tensor);
  for (Doubles& row : rows) {
    for (std::size_t first = 0; first < row.size(); first += weight.size()) {
      const auto x = std::span(row).subspan(first, weight.size());
      const double mean = std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / tensor.columns;
      for (std::size_t i = 0; i < x.size(); ++i) x[i] *= weight[i] / std::sqrt(mean + epsilon);
    }
  }
  return rows;
}

void rotate(const Rope& rope, int head_dim, Rows& rows) {
  const std::size_t half = rope.frequencies.size();
  for (std::size_t position = 0; position < rows.size(); ++position) {
    for (std::size_t head = 0; head < rows[position].size(); head += head_dim) {
      double* x = &rows[position][head];
      for (std::size_t i = 0; i < half; ++i) {
        const double angle = static_cast<double>(position) * rope.frequencies[i];
        x[half + i] *= rope.magnitude;
        const double first = x[i] * rope.magnitude;
        x[i] = first * std::cos(angle) - x[half + i] * std::sin(angle);
        x[half + i] = x[half + i] * std::cos(angle) + first * std::sin(angle);
      }
    }
  }
}

Doubles log_softmax(Doubles values) {
  double total = 0;
  for (const double value : values) total += std::exp(value);
  for (double& value : values) value -= std::log(total);
  return values;
}

Rows attend(const AttentionSpec& spec, const Rows& q, const Rows& k, const Rows& v,
            const std::vector<float>& sinks = {}) {
  const int value_dim = static_cast<int>(v[0].size()) / spec.kv_heads;
  Rows out(q.size(), Doubles(spec.heads * value_dim));
  for (std::size_t position = 0; position < q.size(); ++position) {
    for (int head = 0; head < spec.heads; ++head) {
      const int own = head * spec.head_dim;
      const int shared = head / spec.group_size() * spec.head_dim;
      const double* query = &q[position][own];
      Doubles scores;
      for (std::size_t seen = 0; seen <= position; ++seen) {
        scores.push_back(std::inner_product(query, query + spec.head_dim, &k[seen][shared], 0.0) /
                         std::sqrt(spec.head_dim) * spec.query_multiplier);
      }
      for (std::size_t seen = 0; spec.window && seen + *spec.window <= position; ++seen)
        scores[seen] = -1e9;
      if (!sinks.empty()) scores.push_back(sinks[head]);
      scores = log_softmax(scores);
      for (std::size_t seen = 0; seen <= position; ++seen) {
        const double weight = std::exp(scores[seen]);
        for (int i = 0; i < value_dim; ++i)
          out[position][head * value_dim + i] +=
              weight * v[seen][head / spec.group_size() * value_dim + i];
      }
    }
  }
  return out;
}

template <class Operation>
Rows combine(Rows a, const Rows& b, const Operation& operation) {
  for (std::size_t row = 0; row < a.size(); ++row) {
    std::ranges::transform(a[row], b[row], a[row].begin(), operation);
  }
  return a;
}

Rows scaled(Rows rows, double multiplier) {
  for (Doubles& row : rows) {
    for (double& value : row) value *= multiplier;
  }
  return rows;
}

double times_sigmoid(double value, double x) { return value / (1 + std::exp(-x)); }
double times_silu(double value, double x) { return value * times_sigmoid(x, x); }

Rows run_attention(const AttentionSpec& spec, const AttentionWeights& weights, double epsilon,
                   const Rows& in) {
  Rows q = project(weights.query, in);
  Rows k = project(weights.key, in);
  if (weights.query_norm) q = normalise(q, *weights.query_norm, epsilon);
  if (weights.key_norm) k = normalise(k, *weights.key_norm, epsilon);
  if (spec.rope) {
    rotate(*spec.rope, spec.head_dim, q);
    rotate(*spec.rope, spec.head_dim, k);
  }
  Rows out = attend(spec, q, k, project(weights.value, in),
                    weights.sinks ? values_of(*weights.sinks) : std::vector<float>());
  if (weights.gate) out = combine(out, project(*weights.gate, in), times_sigmoid);
  return project(weights.output, out);
}

Rows columns(const Rows& rows, int first, int count) {
  Rows part;
  for (const Doubles& row : rows) part.emplace_back(&row[first], &row[first] + count);
  return part;
}

void append_columns(Rows& rows, const Rows& more) {
  rows.resize(more.size());
  for (std::size_t i = 0; i < rows.size(); ++i)
    rows[i].insert(rows[i].end(), more[i].begin(), more[i].end());
}

Rows project_transposed(const Linear& linear, const Rows& in) {
  const std::vector<float> weight = values_of(linear.weight);
  Rows out(in.size(), Doubles(linear.weight.columns));
  for (std::size_t row = 0; row < in.size(); ++row) {
    for (std::size_t i = 0; i < weight.size(); ++i)
      out[row][i % out[row].size()] += weight[i] * in[row][i / out[row].size()];
  }
  return out;
}

Rows rotated_end(const LatentAttentionSpec& spec, Rows rows) {
  const int size = spec.rotary_dim();
  for (Doubles& row : rows) {
    const Doubles stored = row;
    for (int i = 0; spec.interleaved_rope && i < size; ++i)
      row[i] = stored[i % (size / 2) * 2 + i / (size / 2)];
  }
  rotate(spec.absorbed.rope.value_or(Rope{}), size, rows);
  return rows;
}

// This gives each head its own keys and values, which the backends never compute.
Rows run_latent(const LatentAttentionSpec& spec, const LatentAttentionWeights& weights,
                const Rows& in) {
  const int rank = spec.absorbed.latent_dim;
  const int size = spec.plain_dim + spec.rotary_dim();
  const Rows queries = project(
      weights.query,
      weights.query_down && weights.query_norm
          ? normalise(project(*weights.query_down, in), *weights.query_norm, spec.norm_epsilon)
          : in);
  const Rows both = project(weights.latent, in);
  const Rows latents = normalise(columns(both, 0, rank), weights.latent_norm, spec.norm_epsilon);
  const auto multiplier = static_cast<float>(spec.absorbed.query_multiplier *
                                             std::sqrt(1.0 * size / spec.absorbed.head_dim));
  const AttentionSpec one_head{
      .heads = 1, .kv_heads = 1, .head_dim = size, .query_multiplier = multiplier};
  Rows attended;
  for (int head = 0; head < spec.absorbed.heads; ++head) {
    Rows q = columns(queries, head * size, spec.plain_dim);
    append_columns(
        q, rotated_end(spec, columns(queries, head * size + spec.plain_dim, spec.rotary_dim())));
    Rows k = project_transposed(weights.keys[head], latents);
    append_columns(k, rotated_end(spec, columns(both, rank, spec.rotary_dim())));
    append_columns(attended, attend(one_head, q, k, project(weights.values[head], latents)));
  }
  return project(weights.output, attended);
}

// `part` is 0 for the queries, 1 for the keys and 2 for the values.
Rows convolve(const RecurrentWeights& weights, int part, const Rows& in) {
  const std::vector<float> taps = values_of(weights.taps[part]);
  const int count = weights.taps[part].columns;
  const auto biases = weights.tap_biases ? values_of((*weights.tap_biases)[part])
                                         : std::vector<float>(in[0].size());
  Rows out = in;
  for (int position = 0; position < std::ssize(in); ++position) {
    for (std::size_t i = 0; i < biases.size(); ++i) {
      double sum = biases[i];
      for (int back = 0; back < count && back <= position; ++back)
        sum += taps[(i + 1) * count - 1 - back] * in[position - back][i];
      out[position][i] = times_silu(1, sum);
    }
  }
  return out;
}

Doubles head_of(const Doubles& row, int head, int dim, double length) {
  Doubles own(&row[head * dim], &row[head * dim] + dim);
  const double squares = std::inner_product(own.begin(), own.end(), own.begin(), 1e-6);
  for (double& value : own) value *= length > 0 ? length / std::sqrt(squares) : 1;
  return own;
}

// Updates one column of a head's state in place, as the papers write it, and returns its output.
double advance(Doubles& state, const Doubles& decays, const Doubles& q, const Doubles& k,
               double value, double strength, bool corrects) {
  for (std::size_t i = 0; i < state.size(); ++i) state[i] *= decays[i % decays.size()];
  if (corrects) value -= std::inner_product(k.begin(), k.end(), state.begin(), 0.0);
  for (std::size_t i = 0; i < state.size(); ++i) state[i] += strength * k[i] * value;
  return std::inner_product(q.begin(), q.end(), state.begin(), 0.0);
}

Rows recur(const RecurrentSpec& spec, const RecurrentWeights& weights, const Rows& in) {
  const Rows q = convolve(weights, 0, project(weights.query, in));
  const Rows k = convolve(weights, 1, project(weights.key, in));
  Rows v = convolve(weights, 2, project(weights.value, in));
  const Rows inputs =
      project(weights.decay, weights.decay_down ? project(*weights.decay_down, in) : in);
  const Rows strengths = weights.strength ? project(*weights.strength, in) : Rows();
  const std::vector<float> rates = values_of(weights.log_rates);
  const std::vector<float> biases = values_of(weights.decay_bias);
  const auto skips = weights.skip ? values_of(*weights.skip) : std::vector<float>(spec.value_heads);
  const bool delta = spec.has_delta_rule();
  Rows state(spec.value_size(), Doubles(spec.key_dim));
  for (std::size_t at = 0; at < in.size(); ++at) {
    for (int head = 0; head < spec.value_heads; ++head) {
      Doubles decays;
      double step = 0;
      for (int i = head * spec.decays_in_head(); i < (head + 1) * spec.decays_in_head(); ++i) {
        step = std::clamp<double>(std::log1p(std::exp(inputs[at][i] + biases[i])), spec.least_step,
                                  spec.largest_step);
        decays.push_back(std::exp(-std::exp(rates[head]) * step));
      }
      const int shared = head / spec.group_size();
      const Doubles query =
          head_of(q[at], shared, spec.key_dim, delta ? 1 / std::sqrt(spec.key_dim) : 0);
      const Doubles key = head_of(k[at], shared, spec.key_dim, delta ? 1 : 0);
      const double strength = delta ? times_sigmoid(1, strengths[at][head]) : step;
      for (int i = head * spec.value_dim; i < (head + 1) * spec.value_dim; ++i)
        v[at][i] = advance(state[i], decays, query, key, v[at][i], strength, delta) +
                   skips[head] * v[at][i];
    }
  }
  return v;
}

Rows run_recurrent(const RecurrentSpec& spec, const RecurrentWeights& weights, double epsilon,
                   const Rows& in) {
  const Rows gates =
      project(weights.gate, weights.gate_down ? project(*weights.gate_down, in) : in);
  Rows out = recur(spec, weights, in);
  if (spec.has_delta_rule()) {
    return project(weights.output,
                   combine(normalise(out, weights.norm, epsilon), gates,
                           spec.kind == RecurrentSpec::Kind::kKda ? times_sigmoid : times_silu));
  }
  out = combine(out, gates, times_silu);
  Rows normed;
  for (int first = 0; first < spec.value_size(); first += spec.norm_size()) {
    append_columns(normed, normalise(columns(out, first, spec.norm_size()),
                                     weights.norm.some_columns(first, spec.norm_size()), epsilon));
  }
  return project(weights.output, normed);
}

double activate(const Activation& activation, double gate, double up) {
  if (activation.kind == Activation::Kind::kSquaredRelu) return std::pow(std::max(up, 0.0), 2);
  if (activation == kGelu)
    return up * gate / 2 * (1 + std::tanh(0.7978845608 * (gate + 0.044715 * std::pow(gate, 3))));
  gate = std::min<double>(gate, activation.limit);
  return times_sigmoid(gate, gate * activation.slope) *
         (std::clamp<double>(up, -activation.limit, activation.limit) + activation.up_offset);
}

Rows run_mlp(const Activation& activation, const MlpWeights& weights, const Rows& in) {
  const Rows up = project(weights.up, in);
  return project(weights.down,
                 combine(weights.gate.weight.rows > 0 ? project(weights.gate, in) : up, up,
                         std::bind_front(activate, activation)));
}

// Returns the indices of the best values, and lowers `margin` to the lead of the last of them.
std::vector<int> best_of(const Doubles& values, int count, double& margin) {
  std::vector<int> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return values[a] > values[b]; });
  if (count < std::ssize(order))
    margin = std::min(margin, values[order[count - 1]] - values[order[count]]);
  order.resize(count);
  return order;
}

void keep_best_groups(const RoutingSpec& spec, Doubles& merits, double& margin) {
  const int size = spec.experts / spec.groups;
  Doubles worth;
  for (int first = 0; first < spec.experts; first += size) {
    Doubles group(&merits[first], &merits[first] + size);
    std::ranges::sort(group, std::greater());
    worth.push_back(group[0] + group[1]);
  }
  const std::vector<int> kept = best_of(worth, spec.kept_groups, margin);
  for (int expert = 0; expert < spec.experts; ++expert) {
    if (std::ranges::count(kept, expert / size) == 0) merits[expert] = -1e9;
  }
}

// Returns each expert's weight, which is 0 unless it is chosen.
Doubles route(const RoutingSpec& spec, const ExpertsWeights& weights, Doubles scores,
              double& margin) {
  const bool is_softmax = spec.scoring == RoutingSpec::Scoring::kSoftmax;
  if (is_softmax) scores = log_softmax(scores);
  for (double& score : scores) score = is_softmax ? std::exp(score) : 1 / (1 + std::exp(-score));
  Doubles merits = scores;
  if (spec.selection_bias && weights.selection_bias)
    std::ranges::transform(scores, values_of(*weights.selection_bias), merits.begin(), std::plus());
  if (spec.groups > 1) keep_best_groups(spec, merits, margin);
  Doubles shares(spec.experts);
  for (const int expert : best_of(merits, spec.chosen, margin)) shares[expert] = scores[expert];
  const double total = spec.normalise ? std::accumulate(shares.begin(), shares.end(), 0.0) : 1;
  for (double& share : shares) share *= spec.scale / total;
  return shares;
}

// Every expert runs on every row here.
Rows run_experts(const ExpertsSpec& experts, const ExpertsWeights& weights, const Rows& in,
                 Doubles& margins) {
  const RoutingSpec& spec = experts.routing;
  Rows shares = project(weights.router, in);
  for (std::size_t row = 0; row < in.size(); ++row)
    shares[row] = route(spec, weights, shares[row], margins[row]);
  Rows out = weights.shared ? run_mlp(experts.activation, *weights.shared, in) : scaled(in, 0);
  const Rows gates = weights.shared_gate ? project(*weights.shared_gate, in) : Rows();
  for (std::size_t row = 0; row < gates.size(); ++row) {
    for (double& value : out[row]) value = times_sigmoid(value, gates[row][0]);
  }
  for (int expert = 0; expert < spec.experts; ++expert) {
    const Rows own = run_mlp(experts.activation, weights.routed[expert], in);
    for (std::size_t row = 0; row < in.size(); ++row) {
      for (std::size_t i = 0; i < own[row].size(); ++i)
        out[row][i] += shares[row][expert] * own[row][i];
    }
  }
  return out;
}

Rows run_layer(const LayerSpec& spec, const LayerWeights& weights, double epsilon, Rows x,
               Doubles& margins) {
  const auto add = [&](const Rows& output) {
    x = combine(x, scaled(output, spec.residual_multiplier), std::plus());
  };
  Rows in = weights.mixer_norm ? normalise(x, *weights.mixer_norm, epsilon) : x;
  if (const LatentAttentionSpec* latent = spec.latent()) {
    add(run_latent(*latent, std::get<LatentAttentionWeights>(weights.mixer), in));
  } else if (const AttentionSpec* attention = spec.attention()) {
    add(run_attention(*attention, std::get<AttentionWeights>(weights.mixer), epsilon, in));
  } else if (const RecurrentSpec* recurrent = spec.recurrent()) {
    add(run_recurrent(*recurrent, std::get<RecurrentWeights>(weights.mixer), epsilon, in));
  }
  in = weights.feed_forward_norm ? normalise(x, *weights.feed_forward_norm, epsilon) : x;
  if (const ExpertsSpec* experts = spec.experts()) {
    add(run_experts(*experts, std::get<ExpertsWeights>(weights.feed_forward), in, margins));
  } else if (const MlpSpec* mlp = spec.mlp()) {
    add(run_mlp(mlp->activation, std::get<MlpWeights>(weights.feed_forward), in));
  }
  return x;
}

}  // namespace

ReferenceOutput run_reference(const ModelSpec& spec, const Weights& weights,
                              const std::vector<Token>& tokens) {
  Rows x;
  for (const Token token : tokens) {
    std::vector<float> row(spec.hidden_size);
    weights.embedding.weight.read_rows_as_floats(token, 1, row.data());
    x.emplace_back(row.begin(), row.end());
  }
  x = scaled(x, spec.embedding_multiplier);
  Doubles margins(tokens.size(), 1);
  for (int layer = 0; layer < spec.layer_count(); ++layer) {
    x = run_layer(spec.layers[layer], weights.layers[layer], spec.norm_epsilon, x, margins);
  }
  Rows logprobs = project(weights.head.value_or(weights.embedding),
                          normalise(x, weights.final_norm, spec.norm_epsilon));
  logprobs = scaled(logprobs, spec.logit_multiplier);
  for (Doubles& row : logprobs) row = log_softmax(row);
  return {logprobs, x, margins};
}

std::vector<int> by_rank(std::span<const float> logits) {
  std::vector<int> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return logits[a] > logits[b]; });
  return order;
}

Doubles filtered(std::span<const float> logits, const SamplingOptions& options) {
  std::vector<int> order = by_rank(logits);
  if (options.top_k > 0) order.resize(std::min<std::size_t>(options.top_k, order.size()));
  const auto weight = [&](int token) {
    return std::exp(double{logits[token] - logits[order[0]]} / options.temperature);
  };
  double total = 0;
  for (const int token : order) total += weight(token);
  Doubles shares(logits.size());
  double kept = 0;
  for (const int token : order) {
    if (kept >= options.top_p * total || weight(token) < options.min_p) break;
    kept += shares[token] = weight(token);
  }
  for (double& share : shares) share /= kept;
  return shares;
}

}  // namespace reasoning_core::test
