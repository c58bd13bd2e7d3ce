#pragma once

#include <cstdint>
#include <limits>

namespace reasoning_core {

// The nonlinearity of a feed-forward network. The gated ones differ only in four numbers:
//
//   g = min(gate, limit)
//   result = g * sigmoid(slope * g + cubic * g^3) * (clamp(up, -limit, limit) + up_offset)
//
// The defaults give SwiGLU.
struct Activation {
  // A network with the squared ReLU has no gate, and applies it to the up projection. The type is
  // wide so that the struct has no padding.
  enum class Kind : std::int64_t { kGated, kSquaredRelu };

  Kind kind = Kind::kGated;
  float slope = 1;
  float cubic = 0;
  float limit = std::numeric_limits<float>::infinity();
  float up_offset = 0;

  bool operator==(const Activation&) const = default;
};

// This is the approximation of GELU by tanh, written with a sigmoid.
constexpr Activation kGelu{.slope = 1.5957691216F, .cubic = 0.0713548163F};
constexpr Activation kSquaredRelu{.kind = Activation::Kind::kSquaredRelu};

// The function of a gate that multiplies some values outside a feed-forward network.
enum class Gating : std::int32_t { kSigmoid, kSilu, kGelu };

}  // namespace reasoning_core
