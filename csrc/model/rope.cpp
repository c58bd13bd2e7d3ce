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

// These are rounded to float at the same points as in transformers, since an error here grows with
// position.
std::vector<float> plain_frequencies(double theta, int head_dim) {
  std::vector<float> frequencies(head_dim / 2);
  for (int pair = 0; pair < count_of(frequencies); ++pair) {
    const double exponent = static_cast<float>(2 * pair) / static_cast<float>(head_dim);
    frequencies[pair] = 1 / static_cast<float>(std::pow(theta, exponent));
  }
  return frequencies;
}

// A `share` of 0 keeps the frequency, and one of 1 divides it by `factor`.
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

double yarn_gain(double factor, double weight) {
  return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor);
}

double yarn_magnitude(const Fields& settings, double factor) {
  if (const auto given = settings.number("attention_factor")) return *given;
  const double weight = nonzero_or(settings, "mscale", 0);
  const double all_dims_weight = nonzero_or(settings, "mscale_all_dim", 0);
  if (weight == 0 || all_dims_weight == 0) return yarn_gain(factor, 1);
  return yarn_gain(factor, weight) / yarn_gain(factor, all_dims_weight);
}

void scale_yarn(const Fields& settings, double theta, double trained_length, Rope& rope,
                ModelSpec& spec) {
  const double factor = positive(settings, "factor", spec.context_length / trained_length);
  const int dims = 2 * count_of(rope.frequencies);
  // This finds the pair that makes so many turns over the trained length.
  const auto pair_with = [&](double turns) {
    return dims * std::log(trained_length / (turns * kTurn)) / (2 * std::log(theta));
  };
  double first = pair_with(nonzero_or(settings, "beta_fast", 32));
  double last = pair_with(nonzero_or(settings, "beta_slow", 1));
  if (settings.flag("truncate").value_or(true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, dims - 1.0);
  const double ramp = last == first ? 0.001 : last - first;
  for (int pair = 0; pair < count_of(rope.frequencies); ++pair) {
    rope.frequencies[pair] = slowed(rope.frequencies[pair], factor, (pair - first) / ramp);
  }
  rope.magnitude = static_cast<float>(yarn_magnitude(settings, factor));
  // Qwen's model cards turn YaRN on without raising max_position_embeddings.
  const double extended = std::min<double>(trained_length * factor, kMaxContext);
  spec.context_length = std::max(spec.context_length, static_cast<int>(extended));
}

// transformers changes to the long factors, for every position, once a sequence outgrows the
// original length. A position's logits would then depend on what follows it, which exactness rules
// out. So the context ends where the short factors do.
void scale_longrope(const Fields& settings, double trained_length, Rope& rope, ModelSpec& spec) {
  const Json& factors = settings.array("short_factor");
  const auto is_positive = [](const Json& one) { return one.is_number() && one.get<float>() > 0; };
  if (factors.size() != rope.frequencies.size() || !std::ranges::all_of(factors, is_positive)) {
    settings.reject("short_factor", concat(rope.frequencies.size(), " numbers above 0"), factors);
  }
  for (std::size_t pair = 0; pair < factors.size(); ++pair)
    rope.frequencies[pair] /= factors[pair].get<float>();
  const double factor = positive(settings, "factor", spec.context_length / trained_length);
  const double gain = factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(trained_length));
  rope.magnitude = static_cast<float>(settings.number("attention_factor").value_or(gain));
  spec.cut_context(static_cast<int>(std::clamp<double>(trained_length, 1, kMaxContext)),
                   "LongRoPE's factors for longer texts are not supported");
}

// Returns how many of a head's dimensions rotate.
int rotated_dims(const Fields& config, const Fields& settings, const RopeRules& rules,
                 int head_dim) {
  const std::string key = "partial_rotary_factor";
  const double share = positive(settings, key, config.number(key).value_or(rules.rotated_share));
  if (share != 1 && !rules.may_be_partial)
    fail(ErrorCode::kModel, config.source(), ": a ", key, " other than 1 is not supported");
  const int dims = share > 1 ? 0 : static_cast<int>(head_dim * share);
  if (dims < 2 || dims % 2 != 0)
    config.reject(key, "at most 1, and give an even number of dimensions", share);
  return dims;
}

// Only the first pairs rotate, at the frequencies that they would have in a whole head.
Rope proportional(const Fields& settings, double theta, int head_dim) {
  Rope rope{plain_frequencies(theta, head_dim)};
  const double turning = std::floor(positive(settings, "partial_rotary_factor", 1) * head_dim / 2);
  const double factor = positive(settings, "factor", 1);
  for (int pair = 0; pair < count_of(rope.frequencies); ++pair)
    rope.frequencies[pair] = pair < turning ? slowed(rope.frequencies[pair], factor, 1) : 0;
  return rope;
}

std::string kind_in(const Fields& settings) {
  return settings.text("rope_type").value_or(settings.text("type").value_or("default"));
}

}  // namespace

Fields rope_settings_in(const Fields& config) {
  const Fields scaling = config.object("rope_scaling");
  return scaling.json().empty() ? config.object("rope_parameters") : scaling;
}

double read_score_gain(const Fields& config) {
  const Fields settings = rope_settings_in(config);
  const double weight = nonzero_or(settings, "mscale_all_dim", 0);
  if (weight == 0 || kind_in(settings) == "default") return 1;
  return std::pow(yarn_gain(positive(settings, "factor"), weight), 2);
}

Rope read_rope(const Fields& config, const RopeRules& rules, int head_dim, ModelSpec& spec) {
  return read_rope(config, rope_settings_in(config), rules, head_dim, spec);
}

Rope read_rope(const Fields& config, const Fields& settings, const RopeRules& rules, int head_dim,
               ModelSpec& spec) {
  for (const auto& [key, value] : settings.json().items()) {
    if (value.is_object()) {
      fail(ErrorCode::kModel, config.source(), ": RoPE settings for each layer type (\"", key,
           "\") are not supported");
    }
  }
  const double theta =
      positive(settings, "rope_theta", config.number("rope_theta").value_or(rules.theta));
  if (kind_in(settings) == "proportional") return proportional(settings, theta, head_dim);
  const int dims = rotated_dims(config, settings, rules, head_dim);
  const std::string original = "original_max_position_embeddings";
  const double trained_length =
      positive(config, original,
               rules.longrope_length ? *rules.longrope_length
                                     : settings.number(original).value_or(spec.context_length));
  Rope rope{plain_frequencies(theta, dims)};

  const std::string kind = kind_in(settings);
  if (kind == "default") return rope;
  // Early configs of LongRoPE call it "su" or "yarn".
  if (rules.longrope_length && (kind == "longrope" || kind == "su" || kind == "yarn")) {
    scale_longrope(settings, trained_length, rope, spec);
  } else if (kind == "linear") {
    const double factor = positive(settings, "factor");
    for (float& frequency : rope.frequencies) frequency = slowed(frequency, factor, 1);
  } else if (kind == "llama3") {
    scale_llama3(settings, trained_length, rope);
  } else if (kind == "yarn") {
    scale_yarn(settings, theta, trained_length, rope, spec);
  } else {
    fail(ErrorCode::kModel, config.source(), ": the RoPE kind \"", kind,
         "\" is not supported. Supported: default, linear, llama3, proportional, ",
         rules.longrope_length ? "longrope." : "yarn.");
  }
  return rope;
}

}  // namespace reasoning_core
