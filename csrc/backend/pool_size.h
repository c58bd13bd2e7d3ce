// Turns the sizes that the user asked for into numbers of pages, or refuses them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>

#include "base/fail.h"
#include "base/memory.h"

namespace reasoning_core {

constexpr std::size_t kMaxPages = std::size_t{1} << 24;

inline int host_pages(std::size_t page_bytes, std::size_t asked, std::size_t free) {
  if (asked > free) {
    fail(ErrorCode::kCapacity, "host_cache is ", format_bytes(asked), ", but only ",
         format_bytes(free), " of memory is free. Lower it, or leave it out.");
  }
  return static_cast<int>(std::min(asked / page_bytes, kMaxPages));
}

// Returns how many pages a device's pool gets, when it has `spare` bytes beside the model. The pool
// takes `usual` bytes unless the user asked for a size.
inline int pool_pages(std::size_t page_bytes, std::optional<std::size_t> asked, std::size_t usual,
                      std::size_t spare) {
  if (usual < page_bytes && !asked) {
    fail(ErrorCode::kCapacity, "only ", format_bytes(spare),
         " is free beside the weights, and one ", "page of KV takes ", format_bytes(page_bytes),
         ". Use int8 weights or a smaller model.");
  }
  const std::size_t bytes = asked.value_or(usual);
  if (bytes > spare) {
    fail(ErrorCode::kCapacity, "kv_cache is ", format_bytes(bytes), ", but only ",
         format_bytes(spare), " is free beside the weights. Lower it, or leave it out.");
  }
  if (bytes < page_bytes) {
    fail(ErrorCode::kArgument, "kv_cache is ", format_bytes(bytes),
         ", but one page of this model takes ", format_bytes(page_bytes),
         ". A size without a unit is in bytes.");
  }
  return static_cast<int>(std::min(bytes / page_bytes, kMaxPages));
}

}  // namespace reasoning_core
