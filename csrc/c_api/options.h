// These functions convert the C API's option structs to the C++ API's. The caller may have been
// built against an earlier or a later release, so its structs may be shorter or longer than ours.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include "reasoning_core/c_api.h"
#include "reasoning_core/engine.h"

namespace reasoning_core::c_api {

// This struct holds everything that an rc_engine_options converts to.
struct Loading {
  EngineOptions options;
  // This wraps the caller's log callback, and is empty if the caller has none.
  std::function<void(std::int32_t level, const std::string&)> log;
};

// This struct holds everything that an rc_run_options converts to.
struct Sampling {
  RunOptions options;
  std::uint64_t index = 0;
};

// Each overload converts a caller's options, or returns the defaults if `given` is null.
Loading from_c(const rc_engine_options* given);
Sampling from_c(const rc_run_options* given, const Engine& engine);

// Copies our struct into the caller's struct of `size` bytes, which may be from an earlier or a
// later release. Fields that do not fit are dropped, and fields that we lack are set to zero.
void copy_out(const void* ours, std::size_t our_size, void* theirs, std::size_t size);

}  // namespace reasoning_core::c_api
