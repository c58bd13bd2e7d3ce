// Heads for multi-token prediction (MTP), as DeepSeek-V3 introduced them (arXiv 2412.19437).
//
// Such a head is one more layer in the model's own checkpoint. From the model's last hidden state
// at a position and the token that follows, it predicts the token after that. Only the first head
// of a checkpoint is used, and it reads its own output to look further ahead.
#pragma once

#include "model/spec.h"
#include "model/weights.h"

namespace reasoning_core {

struct MtpHead {
  ModelSpec spec;
  Weights weights;
};

// Many conversions drop the head's tensors and leave config.json as it was, so this looks at both.
bool has_mtp_head(const ModelSpec& target, const TensorSource& source);
// The checkpoint must have a head.
MtpHead find_mtp_head(const ModelSpec& target, const Weights& target_weights,
                      const TensorSource& source);

}  // namespace reasoning_core
