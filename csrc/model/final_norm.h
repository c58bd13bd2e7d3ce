#pragma once

#include <cmath>
#include <numeric>
#include <vector>

namespace reasoning_core {

// Turns the residual stream after the last layer into the model's last hidden state. Backends tap
// the stream, so this runs on the host, for the few rows that are asked for.
struct FinalNorm {
  // A hidden state from any earlier layer is left as it is.
  void apply(int layer, std::vector<float>& hidden) const {
    if (layer != layers || weights.empty()) return;
    const double squares = std::inner_product(hidden.begin(), hidden.end(), hidden.begin(), 0.0);
    const double scale = 1 / std::sqrt(squares / static_cast<double>(hidden.size()) + epsilon);
    for (std::size_t i = 0; i < hidden.size(); ++i)
      hidden[i] = static_cast<float>(hidden[i] * scale * weights[i]);
  }

  std::vector<float> weights;
  int layers = 0;
  double epsilon = 0;
};

}  // namespace reasoning_core
