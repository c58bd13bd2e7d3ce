#pragma once

#include <cstdio>
#include <functional>
#include <string>

namespace reasoning_core {

// A Warn is a callback that receives the engine's warnings, such as EngineOptions::on_warning.
using Warn = std::function<void(const std::string&)>;

inline void warn_on_stderr(const std::string& message) {
  std::fprintf(stderr, "reasoning_core: %s\n", message.c_str());
}

// Returns `warn`, or a callback that prints to stderr if `warn` is empty.
inline Warn or_stderr(const Warn& warn) { return warn ? warn : warn_on_stderr; }

}  // namespace reasoning_core
