#include "limit_meter.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>

#include "backend/cpu/dispatch.h"
#include "base/fail.h"
#include "timing.h"

namespace reasoning_core::cpu {
extern const bench::Probes probes_avx512, probes_avx2, probes_neon, probes_portable;
}  // namespace reasoning_core::cpu

namespace reasoning_core::bench {
namespace {

constexpr std::size_t kPiece = std::size_t{4} << 20;
constexpr int kPieces = 256;  // Far more than any cache holds.

// Instruction sets with one arithmetic differ only in integer products, so they share probes. No
// narrower probes may stand in, since a limit that is too low would flatter the engine.
const Probes& best_probes() {
#if defined(__x86_64__)
  const std::array built{&cpu::probes_avx512, &cpu::probes_avx2, &cpu::probes_portable};
#elif defined(__aarch64__)
  const std::array built{&cpu::probes_neon, &cpu::probes_portable};
#else
  const std::array built{&cpu::probes_portable};
#endif
  const std::string_view arithmetic = cpu::runnable_kernels().front()->arithmetic;
  for (const Probes* probes : built) {
    if (arithmetic == probes->name) return *probes;
  }
  fail(ErrorCode::kInternal, "the benchmark has no probes for ", arithmetic);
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
