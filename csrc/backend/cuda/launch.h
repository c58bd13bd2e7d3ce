#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <type_traits>

namespace reasoning_core::cuda {

// A Launch describes one call of a kernel, so that a LaunchQueue can make the call later or compare
// it with a node of a CUDA graph. Every kernel takes a single struct as its argument, and has a
// one-dimensional grid.
struct Launch {
  const void* kernel = nullptr;
  int blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
  alignas(8) std::array<std::byte, 384> arguments{};

  template <class Arguments>
  Launch(const void* kernel, int blocks, int threads, int shared_bytes, const Arguments& values)
      : kernel(kernel), blocks(blocks), threads(threads), shared_bytes(shared_bytes) {
    static_assert(sizeof values <= sizeof arguments && std::is_trivially_copyable_v<Arguments>);
    std::memcpy(arguments.data(), &values, sizeof values);
  }

  bool operator==(const Launch&) const = default;
};

}  // namespace reasoning_core::cuda
