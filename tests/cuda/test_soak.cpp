// The soak of soak.h, on the emulator. A step takes far longer here, so the trees are smaller.
#include "emulated.h"
#include "soak.h"

namespace reasoning_core::test {
namespace {

std::unique_ptr<Backend> make_emulated(const ModelSpec& spec, const Weights& weights,
                                       const EngineOptions& options, int device_pages,
                                       int host_pages) {
  const std::size_t page_bytes = cuda::KvPages(spec, kv_format(options.kv_dtype)).page_bytes();
  cuda::DeviceSettings settings = cuda::settle_device({first_gpu()}, spec, weights, options);
  settings.kv_cache_bytes = page_bytes * device_pages;
  settings.host_cache_bytes = page_bytes * host_pages;
  settings.has_disk = settings.has_remote = true;
  settings.step_rows = settings.batch = 16;
  return load_model(std::make_unique<cuda::CudaDevice>(spec, settings), spec, weights);
}

TEST_CASE("everything at once changes no bit of a mixture or of a hybrid") {
  const OnMachine machine({.memory_bytes = 512 << 20, .hides_memory = false});
  soak::Totals totals;
  soak::run({.make = make_emulated,
             .turns = 2,
             .first_seed = 3,
             .least_seeds = 2,
             .seconds = 0,
             .layers = {Layers::kRecurrentAndWindowed, Layers::kMixture},
             // Computing every path again takes minutes here, so only make test-full does that.
             .updates_weights = seed_count(1) > 1},
            totals);
  CHECK(totals.branches > 0);
}

}  // namespace
}  // namespace reasoning_core::test
