#pragma once

#include <cstdint>
#include <limits>

namespace reasoning_core {

constexpr int kMaxRecurrentDim = 256;
constexpr int kMaxConvolutionTaps = 8;
// This is added to the squared length of a query or a key before the delta rule divides by it.
constexpr float kUnitLengthEpsilon = 1e-6F;

// A recurrent layer. Its queries, keys and values first pass through a short causal convolution and
// a SiLU. Each value head then has a state S of [key_dim][value_dim], which each position updates:
//
//   S = decay * S;   S += strength * k u';   output = S' q
//
// The decay is exp(-rate * softplus(input + bias)). The outputs are normalised and gated.
struct RecurrentSpec {
  enum class Kind : std::int32_t {
    // Gated DeltaNet (arXiv 2412.06464) has u = v - S' k, which is the "delta rule". Its queries
    // and keys have unit length, and the strength is a sigmoid.
    kGatedDelta,
    // Kimi Delta Attention (arXiv 2510.26692) is the same with a decay for each dimension of a key.
    kKda,
    // Mamba2 (arXiv 2405.21060) has u = v, and the strength is the softplus, or "time step". It
    // calls the queries C, the keys B, the values x and the key heads groups.
    kMamba2
  };

  Kind kind = Kind::kGatedDelta;
  // Consecutive value heads share a head of queries and keys.
  int key_heads = 0;
  int value_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  // The convolution sees this many positions, the row's own included.
  int taps = 4;
  // Only Mamba2 may have these two kinds of bias, or limit its time step.
  bool convolution_bias = false;
  bool projection_bias = false;
  float least_step = 0;
  float largest_step = std::numeric_limits<float>::infinity();

  constexpr bool has_delta_rule() const { return kind != Kind::kMamba2; }
  constexpr int group_size() const { return value_heads / key_heads; }
  constexpr int key_size() const { return key_heads * key_dim; }
  constexpr int value_size() const { return value_heads * value_dim; }
  // The convolution's channels are the queries, the keys and the values, in that order.
  constexpr int channels() const { return 2 * key_size() + value_size(); }
  constexpr int decays_in_head() const { return kind == Kind::kKda ? key_dim : 1; }
  // The outputs are normalised in groups of this many.
  constexpr int norm_size() const {
    return has_delta_rule() ? value_dim : group_size() * value_dim;
  }

  bool operator==(const RecurrentSpec&) const = default;
};

}  // namespace reasoning_core
