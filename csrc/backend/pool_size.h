// Turns the sizes that the user asked for into numbers of pages, or refuses them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>

#include "base/fail.h"
#include "base/memory.h"
#include "cache/part_sizes.h"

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
inline int pool_pages(std::size_t page_bytes, const PartSizes& parts,
                      std::optional<std::size_t> asked, std::size_t usual, std::size_t spare) {
  // A run must be able to move on from one page to the next.
  const std::size_t least =
      page_bytes * (parts.any() ? parts.slots_for(2) + parts.spare_slots() : 1);
  const char* what = parts.any() ? "one branch" : "one page";
  if (usual < least && !asked) {
    fail(ErrorCode::kCapacity, "only ", format_bytes(spare), " is free beside the weights, and ",
         what, " of KV takes ", format_bytes(least), ". Use int8 weights or a smaller model.");
  }
  const std::size_t bytes = asked.value_or(usual);
  if (bytes > spare) {
    fail(ErrorCode::kCapacity, "kv_cache is ", format_bytes(bytes), ", but only ",
         format_bytes(spare), " is free beside the weights. Lower it, or leave it out.");
  }
  if (bytes < least) {
    fail(ErrorCode::kArgument, "kv_cache is ", format_bytes(bytes), ", but ", what,
         " of this model takes ", format_bytes(least), ". A size without a unit is in bytes.");
  }
  return static_cast<int>(std::min(bytes / page_bytes, kMaxPages));
}

}  // namespace reasoning_core
