// Chooses which matrices weights="int4" keeps at 5 or 6 bits.
#pragma once

#include <map>
#include <span>

#include "backend/quantise.h"
#include "model/weights.h"

namespace reasoning_core {

// Widens some of the encodings that are kInt4Format, for as long as the model's average stays
// within 5 bits a weight. Each further bit goes where it removes the most error.
void widen_sensitive(std::span<const ModelMatrix> matrices,
                     std::map<const Linear*, Encoding>& encodings);

}  // namespace reasoning_core
