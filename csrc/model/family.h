// A family is one architecture of transformers, such as Llama or Qwen3. It turns a config.json
// into a ModelSpec, and knows what its tensors are called.
//
// Each file in model/families/ defines one, as `kFamily` in a namespace that is named after the
// file. The build lists the folder, so a new family needs no change anywhere else.
#pragma once

#include <string_view>

#include "model/json.h"
#include "model/llama_tensors.h"
#include "model/spec.h"
#include "model/weights.h"

namespace reasoning_core {

struct Family {
  // These two are the names that config.json gives in "model_type" and "architectures".
  std::string_view model_type;
  std::string_view architecture;
  // Where config.json is silent, this must assume what transformers does.
  ModelSpec (*read_spec)(const Fields& config);
  // A family whose attention or MLP is stored differently from Llama's replaces one of these.
  LayerTensors tensors{};
  // A family whose embeddings, norms or layers have other names replaces this.
  decltype(&find_llama_like_weights) find_weights = find_llama_like_weights;
};

const Family& family_of(const ModelSpec& spec);

}  // namespace reasoning_core
