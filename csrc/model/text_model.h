// A model that also sees images keeps its text model under a prefix. The engine knows the text
// model's tensors by the names that they would have alone.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "base/fail.h"

namespace reasoning_core {

// Returns the name without its prefix, or nothing if it is not of such a model's text model.
inline std::optional<std::string> name_in_text_model(const std::string& name) {
  constexpr std::pair<std::string_view, std::string_view> kPrefixes[] = {
      // transformers has Kimi K2.5's layers under this name. The first prefix that fits counts.
      {"language_model.model.blocks.", "model.layers."},
      {"language_model.model.", "model."},
      {"language_model.lm_head.", "lm_head."},
      {"model.language_model.", "model."},
      {"model.text_model.", "model."},
      {"mtp.", "mtp."},
      {"lm_head.", "lm_head."},
      {"score.", "score."}};
  for (const auto& [prefix, alone] : kPrefixes) {
    if (name.starts_with(prefix)) return concat(alone, name.substr(prefix.size()));
  }
  return std::nullopt;
}

// Returns the entries of the text model under their own names, or all of them if there is no other
// model.
template <class Entry>
std::map<std::string, Entry> text_model_in(const std::map<std::string, Entry>& all) {
  std::map<std::string, Entry> text;
  for (const auto& [name, entry] : all) {
    if (const auto alone = name_in_text_model(name)) text[*alone] = entry;
  }
  return text.contains("model.norm.weight") ? text : all;
}

}  // namespace reasoning_core
