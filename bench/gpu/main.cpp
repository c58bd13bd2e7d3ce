// Times the GPU's kernels and whole steps, on random weights. check.py drives it.
#include <cstdio>
#include <sstream>

#include "backend/choose.h"
#include "backend/cuda/device.h"
#include "base/fail.h"
#include "gpu/attention_rig.h"
#include "model/checkpoint.h"
#include "model/random_tensors.h"
#include "workloads.h"

namespace reasoning_core::bench {
namespace {

constexpr const char* kUsage = R"(usage: reasoning-gpu-bench CONFIG.json REPEATS WORKLOAD...

Prints the GPU's name, and then the median seconds of each workload:
  "copy BYTES"                          one copy on the GPU
  "matmul ROWS OUTPUTS INPUTS COPIES"   one product, taking the copies of its weights in turn
  "attention ROOTS DEPTH BRANCHES"      one layer, for BRANCHES rows under each of ROOTS prompts
  "per-branch ROOTS DEPTH BRANCHES"     the same, with each row reading its pages by itself
  "decode DEPTH BRANCHES TOKENS"        one step of the engine, as the mean of TOKENS
  "prefill TOKENS"                      a prompt, until its first token
)";

class GpuBench {
 public:
  GpuBench(const char* config, int repeats) : spec_(read_model_spec(config)), repeats_(repeats) {
    const cuda::Survey survey = cuda::survey_gpus();
    if (survey.gpus.empty()) fail(ErrorCode::kDevice, survey.why_none);
    gpu_ = survey.gpus.front();
    wave_bytes_ = cuda::wave_bytes_for(gpu_);
    std::puts(gpu_.name.c_str());
  }

  double run(const std::string& workload) {
    std::istringstream text(workload);
    std::string kind;
    text >> kind;
    std::vector<int> sizes;
    for (int size = 0; text >> size && size > 0;) sizes.push_back(size);
    const auto is = [&](const char* name, int count) {
      return kind == name && count_of(sizes) == count;
    };
    if (is("decode", 3)) return decode(sizes[0], sizes[1], sizes[2]);
    if (is("prefill", 1)) return prefill(sizes[0]);
    engine_.reset();  // It holds nearly all the memory.
    if (is("copy", 1)) return copy(sizes[0]);
    if (is("matmul", 4)) return matmul(sizes[0], sizes[1], sizes[2], sizes[3]);
    if (is("attention", 3) || is("per-branch", 3)) {
      return attention(Branches().grow(sizes[0], sizes[1]).grow(sizes[2], 1), kind == "attention");
    }
    fail(ErrorCode::kArgument, "cannot read the workload \"", workload, "\"");
  }

 private:
  // After one run to warm up.
  template <class Measure>
  double median_of(const Measure& measure) const {
    measure();
    std::vector<double> seconds(repeats_);
    std::ranges::generate(seconds, measure);
    return median(seconds);
  }

  // The first pass keeps the GPU busy while the timed one is being launched.
  template <class Launch>
  double gpu_seconds(const cuda::Stream& stream, const Launch& launch) const {
    const cuda::Event start;
    const cuda::Event end;
    return median_of([&] {
      launch();
      start.record(stream);
      launch();
      end.record(stream);
      end.wait();
      return end.seconds_since(start);
    });
  }

  // Zeros would draw less power, and so run at a higher clock.
  void fill_with_noise(const void* start, std::size_t bytes, const cuda::Stream& stream) {
    constexpr std::size_t kPiece = std::size_t{1} << 20;
    cuda::PinnedMemory noise;
    noise.grow_to(kPiece);
    std::uniform_real_distribution<float> unit(-1, 1);
    std::generate_n(noise.data<cuda::Half>(), kPiece / 2,
                    [&] { return float_to_f16(unit(random_)); });
    for (std::size_t at = 0; at < bytes; at += kPiece) {
      stream.upload(static_cast<std::byte*>(const_cast<void*>(start)) + at, noise.data(),
                    std::min(kPiece, bytes - at));
    }
    stream.wait();
  }

  double copy(std::size_t bytes) {
    const cuda::Stream stream;
    const cuda::DeviceMemory from(bytes);
    const cuda::DeviceMemory to(bytes);
    fill_with_noise(from.data(), bytes, stream);
    return gpu_seconds(stream, [&] {
      cuda::check(
          cudaMemcpyAsync(to.data(), from.data(), bytes, cudaMemcpyDeviceToDevice, stream.get()),
          "copying");
    });
  }

