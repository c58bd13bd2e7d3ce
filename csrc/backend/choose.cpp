#include "backend/choose.h"

#include <charconv>
#include <functional>
#include <future>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/kv_pages.h"
#include "backend/cuda/gpu.h"
#include "backend/formats.h"
#include "backend/startup_check.h"
#include "base/fail.h"
#include "base/numeric.h"
#include "base/warn.h"

namespace reasoning_core {
namespace {

constexpr int kLeastDraftPages = 16;

struct Models {
  const ModelSpec& spec;
  const Weights& weights;
  const DraftCheckpoint* draft;
};

// A draft's pool holds about as many tokens as the target's, within an eighth of the memory.
EngineOptions options_for_draft(const ModelSpec& target, const ModelSpec& draft,
                                EngineOptions options, std::size_t memory_bytes) {
  const KvFormat format = kv_format(options.kv_dtype);
  const PageLayout layout = cpu::page_layout(draft, format);
  const std::size_t page = layout.page_bytes();
  const std::size_t least =
      layout.parts().slots_for(kLeastDraftPages) + layout.parts().spare_slots();
  const std::size_t pages =
      options.kv_cache_bytes.value_or(memory_bytes) / cpu::page_layout(target, format).page_bytes();
  options.kv_cache_bytes = page * std::max(least, std::min(pages, memory_bytes / 8 / page));
  options.prefill_chunk = kMostDraftRows;
  options.host_cache_bytes = 0;
  options.host_numa_node.reset();
  options.disk_cache.clear();
  options.remote_store.reset();
  options.weights = options.draft_weights;
  options.on_progress = nullptr;
  return options;
}

// The draft goes first, since the target's pool takes what is left.
Backends load_with(const MakeBackend& make, const Models& models, const EngineOptions& options,
                   std::size_t memory_bytes) {
  Backends backends;
  if (const DraftCheckpoint* draft = models.draft) {
    backends.draft = make(draft->spec, draft->weights,
                          options_for_draft(models.spec, draft->spec, options, memory_bytes));
  }
  backends.target = make(models.spec, models.weights, options);
  return backends;
}

Backends on_cpu(const Models& models, const EngineOptions& options) {
  const MachineLimits limits = read_machine_limits();
  const auto threads = std::make_shared<ThreadPool>(options.threads.value_or(limits.threads()));
  const auto make = [&](const ModelSpec& spec, const Weights& weights, const EngineOptions& own) {
    cpu::DeviceSettings settings = cpu::settle_device(spec, weights, own);
    settings.threads = threads->threads();
    settings.shared_threads = threads;
    return cpu::make_backend(spec, weights, settings);
  };
  return load_with(make, models, options, limits.memory_bytes);
}

int gpu_ordinal(std::string_view device) {
  constexpr std::string_view kPrefix = "cuda:";
  if (device == "auto" || device == "cuda") return 0;
  const char* end = device.data() + device.size();
  int ordinal = -1;
  if (!device.starts_with(kPrefix) ||
      std::from_chars(device.data() + kPrefix.size(), end, ordinal).ptr != end || ordinal < 0) {
    fail(ErrorCode::kArgument, R"(device must be "auto", "cpu", "cuda" or such as "cuda:1", got ")",
         device, "\"");
  }
  return ordinal;
}

Backends on_gpu(const cuda::Survey& survey, int ordinal, const Models& models,
                const EngineOptions& options) {
  if (survey.gpus.empty()) fail(ErrorCode::kDevice, survey.why_none);
  if (ordinal >= count_of(survey.gpus)) {
    fail(ErrorCode::kDevice, "the last GPU is cuda:", survey.gpus.size() - 1);
  }
  // On a GPU that seems this small, a tiny model takes the same kernels and paths as a large one.
  cuda::Gpu small = survey.gpus[ordinal];
  small.multiprocessors = 1;
  small.memory_bytes = 0;
  const MakeBackend make = std::bind_front(cuda::make_backend, small);
  try {
    // Steps make their GPU the thread's current one, which is not for us to do to the caller's.
    std::async(std::launch::async, [&] { check_against_cpu(make, models.spec, options); }).get();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kInternal) throw;
    fail(ErrorCode::kDevice, "it failed the start-up check: ", error.what());
  }
  const cuda::Gpu& gpu = survey.gpus[ordinal];
  return load_with(std::bind_front(cuda::make_backend, gpu), models, options, gpu.memory_bytes);
}

// Returns no backends if the CPU is to be used.
Backends try_gpu(const Models& models, const EngineOptions& options) {
  const int ordinal = gpu_ordinal(options.device);
  const bool optional = options.device == "auto";
  const cuda::Survey survey = cuda::survey_gpus();
  if (optional && survey.gpus.empty() && !survey.surprising) return {};
  try {
    return on_gpu(survey, ordinal, models, options);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDevice) throw;
    if (!optional) {
      fail(ErrorCode::kDevice, "cannot use device \"", options.device, "\": ", error.what(),
           ". device=\"cpu\" runs without a GPU.");
    }
    or_stderr(options.on_warning)(concat("running on the CPU, since the GPU cannot be used: ",
                                         error.what(), ". device=\"cpu\" silences this."));
    return {};
  }
}

}  // namespace

Backends choose_backends(const ModelSpec& spec, const Weights& weights,
                         const EngineOptions& options, const DraftCheckpoint* draft) {
  const Models models{spec, weights, draft};
  if (options.device != "cpu") {
    if (Backends backends = try_gpu(models, options); backends.target) return backends;
  }
  return on_cpu(models, options);
}

}  // namespace reasoning_core
