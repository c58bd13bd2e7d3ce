// The text model of Qwen3.5 and its successors, with experts and a gated shared one.
#include "model/family.h"
#include "model/qwen_hybrid_config.h"

namespace reasoning_core::families::qwen3_5_moe {
namespace {

ModelSpec read_spec(const Fields& config) {
  return read_qwen_hybrid(config, 2, RoutingSpec{.experts = 256, .chosen = 8});
}

}  // namespace

extern const Family kFamily{.model_type = "qwen3_5_moe_text",
                            .architecture = "Qwen3_5MoeForCausalLM",
                            .read_spec = read_spec,
                            .tensors = kQwenHybridTensors};

}  // namespace reasoning_core::families::qwen3_5_moe
