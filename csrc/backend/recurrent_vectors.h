#pragma once

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numbers>
#include <vector>

#include "backend/recurrent_layout.h"
#include "model/weights.h"

namespace reasoning_core {

// The weights of a recurrent layer apart from its matrices, in the form that both devices read.
// Each is followed by some zeros, so that a kernel may read a whole block at a head's end.
struct RecurrentVectors {
  RecurrentVectors() = default;
  RecurrentVectors(const RecurrentSpec& spec, const RecurrentWeights& weights)
      : taps(spec.taps * spec.channels()),
        rates(weights.log_rates.floats()),
        decay_biases(weights.decay_bias.floats()),
        skips(weights.skip ? weights.skip->floats() : std::vector<float>(spec.value_heads)) {
    int channel = 0;
    for (const Tensor& part : weights.taps) {
      const std::vector<float> values = part.floats();
      for (int i = 0; i < count_of(values); ++i)
        taps[i % spec.taps * spec.channels() + channel + i / spec.taps] = values[i];
      channel += part.rows;
    }
    for (int part = 0; weights.tap_biases && part < 3; ++part)
      std::ranges::copy((*weights.tap_biases)[part].floats(), std::back_inserter(tap_biases));
    tap_biases.resize(spec.channels());
    for (float& rate : rates) rate = -std::exp(rate) * std::numbers::log2e_v<float>;
    while (count_of(norm) < spec.value_size())
      std::ranges::copy(weights.norm.floats(), std::back_inserter(norm));
    for (std::vector<float>* padded : {&taps, &tap_biases, &decay_biases})
      padded->resize(padded->size() + kBlockDims);
  }

  std::vector<float> taps;        // [tap][channel]
  std::vector<float> tap_biases;  // [channel]
  // A head's softplus times this is its log-decay in base 2.
  std::vector<float> rates;         // [value head]
  std::vector<float> decay_biases;  // [value head][decays_in_head]
  std::vector<float> skips;         // [value head]
  std::vector<float> norm;          // [value_size]
};

}  // namespace reasoning_core
