// Reads the keys of config.json that describe latent attention.
#pragma once

#include "model/json.h"
#include "model/spec.h"

namespace reasoning_core {

// A family's sizes, which apply only where config.json is silent.
struct LatentSizes {
  int query_rank, plain_dim, value_dim;
  // If this is false, the rotary dimensions exist but stay as they are.
  bool rotates = true;
};

// Gives latent attention to every layer of the model.
void add_latent_attention(const Fields& config, const LatentSizes& usual, ModelSpec& spec);

}  // namespace reasoning_core
