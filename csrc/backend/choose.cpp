#include "backend/choose.h"

#include <charconv>
#include <functional>
#include <future>
#include <set>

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
Backends load_with(const MakeBackend& make_target, const MakeBackend& make_draft,
                   const Models& models, const EngineOptions& options, std::size_t memory_bytes) {
  Backends backends;
  if (const DraftCheckpoint* draft = models.draft) {
    backends.draft = make_draft(draft->spec, draft->weights,
                                options_for_draft(models.spec, draft->spec, options, memory_bytes));
  }
  backends.target = make_target(models.spec, models.weights, options);
  return backends;
}

Backends on_cpu(const Models& models, const EngineOptions& options) {
  const MachineLimits limits = read_machine_limits();
  const auto threads = std::make_shared<ThreadPool>(options.threads.value_or(limits.threads()));
  const auto make = [&](const ModelSpec& spec, const Weights& weights, const EngineOptions& own) {
    cpu::DeviceSettings settings = cpu::settle_device(spec, weights, own);
    settings.shared_threads = threads;
    return cpu::make_backend(spec, weights, settings);
  };
  return load_with(make, make, models, options, limits.memory_bytes);
}

std::vector<int> gpu_ordinals(std::string_view device) {
  constexpr std::string_view kPrefix = "cuda:";
  if (device == "auto" || device == "cuda") return {0};
  std::vector<int> ordinals;
  const char* end = device.data() + device.size();
  const char* list = device.starts_with(kPrefix) ? device.data() + kPrefix.size() : end;
  for (const char* at = list;; ++at) {
    at = std::from_chars(at, end, ordinals.emplace_back(-1)).ptr;
    if (ordinals.back() < 0 || (at != end && *at != ',')) break;
    if (at == end) return ordinals;
  }
  fail(ErrorCode::kArgument,
       R"(device must be "auto", "cpu", "cuda" or such as "cuda:1" or "cuda:0,1", got ")", device,
       "\"");
}

void check_gpus(std::vector<cuda::Gpu> gpus, const ModelSpec& spec, const EngineOptions& options) {
  // On GPUs that seem this small, a tiny model takes the same kernels and paths as a large one.
  for (cuda::Gpu& gpu : gpus) {
    gpu.multiprocessors = 1;
    gpu.memory_bytes = 0;
  }
  const MakeBackend make = std::bind_front(cuda::make_backend, gpus);
  try {
    // Steps make their GPU the thread's current one, which is not for us to do to the caller's.
    std::async(std::launch::async, [&] {
      check_against_cpu(make, count_of(gpus), spec, options);
    }).get();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kInternal) throw;
    fail(ErrorCode::kDevice, "it failed the start-up check: ", error.what());
  }
}

Backends on_gpus(const cuda::Survey& survey, const std::vector<int>& ordinals, const Models& models,
                 const EngineOptions& options) {
  if (survey.gpus.empty()) fail(ErrorCode::kDevice, survey.why_none);
  std::vector<cuda::Gpu> gpus;
  for (const int ordinal : ordinals) {
    if (ordinal >= count_of(survey.gpus))
      fail(ErrorCode::kDevice, "the last GPU is cuda:", survey.gpus.size() - 1);
    gpus.push_back(survey.gpus[ordinal]);
  }
  const int shards = count_of(gpus);
  if (const std::string why = cuda::why_not_split(models.spec, shards); !why.empty())
    fail(ErrorCode::kDevice, why);
  check_gpus(gpus, models.spec, options);
  // A draft that cannot be split so far stays on the first GPU.
  const bool splits_draft = models.draft && cuda::why_not_split(models.draft->spec, shards).empty();
  const std::vector<cuda::Gpu> for_draft = splits_draft ? gpus : std::vector{gpus.front()};
  const std::size_t cards = splits_draft ? std::set(ordinals.begin(), ordinals.end()).size() : 1;
  return load_with(std::bind_front(cuda::make_backend, gpus),
                   std::bind_front(cuda::make_backend, for_draft), models, options,
                   cards * gpus.front().memory_bytes);
}

// Returns no backends if the CPU is to be used.
Backends try_gpu(const Models& models, const EngineOptions& options) {
  const std::vector<int> ordinals = gpu_ordinals(options.device);
  const bool optional = options.device == "auto";
  const cuda::Survey survey = cuda::survey_gpus();
  if (optional && survey.gpus.empty() && !survey.surprising) return {};
  try {
    return on_gpus(survey, ordinals, models, options);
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
