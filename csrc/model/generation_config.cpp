#include "model/generation_config.h"

#include <algorithm>

#include "model/json.h"
#include "model/spec.h"

namespace reasoning_core {
namespace {

void read_default(const Fields& config, const char* key, float& option) {
  option = static_cast<float>(config.number(key).value_or(option));
}

// Some configs turn a count off with -1, where the engine uses 0.
void read_default(const Fields& config, const char* key, int& option) {
  option = std::max(0, config.integer(key, -1, kMaxVocabulary).value_or(option));
}

}  // namespace

SamplingOptions read_sampling_defaults(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "generation_config.json";
  const Json json = read_optional_json(path);
  const Fields config(json, path.string());
  SamplingOptions defaults;
#define RC_READ(type, name, ...) read_default(config, #name, defaults.name);
  RC_SAMPLING_NUMBERS(RC_READ)
#undef RC_READ
  if (config.flag("do_sample") == false) defaults.temperature = 0;
  return defaults;
}

}  // namespace reasoning_core
