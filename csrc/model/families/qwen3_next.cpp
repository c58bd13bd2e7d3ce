// Qwen3-Next came before Qwen3.5's mixtures, and differs only in how it stores its projections.
#include "model/family.h"
#include "model/qwen_hybrid_config.h"

namespace reasoning_core::families::qwen3_next {
namespace {

ModelSpec read_spec(const Fields& config) {
  return read_qwen_hybrid(config, 2, RoutingSpec{.experts = 512, .chosen = 10});
}

}  // namespace

extern const Family kFamily{.model_type = "qwen3_next",
                            .architecture = "Qwen3NextForCausalLM",
                            .read_spec = read_spec,
                            .tensors = kQwenHybridTensors};

}  // namespace reasoning_core::families::qwen3_next
