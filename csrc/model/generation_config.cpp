#include "model/generation_config.h"

#include <algorithm>

#include "model/json.h"
#include "model/spec.h"

namespace reasoning_core {

SamplingOptions read_sampling_defaults(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "generation_config.json";
  const Json json = read_optional_json(path);
  const Fields config(json, path.string());
  const auto read = [&](const char* key, float& option) {
    option = static_cast<float>(config.number(key).value_or(option));
  };
  SamplingOptions defaults;
  read("temperature", defaults.temperature);
  read("top_p", defaults.top_p);
  read("min_p", defaults.min_p);
  read("repetition_penalty", defaults.repetition_penalty);
  read("presence_penalty", defaults.presence_penalty);
  read("frequency_penalty", defaults.frequency_penalty);
  defaults.top_k = std::max(0, config.integer("top_k", -1, kMaxVocabulary).value_or(0));
  if (config.flag("do_sample") == false) defaults.temperature = 0;
  return defaults;
}

}  // namespace reasoning_core
