#include <thread>

#include "base/fail.h"
#include "instant_backend.h"
#include "workloads.h"

namespace reasoning_core::bench {
namespace {

constexpr int kBranches = 1000;

class HostBench {
 public:
  HostBench(int depth, PartSizes parts) {
    auto backend = std::make_unique<InstantBackend>(1 << 20, 0, parts);
    backend_ = backend.get();
    EngineOptions options;
    options.max_batch = kBranches;
    engine_ = std::make_unique<Engine>(EngineCore::create(
        describe_without_tokenizer(instant_spec()), std::move(backend), options));
    root_ = {engine_->open_tree(random_tokens(random_, depth, kVocabulary)).node()};
  }

  // One call for one child, while a step is in flight.
  double fork() {
    const Run running = engine_->expand(root_, 1, {}).front();
    hold();
    std::vector<double> times;
    std::vector<Run> children;
    for (int i = 0; i < kBranches; ++i) {
      times.push_back(seconds_of([&] { children = engine_->expand(root_, 1, {}, i); }));
      children.front().cancel();
    }
    running.cancel();
    release();
    return median(times);
  }

  // Each branch has 40 tokens of its own, on pages of its own.
  double prune(bool running) {
    std::vector<double> times;
    for (int repeat = 0; repeat < 9; ++repeat) {
      const std::int64_t before = engine_->stats().pages_live;
      const auto top = branch_out(root_, 1, 1, random_, kVocabulary);
      const auto leaves = branch_out(top, kBranches, running ? 40 : 1, random_, kVocabulary);
      RunOptions options;
      if (!running) options.max_tokens = 40;
      const std::vector<Run> runs = engine_->expand(leaves, 1, options);
      for (const Run& run : runs) run.wait(std::chrono::hours(1), running ? 0 : Run::kUntilEnd);
      if (running) hold();
      times.push_back(seconds_of([&] { top.front().prune(); }));
      release();
      if (engine_->stats().pages_live > before + 1) fail(ErrorCode::kInternal, "pages were left");
    }
    return median(times);
  }

  double step(int branches) {
    constexpr int kSteps = 256;
    RunOptions options;
    options.max_tokens = kSteps;
    std::vector<double> times;
    for (int repeat = 0; repeat < 5; ++repeat) {
      const auto leaves = branch_out(root_, branches, 1, random_, kVocabulary);
      times.push_back(seconds_of([&] {
        for (const Run& run : engine_->expand(leaves, 1, options)) run.node();
      }));
      for (const Node& leaf : leaves) leaf.prune();
    }
    return median(times) / kSteps;
  }

 private:
  void hold() {
    backend_->held = true;
    while (!backend_->waiting) std::this_thread::yield();
  }

  void release() {
    backend_->held = false;
    backend_->held.notify_all();
    while (backend_->waiting) std::this_thread::yield();
  }

  InstantBackend* backend_;
  std::unique_ptr<Engine> engine_;
  std::vector<Node> root_;
  std::mt19937 random_{1};
};

}  // namespace

std::vector<HostResult> run_host_workloads() {
  struct Case {
    int depth;
    const char* layers = "";
    PartSizes parts{};
  };
  // The parts are those of Qwen3.5-27B and of Olmo 3.
  constexpr Case kCases[] = {{128},
                             {16'000},
                             {128'000},
                             {16'000, " with a state", {.recent_slots = 29, .state_slots = 74}},
                             {16'000, " with a window", {.recent_slots = 3, .window_pages = 128}}};
  std::vector<HostResult> results;
  for (const Case& one : kCases) {
    HostBench bench(one.depth, one.parts);
    const auto add = [&](const char* name, double seconds) {
      results.push_back({concat(name, " at depth ", one.depth, one.layers), seconds * 1e6, "us"});
    };
    add("fork", bench.fork());
    add("prune 1,000 finished branches", bench.prune(false));
    add("prune 1,000 running branches", bench.prune(true));
    add("schedule, plan and commit 1 branch", bench.step(1));
    add("schedule, plan and commit 64 branches", bench.step(64));
  }
  return results;
}

}  // namespace reasoning_core::bench
