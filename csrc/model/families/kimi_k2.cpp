// Kimi K2 is DeepSeek-V3 under a model_type of its own.
#include "model/family.h"

namespace reasoning_core::families::deepseek_v3 {
extern const Family kFamily;
}  // namespace reasoning_core::families::deepseek_v3

namespace reasoning_core::families::kimi_k2 {
namespace {

ModelSpec read_spec(const Fields& config) { return deepseek_v3::kFamily.read_spec(config); }

}  // namespace

extern const Family kFamily{
    .model_type = "kimi_k2", .architecture = "DeepseekV3ForCausalLM", .read_spec = read_spec};

}  // namespace reasoning_core::families::kimi_k2
