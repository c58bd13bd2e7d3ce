// The soak of soak.h, on the CPU.
#include "backend/cpu/cpu_backend.h"
#include "soak.h"

namespace reasoning_core::test {
namespace {

// LikeGpu wraps the CPU's backend, and divides its pool into device and host slots as a GPU's
// backend does.
class LikeGpu final : public WrappedBackend {
 public:
  LikeGpu(const ModelSpec& spec, const Weights& weights, const EngineOptions& options,
          int device_pages, int host_pages)
      : WrappedBackend(nullptr), device_pages_(device_pages), host_pages_(host_pages) {
    cpu::DeviceSettings settings = cpu::settle_device(spec, weights, options);
    settings.pool_pages = device_pages + host_pages + staging_slots(1, true, true);
    inner_ = cpu::make_backend(spec, weights, settings);
  }

  BackendInfo info() const override {
    BackendInfo info = inner_->info();
    info.pool_pages = device_pages_;
    info.host_pages = host_pages_;
    return info;
  }
  std::byte* host_address(Slot slot) const override {
    return slot < device_pages_ ? nullptr : inner_->host_address(slot);
  }
  std::unique_ptr<PageCopier> new_copier() const override {
    return std::make_unique<Copier>(*inner_);
  }

 private:
  struct Copier final : PageCopier {
    explicit Copier(const Backend& pages) : backend(&pages), bytes(pages.info().page_bytes) {}
    void copy(std::span<const PageCopy> copies) override {
      for (const PageCopy& one : copies)
        std::copy_n(backend->host_address(one.from), bytes, backend->host_address(one.to));
    }
    const Backend* backend;
    std::size_t bytes;
  };

  int device_pages_, host_pages_;
};

std::unique_ptr<Backend> make_like_gpu(const ModelSpec& spec, const Weights& weights,
                                       const EngineOptions& options, int device_pages,
                                       int host_pages) {
  return std::make_unique<LikeGpu>(spec, weights, options, device_pages, host_pages);
}

// However slow the machine, there are enough seeds to reach every mechanism.
Stats soak_with(std::vector<Layers> layers) {
  soak::Totals totals;
  soak::run({.make = make_like_gpu,
             .turns = 25,
             .first_seed = 0,
             .least_seeds = 12,
             .seconds = 8,
             .layers = std::move(layers)},
            totals);
  const Stats& sum = totals.engines;
  CHECK(std::min({totals.governed.load(), totals.wrapped_up.load(), totals.cancelled.load(),
                  totals.across_updates.load(), sum.suspensions, sum.tokens_recomputed,
                  sum.host_hits, sum.disk_hits, sum.disk_errors, sum.remote_hits, sum.remote_errors,
                  sum.draft_tokens_accepted}) > 0);
  return sum;
}

TEST_CASE("everything at once changes no bit") {
  soak_with({Layers::kDense, Layers::kDense, Layers::kDense, Layers::kMixture, Layers::kMixture});
}

TEST_CASE("everything at once changes no bit of a hybrid") {
  CHECK(soak_with({Layers::kRecurrent, Layers::kWindowed, Layers::kRecurrent,
                   Layers::kRecurrentAndWindowed, Layers::kRecurrent})
            .tokens_replayed > 0);
}

}  // namespace
}  // namespace reasoning_core::test
