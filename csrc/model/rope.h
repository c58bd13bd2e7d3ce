#pragma once

#include <optional>

#include "model/json.h"
#include "model/spec.h"

namespace reasoning_core {

// Positions are multiplied as floats, which count exactly up to here.
constexpr int kMaxContext = 1 << 24;

// How a family reads its RoPE settings.
struct RopeRules {
  // This applies where config.json has no "rope_theta".
  double theta = 10000;
  // This is true if the family honours "partial_rotary_factor". Others are refused with one.
  bool may_be_partial = false;
  // This applies where config.json has no "partial_rotary_factor".
  double rotated_share = 1;
  // This is set for a family that has LongRoPE, and is its default original length.
  std::optional<int> longrope_length{};
};

// Reads either spelling of the settings. `spec.context_length` must be set. YaRN may lengthen it,
// and LongRoPE shortens it.
Rope read_rope(const Fields& config, const RopeRules& rules, int head_dim, ModelSpec& spec);

// This overload takes the settings, for a family whose layers differ in them.
Rope read_rope(const Fields& config, const Fields& settings, const RopeRules& rules, int head_dim,
               ModelSpec& spec);
// Returns the object that has the settings, under either spelling.
Fields rope_settings_in(const Fields& config);

// Returns the factor by which YaRN's "mscale_all_dim" multiplies the scores of latent attention.
double read_score_gain(const Fields& config);

}  // namespace reasoning_core
