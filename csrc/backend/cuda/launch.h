#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <type_traits>

namespace reasoning_core::cuda {

// One call of a kernel, not yet made. Every kernel takes one struct, and has a grid of one row.
struct Launch {
  const void* kernel = nullptr;
  int blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
  alignas(8) std::array<std::byte, 160> arguments{};

  template <class Arguments>
  Launch(const void* kernel, int blocks, int threads, int shared_bytes, const Arguments& values)
      : kernel(kernel), blocks(blocks), threads(threads), shared_bytes(shared_bytes) {
    static_assert(sizeof values <= sizeof arguments && std::is_trivially_copyable_v<Arguments>);
    std::memcpy(arguments.data(), &values, sizeof values);
  }

  bool operator==(const Launch&) const = default;
};

}  // namespace reasoning_core::cuda