  double matmul(int rows, int outputs, int inputs, int copies) {
    const cuda::Stream stream;
    const std::size_t bytes = cuda::packed_bytes({cuda::kF16Format}, outputs, inputs);
    const cuda::DeviceMemory weights(bytes * copies);
    cuda::BufferOf<cuda::Half> in;
    cuda::BufferOf<float> out;
    in.reserve(rows, inputs, stream);
    out.reserve(rows, outputs, stream);
    fill_with_noise(weights.data(), weights.size(), stream);
    fill_with_noise(in.rows().data, sizeof(cuda::Half) * rows * in.rows().stride, stream);
    cuda::LaunchQueue queue(stream);
    const auto launch = [&] {
      for (int copy = 0; copy < copies; ++copy) {
        const cuda::PackedMatrix matrix{
            .data = weights.data() + copy * bytes,
            .outputs = outputs,
            .inputs = inputs,
            .panels = round_up(outputs, cuda::kMatrixPadding) / cuda::kPanelOutputs};
        queue.add(cuda::launch_of(cuda::Matmul{matrix,
                                               in.read(),
                                               out.rows(),
                                               {},
                                               cuda::Epilogue::kStore,
                                               rows,
                                               1,
                                               gpu_.multiprocessors}));
      }
      queue.launch_as_graph();
    };
    return gpu_seconds(stream, launch) / copies;
  }

  // It goes through every layer, so that no page is still in the cache from the last time.
  double attention(const Branches& tree, bool together) {
    AttentionRig rig(spec_, Precision::kAuto, count_of(tree.pages), wave_bytes_);
    const Branches planned = together ? tree : tree.one_by_one();
    rig.plan(planned.pages, planned.rows);
    fill_with_noise(rig.pages.layer(0).data, rig.pages.page_bytes() * rig.pages.slots(),
                    rig.stream);
    fill_with_noise(
        rig.attention.queries(),
        sizeof(cuda::Half) * tree.rows.size() * rig.shape().heads * cuda::padded_dim(rig.shape()),
        rig.stream);
    const auto launch = [&] {
      for (int layer = 0; layer < spec_.layer_count(); ++layer) rig.enqueue(layer);
      rig.queue.launch_as_graph();
    };
    return gpu_seconds(rig.stream, launch) / spec_.layer_count();
  }

  Engine& engine() {
    if (!engine_) {
      EngineOptions options;
      options.device = "cuda";
      engine_ = std::make_unique<Engine>(EngineCore::create(
          describe_without_tokenizer(spec_),
          choose_backends(spec_, find_weights(spec_, RandomTensors(1)), options).target, options));
    }
    return *engine_;
  }

  // The tests' models are tiny. This is the one check of results at a real size.
  void check_exactness(const Node& root, int branches, int tokens) {
    const auto leaves = branch_out({root}, branches, 1, random_, spec_.vocab_size);
    const std::vector<Run> runs = engine().expand(leaves, 1, sampled(tokens));
    finish_all(runs, tokens);
    const Output decoded = runs.back().output();
    for (const Node& leaf : leaves) leaf.prune();
    const Node again = root.append(leaves.back().output().tokens).node();
    if (again.score(decoded.tokens).values() != decoded.logprobs) {
      fail(ErrorCode::kInternal, "decoding and prefill gave different bits for the same tokens");
    }
    again.prune();
  }

  double decode(int depth, int branches, int tokens) {
    const Node root = engine().open_tree(random_tokens(random_, depth, spec_.vocab_size)).node();
    check_exactness(root, branches, tokens);
    return median_of([&] {
      const auto leaves = branch_out({root}, branches, 1, random_, spec_.vocab_size);
      const double seconds =
          seconds_of([&] { finish_all(engine().expand(leaves, 1, sampled(tokens)), tokens); });
      for (const Node& leaf : leaves) leaf.prune();
      return seconds / tokens;
    });
  }

  double prefill(int tokens) {
    return median_of([&] {
      engine().clear_cache();
      const Prompt prompt{random_tokens(random_, tokens, spec_.vocab_size)};
      return seconds_of([&] { finish_all(engine().generate({&prompt, 1}, sampled(1)), 1); });
    });
  }

  ModelSpec spec_;
  int repeats_;
  cuda::Gpu gpu_;
  std::size_t wave_bytes_ = 0;
  std::unique_ptr<Engine> engine_;
  std::mt19937 random_{1};
};

}  // namespace
}  // namespace reasoning_core::bench

int main(int argc, char** argv) {
  try {
    if (argc < 4) {
      std::fputs(reasoning_core::bench::kUsage, stderr);
      return 1;
    }
    reasoning_core::bench::GpuBench bench(argv[1], std::max(1, std::stoi(argv[2])));
    for (int i = 3; i < argc; ++i) {
      std::printf("%.9g\n", bench.run(argv[i]));
      std::fflush(stdout);
    }
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
