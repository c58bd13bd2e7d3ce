#include "model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/numeric.h"

namespace reasoning_core {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

double positive(const Fields& settings, const std::string& key,
                std::optional<double> fallback = {}) {
  const std::optional<double> given = settings.number(key);
  const double value = settings.required(given ? given : fallback, key);
  if (value <= 0) settings.reject(key, "above 0", value);
  return value;
}

// Zero stands for "not set" in YaRN's optional settings.
double nonzero_or(const Fields& settings, const std::string& key, double fallback) {
  const double value = settings.number(key).value_or(0);
  return value != 0 ? value : fallback;
}

// Rounded to float at the same points as in transformers, since an error here grows with position.
std::vector<float> plain_frequencies(double theta, int head_dim) {
  std::vector<float> frequencies(head_dim / 2);
  for (int pair = 0; pair < count_of(frequencies); ++pair) {
    const double exponent = static_cast<float>(2 * pair) / static_cast<float>(head_dim);
    frequencies[pair] = 1 / static_cast<float>(std::pow(theta, exponent));
  }
  return frequencies;
}

// `share` 0 keeps the frequency, and 1 divides it by `factor`.
float slowed(float frequency, double factor, double share) {
  share = std::clamp(share, 0.0, 1.0);
  return static_cast<float>(frequency * (1 - share + share / factor));
}

void scale_llama3(const Fields& settings, double trained_length, Rope& rope) {
  const double factor = positive(settings, "factor");
  const double low = positive(settings, "low_freq_factor");
  const double high = positive(settings, "high_freq_factor");
  for (float& frequency : rope.frequencies) {
    const double turns = trained_length * frequency / kTurn;
    frequency = slowed(frequency, factor, (high - turns) / std::max(high - low, 1e-9));
  }
}

double yarn_magnitude(const Fields& settings, double factor) {
  if (const auto given = settings.number("attention_factor")) return *given;
  const auto gain = [&](double weight) {
    return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor);
  };
  const double weight = nonzero_or(settings, "mscale", 0);
  const double all_dims_weight = nonzero_or(settings, "mscale_all_dim", 0);
  return weight != 0 && all_dims_weight != 0 ? gain(weight) / gain(all_dims_weight) : gain(1);
}

void scale_yarn(const Fields& settings, double theta, double trained_length, ModelSpec& spec) {
  const double factor = positive(settings, "factor", spec.context_length / trained_length);
  // The pair that makes this many turns over the trained length.
  const auto pair_with = [&](double turns) {
    return spec.head_dim * std::log(trained_length / (turns * kTurn)) / (2 * std::log(theta));
  };
  double first = pair_with(nonzero_or(settings, "beta_fast", 32));
  double last = pair_with(nonzero_or(settings, "beta_slow", 1));
  if (settings.flag("truncate").value_or(true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, spec.head_dim - 1.0);
  const double ramp = last == first ? 0.001 : last - first;
  for (int pair = 0; pair < count_of(spec.rope.frequencies); ++pair) {
    spec.rope.frequencies[pair] =
        slowed(spec.rope.frequencies[pair], factor, (pair - first) / ramp);
  }
  spec.rope.magnitude = static_cast<float>(yarn_magnitude(settings, factor));
  // Qwen's model cards turn YaRN on without raising max_position_embeddings.
  const double extended = std::min<double>(trained_length * factor, kMaxContext);
  spec.context_length = std::max(spec.context_length, static_cast<int>(extended));
}

}  // namespace

void read_rope(const Fields& config, double default_theta, ModelSpec& spec) {
  const Fields scaling = config.object("rope_scaling");
  const Fields settings = scaling.json().empty() ? config.object("rope_parameters") : scaling;
  for (const auto& [key, value] : settings.json().items()) {
    if (value.is_object()) {
      fail(ErrorCode::kModel, config.source(), ": RoPE settings for each layer type (\"", key,
           "\") are not supported");
    }
  }
  const std::string partial = "partial_rotary_factor";
  if (positive(settings, partial, config.number(partial).value_or(1)) != 1) {
    fail(ErrorCode::kModel, config.source(), ": a ", partial, " other than 1 is not supported");
  }
  const double theta =
      positive(settings, "rope_theta", config.number("rope_theta").value_or(default_theta));
  const std::string original = "original_max_position_embeddings";
  const double trained_length =
      positive(config, original, settings.number(original).value_or(spec.context_length));
  spec.rope.frequencies = plain_frequencies(theta, spec.head_dim);

  const std::string kind =
      settings.text("rope_type").value_or(settings.text("type").value_or("default"));
  if (kind == "linear") {
    const double factor = positive(settings, "factor");
    for (float& frequency : spec.rope.frequencies) frequency = slowed(frequency, factor, 1);
  } else if (kind == "llama3") {
    scale_llama3(settings, trained_length, spec.rope);
  } else if (kind == "yarn") {
    scale_yarn(settings, theta, trained_length, spec);
  } else if (kind != "default") {
    fail(ErrorCode::kModel, config.source(), ": the RoPE kind \"", kind,
         "\" is not supported. Supported: default, linear, llama3, yarn.");
  }
}

}  // namespace reasoning_core
