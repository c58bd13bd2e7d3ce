#pragma once

#include <array>
#include <cstdint>

#include "backend/cpu/device.h"
#include "timing.h"

namespace reasoning_core::bench {

enum class Operation : std::uint8_t {
  kMatmul,
  kExperts,
  kRouting,
  kAttention,
  kRecurrence,
  kRopeAndKv,
  kNorm,
  kCopies,
  kSampling
};
constexpr std::array kOperationNames{"matmul",  "experts", "routing",    "attention", "recurrence",
                                     "rope+kv", "norm",    "copy+embed", "sampling"};
// A Profile has the seconds spent in each Operation.
using Profile = std::array<double, kOperationNames.size()>;

// A ProfiledDevice is a CpuDevice that times each of its operations. Transformer is a template over
// the device's type, so these methods only have to hide the base's, and need not be virtual.
class ProfiledDevice : public cpu::CpuDevice {
 public:
  using CpuDevice::CpuDevice;

  // The engine's thread writes the profile, so read it only while the engine is idle.
  Profile profile{};
  // These count the bytes of the experts that each step chose, and of all that it could have.
  double expert_bytes = 0;
  double all_expert_bytes = 0;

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
  RC_PROFILED(matmul_activate, kMatmul)
  RC_PROFILED(matmul_heads, kMatmul)
  RC_PROFILED(rms_norm_in_place, kNorm)
  RC_PROFILED(route, kRouting)
  RC_PROFILED(combine, kRouting)
  RC_PROFILED(rope_and_write_latent, kRopeAndKv)
  RC_PROFILED(finish_latent_queries, kRopeAndKv)
  RC_PROFILED(rope_and_write_kv, kRopeAndKv)
  RC_PROFILED(attend, kAttention)
  RC_PROFILED(recur, kRecurrence)
  RC_PROFILED(sample, kSampling)
#undef RC_PROFILED

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): see the class's comment.
  void experts_activate(const Buffer& in, const MatrixSet& set, const Activation& activation,
                        Buffer& out) {
    note_experts(set, seconds_of([&] { CpuDevice::experts_activate(in, set, activation, out); }));
  }
  void experts_matmul(const Buffer& in, const MatrixSet& set, Buffer& out) {
    note_experts(set, seconds_of([&] { CpuDevice::experts_matmul(in, set, out); }));
  }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

 private:
  void note_experts(const MatrixSet& set, double seconds) {
    profile[static_cast<std::size_t>(Operation::kExperts)] += seconds;
    for (std::size_t expert = 0; expert < set.size(); ++expert) {
      const bool chosen = routes().starts[expert] < routes().starts[expert + 1];
      for (const auto& [packed, first_output] : set[expert]) {
        const double bytes = 2.0 * packed.blocks * static_cast<double>(packed.panel_bytes);
        all_expert_bytes += bytes;
        if (chosen) expert_bytes += bytes;
      }
    }
  }
};

}  // namespace reasoning_core::bench
