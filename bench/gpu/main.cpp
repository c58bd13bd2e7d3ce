// Times the GPU's kernels and whole steps, on random weights. check.py drives it.
#include <cstdio>
#include <iostream>
#include <sstream>

#include "base/fail.h"
#include "gpu/kernel_timer.h"
#include "gpu/step_timer.h"
#include "model/checkpoint.h"

namespace reasoning_core::bench {
namespace {

constexpr const char* kUsage = R"(usage: reasoning-gpu-bench REPEATS < WORKLOADS

Prints the GPU's name, and then the median seconds of each line's workload. The first must be:
  model LAYERS BITS SHARDS CONFIG     chooses the last LAYERS layers of the model in a config.json,
                                      with weights of 16, 8 or 4 BITS. Its SHARDS go to the GPUs in
                                      turn. It loads when a step needs it, and this prints 0.
Kernels:
  copy BYTES                          one copy on the GPU
  matmul ROWS OUTPUTS INPUTS COPIES   one product, taking the copies of its weights in turn
  attention ROOTS DEPTH BRANCHES      one layer, for BRANCHES rows under each of ROOTS prompts
  per-branch ROOTS DEPTH BRANCHES     the same, with each row reading its pages by itself
  attention-prefill DEPTH ROWS        one layer, for the last ROWS of a prompt
  attention-beside DEPTH ROWS         one layer, for a row at DEPTH beside a new prompt of ROWS
The engine:
  decode ROOTS DEPTH BRANCHES TOKENS  one step, as the mean of TOKENS
  changing DEPTH BRANCHES             the mean step, while one branch stops at each
  tiers DEPTH BRANCHES TOKENS         one step, while pages move to and from the host
  prefill TOKENS                      a prompt, until its first token
  prefill-beside DEPTH TOKENS         the same, while a branch at DEPTH decodes
  load                                loading the model once, with the default caches
)";

class GpuBench {
 public:
  explicit GpuBench(int repeats) : gpu_(first_gpu()), repeats_(repeats), kernels_(gpu_, repeats) {
    std::puts(gpu_.name.c_str());
  }

  double run(const std::string& workload) {
    std::istringstream text(workload);
    text >> kind_;
    if (kind_ == "model") return choose_model(text);
    sizes_.clear();
    for (int size = 0; text >> size && size > 0;) sizes_.push_back(size);
    if (spec_.layers.empty()) fail(ErrorCode::kArgument, "the first workload must be a model");
    if (const std::optional<double> seconds = time_kernel()) return *seconds;
    if (const std::optional<double> seconds = time_engine()) return *seconds;
    fail(ErrorCode::kArgument, "cannot read the workload \"", workload, "\"");
  }

 private:
  static cuda::Gpu first_gpu() {
    const cuda::Survey survey = cuda::survey_gpus();
    if (survey.gpus.empty()) fail(ErrorCode::kDevice, survey.why_none);
    return survey.gpus.front();
  }

  double choose_model(std::istream& text) {
    int layers = 0;
    int bits = 0;
    int shards = 0;
    std::string config;
    std::getline(text >> layers >> bits >> shards >> std::ws, config);
    steps_.reset();
    spec_ = read_model_spec(config);
    keep_last_layers(spec_, layers);
    spread_routes(spec_);
    options_.device = "cuda:0";
    for (int shard = 1; shard < shards; ++shard)
      options_.device += concat(",", shard % count_of(cuda::survey_gpus().gpus));
    options_.weights = bits == 8   ? Precision::kInt8
                       : bits == 4 ? Precision::kInt4
                                   : Precision::kAuto;
    return 0;
  }

  bool is(const char* kind, int count) const { return kind_ == kind && count_of(sizes_) == count; }

  std::optional<double> time_kernel() {
    const std::vector<int>& n = sizes_;
    const auto attend = [&](const Branches& tree) { return kernels_.attention(spec_, tree); };
    if (is("copy", 1)) return kernels_.copy(n[0]);
    if (is("matmul", 4)) return kernels_.matmul(spec_, n[0], n[1], n[2], n[3]);
    if (is("attention", 3)) return attend(Branches().grow(n[0], n[1]).grow(n[2], 1));
    if (is("per-branch", 3)) return attend(Branches().grow(n[0], n[1]).grow(n[2], 1).one_by_one());
    if (is("attention-prefill", 2)) return attend(Branches::prompt(n[0], n[1]));
    if (is("attention-beside", 2))
      return attend(Branches().grow(1, n[0]).beside(Branches::prompt(n[1], n[1])));
    return {};
  }

  std::optional<double> time_engine() {
    const std::vector<int>& n = sizes_;
    if (is("decode", 4)) return steps().decode(n[0], n[1], n[2], n[3]);
    if (is("changing", 2)) return steps().changing(n[0], n[1]);
    if (is("tiers", 3)) return steps().beside_tiers(n[0], n[1], n[2]);
    if (is("prefill", 1)) return steps().prefill(n[0]);
    if (is("prefill-beside", 2)) return steps().prefill_beside(n[0], n[1]);
    if (!is("load", 0)) return {};
    steps_.reset();
    return seconds_of([&] { const StepTimer loaded(spec_, options_, 1); });
  }

  // The caches leave room for the kernels' workloads, and take little time to pin.
  StepTimer& steps() {
    if (steps_) return *steps_;
    EngineOptions options = options_;
    options.kv_cache_bytes = gpu_.memory_bytes / 4;
    options.host_cache_bytes = gpu_.memory_bytes / 256;
    return steps_.emplace(spec_, options, repeats_);
  }

  cuda::Gpu gpu_;
  int repeats_;
  KernelTimer kernels_;
  ModelSpec spec_;
  EngineOptions options_;
  std::optional<StepTimer> steps_;
  // These two are the workload that is being run.
  std::string kind_;
  std::vector<int> sizes_;
};

}  // namespace
}  // namespace reasoning_core::bench

int main(int argc, char** argv) {
  try {
    if (argc != 2) {
      std::fputs(reasoning_core::bench::kUsage, stderr);
      return 1;
    }
    std::setvbuf(stdout, nullptr, _IOLBF, 0);
    reasoning_core::bench::GpuBench bench(std::max(1, std::stoi(argv[1])));
    for (std::string workload; std::getline(std::cin, workload);)
      std::printf("%.9g\n", bench.run(workload));
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
