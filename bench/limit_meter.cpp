#include "limit_meter.h"

#include <algorithm>
#include <cstring>
#include <string_view>

#include "backend/cpu/dispatch.h"
#include "timing.h"

namespace reasoning_core::cpu {
extern const bench::Probes probes_avx512, probes_avx2, probes_neon, probes_portable;
}  // namespace reasoning_core::cpu

namespace reasoning_core::bench {
namespace {

constexpr std::size_t kPiece = std::size_t{4} << 20;
constexpr int kPieces = 256;  // Far more than any cache holds.

const Probes& best_probes() {
  [[maybe_unused]] const std::string_view best = cpu::runnable_kernels().front()->name;
#if defined(__x86_64__)
  if (best == cpu::probes_avx512.name) return cpu::probes_avx512;
  if (best == cpu::probes_avx2.name) return cpu::probes_avx2;
#elif defined(__aarch64__)
  if (best == cpu::probes_neon.name) return cpu::probes_neon;
#endif
  return cpu::probes_portable;
}

}  // namespace

LimitMeter::LimitMeter(int threads)
    : probes_(&best_probes()), pool_(threads), memory_(kPiece * (kPieces + 1)) {
  std::memset(memory_.data(), 1, memory_.size());
}

Limits LimitMeter::measure() {
  Limits limits;
  for (const int streams : {1, 2, 4, 8}) {
    for (const bool prefetch : {false, true}) {
      const double seconds = seconds_of([&] {
        pool_.run(kPieces, [&](int piece, int /*thread*/) {
          probes_->read(memory_.data() + piece * kPiece, kPiece, streams, prefetch);
        });
      });
      limits.bytes_per_second = std::max(limits.bytes_per_second, kPiece * kPieces / seconds);
    }
  }
  constexpr long kIterations = 1'000'000;
  const int tasks = 16 * pool_.threads();
  for (int attempt = 0; attempt < 3; ++attempt) {
    const double seconds = seconds_of([&] {
      pool_.run(tasks,
                [&](int /*task*/, int /*thread*/) { probes_->multiply_add(kIterations, 0.5F); });
    });
    const double flops = 1.0 * tasks * kIterations * probes_->flops_per_iteration;
    limits.flops_per_second = std::max(limits.flops_per_second, flops / seconds);
  }
  return limits;
}

}  // namespace reasoning_core::bench
