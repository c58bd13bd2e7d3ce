// The text model of Qwen3.5 and its successors, with dense MLPs.
#include "model/family.h"
#include "model/qwen_hybrid_config.h"

namespace reasoning_core::families::qwen3_5 {
namespace {

ModelSpec read_spec(const Fields& config) { return read_qwen_hybrid(config, 4, std::nullopt); }

}  // namespace

extern const Family kFamily{.model_type = "qwen3_5_text",
                            .architecture = "Qwen3_5ForCausalLM",
                            .read_spec = read_spec,
                            .tensors = kQwenHybridTensors};

}  // namespace reasoning_core::families::qwen3_5
