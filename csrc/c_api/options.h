#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include "reasoning_core/c_api.h"
#include "reasoning_core/engine.h"

namespace reasoning_core::c_api {

struct Loading {
  EngineOptions options;
  std::function<void(std::int32_t level, const std::string&)> log;  // May be empty.
};

struct Sampling {
  RunOptions options;
  std::uint64_t index = 0;
};

// Null gives the defaults.
Loading from_c(const rc_engine_options* given);
Sampling from_c(const rc_run_options* given, const Engine& engine);

// Into a caller's struct of `size` bytes, which may be of an earlier or a later release.
void copy_out(const void* ours, std::size_t our_size, void* theirs, std::size_t size);

}  // namespace reasoning_core::c_api
