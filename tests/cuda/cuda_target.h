#pragma once

#include "backend/cuda/device.h"
#include "backend/formats.h"
#include "backend/layers/device_backend.h"
#include "conformance.h"

namespace reasoning_core::test {

inline cuda::Gpu first_gpu() {
  const cuda::Survey survey = cuda::survey_gpus();
  REQUIRE_MESSAGE(!survey.gpus.empty(), survey.why_none);
  return survey.gpus.front();
}

// Each test program defines this. On the emulator, it installs a Hopper GPU.
cuda::Gpu newest_gpu();

// Tiny models would never reach the widest tiles or a second wave, so a `cramped` target pretends
// to have one multiprocessor, and room for one span at a time.
inline Target cuda_target(
    const std::string& name, bool cramped, const std::function<void()>& prepare = [] {},
    int shards = 1) {
  const auto make = [=](const ModelSpec& spec, const Weights& weights, const EngineOptions& options,
                        int pages) {
    prepare();
    first_gpu();
    const std::vector<cuda::Gpu> all = cuda::survey_gpus().gpus;
    std::vector<cuda::Gpu> gpus;
    for (int shard = 0; shard < shards; ++shard)
      gpus.emplace_back(all[shard % all.size()]).multiprocessors = cramped ? 1 : 8;
    cuda::DeviceSettings settings = cuda::settle_device(gpus, spec, weights, options);
    settings.kv_cache_bytes = cuda::KvPages(spec, kv_format(options.kv_dtype)).page_bytes() * pages;
    settings.host_cache_bytes = options.host_cache_bytes.value_or(0);
    settings.wave_bytes = cramped ? 0 : 1 << 20;
    if (cramped) settings.step_rows = settings.batch = 1;
    return load_model(std::make_unique<cuda::CudaDevice>(spec, settings), spec, weights);
  };
  return {name + (cramped ? ", cramped" : ""), 2e-2, make};
}

// Each test program defines this too. On the emulator, each shard has a GPU of its own.
Target sharded_target(int shards);

// Four shards can split this model. Its matrices are too large to be kept whole, and ragged.
inline TinyModel model_to_split() {
  TinyModel model(131, 8, 4, 18, DType::kBf16, true);
  model.options.max_batch = 4;
  return model;
}

inline void add_experts_to_split(TinyModel& model) {
  AttentionSpec attention = tiny_attention(4, 4, 8, true);
  attention.qk_norm_spans_heads = true;
  model.set_layers({{attention, grouped_experts(70), 0.8F}});
}

inline void add_recurrence_to_split(TinyModel& model) {
  using Kind = RecurrentSpec::Kind;
  model.set_layers({{tiny_attention(4, 4, 8, false), Absent{}},
                    {tiny_recurrent(Kind::kGatedDelta, 4, 8, 8, 20), Absent{}},
                    {tiny_recurrent(Kind::kMamba2, 4, 4, 4, 8, 2), Absent{}},
                    {tiny_windowed(8, 4, 18, 20), Absent{}}});
}

// Returns log-probabilities from a prefill, from forks that decode in graphs, and from scoring.
inline std::vector<float> everything_from(Engine engine) {
  const Node root = engine.open_tree(some_tokens(kPageTokens + 3)).node();
  std::vector<float> all = root.next_logprobs().values();
  for (const Node& child : expand(engine, root, 3, for_tokens(3)))
    std::ranges::copy(child.output().logprobs, std::back_inserter(all));
  std::ranges::copy(root.score(some_tokens(6, 1)).values(), std::back_inserter(all));
  return all;
}

}  // namespace reasoning_core::test
