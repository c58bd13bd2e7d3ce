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

Rows attend(const AttentionSpec& spec, const Rows& q, const Rows& k, const Rows& v) {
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
  return project(weights.output, attend(spec, q, k, project(weights.value, in)));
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

Rows run_mlp(const MlpWeights& weights, const Rows& in) {
  return project(weights.down,
                 combine(project(weights.gate, in), project(weights.up, in),
                         [](double gate, double up) { return gate / (1 + std::exp(-gate)) * up; }));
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
Rows run_experts(const RoutingSpec& spec, const ExpertsWeights& weights, const Rows& in,
                 Doubles& margins) {
  Rows shares = project(weights.router, in);
  for (std::size_t row = 0; row < in.size(); ++row)
    shares[row] = route(spec, weights, shares[row], margins[row]);
  Rows out = weights.shared ? run_mlp(*weights.shared, in) : scaled(in, 0);
  for (int expert = 0; expert < spec.experts; ++expert) {
    const Rows own = run_mlp(weights.routed[expert], in);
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
  if (const LatentAttentionSpec* latent = spec.latent()) {
    add(run_latent(*latent, std::get<LatentAttentionWeights>(weights.mixer),
                   normalise(x, weights.mixer_norm, epsilon)));
  } else if (const AttentionSpec* attention = spec.attention()) {
    add(run_attention(*attention, std::get<AttentionWeights>(weights.mixer), epsilon,
                      normalise(x, weights.mixer_norm, epsilon)));
  }
  if (const ExpertsSpec* experts = spec.experts()) {
    add(run_experts(experts->routing, std::get<ExpertsWeights>(weights.feed_forward),
                    normalise(x, weights.feed_forward_norm, epsilon), margins));
  } else if (spec.mlp()) {
    add(run_mlp(std::get<MlpWeights>(weights.feed_forward),
                normalise(x, weights.feed_forward_norm, epsilon)));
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
