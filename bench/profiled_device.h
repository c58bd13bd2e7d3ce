#pragma once

#include <array>
#include <cstdint>

#include "backend/cpu/device.h"
#include "timing.h"

namespace reasoning_core::bench {

enum class Operation : std::uint8_t { kMatmul, kAttention, kRopeAndKv, kNorm, kCopies, kSampling };
constexpr std::array kOperationNames{"matmul", "attention",  "rope+kv",
                                     "norm",   "copy+embed", "sampling"};
// A Profile has the seconds spent in each Operation.
using Profile = std::array<double, kOperationNames.size()>;

// A ProfiledDevice is a CpuDevice that times each of its operations. Transformer is a template over
// the device's type, so these methods only have to hide the base's, and need not be virtual.
class ProfiledDevice : public cpu::CpuDevice {
 public:
  using CpuDevice::CpuDevice;

  // The engine's thread writes the profile, so read it only while the engine is idle.
  Profile profile{};

#define RC_PROFILED(method, operation)                         \
  template <class... Arguments>                                \
  void method(Arguments&&... arguments) {                      \
    profile[static_cast<std::size_t>(Operation::operation)] += \
        seconds_of([&] { CpuDevice::method(arguments...); });  \
  }
  RC_PROFILED(begin, kCopies)
  RC_PROFILED(embed, kCopies)
  RC_PROFILED(rms_norm, kNorm)
  RC_PROFILED(matmul, kMatmul)
  RC_PROFILED(matmul_add, kMatmul)
  RC_PROFILED(matmul_swiglu, kMatmul)
  RC_PROFILED(rope_and_write_kv, kRopeAndKv)
  RC_PROFILED(attend, kAttention)
  RC_PROFILED(sample, kSampling)
#undef RC_PROFILED
};

}  // namespace reasoning_core::bench
